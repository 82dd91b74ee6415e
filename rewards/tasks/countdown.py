"""Countdown's verifier: reach a target with given numbers and + - * /. The answer is parsed, and never evaluated."""

import re
from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from operator import add, mul, sub, truediv
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import extract_answer

MAX_CHARS = 400  # This also bounds how deep the parser recurses.
_SPELLINGS = {r"\\times|\\cdot|[×·x]": "*", r"\\div|÷": "/", "[−–]": "-", r"\\left|\\right|\\[,;! ()]|[$`]": " "}
_TOKEN = re.compile(r"[0-9]+|\\[dt]?frac|\S")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_NUMBER = r"[0-9]+(?:\.0*)?"
_OPERATIONS = {"+": add, "-": sub, "*": mul, "/": truediv}

# A form is "+" or "*", the parts added or multiplied, and the parts subtracted or divided by. A number's form has its
# digits and no parts.
Form = tuple[str, tuple["Form", ...], tuple["Form", ...]]
Term = tuple[Fraction, Form]


class Countdown:
    """An expression is correct if it equals `target` and uses each number once, or without `use_all` at most once."""

    def __call__(self, completion: str, target: Any, **columns: Any) -> bool:
        numbers, goal = Counter(_numbers(columns)), _whole(target)
        answer = columns["extracted"] if "extracted" in columns else self.answer(completion)
        if answer is None or (parsed := _parse(answer)) is None:
            return False
        value, used, stated, _ = parsed
        use_all = str(columns.get("use_all")).strip().lower() not in ("false", "0", "no")
        return value == goal and stated in (None, goal) and (used == numbers if use_all else used <= numbers)

    def answer(self, completion: str, mode: str = "marked") -> str | None:
        """Return the marked expression, or a completion that is nothing but one. Give None if it does not parse."""
        found = extract_answer(completion, "boxed" if mode == "boxed" else "marked")
        if found is None and mode != "boxed":
            found = completion.strip().removesuffix(".")
        return found if found and _parse(found) else None


countdown = Countdown()


def meaning(answer: str) -> Hashable:
    """Return a key that ignores an expression's spelling, order and grouping, and a true result stated beside it."""
    if (parsed := _parse(answer)) is None:
        return answer
    value, _, stated, form = parsed
    return form, value, value if stated is None else stated


def join_forms(left: Form, operator: str, right: Form) -> Form:
    """Return the form of `left operator right`, in which the order and grouping of terms and factors is lost."""
    kind = "+" if operator in "+-" else "*"
    (above, below), (more, less) = (form[1:] if form[0] == kind else ((form,), ()) for form in (left, right))
    if operator in "-/":
        more, less = less, more
    return kind, tuple(sorted(above + more)), tuple(sorted(below + less))


def _numbers(columns: dict[str, Any]) -> list[int]:
    """Read the puzzle's numbers from a list, or from the text of a list in a CSV cell."""
    cell = next((cell for name, cell in columns.items() if name.lower() in ("numbers", "nums") and cell), None)
    if cell is None:
        raise UserError("Countdown needs the puzzle's numbers in a column `numbers` or `nums`")
    items = cell if isinstance(cell, list | tuple) else re.findall(r"[^\s,;\[\]()'\"]+", str(cell))
    if any(not re.fullmatch(_NUMBER, str(item).strip()) for item in items):
        raise UserError(f"Countdown's numbers must be whole and not negative, as in [3, 5, 8], not {cell!r:.60}")
    return [_whole(item) for item in items]


def _whole(cell: Any) -> int:
    if not re.fullmatch(f"-?{_NUMBER}", text := str(cell).strip()):
        raise UserError(f"Countdown's target must be a whole number, not {cell!r:.60}")
    return int(text.partition(".")[0])


def _parse(text: str) -> tuple[Fraction | None, Counter[int], int | None, Form] | None:
    """Return the value (None after a division by zero), the numbers used, any result after an `=`, and the form."""
    if len(text) > MAX_CHARS:
        return None
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    sides, stated = [side.strip() for side in text.split("=")], None
    if len(sides) == 2:
        result = 1 if re.fullmatch("-?[0-9]+", sides[1]) else 0
        if not re.fullmatch("-?[0-9]+", sides[result]):
            return None
        stated = int(sides.pop(result))
    parser = _Parser(sides[0])
    try:
        value, form = parser.sum()
    except (ValueError, RecursionError):
        return None
    if parser.tokens or len(sides) > 1:
        return None
    return None if parser.divided_by_zero else value, parser.used, stated, form


class _Parser:
    """This parser descends recursively. It takes no sign before a number, no power, and no implied product."""

    def __init__(self, text: str) -> None:
        self.tokens = _TOKEN.findall(text)[::-1]
        self.used: Counter[int] = Counter()
        self.divided_by_zero = False

    def sum(self) -> Term:
        term = self._product()
        while operator := self._take("+", "-"):
            term = self._apply(term, operator, self._product())
        return term

    def _product(self) -> Term:
        term = self._factor()
        while operator := self._take("*", "/"):
            term = self._apply(term, operator, self._factor())
        return term

    def _factor(self) -> Term:
        if self._take("\\frac", "\\dfrac", "\\tfrac"):
            return self._apply(self._factor(), "/", self._factor())
        if bracket := self._take(*_CLOSERS):
            term = self.sum()
            if not self._take(_CLOSERS[bracket]):
                raise ValueError("an open bracket")
            return term
        token = self.tokens.pop() if self.tokens else ""
        if not (token.isascii() and token.isdigit()):
            raise ValueError("not a number")
        self.used[int(token)] += 1
        return Fraction(int(token)), (str(int(token)), (), ())

    def _apply(self, left: Term, operator: str, right: Term) -> Term:
        by_zero = operator == "/" and right[0] == 0
        self.divided_by_zero |= by_zero
        value = left[0] if by_zero else _OPERATIONS[operator](left[0], right[0])
        return value, join_forms(left[1], operator, right[1])

    def _take(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in wanted else None
