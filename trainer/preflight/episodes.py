"""Check that episodes get past their first turn, and that the sampler agrees with the trainer in later turns."""

from collections.abc import Sequence

import torch

from trainer.collect.episodes import episode_metrics
from trainer.learn.update import Learner
from trainer.preflight.data import spread
from trainer.preflight.probe import mean_gap, tolerance
from trainer.preflight.table import Check, judge
from trainer.types import Group

SCORED = 8  # This many episodes are scored by the trainer.


def check_episodes(groups: Sequence[Group], tools: bool, learner: Learner, stage: str) -> list[Check]:
    completions = [completion for group in groups for completion in group.completions]
    seen = {name.removeprefix("env/"): value for name, value in episode_metrics(completions).items()}
    detail = (
        "{turns:.2f} turns and {tool_calls:.2f} tool calls an episode; {malformed} malformed calls, {errors} errors "
        "and {timeouts} timeouts"
    ).format(**seen)
    answers = sum(message["role"] != "assistant" for c in completions if c.episode for message in c.episode.messages)
    if tools and not seen["tool_calls"]:
        remedy = "the model calls no tool; ask for it in prompt.system, or warm it up with command=sft"
    elif seen["timeouts"]:
        remedy = "raise rollout.tool_timeout"
    elif seen["malformed"] + seen["errors"] > answers / 2:
        remedy = "most answers are faults; read some with command=evaluate"
    else:
        remedy = ""
    checks = [judge(f"episodes{stage}", not remedy, detail, remedy, "warn", **seen)]

    if later := spread([c for c in completions if c.episode and c.episode.last_turn], SCORED):
        scored, limit = learner.log_probabilities(later), tolerance(learner).logp
        pairs = [
            torch.stack([p, c.sampler_logp])[:, -len(c.last_turn) :]
            for c, p in scored.items()
            if c.sampler_logp is not None
        ]
        gap = mean_gap(*torch.cat(pairs, dim=1))
        detail = f"in a later turn, the sampler is {gap:.1e} a token from the trainer (limit {limit:g})"
        remedy = "try rollout.sampler=builtin or model.fast=false"
        checks.append(judge(f"later turns{stage}", gap <= limit, detail, remedy, gap=gap, limit=limit))
    return checks
