"""Check a method's arguments. The config leaves `method` untyped, so types are checked here too."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from rewards.errors import UserError


def check_number(key: str, value: Any, wanted: str, allowed: Callable[[float], bool]) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value) or not allowed(float(value)):
        raise UserError(f"method.{key} must be a finite number {wanted}, not {value!r}")


def check_count(key: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UserError(f"method.{key} must be a whole number of {least} or more, not {value!r}")


def check_flag(key: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise UserError(f"method.{key} must be true or false, not {value!r}")


def check_choice(key: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"method.{key} must be one of {', '.join(choices)}, not {value!r}")


def check_clip(low: Any, high: Any) -> None:
    check_number("clip_low", low, "from 0 to 1 (the ratio is clipped at 1 - clip_low)", lambda x: 0 <= x <= 1)
    check_number("clip_high", high, "of 0 or more (the ratio is clipped at 1 + clip_high)", lambda x: x >= 0)
