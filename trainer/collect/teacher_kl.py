"""The KL from the student to its teacher on held-out problems."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evaluation.files.runs import TEACHER_FILE
from evaluation.metrics.results import problem_key, write_json
from evaluation.stats.paired import Scores as Totals
from evaluation.stats.paired import intervals
from trainer.collect.groups import GroupSampler
from trainer.data.tasks import Task
from trainer.errors import Interrupted
from trainer.learn.teacher import Teacher
from trainer.methods.distill import reverse_kl
from trainer.model.collate import collate
from trainer.runs.evaluations import Evaluate
from trainer.types import Completion, Scores, trained_only

SUPPORT = 32  # and a temperature of 1, whatever the run's, so that any two runs can be compared


@dataclass
class HeldOutKL:
    """One sample of each problem. The sampler's log-probabilities are the student's, so it needs no pass."""

    teacher: Teacher
    groups: GroupSampler
    tasks: Sequence[Task]
    max_new_tokens: int
    seed: int
    interrupted: Callable[[], bool] = lambda: False

    def before(self, evaluate: Evaluate) -> Evaluate:
        """It comes first, since the other's results.json marks the evaluation as finished."""

        def both(folder: Path) -> dict[str, Any]:
            summary = self.measure()

            def write() -> None:
                folder.mkdir(parents=True, exist_ok=True)
                write_json(folder / TEACHER_FILE, summary)

            self.teacher.passes.ranks.on_main(write)
            return evaluate(folder) | summary

        return both

    def measure(self) -> dict[str, Any]:
        """The mean over tokens, and its 95% interval over problems."""
        completions = self._sample()
        self.teacher.score(completions, temperature=1.0)
        sums = np.array([[_total_kl(completion) for completion in completions]])
        tokens = np.array([completion.trained_tokens for completion in completions])
        problems = enumerate(task.problem for task in self.tasks)
        keys = np.array([problem_key(one.text or one.id, one.gold, self.groups.env_row(n)) for n, one in problems])
        kl = Totals("KL", sums, tokens, keys)
        return {"teacher_kl": kl.value, "teacher_kl_interval": list(intervals({"KL": kl})["KL"])}

    def _sample(self) -> list[Completion]:
        ranks, groups = self.teacher.passes.ranks, self.groups
        mine = dict(ranks.share(list(enumerate(self.tasks))))
        sampling = groups.reader.sampling(support_size=SUPPORT, interrupted=self.interrupted)
        groups.sampler.refresh()
        done = dict(groups.sample(mine, 1, self.max_new_tokens, sampling, self.seed, "teacher"))
        groups.sampler.release()
        if ranks.any(len(done) < len(mine)):
            raise Interrupted
        return [one for share in ranks.gather([done[number].completions[0] for number in mine]) for one in share]


def _total_kl(completion: Completion) -> float:
    batch = collate([completion], torch.device("cpu"))
    scores = Scores(batch.sampler_logp, batch.support_logp, torch.zeros_like(batch.sampler_logp))
    return reverse_kl(*trained_only(scores, batch)).double().sum().item()
