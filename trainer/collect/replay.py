"""Turn a group into plain data and back, so that a prompt selector can keep it in its state and replay it."""

import copy
from dataclasses import asdict
from typing import Any

from evaluation.files.json_text import as_json
from rewards import Verdict
from trainer.types import Completion, Episode, Group, Problem

# A completion keeps what the sampler reported. All else is worked out again when it is replayed.
SAMPLED = ("prompt", "ids", "truncated", "sampler_logp", "sampler_entropy", "token_entropies", "trained")


def store_group(group: Group) -> dict[str, Any]:
    completions = [
        {name: getattr(one, name) for name in (*SAMPLED, "support_ids", "support_logp", "versions")}
        | {"episode": one.episode and asdict(one.episode)}
        for one in group.completions
    ]
    problem = vars(group.problem) | {"columns": as_json(group.problem.columns)}
    verdicts = [asdict(verdict) for verdict in group.verdicts]
    return copy.deepcopy(vars(group) | {"problem": problem, "completions": completions, "verdicts": verdicts})


def restore_group(stored: dict[str, Any]) -> Group:
    stored = copy.deepcopy(stored)
    completions = [
        Completion(**one | {"episode": one["episode"] and Episode(**one["episode"])}) for one in stored["completions"]
    ]
    verdicts = [Verdict(**verdict) for verdict in stored["verdicts"]]
    stored.update(problem=Problem(**stored["problem"]), completions=completions, verdicts=verdicts)
    return Group(**stored)
