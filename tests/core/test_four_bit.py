"""The fast path on 4-bit weights, against bitsandbytes' own layers inside transformers."""

import weakref

import pytest
import torch

from tests.oracle import drawn_logp
from tests.parts import configure
from trainer.model.fast import four_bit
from trainer.runs.beginning import plan_runtime
from trainer.types import Completion

pytest.importorskip("bitsandbytes")
COMPLETIONS = [Completion((5, 6, 7), ids) for ids in ([8, 9, 10, 11], [12], [13, 14, 15])]
TOKENS = torch.tensor([[token] for completion in COMPLETIONS for token in completion.ids])


def four_bit_policy(folder, *overrides):
    torch.manual_seed(0)
    policy = plan_runtime(configure(folder, "unused", "adapter=qlora", *overrides)).model.load_trainable()
    assert policy.fast
    for name, weight in policy.named_parameters():
        if "lora_B" in name:  # Zero would hide the adapter.
            weight.data.normal_(0, 0.05)
    return policy


@pytest.mark.parametrize(
    "line",
    [
        "qwen2 kernels=cpu precision=fp32",
        "qwen3 kernels=torch precision=fp32 gradient_checkpointing=true",
        "llama kernels=cpu precision=bf16",
        pytest.param("qwen2 kernels=triton precision=fp32", marks=pytest.mark.slow),
    ],
)
def test_scores_and_gradients_are_those_of_bitsandbytes(tiny, line):
    kind, *keys = line.split()
    policy = four_bit_policy(tiny(kind), *(f"hardware.{key}" for key in keys))
    factors = [weight for weight in policy.parameters() if weight.requires_grad]
    ours = policy(COMPLETIONS, TOKENS)[0][:, 0]
    ours.sum().backward()
    theirs = torch.cat([drawn_logp(policy.base, completion) for completion in COMPLETIONS])
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(theirs.sum(), factors)])
    limit = 0.1 if "bf16" in line else 1e-4
    assert (ours - theirs).abs().mean() < limit
    assert (torch.cat([weight.grad.flatten() for weight in factors]) - expected).norm() < limit * expected.norm()


def test_no_expanded_weight_waits_for_the_backward_pass(tiny, monkeypatch):
    policy, made, stacked = four_bit_policy(tiny("qwen2"), "hardware.kernels=torch"), [], four_bit.stacked

    def watched(weights, dtype):
        stack = stacked(weights, dtype)
        made.extend(map(weakref.ref, (*weights, stack)))
        return stack

    monkeypatch.setattr(four_bit, "stacked", watched)
    logp = policy(COMPLETIONS, TOKENS)[0]
    assert logp.requires_grad and made and all(weight() is None for weight in made)
