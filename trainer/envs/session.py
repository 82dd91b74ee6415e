"""Answer the model's turns in one episode. Tools answer a turn that calls them, and the environment any other."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from rewards.user_code.blame import blame, describe
from rewards.user_code.calls import accepted_arguments
from rewards.user_code.loading import resolve
from rewards.user_code.secrets import hide_in_reply, hide_values
from trainer.config import RolloutConfig
from trainer.config.text import suggest
from trainer.envs.calls import Syntax
from trainer.envs.protocol import Environment, Step
from trainer.envs.timed import Overdue, within
from trainer.envs.tools import Tools, as_message
from trainer.envs.workers import error_reply
from trainer.system.sentinel import Sentinel
from trainer.types import Episode, Messages, Problem


@dataclass(frozen=True)
class World:
    """A world holds the tools and the environment that `rollout.tools` and `rollout.env` name."""

    tools: Tools | None
    make_env: Callable[..., Environment] | None
    seconds: float
    sentinel: Sentinel
    env_args: Mapping[str, Any] = field(default_factory=dict)

    def with_args(self, env_args: Mapping[str, Any]) -> "World":
        return replace(self, env_args={**self.env_args, **env_args})

    @property
    def may_close(self) -> bool:
        """Whether an environment may have `close`. What a function will make is not known beforehand."""
        return self.make_env is not None and (not inspect.isclass(self.make_env) or hasattr(self.make_env, "close"))


def load_world(config: RolloutConfig, given: Mapping[str, Any]) -> World | None:
    """Load the tools and the environment, or give None if there are none. `given` holds those passed as objects."""
    if not config.tools and not config.env:
        return None
    functions = {path: given.get(path) or resolve(path, "rollout.tools") for path in config.tools}
    make_env = None
    if config.env:
        make_env = given.get(config.env) or resolve(config.env, "rollout.env", classes=True)
        kind = make_env.func if isinstance(make_env, partial) else make_env
        if inspect.isclass(kind) and (missing := [name for name in ("reset", "step") if not hasattr(kind, name)]):
            raise UserError(f"rollout.env={config.env} lacks {' and '.join(missing)}; see trainer.envs.Environment")
        check_arguments(make_env, config.env_args, "rollout.env_args")
    seconds = config.tool_timeout
    return World(Tools(functions) if functions else None, make_env, seconds, Sentinel(seconds), config.env_args)


def check_arguments(make_env: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> None:
    """Refuse an argument that the environment does not take, and a required one that is missing."""
    signature = inspect.signature(make_env)
    taken = accepted_arguments(signature.parameters.values(), arguments)
    for name in sorted(arguments.keys() - taken.keys()):
        hint = suggest(name, signature.parameters) or f"; it takes {', '.join(signature.parameters) or 'none'}"
        raise UserError(f"unknown key {key}.{name}: rollout.env has no such argument{hint}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"rollout.env cannot be made ({error}); set it in {key}, or give it a default") from None


class Session:
    def __init__(self, world: World, syntax: Syntax | None) -> None:
        self.world, self.syntax = world, syntax
        self.env: Environment | None = None
        self.episode = Episode()
        self.broken = False  # This is set when the environment runs out of time, which leaves its state unknown.
        self.moves: list[list[Any]] = []  # Each move holds a turn that the environment got, and its answer.

    def state(self) -> dict[str, Any]:
        return as_json({"episode": vars(self.episode), "moves": self.moves})

    def replay(self, state: dict[str, Any]) -> bool:
        """Repeat a stored episode's moves after `reset`, and say whether the environment answered as it did before.

        An environment's own state cannot be stored. Tools are not called again, as they keep none for an episode.
        """
        stored = Episode(**state["episode"])
        same = self.episode.opening == stored.opening and all(
            self.env is not None and as_json(self._move(self.env, text)) == answers for text, answers in state["moves"]
        )
        same, self.episode = same and self.episode.reward == stored.reward, stored
        return same

    def reset(self, problem: Problem, seed: int) -> str:
        """Begin the episode, and return the text to add to its prompt."""
        make_env, seconds = self.world.make_env, self.world.seconds
        if make_env is None:
            return ""
        columns = {"problem": problem.text, "seed": seed, **problem.columns, "gold": problem.gold}
        if not problem.text:  # The row is only a seed.
            del columns["problem"], columns["gold"]

        def begin() -> Any:
            self.env = make_env(**copy.deepcopy(self.world.env_args))
            return self.env.reset(**accepted_arguments(inspect.signature(self.env.reset).parameters.values(), columns))

        what = f"rollout.env: reset() for problem {problem.id}"
        with blame(f"{what} failed"):
            try:
                opening = within(seconds, begin, partial(self.world.sentinel.watching, what))
            except Overdue:
                raise UserError(f"{what} took longer than rollout.tool_timeout={seconds:g}; raise it") from None
        if not isinstance(opening, str | None):
            raise UserError(f"{what} must return text or None, not {opening!r:.60}")
        if not (problem.text or opening):
            raise UserError(f"{what} gave no text, so the prompt would be empty")
        return hide_values(opening or "")

    def close(self) -> str | None:
        """Call the environment's `close`, if it has one. If that fails, return how."""
        if not callable(close := getattr(self.env, "close", None)):
            return None
        try:
            within(self.world.seconds, close, partial(self.world.sentinel.watching, "rollout.env: close()"))
        except Overdue:
            return f"took longer than rollout.tool_timeout={self.world.seconds:g}"
        except BaseException as error:
            return f"raised {describe(error)}"
        return None

    def step(self, text: str) -> Messages:
        """Return the messages that answer a turn. An empty list ends the episode."""
        tools, episode = self.world.tools, self.episode
        content, calls = self.syntax(text, tools.types) if tools and self.syntax else (text, [])
        readable = calls and not any(call.fault for call in calls)
        episode.messages.append(as_message(content.strip(), calls) if readable else as_message(text, []))
        if not (tools and calls):
            return self._move(self.env, text) if self.env is not None else []
        answers = []
        for call in calls:
            reply, fault = tools.answer(call, self.world.seconds, self.world.sentinel)
            answers.append({"role": "tool", "name": call.name, "content": reply})
            episode.calls += 1
            episode.faults += [fault] if fault else []
        return answers

    def _move(self, env: Environment, text: str) -> Messages:
        answers = self._ask_env(env, text)
        self.moves.append([text, answers])
        return answers

    def _ask_env(self, env: Environment, text: str) -> Messages:
        episode = self.episode
        episode.steps += 1
        watch = partial(self.world.sentinel.watching, f"{type(env).__name__}.step() on the turn {text[-200:]!r}")
        try:
            step = within(self.world.seconds, lambda: env.step(text), watch)
        except Overdue:
            episode.faults.append("timeout")
            episode.failure = f"took longer than rollout.tool_timeout={self.world.seconds:g}"
            self.broken = True
            return []
        except BaseException as error:
            episode.faults.append("error")
            step = Step(error_reply(error))
            episode.failure = f"raised {describe(error)}"
        _check(step)
        if step.reward is not None:
            episode.reward = (episode.reward or 0.0) + float(step.reward)
        if isinstance(step.observation, str):
            return [{"role": "user", "content": hide_in_reply(step.observation)}]
        return [{**message, "content": hide_in_reply(message["content"])} for message in step.observation or []]


def _check(step: object) -> None:
    if not isinstance(step, Step):
        raise UserError(f"rollout.env: step() must return a trainer.envs.Step, not {step!r:.60}")
    if step.reward is not None and not (isinstance(step.reward, Real) and math.isfinite(step.reward)):
        raise UserError(f"rollout.env: a Step's reward must be a finite number or None, not {step.reward!r:.60}")
    seen = step.observation
    if not (isinstance(seen, str | None) or (isinstance(seen, list) and all(map(_is_answer, seen)))):
        raise UserError(
            f"rollout.env: a Step's observation must be text, None, or a list of messages, each with a `content` and "
            f"the `role` user or tool, not {seen!r:.60}"
        )


def _is_answer(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") in ("user", "tool")
        and isinstance(message.get("content"), str)
    )
