"""Sample groups of completions, and grade them while sampling goes on. Training and evaluation share this."""

from __future__ import annotations

import logging
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from rewards import Grader, Verdict
from rewards.errors import VerifierFailed
from rewards.maths.extract import open_thought
from trainer.collect.episodes import LOOK_EVERY, Episodes
from trainer.data.tasks import Task
from trainer.data.verifying import submit
from trainer.errors import StepFailed
from trainer.model import ModelInfo
from trainer.sampler import Request, Sampler, Sampling, StopStrings
from trainer.system.ranks import Ranks
from trainer.system.seeds import derive_seed
from trainer.types import Completion, Group, Problem

log = logging.getLogger(__name__)

# A tag that a prompt leaves open for the reply to go on from. One that names the speaker is not the reply's.
OPEN_TAG = re.compile(
    r"(?:<(?!(?:assistant|bot|model|s|bos|\w*start\w*_turn)>)[a-z][\w:-]*>|\[THINK\]|<\|channel>thought)\s*\Z", re.I
)
CLOSING_TAG = re.compile(r"</[\w:-]+>")
OPEN_ANSWER = re.compile(r"(?:<answer>|\\boxed\{)\s*\Z", re.I)
WRITTEN = ("content", "reasoning_content", "reasoning", "thinking")  # the keys of a message that hold its text


class Reader:
    """Where a completion ends, and how it reads as text."""

    def __init__(self, info: ModelInfo, stop_strings: Sequence[str]) -> None:
        self.tokenizer, self.stop_ids, self.stop_strings = info.tokenizer, info.stop_ids, list(stop_strings)
        self._ends = StopStrings(stop_strings, self.tokenizer)
        self.window = self._ends.window
        self._hidden_ids = {*self.stop_ids, self.tokenizer.pad_token_id}

    def sampling(self, **settings: Any) -> Sampling:
        return Sampling(len(self.tokenizer), self.stop_ids, ends=self._ends if self.stop_strings else None, **settings)

    def text(self, ids: list[int]) -> str:
        """Without the stop token or stop string, whose tokens are trained on all the same."""
        return self.split(ids)[0]

    def split(self, ids: list[int], before: Sequence[int] = ()) -> tuple[str, str]:
        """The text, and the stop string or closing tag that ended it. Special tokens stay: tags may be among them.

        Some tokenizers drop the space that a text begins with, unless it is read after the ids `before` it.
        """
        text = self.tokenizer.decode([*before, *(id for id in ids if id not in self._hidden_ids)])
        text = text[len(self.tokenizer.decode(list(before))) :] if before else text
        if found := [stop for stop in self.stop_strings if stop in text]:
            stop = min(found, key=lambda stop: (text.index(stop), -len(stop)))  # the earliest, and then the longest
            return text[: text.index(stop)], stop
        if ids and ids[-1] in self.stop_ids and ids[-1] != self.tokenizer.eos_token_id:
            last = self.tokenizer.decode(ids[-1:])
            return text, last if CLOSING_TAG.fullmatch(last) else ""
        return text, ""

    def opening(self, task: Task) -> str:
        """The start of the reply that the prompt holds: the conversation's own, and a tag that is left open."""
        last = (task.problem.messages or [{}])[-1]
        parts = [last.get(key) for key in WRITTEN] if last.get("role") == "assistant" else []
        given = [part.strip() for part in parts if isinstance(part, str) and part.strip()]
        text = self.tokenizer.decode(list(task.prompt if given else task.prompt[-32:]))
        start = min([len(text), *(text.rindex(part) for part in given if part in text)])
        tag = OPEN_TAG.search(text, max(start - 64, 0), start)
        return text[tag.start() if tag else start :]

    def last_opening(self, problem: Problem, completion: Completion) -> str:
        """The same for a completion's last turn. After the first, only the template opens one."""
        before = completion.ids[: completion.episode.last_turn] if completion.episode else []
        asked = replace(problem, messages=None) if before else problem
        return self.opening(Task(asked, (*completion.prompt, *before)))

    def turn_text(self, ids: list[int]) -> str:
        """A turn as tools and environments get it: with its stop string, which may be the end of a call."""
        return "".join(self.split(ids))

    def for_grader(self, ids: list[int], opening: str, truncated: bool = False) -> str:
        """With both ends of its answer, even where the prompt opened it or its closing tag was the stop."""
        text, stop = self.split(ids)
        # Only a thought that was cut off gets its tag: a base model may finish its answer and never close one.
        if truncated and (tag := open_thought(opening, text)):
            return tag + text
        opened = OPEN_ANSWER.search(opening)
        start = opened[0] if opened else ""
        end = stop if "</answer>" in stop.lower() else ""
        return start + text + end


