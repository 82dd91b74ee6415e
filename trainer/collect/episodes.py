"""Sample episodes, which are completions of several turns.

An episode is one sequence of ids. The model's turn is drawn, the tokens of the tool's or environment's answer are
added, and the episode rejoins the sampler's batch. Answers are worked out in threads while the others go on.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rewards.errors import UserError
from trainer.data.turns import TurnWriter
from trainer.envs.calls import Syntax
from trainer.envs.session import Session, World
from trainer.envs.tools import as_message
from trainer.errors import StepFailed
from trainer.sampler import Request, Sampler, Sampling
from trainer.types import Completion, Messages, Problem

log = logging.getLogger(__name__)

# Sampling waits this many seconds in all for answers. Until then its batches, and so their rounding, are the same on
# every run. Afterwards an episode rejoins the batch whenever its answer arrives.
PATIENCE = 1.0
PROMPT_ANSWER = 0.01  # This much of each wait does not count, so that quick tools never use up the patience.
LOOK_EVERY = 0.1  # While there is nothing to sample, look for a signal once in this many seconds.
MOST_FAILED = 32  # After this many failed episodes in a row, an environment that once worked counts as broken.
LONGEST_TOKEN = 256  # No token has more characters, so an answer far too long to fit need not be tokenized.


@dataclass(frozen=True)
class Limits:
    turns: int
    workers: int
    prompt_tokens: int
    positions: int | None


@dataclass(eq=False)
class Episodes:
    world: World
    writer: TurnWriter
    syntax: Syntax | None
    limits: Limits
    rewarded: bool = True  # This is false if no reward function is known to read the environment's rewards.
    said: set[str] = field(default_factory=set)
    failed_in_a_row: int | None = None  # This stays None until the environment has worked once.
    plays: set[Play] = field(default_factory=set)  # These may still have an environment to close.

    def generate(
        self,
        sampler: Sampler,
        requests: Sequence[Request],
        sampling: Sampling,
        openers: Sequence[tuple[Problem, int]],
        read: Callable[[list[int]], str],
        env_args: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[int, Completion]]:
        """Yield whole episodes, as a sampler yields completions. `openers` has each group's problem and seed."""
        self.plays.add(play := Play(self, self.world.with_args(env_args or {}), sampling, read))
        try:
            yield from play.run(sampler, play.begin(requests, openers))
        except UserError as error:
            raise StepFailed(str(error)) from error
        finally:
            play.end()
        # The next round may need what these environments hold. A stop does not wait here, so that it saves first.
        while wait(play.closing, LOOK_EVERY).not_done:
            if sampling.interrupted():
                return
        self.plays.discard(play)

    def close(self) -> None:
        """Wait until every environment is closed, including those that a stop or a failure left in mid-episode."""
        while self.plays:
            (play := self.plays.pop()).end()
            wait(play.closing)

    def check_working(self, outcomes: Sequence[str | None]) -> None:
        """Stop if the environment failed in a whole round. `outcomes` has the failure of each episode that reached it.

        Once it has worked, a few failures may be chance, and a resumed run would only meet them again.
        """
        if not all(outcomes):
            self.failed_in_a_row = 0
        elif self.failed_in_a_row is not None and self.failed_in_a_row + len(outcomes) < MOST_FAILED:
            self.failed_in_a_row += len(outcomes)
        elif outcomes:
            raise StepFailed(
                f"rollout.env failed in every one of the last {len(outcomes)} episodes: step() {outcomes[0]}. "
                "Fix it; to answer a bad move, return a Step with a low reward"
            )

    def first_turns(self) -> Episodes:
        return replace(self, limits=replace(self.limits, turns=1))

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            log.warning("%s", message)


