"""The work in flight under `rollout.max_lag`, and its form in a checkpoint, which does not depend on the ranks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.collect.drafts import Draft
from trainer.collect.replay import restore_group, store_group
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.system.ranks import Ranks
from trainer.types import Group


@dataclass
class Cohort:
    """The groups that one step will train on."""

    step: int
    position: int  # The stage's order stood here before these problems were chosen.
    chosen: list[Task | Group]  # A group is one that the selector replays.
    drafts: dict[int, list[Draft]] = field(default_factory=dict)  # These are this rank's groups, by task number.
    stored: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # A checkpoint has these states for them.

    def tasks(self, ranks: Ranks) -> dict[int, Task]:
        return dict(ranks.share(list(enumerate(one for one in self.chosen if isinstance(one, Task)))))

    @property
    def every_draft(self) -> list[Draft]:
        return [draft for group in self.drafts.values() for draft in group]


def store_cohorts(cohorts: Sequence[Cohort], reach: tuple[int, int], ranks: Ranks) -> dict[str, Any]:
    """Every rank must call this. `position` is where a fork that does not take over this work goes on from."""
    if not cohorts:
        return {}
    own = [{number: [draft.state() for draft in group] for number, group in c.drafts.items()} for c in cohorts]
    shares = ranks.gather(_flatten(own))
    chosen = [
        [store_group(one) if isinstance(one, Group) else [one.problem.id, one.problem.text] for one in cohort.chosen]
        for cohort in cohorts
    ]
    parts = {"chosen": _flatten(chosen), **{str(rank): share for rank, share in enumerate(shares)}}
    tensors = {f"{part}/{name}": tensor for part, flat in parts.items() for name, tensor in flat.items()}
    steps = [[cohort.step, cohort.position] for cohort in cohorts]
    return {"position": cohorts[0].position, "steps": steps, "reach": list(reach), "ranks": len(shares), **tensors}


def load_cohorts(state: dict[str, Any], stage: Stage, ranks: Ranks) -> tuple[list[Cohort], tuple[int, int]]:
    def part(prefix: str) -> Any:
        return _unflatten({name.split("/")[1]: state[name] for name in state if name.startswith(f"{prefix}/")})

    tasks = {(task.problem.id, task.problem.text): task for task in stage.tasks}
    cohorts = [
        Cohort(step, position, [restore_group(one) if isinstance(one, dict) else tasks[tuple(one)] for one in chosen])
        for (step, position), chosen in zip(state["steps"], part("chosen"), strict=True)
    ]
    shares = [part(str(rank)) for rank in range(state["ranks"])]
    for place, cohort in enumerate(cohorts):
        groups = {int(number): group for share in shares for number, group in share[place].items()}
        if not _all_failed([draft for group in groups.values() for draft in group]):
            cohort.stored = {number: groups[number] for number in cohort.tasks(ranks).keys() & groups.keys()}
    return cohorts, tuple(state["reach"])


def _all_failed(drafts: list[dict[str, Any]]) -> bool:
    """Say whether a broken environment has spoilt a whole cohort, which would stop the run again at every resume."""
    episodes = [(draft["session"]["episode"], draft["done"]) for draft in drafts if "session" in draft]
    failures = [episode["failure"] for episode, done in episodes if episode["steps"] or not done]
    return bool(failures) and all(failures)


def _flatten(value: Any) -> dict[str, Tensor]:
    """Write plain data as JSON, with the numbers of its thousands of small tensors in one tensor for each type."""
    pools: dict[str, list[Tensor]] = {}

    def set_aside(tensor: Tensor) -> dict[str, Any]:
        pool = pools.setdefault(kind := str(tensor.dtype), [])
        pool.append(tensor.flatten())
        return {"tensor of": kind, "shape": tensor.shape}

    text = json.dumps(value, default=set_aside).encode()
    joined = {kind: torch.cat(pool) for kind, pool in pools.items()}
    return joined | {"json": torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def _unflatten(flat: dict[str, Tensor]) -> Any:
    left = dict(flat)

    def take(item: dict[str, Any]) -> Any:
        if not (kind := item.get("tensor of")):
            return item
        size = torch.Size(item["shape"]).numel()
        tensor, left[kind] = left[kind][:size], left[kind][size:]
        return tensor.reshape(item["shape"]).clone()

    return json.loads(flat["json"].numpy().tobytes(), object_hook=take)