@dataclass
class GroupSampler:
    sampler: Sampler
    grader: Grader
    reader: Reader
    waited: float = 0.0  # seconds that grading took after sampling had ended
    ranks: Ranks | None = None
    episodes: Episodes | None = None  # None when a completion is one turn
    _told_of_timeouts: bool = field(default=False, init=False)

    def sample(
        self, tasks: dict[int, Task], size: int, new_tokens: int, sampling: Sampling, *stream: int | str
    ) -> Iterator[tuple[int, Group]]:
        """Yield each graded group, with its task's number, as soon as it is whole.

        Draws derive from `stream`, the task's number and the sample's, and from nothing else.
        Every rank calls this at the same point, and all raise if a verifier or an environment failed on one.
        """
        fault, missing, timeouts = None, len(tasks), 0
        outcomes: list[str | None] = []
        failed: list[tuple[int, Group]] = []  # These wait, so that no evaluation stores a broken environment's work.
        try:
            for number, group in self._sample(tasks, size, new_tokens, sampling, stream):
                missing -= 1
                timeouts += sum(verdict.timed_out for verdict in group.verdicts)
                outcomes += [c.episode.failure for c in group.completions if c.episode and c.episode.steps]
                if outcomes and all(outcomes):
                    failed.append((number, group))
                else:
                    yield number, group
        except (VerifierFailed, StepFailed) as error:
            fault = str(error)
        own = fault, missing, timeouts, outcomes
        faults, stopped, late, shares = zip(*(self.ranks.gather(own) if self.ranks else [own]), strict=True)
        if any(faults):
            raise StepFailed(next(filter(None, faults)))
        if any(late) and not self._told_of_timeouts:
            self._told_of_timeouts = True
            log.warning("%d verdicts took longer than reward.timeout, and count as wrong answers", sum(late))
        if self.episodes and not any(stopped):
            self.episodes.check_working([outcome for share in shares for outcome in share])
            yield from failed

    def env_row(self, number: int) -> int | None:
        """What tells a task from others of its text, where an environment makes the problem."""
        return number if self.episodes and self.episodes.world.make_env else None

    def _sample(
        self, tasks: dict[int, Task], size: int, new_tokens: int, sampling: Sampling, stream: Sequence[int | str]
    ) -> Iterator[tuple[int, Group]]:
        numbers = list(tasks)
        requests = [
            Request(task.prompt, derive_seed(*stream, number, sample), min(new_tokens, task.room or new_tokens))
            for number, task in tasks.items()
            for sample in range(size)
        ]
        members: dict[int, dict[int, tuple[Completion, str, Future[Verdict]]]] = defaultdict(dict)
        sampled: deque[int] = deque()
        openings = {number: self.reader.opening(task) for number, task in tasks.items()}

        def graded(number: int) -> tuple[int, Group]:
            by_index = members.pop(number)
            completions, texts, verdicts = zip(*(by_index[index] for index in sorted(by_index)), strict=True)
            return number, Group(tasks[number].problem, [*completions], [*texts], [v.result() for v in verdicts])

        if self.episodes:
            openers = [(tasks[number].problem, derive_seed(*stream, number) % 2**32) for number in numbers]
            drawn = self.episodes.generate(self.sampler, requests, sampling, openers, self.reader.turn_text)
        else:
            drawn = self.sampler.generate(requests, sampling)
        for index, completion in drawn:
            number = numbers[index // size]
            opening = self.reader.last_opening(tasks[number].problem, completion) if self.episodes else openings[number]
            text = self.reader.for_grader(completion.last_turn, opening, completion.truncated)
            verdict = submit(self.grader, text, tasks[number].problem, completion.episode)
            members[number][index] = (completion, text, verdict)
            if len(members[number]) == size:
                sampled.append(number)
            while sampled and all(verdict.done() for _, _, verdict in members[sampled[0]].values()):
                yield graded(sampled.popleft())
        started = time.perf_counter()
        for number in sampled:
            while wait([verdict for _, _, verdict in members[number].values()], LOOK_EVERY).not_done:
                if sampling.interrupted():
                    return
            yield graded(number)
        self.waited += time.perf_counter() - started


def all_failed(group: Group) -> bool:
    """Whether the environment failed in every episode of the group."""
    return all(completion.episode and completion.episode.failure for completion in group.completions)
