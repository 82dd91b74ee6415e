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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Any

from rewards.errors import UserError
from trainer.collect.drafts import Draft
from trainer.data.turns import TurnWriter
from trainer.envs.calls import Syntax
from trainer.envs.session import Session, World
from trainer.envs.tools import as_message
from trainer.errors import StepFailed
from trainer.sampler import Request, Sampler, Sampling
from trainer.types import Completion, Episode, Messages, Problem

log = logging.getLogger(__name__)

# Sampling waits this many seconds in all for answers. Until then its batches, and so their rounding, are the same on
# every run. Afterwards an episode rejoins the batch whenever its answer arrives.
PATIENCE = 1.0
PROMPT_ANSWER = 0.01  # This much of each wait does not count, so that quick tools never use up the patience.
LOOK_EVERY = 0.1  # While there is nothing to sample, look for a signal once in this many seconds.
MOST_FAILED = 32  # After this many failed episodes in a row, an environment that once worked counts as broken.
LONGEST_TOKEN = 256  # No token has more characters, so an answer far too long to fit need not be tokenized.
NOT_REPEATED = (
    "rollout.env answered the stored moves of an episode in another way than before the resume, so such groups begin "
    "again. For an exact resume, let reset() and step() depend only on their arguments, the `seed` among them"
)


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

    def __post_init__(self) -> None:
        self.workers = threading.Semaphore(self.limits.workers)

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
        play = self.play(read, env_args)
        try:
            indices = {one: index for index, one in enumerate(play.begin(requests, openers, sampling))}
            yield from ((indices[one], one.whole) for one in play.run(sampler, list(indices), sampling))
        finally:
            play.end()
        if play.wait_for_closing(sampling):
            self.plays.discard(play)

    def play(self, read: Callable[[list[int]], str], env_args: Mapping[str, Any] | None = None) -> Play:
        self.plays.add(play := Play(self, self.world.with_args(env_args or {}), read))
        return play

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
class Live(Draft):
    """An episode in the making. Under `rollout.max_lag` it lasts for several steps."""

    session: Session = field(kw_only=True)
    reply: str | None = None  # This is the model's last turn, for as long as it has no answer.
    answer: Future[Messages] | None = None  # This is the call that works that answer out, once it has begun.
    before_reply: dict[str, Any] | None = None  # The session had this state, which the answer's thread now changes.
    pause_after: int | None = None  # After this many turns, the episode's next answer is left for a later step.

    def __post_init__(self) -> None:
        self.whole = Completion(self.request.prompt, [], trained=[])

    @property
    def paused(self) -> bool:
        return self.pause_after is not None and self.session.episode.turns >= self.pause_after

    @property
    def wants_tokens(self) -> bool:
        return self.reply is None and super().wants_tokens and not self.paused

    @property
    def behind(self) -> bool:
        return self.wants_tokens or (self.reply is not None and not self.paused)

    def state(self) -> dict[str, Any]:
        return super().state() | {"reply": self.reply, "session": self.before_reply or self.session.state()}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.reply, self.whole.episode = state["reply"], self.session.episode


