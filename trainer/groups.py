"""Sample groups of completions, and grade them while sampling goes on. Training and evaluation share this."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rewards import Grader, Verdict
from trainer.model import ModelInfo
from trainer.sampler import Request, Sampler, Sampling, StopStrings
from trainer.seeds import derive_seed
from trainer.tasks import Task
from trainer.types import Completion, Group


class Reader:
    """Where a completion ends, and how it reads as text."""

    def __init__(self, info: ModelInfo, stop_strings: Sequence[str]) -> None:
        self.tokenizer, self.stop_ids, self.stop_strings = info.tokenizer, info.stop_ids, list(stop_strings)
        self._ends = StopStrings(stop_strings, self.tokenizer)
        self.window = self._ends.window

    def sampling(self, **settings: Any) -> Sampling:
        return Sampling(len(self.tokenizer), self.stop_ids, ends=self._ends if self.stop_strings else None, **settings)

    def text(self, ids: list[int]) -> str:
        """Without the stop token or stop string, whose tokens are trained on all the same."""
        ids = ids[:-1] if ids[-1] in self.stop_ids else ids
        text = self.tokenizer.decode(ids)
        if cuts := [text.index(stop) for stop in self.stop_strings if stop in text]:
            text = text[: min(cuts)]
        for special in self.tokenizer.all_special_tokens:
            text = text.replace(special, "")
        return text


@dataclass
class GroupSampler:
    sampler: Sampler
    grader: Grader
    reader: Reader
    waited: float = 0.0  # seconds that grading took after sampling had ended

    def sample(
        self, tasks: dict[int, Task], size: int, new_tokens: int, sampling: Sampling, *stream: int | str
    ) -> Iterator[tuple[int, Group]]:
        """Yield each graded group, with its task's number, as soon as it is whole.

        Draws derive from `stream`, the task's number and the sample's, and from nothing else.
        """
        numbers = list(tasks)
        requests = [
            Request(task.prompt, derive_seed(*stream, number, sample), new_tokens)
            for number, task in tasks.items()
            for sample in range(size)
        ]
        members: dict[int, dict[int, tuple[Completion, str, Future[Verdict]]]] = defaultdict(dict)
        sampled: deque[int] = deque()

        def graded(number: int) -> tuple[int, Group]:
            completions, texts, verdicts = zip(*(m for _, m in sorted(members.pop(number).items())), strict=True)
            return number, Group(tasks[number].problem, [*completions], [*texts], [v.result() for v in verdicts])

        for index, completion in self.sampler.generate(requests, sampling):
            number, text = numbers[index // size], self.reader.text(completion.ids)
            members[number][index] = (completion, text, self.grader.submit(text, tasks[number].problem.gold))
            if len(members[number]) == size:
                sampled.append(number)
            while sampled and all(verdict.done() for _, _, verdict in members[sampled[0]].values()):
                yield graded(sampled.popleft())
        started = time.perf_counter()
        yield from map(graded, sampled)
        self.waited += time.perf_counter() - started
