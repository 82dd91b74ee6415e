"""Load a method, and wrap a user's own so that its faults name it and stop every rank together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rewards.errors import UserError
from rewards.user_code.blame import blame
from trainer.config import Config
from trainer.errors import StepFailed
from trainer.methods.build import build_method
from trainer.methods.protocol import (
    Method,
    can_skip,
    has_hook,
    loss_metrics,
    needs_group,
    reward_metrics,
    uses_hidden,
    uses_old,
)
from trainer.system.hardware import is_out_of_memory
from trainer.system.user_code import UserCode, load_in_time
from trainer.types import Batch, Scores

T = TypeVar("T")
HOOKS = ("group_advantages", "prepare_rollout", "prepare_update")


def load_method(config: Config, given: Method | None = None) -> Method:
    with blame(f"method._target_={config.method['_target_']} did not load"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)  # A method's own parameters start the same on every rank.
        return load_in_time(config, partial(build_method, config, given))


def guarded(method: Method, code: UserCode) -> Method:
    """Return a built-in method as it is, and a user's method inside a `GuardedMethod`."""
    return method if type(method).__module__.startswith("trainer.methods.") else GuardedMethod(method, code)


class GuardedMethod:
    """The method's results are checked here, where their cause is still known."""

    is_wrapper = True

    def __init__(self, method: Method, code: UserCode) -> None:
        self.method, self.code, self.name = method, code, type(method).__name__
        self.average, self.support_size, self.uses_old = method.average, method.support_size, uses_old(method)
        self.needs_group, self.uses_hidden = needs_group(method), uses_hidden(method)
        for name in HOOKS:
            if has_hook(method, name):
                setattr(self, name, partial(self._hook, name))

    def _hook(self, name: str, *arguments: Any) -> Any:
        call, result = partial(self._blamed, name, partial(getattr(self.method, name), *arguments)), None
        with self.code.same_draws():
            if not name.startswith("prepare_"):
                return self.code.together(call)
            try:  # The ranks exchange values inside `measure`, so a stop must not break this off on one of them.
                result = call()
            except UserError as error:
                self.code.fault = StepFailed(str(error))
        self.code.agree()
        return result

    def advantages(self, rewards: Tensor) -> Tensor:
        def call() -> Tensor:
            advantages = self.method.advantages(rewards)
            self._check(advantages, rewards, f"advantages() must keep the shape {tuple(rewards.shape)}")
            return advantages

        with self.code.same_draws() if self.code.ranks.size > 1 else nullcontext():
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
            if batch.own_advantages is not None and losses.isnan().any() and scores.logp.isfinite().all():
                raise UserError(
                    f"method {self.name}: loss() gave NaN. Its advantages are one for each token, so it must read "
                    "batch.token_advantages and not batch.advantages; GSPO's and QUATRO's losses cannot take them"
                )
            return losses

        losses = self.in_micro_batch("loss", call)
        return scores.logp * 0 if losses is None else losses

    def loss_metrics(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        def call() -> dict[str, Tensor]:
            return {name: values.float() for name, values in loss_metrics(self.method, scores, batch).items()}

        return self.in_micro_batch("loss_metrics", call) or {}

    def in_micro_batch(self, name: str, call: Callable[[], Any]) -> Any:
        """Ranks run unequal numbers of micro-batches, so they can compare their faults only after the last one."""
        result = self.code.alone(partial(self._blamed, name, call))
        if self.code.ranks.size == 1:
            self.code.agree()
        return result

    def hold_back(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Keep every rank from stepping on a gradient that lacks the share of a rank where the method failed."""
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
        raise out_of_memory  # This is no fault of the method's: the update tries again with smaller micro-batches.

    def _check(self, result: object, like: Tensor, rule: str, hint: str = "") -> None:
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UserError(f"method {self.name}: {rule}, not {found}{hint}")
