"""The KL from the student to its teacher on held-out problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evaluation.files.runs import TEACHER_FILE
from evaluation.files.writing import write_json
from evaluation.metrics.results import problem_key
from evaluation.stats.paired import Scores as Totals
from evaluation.stats.paired import intervals
from trainer.collect.evaluator import Evaluate, Evaluator
from trainer.collect.groups import GroupSampler
from trainer.data.tasks import Task
from trainer.errors import Interrupted
from trainer.learn.teacher import Teacher
from trainer.methods.distill import reverse_kl
from trainer.model.collate import collate
from trainer.types import Completion, Scores, trained_only

# Every run measures the KL over this many top ids and at a temperature of 1, so that any two can be compared.
SUPPORT = 32


def with_teacher_kl(evaluator: Evaluator, groups: GroupSampler, teacher: Teacher | None) -> Evaluate:
    """Return the evaluator's evaluation, which also measures the KL to the teacher if there is one."""

    def evaluate(folder: Path) -> dict[str, Any]:
        summary, config = {}, evaluator.config
        if teacher:  # The KL comes first, since the evaluator's results.json marks the folder as finished.
            kl = HeldOutKL(
                teacher, groups, evaluator.sets[0].tasks, config.eval.max_new_tokens, config.seed, config.eval.env_args
            )
            summary = kl.measure()
            groups.ranks.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))
            groups.ranks.on_main(lambda: write_json(folder / TEACHER_FILE, summary))
        return evaluator(folder, groups) | summary

    return evaluate


@dataclass
class HeldOutKL:
    """This samples each problem once. The sampler gives the student's log-probabilities, so only the teacher runs."""

    teacher: Teacher
    groups: GroupSampler
    tasks: Sequence[Task]
    max_new_tokens: int
    seed: int
    env_args: dict[str, Any] | None = None

    def measure(self) -> dict[str, Any]:
        """Return the mean KL over tokens, and its 95% interval over problems."""
        completions = self._sample()
        self.teacher.score(completions, temperature=1.0)
        sums = np.array([[_total_kl(completion) for completion in completions]])
        tokens = np.array([completion.trained_tokens for completion in completions])
        problems = enumerate(task.problem for task in self.tasks)
        keys = np.array([problem_key(one.text or one.id, one.gold, self.groups.env_row(n)) for n, one in problems])
        kl = Totals("KL", sums, tokens, keys)
        return {"teacher_kl": kl.value, "teacher_kl_interval": list(intervals({"KL": kl})["KL"])}

    def _sample(self) -> list[Completion]:
        ranks, groups = self.groups.ranks, self.groups
        mine = dict(ranks.share(list(enumerate(self.tasks))))
        sampling = groups.sampling(support_size=SUPPORT)
        groups.sampler.refresh()
        done = dict(groups.sample(mine, 1, self.max_new_tokens, sampling, self.seed, "teacher", env_args=self.env_args))
        groups.sampler.release()
        if ranks.any(len(done) < len(mine)):
            raise Interrupted
        return [one for share in ranks.gather([done[number].completions[0] for number in mine]) for one in share]


def _total_kl(completion: Completion) -> float:
    batch = collate([completion], torch.device("cpu"))
    scores = Scores(batch.sampler_logp, batch.support_logp, torch.zeros_like(batch.sampler_logp))
    return reverse_kl(*trained_only(scores, batch)).double().sum().item()
