"""The calculator tool reads its input with a grammar of its own, and never hands it to Python."""

import re
from collections import deque
from decimal import Context
from fractions import Fraction

TOKEN = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+\.?\d*|\.\d+|\*\*|\S", re.ASCII)
SPELLINGS = {"**": "^", "×": "*", "·": "*", "÷": "/", "−": "-"}
MAX_CHARACTERS = 200  # This also bounds the depth of brackets.
MAX_BITS = 1000  # This bounds each numerator and denominator.
DIGITS = 12  # A result has this many significant digits.
DECIMALS = 4  # A long result keeps every digit of its whole part, and this many more.


def calculator(expression: str) -> str:
    """Work out arithmetic.

    Args:
        expression: Numbers with + - * / ^ and brackets.
    """
    text = str(expression)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {MAX_CHARACTERS} characters")
    tokens = deque(SPELLINGS.get(token, token) for token in TOKEN.findall(text))
    try:
        value = _sum(tokens)
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if tokens:
        raise ValueError(f"unexpected {tokens[0]!r}")
    if value.denominator == 1:
        return str(value)
    digits = max(DIGITS, len(str(int(abs(value)))) + DECIMALS)
    return f"{Context(prec=digits).divide(value.numerator, value.denominator):f}"


def _take(tokens: deque[str], *wanted: str) -> str | None:
    return tokens.popleft() if tokens and tokens[0] in wanted else None


def _sum(tokens: deque[str]) -> Fraction:
    value = _product(tokens)
    while sign := _take(tokens, "+", "-"):
        value = _bounded(value + _product(tokens) * (1 if sign == "+" else -1))
    return value


def _product(tokens: deque[str]) -> Fraction:
    value = _power(tokens)
    while sign := _take(tokens, "*", "/"):
        value = _bounded(value * _power(tokens) ** (1 if sign == "*" else -1))
    return value


def _power(tokens: deque[str]) -> Fraction:
    """Read a signed power. A sign binds less tightly than a power, and powers group from the right."""
    if sign := _take(tokens, "+", "-"):
        return _power(tokens) * (1 if sign == "+" else -1)
    base = _atom(tokens)
    if not _take(tokens, "^"):
        return base
    exponent = _power(tokens)
    if exponent.denominator != 1:
        raise ValueError("an exponent must be a whole number")
    if abs(exponent) > MAX_BITS and abs(base) not in (0, 1):
        raise ValueError("the number has too many digits")
    return _bounded(base ** int(exponent))


def _atom(tokens: deque[str]) -> Fraction:
    if not tokens:
        raise ValueError("the expression ends too soon")
    token = tokens.popleft()
    if token == "(":
        value = _sum(tokens)
        if not _take(tokens, ")"):
            raise ValueError("a bracket is not closed")
        return value
    if not re.search("[0-9]", token):
        raise ValueError(f"unexpected {token!r}")
    return Fraction(token.replace(",", ""))


def _bounded(value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise ValueError("the number has too many digits")
    return value
