"""Loss and gradient against TRL's own `GRPOTrainer._compute_loss`, fed the same log-probabilities."""

import shlex
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from trainer.cli.compose import compose_jobs
from trainer.learn.kl import kl_penalty
from trainer.methods import CISPO, DAPO, GRPO, GSPO, DrGRPO


def trl_loss(case, loss_type, level, low, high, beta):
    from trl import GRPOTrainer

    def padded(values):
        return pad_sequence(values.split(case.lengths), batch_first=True)

    logp, ids = padded(case.scores.logp), padded(case.batch.tokens)
    trainer = SimpleNamespace(
        loss_type=loss_type,
        importance_sampling_level=level,
        epsilon_low=low,
        epsilon_high=high,
        beta=beta,
        max_completion_length=16,
        args=SimpleNamespace(delta=None, use_bias_correction_kl=True, steps_per_generation=1),
        accelerator=SimpleNamespace(num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x),
        model=SimpleNamespace(training=True),
        current_gradient_accumulation_steps=1,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *args, **kwargs: (logp, torch.zeros_like(logp), None),
    )
    inputs = {
        "prompt_ids": ids[:, :1],
        "prompt_mask": torch.ones_like(ids[:, :1]),
        "completion_ids": ids,
        "completion_mask": padded(torch.ones_like(case.batch.tokens)),
        "advantages": case.batch.advantages,
        "old_per_token_logps": padded(case.batch.old_logp),
        "ref_per_token_logps": padded(case.batch.ref_logp),
        "num_items_in_batch": torch.tensor(sum(case.lengths)),
    }
    return GRPOTrainer._compute_loss(trainer, None, inputs), trainer._metrics["train"]


@pytest.mark.parametrize("beta", [0.0, 0.04])
@pytest.mark.parametrize("drift", [0.0, 0.002, 0.3, 2.0])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (GSPO(), ("grpo", "sequence", 3e-4, 4e-4)),
        (GRPO(), ("grpo", "token", 0.2, 0.2)),
        (DrGRPO(), ("dr_grpo", "token", 0.2, 0.2)),
        (DAPO(), ("dapo", "token", 0.2, 0.28)),
        (CISPO(), ("cispo", "token", 0.2, 5.0)),
    ],
    ids=["gspo", "grpo", "dr_grpo", "dapo", "cispo"],
)
def test_loss_and_gradient_match(cases, ours, theirs, drift, beta):
    case = cases.random(drift=drift, seed=1, lengths=(1, 7, 3, 16, 5, 9, 2, 6) * 4)
    expected, logged = trl_loss(case, *theirs, beta)
    tokens = ours.loss(case.scores, case.batch) + beta * kl_penalty(case.scores, case.batch)
    case.assert_same(case.reduce(tokens, ours.average), expected)

    metrics = ours.loss_metrics(case.scores, case.batch)
    if isinstance(ours, GRPO):
        assert metrics["clipped"].mean().item() == pytest.approx(logged["clip_ratio/region_mean"][0])
    if drift == 2.0:
        assert all(0 < values.mean() < 1 for values in metrics.values()), "the case must reach the clip"


def test_the_documented_command_has_trls_defaults():
    from trl import GRPOConfig

    page = (Path(__file__).parents[2] / "docs" / "trl.md").read_text()
    command = page.partition("```bash")[2].partition("```")[0].replace("\\\n", "")
    (ours,), theirs = compose_jobs(shlex.split(command)[1:]), GRPOConfig(use_cpu=True)
    optim, rollout = ours.optim, ours.rollout
    assert (optim.lr, optim.betas) == (theirs.learning_rate, [theirs.adam_beta1, theirs.adam_beta2])
    assert (optim.eps, optim.weight_decay) == (theirs.adam_epsilon, theirs.weight_decay)
    assert (optim.schedule, optim.warmup) == (theirs.lr_scheduler_type, theirs.warmup_steps)
    assert (optim.max_grad_norm, ours.kl.beta) == (theirs.max_grad_norm, theirs.beta)
    assert (rollout.group_size, rollout.max_new_tokens) == (theirs.num_generations, theirs.max_completion_length)
    assert (rollout.temperature, rollout.top_p, rollout.top_k) == (theirs.temperature, theirs.top_p, theirs.top_k)
    assert rollout.mask_truncated == theirs.mask_truncated_completions
    assert ours.method["clip_low"] == ours.method["clip_high"] == theirs.epsilon