@dataclass(eq=False)
class Live:
    """An episode in the making."""

    index: int
    session: Session
    request: Request  # This asks the sampler for the next turn.
    turns: list[Completion] = field(default_factory=list)
    gaps: list[list[int]] = field(default_factory=list)  # These are the ids of the answers between the turns.
    truncated: bool = False

    def completion(self) -> Completion:
        pairs = list(zip(self.turns, [*self.gaps, []], strict=True))

        def joined(name: str, blank: float) -> Tensor | None:
            if getattr(self.turns[0], name) is None:
                return None
            parts = [(getattr(turn, name), len(gap)) for turn, gap in pairs]
            return torch.cat([piece for own, n in parts for piece in (own, own.new_full((n, *own.shape[1:]), blank))])

        entropies, episode = [turn.sampler_entropy for turn in self.turns], self.session.episode
        episode.turns, episode.last_turn = len(self.turns), len(self.request.start)
        return Completion(
            self.request.prompt,
            [*self.request.start, *self.turns[-1].ids],
            self.truncated,
            joined("sampler_logp", math.nan),
            None if None in entropies else sum(filter(None, entropies)),
            joined("support_ids", 0),
            joined("support_logp", math.nan),
            trained=[flag for turn, gap in pairs for flag in [True] * len(turn.ids) + [False] * len(gap)],
            episode=episode,
            token_entropies=joined("token_entropies", math.nan),
        )


