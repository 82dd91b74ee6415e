"""Build a method from the config's `method` section, and check it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from rewards.errors import UserError
from rewards.user_code.loading import resolve
from trainer.methods.protocol import AVERAGES, Method, check_draws, needs_group

if TYPE_CHECKING:
    from trainer.config import Config


def build_method(config: Config, given: Method | None = None) -> Method:
    """Build the method and check it. A method that is `given` as an object is only checked."""
    method = _construct(config) if given is None else given
    required = ["loss", "average", "support_size"] + ([] if hasattr(method, "group_advantages") else ["advantages"])
    if missing := [name for name in required if not hasattr(method, name)]:
        target = config.method["_target_"]
        raise UserError(f"method._target_={target} lacks {', '.join(missing)}; see trainer.methods.protocol.Method")
    for old in ("loss_figures", "reward_figures"):
        if hasattr(method, old):
            new = old.replace("figures", "metrics")
            raise UserError(f"method {type(method).__name__} has {old}(), which is never called; rename it to {new}()")
    if method.average not in AVERAGES:
        raise UserError(f"method.average={method.average} is unknown; use one of {', '.join(AVERAGES)}")
    check_draws(method, config.rollout.top_p, config.rollout.top_k)
    check_groups(method, config)
    return method


def check_groups(method: Method, config: Config) -> None:
    """Refuse groups of one, unless the method has a baseline of its own."""
    for index, size in enumerate([stage.group_size for stage in config.curriculum.stages] or [None]):
        key = f"curriculum.stages.{index}.group_size" if size else "rollout.group_size"
        if (size or config.rollout.group_size) > 1:
            continue
        if needs_group(method):
            raise UserError(
                f"{key}=1 leaves a completion nothing to be compared with; use 2 or more, or a method with a baseline "
                "of its own, such as method=ppo"
            )
        if config.rollout.resample:
            raise UserError(f"rollout.resample replaces groups of equal rewards, as all are with {key}=1; set it to 0")


def method_name(config: Config, given: Method | None = None) -> str:
    """Return a built-in method's name in `method=`, or the `_target_` of a user's method."""
    target = config.method["_target_"]
    kind = method_class(config) if given is None else type(given)
    package, _, module = kind.__module__.rpartition(".")
    return module if package == "trainer.methods" else target


def method_class(config: Config) -> Callable[..., Method]:
    return resolve(config.method["_target_"], "method._target_", classes=True)


def _construct(config: Config) -> Method:
    kind, arguments = method_class(config), dict(config.method)
    target = arguments.pop("_target_")
    try:
        inspect.signature(kind).bind(**arguments)
    except (ValueError, TypeError) as error:
        raise UserError(f"method._target_={target}: {error}; check the method's keys") from error
    return kind(**arguments)
