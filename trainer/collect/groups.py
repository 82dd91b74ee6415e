"""Sample groups of completions, and grade them while sampling goes on. Training and evaluation share this."""

import logging
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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

# This finds a tag, such as <think>, that a prompt leaves open for the reply. It skips tags that name the speaker.
OPEN_TAG = re.compile(
    r"(?:<(?!(?:assistant|bot|model|s|bos|\w*start\w*_turn)>)[a-z][\w:-]*>|\[THINK\]|<\|channel>thought)\s*\Z", re.I
)
CLOSING_TAG = re.compile(r"</[\w:-]+>")
OPEN_ANSWER = re.compile(r"(?:<answer>|\\boxed\{)\s*\Z", re.I)
WRITTEN = ("content", "reasoning_content", "reasoning", "thinking")  # These keys of a message hold its text.


class Reader:
    """This knows where a completion ends, and turns its token ids into text."""

    def __init__(self, info: ModelInfo, stop_strings: Sequence[str]) -> None:
        self.tokenizer, self.stop_ids, self.stop_strings = info.tokenizer, info.stop_ids, list(stop_strings)
        self._ends = StopStrings(stop_strings, self.tokenizer)
        self.window = self._ends.window
        self._hidden_ids = {*self.stop_ids, self.tokenizer.pad_token_id}

    def sampling(self, **settings: Any) -> Sampling:
        return Sampling(len(self.tokenizer), self.stop_ids, ends=self._ends if self.stop_strings else None, **settings)

    def text(self, ids: list[int]) -> str:
        """Return the text without its stop token or stop string. Those tokens are still trained on."""
        return self.split(ids)[0]

    def split(self, ids: list[int], before: Sequence[int] = ()) -> tuple[str, str]:
        """Return the text, and the stop string or closing tag that ended it.

        Special tokens stay in the text, since tags may be among them. Some tokenizers drop the space that a text
        begins with, unless it is decoded after the ids that came `before` it.
        """
        text = self.tokenizer.decode([*before, *(id for id in ids if id not in self._hidden_ids)])
        text = text[len(self.tokenizer.decode(list(before))) :] if before else text
        if found := [stop for stop in self.stop_strings if stop in text]:
            stop = min(found, key=lambda stop: (text.index(stop), -len(stop)))  # The earliest wins, then the longest.
            return text[: text.index(stop)], stop
        if ids and ids[-1] in self.stop_ids and ids[-1] != self.tokenizer.eos_token_id:
            last = self.tokenizer.decode(ids[-1:])
            return text, last if CLOSING_TAG.fullmatch(last) else ""
        return text, ""

    def opening(self, task: Task) -> str:
        """Return the part of the reply that is already in the prompt: a begun assistant turn, or an open tag."""
        last = (task.problem.messages or [{}])[-1]
        parts = [last.get(key) for key in WRITTEN] if last.get("role") == "assistant" else []
        given = [part.strip() for part in parts if isinstance(part, str) and part.strip()]
        text = self.tokenizer.decode(list(task.prompt if given else task.prompt[-32:]))
        start = min([len(text), *(text.rindex(part) for part in given if part in text)])
        tag = OPEN_TAG.search(text, max(start - 64, 0), start)
        return text[tag.start() if tag else start :]

    def last_opening(self, problem: Problem, completion: Completion) -> str:
        """Return the opening of a completion's last turn. After the first turn, only the template can write one."""
        before = completion.ids[: completion.episode.last_turn] if completion.episode else []
        asked = replace(problem, messages=None) if before else problem
        return self.opening(Task(asked, (*completion.prompt, *before)))

    def turn_text(self, ids: list[int]) -> str:
        """Return a turn as tools and environments get it. It keeps its stop string, which may end a tool call."""
        return "".join(self.split(ids))

    def for_grader(self, ids: list[int], opening: str, truncated: bool = False) -> str:
        """Return the text with both of its answer's tags, even if the prompt held one or the other was the stop."""
        text, stop = self.split(ids)
        # Only a thought that was cut off gets its tag: a base model may finish its answer and never close one.
        if truncated and (tag := open_thought(opening, text)):
            return tag + text
        opened = OPEN_ANSWER.search(opening)
        start = opened[0] if opened else ""
        end = stop if "</answer>" in stop.lower() else ""
        return start + text + end