class Play:
    """This plays the episodes of one call of `generate`. Only their sessions run in other threads."""

    def __init__(self, episodes: Episodes, world: World, sampling: Sampling, read: Callable[[list[int]], str]) -> None:
        self.episodes, self.world, self.sampling, self.read = episodes, world, sampling, read
        self.unclosed: dict[Session, Future[Any]] = {}  # This has the latest call of each session.
        self.closing: list[Future[None]] = []
        self.workers = threading.Semaphore(episodes.limits.workers)
        self.asked: dict[Future[Messages], Live] = {}  # These are kept in the order in which they were asked.
        self.ended: deque[Live] = deque()
        self.patience, self.over = PATIENCE, False

    def begin(self, requests: Sequence[Request], openers: Sequence[tuple[Problem, int]]) -> dict[int, Live]:
        live = {i: Live(i, Session(self.world, self.episodes.syntax), request) for i, request in enumerate(requests)}
        if self.world.make_env is None:
            return live
        openers = [opener for opener in openers for _ in range(len(requests) // len(openers))]
        resets = [self._ask(one.session, Session.reset, *openers[index]) for index, one in live.items()]
        groups: dict[tuple[str, int], tuple[str, tuple[int, ...]]] = {}
        for one, reset, (problem, seed) in zip(live.values(), resets, openers, strict=True):
            while not wait([reset], LOOK_EVERY).done:
                if self.sampling.interrupted():
                    return {}
            text = one.session.episode.opening = reset.result()
            if (group := (problem.id, seed)) not in groups:
                groups[group] = text, self._prompt(problem, text, one.request) if text else one.request.prompt
            if groups[group][0] != text:
                raise UserError(
                    f"rollout.env: reset() gave the episodes of problem {problem.id} different texts, so they cannot "
                    "be compared; draw from its `seed` argument, as in random.Random(seed)"
                )
            one.request = replace(one.request, prompt=groups[group][1])
        return live

    def run(self, sampler: Sampler, live: dict[int, Live]) -> Iterator[tuple[int, Completion]]:
        requests = [one.request for one in live.values()]
        for index, turn in sampler.generate(requests, replace(self.sampling, more=self._answered)):
            one, text = live[index], self.read(turn.ids)
            one.turns.append(turn)
            if turn.truncated:  # A tool call that was cut off is not made.
                one.session.episode.messages.append(as_message(text, []))
                one.truncated = True
                self.ended.append(one)
            else:
                self.asked[self._ask(one.session, Session.step, text)] = one
            yield from self._finished(live)
        yield from self._finished(live)

    def end(self) -> None:
        """Drop the calls that have not begun, and start to close the environments that are still open."""
        self.over = True
        for session in list(self.unclosed):
            self._close(session)

    def _finished(self, live: dict[int, Live]) -> Iterator[tuple[int, Completion]]:
        while self.ended:
            one = live.pop(self.ended.popleft().index)
            self._close(one.session)
            yield one.index, one.completion()

    def _answered(self, idle: bool) -> list[tuple[int, Request]]:
        """Return the episodes that can go on. If the sampler is `idle`, wait for one, unless all have ended."""
        started, ready = time.monotonic(), []
        if self.asked and self.patience > 0:
            wait(self.asked, self.patience)
            self.patience -= max(time.monotonic() - started - PROMPT_ANSWER, 0)
        while True:
            for answer in [answer for answer in self.asked if answer.done()]:
                one = self.asked.pop(answer)
                if self._extend(one, answer.result()):
                    ready.append((one.index, one.request))
                else:
                    self.ended.append(one)
            if ready or not idle or not self.asked or self.sampling.interrupted():
                return ready
            wait(self.asked, LOOK_EVERY, FIRST_COMPLETED)

    def _extend(self, one: Live, answers: Messages) -> bool:
        """Add the answers' tokens, if a turn can follow them. They are never cut."""
        episodes, session, request = self.episodes, one.session, one.request
        if failure := session.episode.failure:
            episodes.warn_once(
                "failed", f"rollout.env: step() {failure}. Such episodes get their group's lowest reward"
            )
        if "timeout" in session.episode.faults:
            episodes.warn_once("timeout", f"A call took longer than rollout.tool_timeout={episodes.world.seconds:g}")
        if session.episode.reward and not episodes.rewarded:
            episodes.warn_once("reward", "rollout.env gives rewards, but reward.functions lacks rewards.environment")
        one.truncated = bool(answers) or session.broken
        session.episode.out_of_turns = bool(answers) and len(one.turns) == episodes.limits.turns
        if not answers or session.episode.out_of_turns:
            return False
        ids = (*request.start, *one.turns[-1].ids)
        room = request.max_new_tokens - len(ids)
        if sum(len(answer["content"]) for answer in answers) > room * LONGEST_TOKEN:
            return False
        if len(gap := episodes.writer.after(ids[-1], answers)) >= room:
            return False
        session.episode.messages += answers
        one.gaps.append(gap)
        one.request, one.truncated = replace(request, start=(*ids, *gap)), False
        return True

    def _prompt(self, problem: Problem, text: str, request: Request) -> tuple[int, ...]:
        limits = self.episodes.limits
        prompt = self.episodes.writer.prompter.encode(problem.with_text(text))
        if len(prompt) > (limit := min(limits.prompt_tokens, (limits.positions or math.inf) - request.max_new_tokens)):
            raise UserError(
                f"rollout.env: reset() makes the prompt of problem {problem.id} {len(prompt)} tokens long, and there "
                f"is room for {limit}; raise prompt.max_tokens, or lower max_new_tokens"
            )
        return prompt

    def _ask(self, session: Session, call: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future = self._start(lambda: None if self.over else call(session, *arguments))
        if self.world.may_close:
            self.unclosed[session] = future
        return future

    def _close(self, session: Session) -> None:
        """Close the session's environment once its latest call has returned or run out of time."""

        def close() -> None:
            if failure := session.close():
                self.episodes.warn_once("close", f"rollout.env: close() {failure}. The episode still counts")

        if latest := self.unclosed.pop(session, None):
            self.closing.append(self._start(close, after=[latest]))

    def _start(self, work: Callable[[], Any], after: Sequence[Future[Any]] = ()) -> Future[Any]:
        """Start the work in a daemon thread. An executor's thread would keep a stopped run alive until it ended."""
        future: Future[Any] = Future()

        def run() -> None:
            wait(after)
            with self.workers:
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="episode", daemon=True).start()
        return future


def episode_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    """Return means over the episodes, and counts of their faults. Completions of one turn have no such metrics."""
    episodes = [completion.episode for completion in completions if completion.episode]
    if not episodes:
        return {}
    faults = [fault for episode in episodes for fault in episode.faults]
    return {
        "env/turns": fmean(episode.turns for episode in episodes),
        "env/tokens": fmean(len(completion.ids) - completion.trained_tokens for completion in completions),
        "env/out_of_turns": fmean(episode.out_of_turns for episode in episodes),
        "env/tool_calls": fmean(episode.calls for episode in episodes),
        "env/malformed": faults.count("malformed"),
        "env/errors": faults.count("error"),
        "env/timeouts": faults.count("timeout"),
        "env/failed": fmean(bool(episode.failure) for episode in episodes),
    }


def episode_fields(completion: Completion) -> dict[str, Any]:
    """Return the fields that an episode adds to a saved sample."""
    if not (episode := completion.episode):
        return {}
    opening = [{"role": "user", "content": episode.opening}] if episode.opening else []
    counts = {"turns": episode.turns, "tool_calls": episode.calls, "faults": episode.faults}
    counts |= {"failure": episode.failure} if episode.failure else {}
    return {"transcript": opening + episode.messages, **counts}
