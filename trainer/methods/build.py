"""Build a method from the config's `method` section, and check it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from rewards.errors import UserError
from rewards.user_code.loading import resolve
from trainer.methods.protocol import AVERAGES, Method, check_draws

if TYPE_CHECKING:
    from trainer.config import Config


def build_method(config: Config, given: Method | None = None) -> Method:
    """Build the method and check it. A method that is `given` as an object is only checked."""
    method = _construct(config) if given is None else given
    if missing := [name for name in ("advantages", "loss", "average", "support_size") if not hasattr(method, name)]:
        target = config.method["_target_"]
        raise UserError(f"method._target_={target} lacks {', '.join(missing)}; see trainer.methods.protocol.Method")
    for old in ("loss_figures", "reward_figures"):
        if hasattr(method, old):
            new = old.replace("figures", "metrics")
            raise UserError(f"method {type(method).__name__} has {old}(), which is never called; rename it to {new}()")
    if method.average not in AVERAGES:
        raise UserError(f"method.average={method.average} is unknown; use one of {', '.join(AVERAGES)}")
    check_draws(method, config.rollout.top_p, config.rollout.top_k)
    return method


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
