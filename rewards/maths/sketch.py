"""Sum up an expression in one number, so that Maj@k needs algebra only for answers whose numbers are close.

Two expressions that the grader takes for the same have the same sketch, within `MARGIN`. The reverse does not hold.
"""

import math
import zlib
from collections.abc import Iterable
from typing import Any

MARGIN = 3e-5  # This is wider than the rounding that the grader forgives in a list of 20 decimals.


def sketch(latex: str) -> float | None:
    """Return the sketch, or None if the expression has none. Text that does not parse raises. Workers call this."""
    from rewards.maths.latex import parse
    from rewards.maths.units import letters

    side = parse(latex, "i" not in letters(latex))
    try:
        return of_values(_values(side))
    except Exception:  # SymPy raises many kinds of error on what has no value.
        return None


def of_values(values: Iterable[complex]) -> float | None:
    """Sum up several values. Their order and repeats do not count, just as in a list of answers."""
    scaled = sorted(math.asinh(value.real) + 0.618 * math.asinh(value.imag) for value in values)
    total = sum(one for one, before in zip(scaled, [-math.inf, *scaled], strict=False) if one - before > MARGIN)
    return float(total) if math.isfinite(total) else None


def value_of(name: str) -> float:
    """Return the fixed number between 1 and 2 that stands for a variable."""
    return 1 + math.sqrt(ord(name) if len(name) == 1 else zlib.crc32(name.encode())) * 7 % 1


def _values(side: Any, is_item: bool = False) -> list[complex]:
    """List the finite entries of a list or matrix, the ends of intervals, or what a relation keeps when scaled."""
    import sympy

    from rewards.maths.algebra import arbitrary_constants, region_of

    if isinstance(side, sympy.logic.boolalg.Boolean) and not side.is_Symbol:
        if is_item:
            raise ValueError("relations in a list may be joined in several ways")
        return _values(region) if (region := region_of(side)) is not None else [_of_relation(side)]
    side = side.doit()
    if isinstance(side, sympy.Interval):
        return _values(sympy.Tuple(side.start, side.end))
    if isinstance(side, sympy.Union):
        side = sympy.Union(*side.args)  # This joins the parts that overlap.
        parts = side.args if isinstance(side, sympy.Union) else [side]
    elif isinstance(side, sympy.Tuple | sympy.FiniteSet | sympy.MatrixBase):
        parts = list(side)
    elif side in (sympy.oo, -sympy.oo):
        return []
    elif constants := arbitrary_constants(side):  # The constants' names and any constant term do not count.
        side = side.xreplace({one: sympy.Float(value_of(one.name.lower())) for one in constants})
        return [_at(side, 1) - _at(side, 2)]
    else:
        return [_at(side, 1)]
    return [value for part in parts for value in _values(part, is_item=True)]


def _of_relation(relation: Any) -> complex:
    gap = (relation.lhs - relation.rhs).doit().expand()
    if not gap.free_symbols or not gap.is_polynomial():
        raise ValueError("perhaps working, which stands for its result")
    if len(gap.free_symbols) == 1 and (line := gap.as_poly(*gap.free_symbols)).degree() == 1:
        return complex(-line.nth(0) / line.nth(1))  # 2x < 4 has the same end as the interval that it gives.
    return _at(gap, 1) / _at(gap, 2)


def _at(expression: Any, power: int) -> complex:
    return complex(expression.evalf(20, subs={one: value_of(one.name) ** power for one in expression.free_symbols}))