def group_requests(tasks: dict[int, Task], size: int, new_tokens: int, stream: Sequence[int | str]) -> list[Request]:
    return [
        Request(task.prompt, derive_seed(*stream, number, sample), min(new_tokens, task.room or new_tokens))
        for number, task in tasks.items()
        for sample in range(size)
    ]


def group_seed(stream: Sequence[int | str], number: int) -> int:
    """Return the seed that all the environments of a group are reset with."""
    return derive_seed(*stream, number) % 2**32


@dataclass
class GroupSampler:
    sampler: Sampler
    grader: Grader
    reader: Reader
    ranks: Ranks
    episodes: Episodes | None = None  # This is None when every completion is a single turn.
    interrupted: Callable[[], bool] = lambda: False
    waited: float = field(default=0.0, init=False)  # Grading took this many seconds after sampling had ended.
    _told_of_timeouts: bool = field(default=False, init=False)

    def sampling(self, **settings: Any) -> Sampling:
        """Return settings for `sample` under which a completion ends where the reader says, and a stop is heard."""
        return self.reader.sampling(**{"interrupted": self.interrupted} | settings)

    def sample(
        self,
        tasks: dict[int, Task],
        size: int,
        new_tokens: int,
        sampling: Sampling,
        *stream: int | str,
        env_args: Mapping[str, Any] | None = None,
        drawn: Iterator[tuple[int, Completion]] | None = None,
    ) -> Iterator[tuple[int, Group]]:
        """Yield each group with its task's number, as soon as all its completions have their verdicts.

        Draws derive from `stream`, the task's number and the sample's, and from nothing else. A caller that has
        begun the completions in earlier steps passes them in as `drawn`, by their index among all the tasks' samples.
        Every rank calls this at the same point, and all raise if a verifier or an environment failed on one.
        """
        fault, missing, timeouts = None, len(tasks), 0
        outcomes: list[str | None] = []
        failed: list[tuple[int, Group]] = []  # These wait, so that no evaluation stores a broken environment's work.
        try:
            for number, group in self._sample(tasks, size, new_tokens, sampling, stream, env_args, drawn):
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
        faults, stopped, late, shares = zip(*self.ranks.gather(own), strict=True)
        if any(faults):
            raise StepFailed(next(filter(None, faults)))
        if any(late) and not self._told_of_timeouts:
            self._told_of_timeouts = True
            log.warning("%d verdicts took longer than reward.timeout, and count as wrong answers", sum(late))
        if self.episodes and not any(stopped):
            self.episodes.check_working([outcome for share in shares for outcome in share])
            yield from failed

    def env_row(self, number: int) -> int | None:
        """Where an environment makes the problem, tasks may share a text, and only their numbers tell them apart."""
        return number if self.episodes and self.episodes.world.make_env else None

    def _sample(
        self,
        tasks: dict[int, Task],
        size: int,
        new_tokens: int,
        sampling: Sampling,
        stream: Sequence[int | str],
        env_args: Mapping[str, Any] | None,
        drawn: Iterator[tuple[int, Completion]] | None,
    ) -> Iterator[tuple[int, Group]]:
        numbers = list(tasks)
        members: dict[int, dict[int, tuple[Completion, str, Future[Verdict]]]] = defaultdict(dict)
        sampled: deque[int] = deque()
        openings = {number: self.reader.opening(task) for number, task in tasks.items()}

        def graded(number: int) -> tuple[int, Group]:
            by_index = members.pop(number)
            completions, texts, verdicts = zip(*(by_index[index] for index in sorted(by_index)), strict=True)
            problem, limit = tasks[number].problem, min(new_tokens, tasks[number].room or new_tokens)
            return number, Group(problem, [*completions], [*texts], [v.result() for v in verdicts], token_limit=limit)

        if drawn is None:
            requests = group_requests(tasks, size, new_tokens, stream)
            if episodes := self.episodes:
                openers = [(task.problem, group_seed(stream, number)) for number, task in tasks.items()]
                drawn = episodes.generate(self.sampler, requests, sampling, openers, self.reader.turn_text, env_args)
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
