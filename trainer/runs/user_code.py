"""Call a user's reward functions and method so that every rank stops or fails together, with the cause."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rewards import RewardMix
from rewards.errors import UserError
from rewards.user_code.blame import blame, place
from trainer.config import Config
from trainer.envs.session import World, load_world
from trainer.errors import Interrupted, StepFailed
from trainer.methods.protocol import Method, can_skip, loss_metrics, reward_metrics, uses_old
from trainer.runs.objects import NO_OBJECTS, Objects
from trainer.runs.stopping import Stopper
from trainer.system.hardware import is_out_of_memory
from trainer.system.ranks import Ranks
from trainer.system.watchdog import Watchdog
from trainer.types import Batch, Scores

log = logging.getLogger(__name__)
T = TypeVar("T")


def load_in_time(config: Config, load: Callable[[], T]) -> T:
    """Import a user's code, unless that hangs until `train.deadline`. Signals still have their usual effect."""
    with Watchdog(Stopper(config.train).interrupted) as watchdog:
        try:
            return watchdog.call(load)
        except KeyboardInterrupt as error:
            if not watchdog.broke_off:
                raise
            raise UserError(f"your code was still loading at train.deadline{place(error)}") from None


def load_method(config: Config, build: Callable[[Config], Method]) -> Method:
    with blame(f"method._target_={config.method['_target_']} did not load"):
        return load_in_time(config, partial(build, config))


def load_rewards(config: Config, given: Mapping[str, Callable[..., Any]] | None = None) -> RewardMix:
    reward = config.reward
    return load_in_time(config, partial(RewardMix, reward.functions, reward.weights, reward.clamp, given))


def load_tools_and_env(config: Config, given: Mapping[str, Any], objects: Objects = NO_OBJECTS) -> World | None:
    """Supervised tuning that samples nothing still shows the tools in its prompts."""
    samples = config.command != "sft" or config.sft.evaluate
    rollout = config.rollout if samples else replace(config.rollout, env=None)
    world = load_in_time(config, partial(load_world, rollout, given))
    if world and world.tools and samples:
        paths = [path.rpartition(".") for path in config.reward.functions]
        rewards = [getattr(sys.modules.get(module), name, None) for module, _, name in paths]
        world.tools.start_workers([world.make_env, *rewards, *objects.rewards.values(), objects.on_step], world.seconds)
    return world


class UserCode:
    def __init__(
        self, ranks: Ranks, watchdog: Watchdog | None = None, abandon: Callable[[bool], object] | None = None
    ) -> None:
        """`abandon(together)` saves and ends the process, when the code hangs and cannot be broken off."""
        self.ranks, self.watchdog, self.abandon = ranks, watchdog or Watchdog(), abandon
        self.fault: Exception | None = None  # on this rank, until the others have heard of it

    def together(self, action: Callable[[], T]) -> T:
        """Every rank calls this at the same point, and all raise if one's `action` failed or was broken off."""
        result = self.alone(action, together=True)
        self.agree()
        return result

    def alone(self, action: Callable[[], Any], together: bool = False) -> Any:
        """None after a fault, which waits for `agree`: till then this rank must keep step with the others."""
        if self.fault:
            return None
        try:
            result = self.watchdog.call(action, partial(self._give_up, together) if self.abandon else None)
        except UserError as error:
            self.fault = StepFailed(str(error))
            self.fault.__cause__ = error.__cause__
        except KeyboardInterrupt as error:
            if self.watchdog.broke_off:
                log.warning("Broke off %s, which was still running", _culprit(error))
            elif self.watchdog.active and not self.watchdog.due():
                self.fault = StepFailed(f"{_culprit(error)} raised KeyboardInterrupt")
            else:
                raise
        if self.watchdog.broke_off:  # code that caught this may have gone on to any result, or any error
            self.fault = Interrupted()
        return None if self.fault else result

    def callback(self, function: Callable[[Any], object], argument: Any) -> Exception | None:
        """Call a user's function on rank 0. If it raises, every rank gets an error, and rank 0 the very one."""

        def call() -> Exception | None:
            try:
                if self.ranks.main:
                    function(argument)
            except Exception as error:
                return error
            return None

        error = self.together(call)
        if self.ranks.any(error is not None):
            return error or StepFailed("on_step failed on rank 0")
        return None

    def agree(self) -> None:
        """Raise on every rank if a user's code has failed on any."""
        own, self.fault = self.fault, None
        if faults := [fault for fault in self.ranks.gather(own) if fault]:
            failures = [fault for fault in faults if not isinstance(fault, Interrupted)]
            raise (failures or faults)[0]  # a failure says more than a stop

    def _give_up(self, together: bool) -> None:
        assert self.abandon
        log.warning("A reward function or the method hangs, and cannot be broken off; leaving without it")
        if self.ranks.device.type == "cuda":
            torch.cuda.set_device(self.ranks.device.index or 0)  # each thread has its own
        if together:
            self.ranks.gather(Interrupted())  # the others wait in `agree`
        self.abandon(together or self.ranks.size == 1)