class Play:
    """This plays episodes, and closes their environments. Only their sessions run in other threads."""

    def __init__(self, episodes: Episodes, world: World, read: Callable[[list[int]], str]) -> None:
        self.episodes, self.world, self.read = episodes, world, read
        self.unclosed: dict[Session, Future[Any]] = {}  # This has the latest call of each session.
        self.closing: list[Future[None]] = []
        self.asked: dict[Future[Messages], int] = {}  # The sampler waits for these, which have their episode's index.
        self.ended: deque[Live] = deque()
        self.patience, self.over = PATIENCE, False

    def begin(
        self,
        requests: Sequence[Request],
        openers: Sequence[tuple[Problem, int]],
        sampling: Sampling,
        stored: Sequence[list[dict[str, Any]] | None] = (),
    ) -> list[Live]:
        """Begin an episode for each request, or none after a stop. `stored` may hold a checkpoint of each group."""
        size = len(requests) // max(len(openers), 1)
        groups = [requests[place * size : (place + 1) * size] for place in range(len(openers))]
        live: list[Live] = []
        with _failing_the_step():
            begun = [self._open(*parts) for parts in zip_longest(groups, openers, stored)]
            for group, opener, states, opening in zip_longest(groups, openers, stored, begun):
                while (arrived := _arrive(opening.values(), sampling)) and not _repeated(opening):
                    self.episodes.warn_once("replay", NOT_REPEATED)
                    for one in opening:
                        self._close(one.session)
                    opening, states = self._open(group, opener, None), None
                if not arrived:
                    return []
                self._set_prompts(list(opening), opener[0])
                for one, state in zip(opening, states or (), strict=False):
                    one.load(state)
                live += opening
        return live

    def run(self, sampler: Sampler, live: Sequence[Live], sampling: Sampling) -> Iterator[Live]:
        """Play the episodes until each has ended or paused, and yield those that end."""
        with _failing_the_step():
            # Answers that an earlier step left to arrive are taken first, so that their order is always the same.
            left = [one for one in live if one.reply is not None and not one.paused]
            if not _arrive([one.answer or self._answer(one) for one in left], sampling):
                return
            for one in left:
                self._take_answer(one)
            yield from self._finished()

            going, self.patience = [one for one in live if one.wants_tokens], PATIENCE
            more = partial(self._answered, going, sampling)
            for index, piece in sampler.generate([one.request for one in going], replace(sampling, more=more)):
                if (one := going[index]).add_drawn(piece) and self._end_turn(one):
                    if not one.paused:
                        self.asked[self._answer(one)] = index
                    elif len(live) <= self.episodes.limits.workers:  # Otherwise it could hold up an awaited answer.
                        self._answer(one)
                yield from self._finished()
            yield from self._finished()
        if self.wait_for_closing(sampling) and not sampling.interrupted():
            for one in live:  # These answers are worked out during the update.
                if one.reply is not None and one.answer is None:
                    self._answer(one)

    def end(self) -> None:
        """Drop the calls that have not begun, and start to close the environments that are still open."""
        self.over = True
        for session in list(self.unclosed):
            self._close(session)

    def wait_for_closing(self, sampling: Sampling) -> bool:
        """The next round may need what the environments hold. A stop does not wait here, so that it saves first."""
        if closed := _arrive(self.closing, sampling):
            self.closing = []
        return closed

    def _open(
        self, requests: Sequence[Request], opener: tuple[Problem, int], states: list[dict[str, Any]] | None
    ) -> dict[Live, Future[bool]]:
        """Reset a group's environments, and repeat its stored moves. Each future says whether that went as before."""

        def reset(session: Session, state: dict[str, Any] | None) -> bool:
            session.episode.opening = session.reset(*opener)
            return state is None or session.replay(state["session"])

        opening: dict[Live, Future[bool]] = {}
        for request, state in zip_longest(requests, states or ()):
            one = Live(request, session=Session(self.world, self.episodes.syntax))
            if self.world.make_env and not (state and state["done"]):
                opening[one] = self._ask(one.session, reset, state)
            else:
                one.session.episode = Episode(**state["session"]["episode"]) if state else Episode()
                opening[one] = Future()
                opening[one].set_result(True)
        return opening

    def _set_prompts(self, group: list[Live], problem: Problem) -> None:
        text, *others = {one.session.episode.opening for one in group}
        if others:
            raise UserError(
                f"rollout.env: reset() gave the episodes of problem {problem.id} different texts, so they cannot "
                "be compared; draw from its `seed` argument, as in random.Random(seed)"
            )
        prompt = self._prompt(problem, text, group[0].request) if text else group[0].request.prompt
        for one in group:
            one.request, one.whole.prompt = replace(one.request, prompt=prompt), prompt

    def _end_turn(self, one: Live) -> bool:
        """Record the turn that the sampler has just ended, and say whether it needs an answer."""
        episode = one.session.episode
        episode.turns, episode.last_turn = episode.turns + 1, len(one.whole.ids) - one.request.begun
        text = self.read(one.whole.ids[episode.last_turn :])
        if one.whole.truncated:  # A tool call that was cut off is not made.
            episode.messages.append(as_message(text, []))
            self.ended.append(one)
            return False
        one.reply = text
        return True

    def _answer(self, one: Live) -> Future[Messages]:
        one.before_reply = one.session.state() if one.paused else None
        one.answer = self._ask(one.session, Session.step, one.reply)
        return one.answer

    def _take_answer(self, one: Live) -> None:
        assert one.answer
        answers = one.answer.result()
        one.reply = one.answer = one.before_reply = None
        if not self._extend(one, answers):
            one.done = True
            self.ended.append(one)

    def _finished(self) -> Iterator[Live]:
        while self.ended:
            one = self.ended.popleft()
            one.done, one.whole.episode = True, one.session.episode
            self._close(one.session)
            yield one

    def _answered(self, going: list[Live], sampling: Sampling, idle: bool) -> list[tuple[int, Request]]:
        """Return the episodes that can go on. If the sampler is `idle`, wait for one, unless all have ended."""
        started, ready = time.monotonic(), []
        if self.asked and self.patience > 0:
            wait(self.asked, self.patience)
            self.patience -= max(time.monotonic() - started - PROMPT_ANSWER, 0)
        while True:
            for answer in [answer for answer in self.asked if answer.done()]:
                self._take_answer(one := going[index := self.asked.pop(answer)])
                if one.wants_tokens:
                    ready.append((index, one.request))
            if ready or not idle or not self.asked or sampling.interrupted():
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
        one.whole.truncated = bool(answers) or session.broken
        session.episode.out_of_turns = bool(answers) and session.episode.turns == episodes.limits.turns
        if not answers or session.episode.out_of_turns:
            return False
        room = request.max_new_tokens - len(request.start)
        if sum(len(answer["content"]) for answer in answers) > room * LONGEST_TOKEN:
            return False
        if len(gap := episodes.writer.after(request.start[-1], answers)) >= room:
            return False
        session.episode.messages += answers
        one.add_answer(gap)
        one.whole.truncated = False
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
            with self.episodes.workers:
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="episode", daemon=True).start()
        return future


def _repeated(opening: dict[Live, Future[bool]]) -> bool:
    return all(reset.result() for reset in opening.values())


def _arrive(futures: Collection[Future[Any]], sampling: Sampling) -> bool:
    """Wait for all the futures, and return false if a stop comes first."""
    while wait(futures, LOOK_EVERY).not_done:
        if sampling.interrupted():
            return False
    return True


@contextmanager
def _failing_the_step() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise StepFailed(str(error)) from error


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
