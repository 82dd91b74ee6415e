from dataclasses import replace

import pytest
import torch

from trainer import methods
from trainer.methods.averages import token_weights
from trainer.types import Batch, Scores

VARIANTS = {
    "quatro": methods.Quatro(delta=0.05),
    "quatro-mean": methods.Quatro(delta=0.05, ratio="mean"),
    "quatro-unstabilised": methods.Quatro(delta=0.05, stabiliser=False),
    "gspo": methods.GSPO(),
    "grpo": methods.GRPO(),
    "dr_grpo": methods.DrGRPO(),
    "dapo": methods.DAPO(),
    "cispo": methods.CISPO(),
    "importance_sampling": methods.ImportanceSampling(),
    "dppo-binary_tv": methods.DPPO(),
    "dppo-binary_kl": methods.DPPO(divergence="binary_kl"),
    "dppo-topk_tv": methods.DPPO(divergence="topk_tv", support_size=3),
    "dppo-topk_kl": methods.DPPO(divergence="topk_kl", support_size=3),
    "centering-off": methods.ScoreCentering(center=False, support_size=3),
    **{
        f"centering-{weighting}": methods.ScoreCentering(weighting=weighting, support_size=3)
        for weighting in ("none", "truncated", "masked", "ratio")
    },
}


class Case:
    """Completions given by whole distributions [T, V], so that a test can differentiate down to the logits."""

    def __init__(self, logits, sampler, tokens, lengths, advantages, k=0, old=None, ref=None):
        def picked(rows):
            return rows.detach().log_softmax(1).gather(1, tokens[:, None])[:, 0]

        self.logits, self.lengths = logits, list(lengths)
        self.p, self.q = logits.detach().softmax(1), sampler.softmax(1)
        top = sampler.log_softmax(1).topk(k, dim=1)
        self.batch = Batch(
            tokens=tokens,
            lengths=torch.tensor(self.lengths),
            owner=torch.repeat_interleave(torch.tensor(self.lengths)),
            advantages=torch.as_tensor(advantages, dtype=logits.dtype),
            sampler_logp=picked(sampler),
            old_logp=picked(sampler if old is None else old),
            support_ids=top.indices,
            support_logp=top.values,
            ref_logp=None if ref is None else picked(ref),
        )
        logp = logits.log_softmax(1)
        self.scores = Scores(
            logp.gather(1, tokens[:, None])[:, 0], logp.gather(1, top.indices), torch.zeros(len(tokens))
        )

    @classmethod
    def random(cls, k=0, drift=0.7, seed=0, dtype=torch.float64, lengths=(1, 7, 3, 12, 5, 9, 2, 6)):
        """Four different policies over six ids, with advantages of both signs and one of zero."""
        generator = torch.Generator().manual_seed(seed)
        old, *noise = torch.randn(4, sum(lengths), 6, generator=generator, dtype=dtype)
        sampler = old + 0.1 * noise[0]
        tokens = torch.multinomial(sampler.softmax(1), 1, generator=generator)[:, 0]
        advantages = torch.randn(len(lengths), generator=generator, dtype=dtype)
        advantages = advantages.abs() * (-1) ** torch.arange(len(lengths))
        advantages[-1] = 0.0
        logits = (old + drift * noise[1]).requires_grad_()
        return cls(logits, sampler, tokens, lengths, advantages, k, old, old + noise[2])

    def change(self, **fields):
        self.batch = replace(self.batch, **fields)
        return self

    def reduce(self, values, average, max_new_tokens=16):
        weights = torch.tensor(token_weights(average, self.lengths, max_new_tokens), dtype=values.dtype)
        return (values * self.batch.spread(weights)).sum()

    def loss(self, method):
        return self.reduce(method.loss(self.scores, self.batch), method.average)

    def gradient(self, loss, of=None):
        return torch.autograd.grad(loss, self.logits if of is None else of, retain_graph=True)[0]

    def assert_same(self, loss, expected):
        torch.testing.assert_close(loss, expected, rtol=1e-9, atol=1e-12)
        torch.testing.assert_close(self.gradient(loss), self.gradient(expected), rtol=1e-9, atol=1e-12)
        assert self.gradient(expected).abs().max() > 1e-4


@pytest.fixture
def cases():
    return Case


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS.keys())
def method(request):
    return request.param