class GuardedMethod:
    """A user's method, whose faults name it. Its results are checked here, where the cause is still known."""

    def __init__(self, method: Method, code: UserCode) -> None:
        self.method, self.code, self.name = method, code, type(method).__name__
        self.average, self.support_size, self.uses_old = method.average, method.support_size, uses_old(method)

    def advantages(self, rewards: Tensor) -> Tensor:
        def call() -> Tensor:
            advantages = self.method.advantages(rewards)
            self._check(advantages, rewards, f"advantages() must keep the shape {tuple(rewards.shape)}")
            return advantages

        return self.code.together(partial(self._blamed, "advantages", call))

    def reward_metrics(self, rewards: Tensor) -> dict[str, float]:
        def call() -> dict[str, Any]:
            metrics = reward_metrics(self.method, rewards)
            return {name: value if value is None else float(value) for name, value in metrics.items()}

        return self.code.together(partial(self._blamed, "reward_metrics", call))

    def can_skip(self, on_policy: bool) -> bool:
        return self.code.together(partial(self._blamed, "can_skip", lambda: bool(can_skip(self.method, on_policy))))

    def loss(self, scores: Scores, batch: Batch) -> Tensor:
        def call() -> Tensor:
            losses = self.method.loss(scores, batch)
            rule = f"loss() must give one value a token, {tuple(scores.logp.shape)}"
            self._check(losses, scores.logp, rule, "; batch.spread() turns completion values into token values")
            if scores.logp.requires_grad and not losses.requires_grad and batch.ref_logp is None:
                raise UserError(f"method {self.name}: loss() has no gradient; compute it from scores.logp, undetached")
            return losses

        losses = self.in_pass("loss", call)
        return scores.logp * 0 if losses is None else losses

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        def call() -> dict[str, Tensor]:
            return {name: values.float() for name, values in loss_metrics(self.method, scores, batch).items()}

        return self.in_pass("loss_metrics", call) or {}

    def in_pass(self, name: str, call: Callable[[], Any]) -> Any:
        """Ranks run unequal numbers of passes, so they can compare faults only after the last."""
        result = self.code.alone(partial(self._blamed, name, call))
        if self.code.ranks.size == 1:
            self.code.agree()
        return result

    def hold_back(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """No rank may step on a gradient that lacks the passes of one that failed."""
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda *_: self.code.agree())

    def _blamed(self, name: str, call: Callable[[], T]) -> T:
        with blame(f"method {self.name}: {name}() failed"):
            try:
                return call()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                out_of_memory = error
        raise out_of_memory  # the update answers it with smaller passes

    def _check(self, result: object, like: Tensor, rule: str, hint: str = "") -> None:
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UserError(f"method {self.name}: {rule}, not {found}{hint}")


def guarded(method: Method, code: UserCode) -> Method:
    return method if type(method).__module__.startswith("trainer.methods.") else GuardedMethod(method, code)


def _culprit(error: BaseException) -> str:
    return getattr(error, "__notes__", ["a reward function or the method"])[0] + place(error)
