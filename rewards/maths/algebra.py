"""Decide whether two answers in LaTeX mean the same. Only workers import this.

math-verify's comparison is kept for sets alone: it takes any equation for its right side, and tiny numbers for zero.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy
from math_verify import verify
from sympy.core.relational import Relational
from sympy.functions.elementary.trigonometric import TrigonometricFunction

from rewards.maths.latex import parse
from rewards.maths.units import letters
from rewards.maths.values import ABOUT, TOLERANCE, rounds_to, slack

# Two expressions made of these alone that agree at random points agree everywhere. With |x| or a root they need not.
_ANALYTIC = (sympy.Symbol, sympy.Add, sympy.Mul, sympy.exp, TrigonometricFunction, sympy.factorial, sympy.binomial)
_CONSTANT = re.compile(r"[CcK](?:_\{?\d\}?)?")  # These are the usual names of a constant of integration.
_VARIABLES = ("x", "y", "z", "t", "u", "theta")


def same_answer(answer: str, gold: str) -> bool:
    is_measured, gold = gold.startswith(ABOUT), gold.removeprefix(ABOUT)
    is_real = "i" not in letters(answer + " " + gold)
    ours, theirs = parse(answer, is_real), parse(gold, is_real)
    braced = [text.startswith(r"\{") for text in (answer, gold)]
    if any(braced) and any(isinstance(side, sympy.Tuple) for side in (ours, theirs)):
        return False  # A bare list may stand for a tuple, but a set may not.
    words = _conjunction(answer), _conjunction(gold)
    if set(words) == {"and", "or"} and _are_conditions(ours) and _are_conditions(theirs):
        return False
    rounding = slack(answer, gold)
    if is_measured:
        rounding = max(rounding, TOLERANCE * abs(Fraction(str(theirs.doit()))))
    return _Judge(rounding, words).same(ours, theirs)


def _conjunction(text: str) -> str:
    return next((word for word in ("or", "and") if re.search(rf"\b{word}\b", text)), "")


def _are_conditions(side: Any) -> bool:
    """Say whether this lists relations for which `and` differs from `or`. For the roots x = 1, x = 2 it does not."""
    items = _items(side)
    if len(items) < 2 or not all(map(_links, items)):
        return False
    return not all(isinstance(item, sympy.Eq) and item.free_symbols == items[0].free_symbols for item in items)


@dataclass(frozen=True)
class _Judge:
    slack: Fraction  # Rounding explains a gap of up to this size.
    words: tuple[str, str]  # These join the items of the answer and of the gold: `and`, `or` or nothing.

    def same(self, ours: Any, gold: Any) -> bool:
        ours, gold = self._stated(ours), self._stated(gold)
        both = ours, gold
        if all(isinstance(side, Relational | sympy.And) for side in both):
            return self._same_relations(ours, gold)
        if any(getattr(side, "is_Matrix", False) for side in both):
            ours, gold = ours.doit(), gold.doit()
            shaped = ours.is_Matrix and gold.is_Matrix and ours.shape == gold.shape
            return shaped and self._in_order(list(ours), list(gold))
        if all(isinstance(side, sympy.Expr) for side in both):
            return self._same_value(ours, gold)
        is_set = any(isinstance(side, sympy.Set) and not _is_list(side) or region_of(side) is not None for side in both)
        if is_set or (any(map(_are_conditions, both)) and any(_is_pair_of_numbers(side) for side in both)):
            return self._same_sets(*map(self._as_set, both, self.words))
        items, gold_items = _items(ours), _items(gold)
        if any(isinstance(side, sympy.Tuple) for side in both):
            return self._in_order(items, gold_items)
        if not any(map(_is_list, both)):
            return False
        if len(set(gold_items)) == len(gold_items):  # Repeats count only where the gold has some, such as double roots.
            items = [one for i, one in enumerate(items) if not any(self.same(one, other) for other in items[:i])]
        return self._in_any_order(items, gold_items)

    def _in_order(self, ours: Sequence[Any], gold: Sequence[Any]) -> bool:
        return len(ours) == len(gold) and all(map(self.same, ours, gold))

    def _in_any_order(self, ours: Sequence[Any], gold: Sequence[Any]) -> bool:
        left = list(ours)
        if len(left) != len(gold):
            return False
        for wanted in gold:
            found = next((i for i, one in enumerate(left) if self.same(one, wanted)), None)
            if found is None:
                return False
            del left[found]
        return True

    def _stated(self, side: Any) -> Any:
        """Reduce true working to its result: 2+3=5 becomes 5, and x=2+3=5 becomes x=5."""
        links = _links(side)
        if not links or not all(isinstance(link, sympy.Eq) for link in links):
            return side
        terms = [links[0].lhs]
        for link in links:
            if self.same(terms[-1], link.rhs):
                terms.pop()
            terms.append(link.rhs)
        if len(terms) == 1:
            return terms[0]
        return sympy.Eq(*terms, evaluate=False) if len(terms) == 2 else side

    def _same_relations(self, ours: Any, gold: Any) -> bool:
        regions = region_of(ours), region_of(gold)
        if None not in regions:
            return ours.free_symbols == gold.free_symbols and self._same_sets(*regions)
        if isinstance(ours, sympy.And) or isinstance(gold, sympy.And):
            return self._in_any_order(_links(ours), _links(gold))
        ours, gold = (side.reversed if side.rel_op in (">", ">=") else side for side in (ours, gold))
        if ours.rel_op != gold.rel_op:
            return False
        if self._in_order(ours.args, gold.args):
            return True
        if not all(isinstance(side, sympy.Expr) for side in (*ours.args, *gold.args)):
            return False
        # Two relations are the same if one is a multiple of the other. An inequality's factor must be positive.
        gap, gold_gap = ((side.lhs - side.rhs).doit() for side in (ours, gold))
        symmetric = gold.rel_op in ("==", "!=")
        if symmetric:
            gap, gold_gap = (sympy.numer(sympy.together(side)) for side in (gap, gold_gap))
        if not gap.free_symbols or gap.free_symbols != gold_gap.free_symbols:
            return False
        factor = sympy.simplify(gap / gold_gap)
        return bool(factor.is_number and factor.is_finite and (factor != 0 if symmetric else factor.is_positive))

    def _as_set(self, side: Any, word: str) -> Any:
        if isinstance(side, sympy.Tuple) and len(side) == 2:
            return sympy.Interval.open(*side.doit()) if side[0].doit() < side[1].doit() else None
        if _is_list(side) and None not in (regions := [region_of(item) for item in _items(side)]):
            if len({frozenset(item.free_symbols) for item in _items(side)}) > 1:
                return None
            common = sympy.Intersection(*regions)
            return sympy.Union(*regions) if word == "or" or (not word and common.is_empty) else common
        return side.doit() if isinstance(side, sympy.Set) else region_of(side)

    def _same_sets(self, ours: Any, gold: Any) -> bool:
        if ours is None or gold is None:
            return False
        if ours == gold:
            return True
        if isinstance(ours, sympy.Interval) and isinstance(gold, sympy.Interval):
            same_ends = (ours.left_open, ours.right_open) == (gold.left_open, gold.right_open)
            return same_ends and self._in_order((ours.start, ours.end), (gold.start, gold.end))
        if isinstance(ours, sympy.Union) and isinstance(gold, sympy.Union) and self._in_any_order(ours.args, gold.args):
            return True
        return verify(gold, ours, timeout_seconds=None)

    def _same_value(self, ours: Any, gold: Any) -> bool:
        ours, gold = ours.doit(), gold.doit()
        if ours.has(sympy.nan, sympy.zoo) or gold.has(sympy.nan, sympy.zoo):
            return False
        if ours == gold:
            return True
        gap = _gap(ours, gold)
        if gap.has(sympy.oo, -sympy.oo, sympy.nan):
            return False
        if self.slack and gap.is_number and gold.is_number:
            sizes = (Fraction(str(abs(side.evalf(30)))) for side in (gap, gold))
            if rounds_to(next(sizes), next(sizes), self.slack):
                return True
        vanishes = [_vanishes(gap, seed) for seed in range(2 if gap.free_symbols else 1)]
        if False in vanishes:
            return False
        return all(vanishes) and _is_analytic(gap) or sympy.simplify(gap).is_zero is True


def arbitrary_constants(expression: Any) -> set[Any]:
    """Find the constants of integration in a function of one variable, as in x^2 + C or c_1 e^t + c_2."""
    constants = {symbol for symbol in expression.free_symbols if _CONSTANT.fullmatch(symbol.name)}
    others = [symbol.name for symbol in expression.free_symbols - constants]
    if not constants or len(others) != 1 or others[0] not in _VARIABLES:
        return set()
    # The c of the distance ct is not such a constant.
    is_solution = expression.expand().is_Add or expression.has(sympy.exp)
    return constants if is_solution and not any(expression.diff(one).has(*constants) for one in constants) else set()


def _gap(ours: Any, gold: Any) -> Any:
    """Return what must be zero for the two to be the same. The name of a constant of integration does not count."""
    own, golds = arbitrary_constants(ours), arbitrary_constants(gold)
    if not own or not golds:
        return ours - gold
    is_added = all(side.diff(one) == 1 for side, some in ((ours, own), (gold, golds)) for one in some)
    # A capital C absorbs any constant term. With a small c alone, x^2 + c may be a polynomial.
    if is_added and len(own) == len(golds) == 1 and any(one.name[0] == "C" for one in own | golds):
        variables = (ours.free_symbols | gold.free_symbols) - own - golds
        return (ours - gold).diff(*variables) if len(variables) == 1 else ours - gold
    names = {one.name.lower(): one for one in golds}
    if len(names) < len(golds) or len({one.name.lower() for one in own}) < len(own):  # Both c and C are in use.
        return ours - gold
    return ours.xreplace({one: names.get(one.name.lower(), one) for one in own}) - gold


def _vanishes(gap: Any, seed: int) -> bool | None:
    """Say whether the gap is zero at a random point, or None if unsure. A true zero shrinks as precision grows."""
    draw = random.Random(seed)
    point = {
        symbol: sympy.Rational(draw.randrange(10**9, 3 * 10**9), 10**9 + 7)
        for symbol in sympy.ordered(gap.free_symbols)
    }
    sizes = []
    for digits in (20, 60):
        number = gap.evalf(digits, subs=point or None, maxn=5 * digits)
        parts = number.as_real_imag()
        if not all(part.is_Number and part.is_finite for part in parts):
            return None
        sizes.append(sum(abs(sympy.Float(part, 20)) for part in parts))
    if sizes[1] * 10**20 > sizes[0]:
        return False
    return True if sizes[1] < 1e-50 else None  # Beside huge terms, a real gap can hide below the first error.


def _is_analytic(expression: Any) -> bool:
    if not expression.free_symbols:
        return True
    if isinstance(expression, sympy.Pow):
        return (expression.exp.is_Integer or expression.base.is_number) and all(map(_is_analytic, expression.args))
    return isinstance(expression, _ANALYTIC) and all(map(_is_analytic, expression.args))


def _is_pair_of_numbers(side: Any) -> bool:
    return isinstance(side, sympy.Tuple) and len(side) == 2 and all(end.is_number for end in side)


def _is_list(side: Any) -> bool:
    return isinstance(side, sympy.FiniteSet)


def _items(side: Any) -> list[Any]:
    """List the items of a list or tuple, in the order and with the repeats that were written."""
    return (
        list(getattr(side, "_unsorted_args", side.args)) if _is_list(side) or isinstance(side, sympy.Tuple) else [side]
    )


def _links(side: Any) -> list[Any]:
    """List the relations in a chain such as 1 < x < 2."""
    if isinstance(side, sympy.And):
        return list(getattr(side, "_unsorted_args", side.args))
    return [side] if isinstance(side, Relational) else []


def region_of(side: Any) -> Any:
    """Return the set that bounds such as 1 < x < 2 give. For x^2 < 4, which is yet to be solved, return None."""
    links = _links(side)
    for link in links:
        bound = any(one.is_Symbol and other.is_number for one, other in (link.args, link.args[::-1]))
        if isinstance(link, sympy.Eq) or not bound:
            return None
    if not links or len(side.free_symbols) != 1:
        return None
    return sympy.Intersection(*(type(link)(*(end.doit() for end in link.args)).as_set() for link in links))
