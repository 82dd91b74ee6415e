"""Tell in microseconds that two simple LaTeX expressions differ, so that few pairs of answers need SymPy."""

import math
import re
from functools import lru_cache

from rewards.maths.sketch import value_of

_TOKEN = re.compile(r"\d+(?:\.\d+)?|\\[a-zA-Z]+|[a-zA-Z]+|\S")
_TIMES = ("*", r"\cdot", r"\times")
LARGEST = 1e9  # Beyond this value, rounding could look like a difference.


def surely_differ(first: str, second: str) -> bool:
    """Return True only if the values differ by more than the grader forgives. False means that they may be equal."""
    ours, theirs = estimate(first), estimate(second)
    if ours is None or theirs is None:
        return False
    return abs(ours - theirs) > 1e-3 * max(abs(ours), abs(theirs), 0.1)


@lru_cache(maxsize=8192)
def estimate(text: str) -> complex | None:
    """Evaluate an expression with a fixed number for each letter. Return None if it could be read in two ways."""
    if re.search(r"\de[-+\d]", text):  # The e of 2e-1 may be an exponent or Euler's number.
        return None
    tokens = ["", *reversed(_TOKEN.findall(text))]  # The parser pops this stack, and "" marks its end.
    try:
        value = _sum(tokens)
    except (ValueError, ArithmeticError, RecursionError, IndexError):
        return None
    return value if tokens == [""] else None


def _sum(tokens: list[str]) -> complex:
    total = 0j if tokens[-1] == "-" else _product(tokens)
    while tokens[-1] in ("+", "-"):
        total += (1 if tokens.pop() == "+" else -1) * _product(tokens)
    return total


def _product(tokens: list[str]) -> complex:
    value = _power(tokens)
    while tokens[-1] not in ("", "+", "-", ")", "}"):
        if tokens[-1] in _TIMES:
            tokens.pop()
        elif tokens[-1] == r"\frac" or tokens[-1][0].isdigit():
            raise ValueError("perhaps a mixed number, or digits in groups")
        value = _bounded(value * _power(tokens))
    return value


def _power(tokens: list[str]) -> complex:
    value = _atom(tokens)
    if tokens[-1] == "^":
        tokens.pop()
        value = _raised(value, _group(tokens))
    if tokens[-1] == "(" and value in _LETTERS.values():
        raise ValueError("perhaps a function")
    return _bounded(value)


def _atom(tokens: list[str]) -> complex:
    if tokens[-1] == "(":
        return _group(tokens, "()")
    token = tokens.pop()
    if token == r"\frac":
        return _group(tokens) / _group(tokens)
    if token == r"\sqrt":
        return _raised(_group(tokens), 0.5)
    if token[:1].isdigit():
        return complex(token)
    if token not in _LETTERS:
        raise ValueError("not in this small grammar")
    return _LETTERS[token]


def _group(tokens: list[str], brackets: str = "{}") -> complex:
    if tokens.pop() != brackets[0]:
        raise ValueError("no group")
    value = _sum(tokens)
    if tokens.pop() != brackets[1]:
        raise ValueError("an open group")
    return value


def _raised(base: complex, exponent: complex) -> complex:
    if exponent.imag or (exponent.real % 1 and (base.imag or base.real < 1e-3)):
        raise ValueError("a root with several values")
    return base**exponent


def _bounded(value: complex) -> complex:
    if not abs(value) < LARGEST:
        raise OverflowError
    return value


_LETTERS: dict[str, complex] = {letter: value_of(letter) for letter in "abcfgjkmnpqrstuvwxyz"}
_LETTERS |= {"i": 1j, "e": math.e, r"\pi": math.pi}
