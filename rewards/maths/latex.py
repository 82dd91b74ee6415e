"""Read LaTeX as SymPy with latex2sympy, mended where it would change an answer's meaning. Only workers import this."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\\A-Za-z])((?:arc)?(?:sin|cos|tan|cot|sec|csc)|ln|log|exp|pi)(?![A-Za-z])", r"\\\1 "),
        (r"\\imath\b", "i"),
        (r"\\approx", "="),
        (r"(?<=\d),(?=0\d\d(?!\d))", ""),  # 1,000 is never a list.
        (r"\\frac ?\\pi ?(\d)", r"\\frac{\\pi}{\1}"),
        (r"(?<=[A-Za-z])'+(?![a-z])", lambda primes: f"_{{{'p' * len(primes[0])}}}"),  # The parser drops primes.
        # This reads scientific notation, as in 1e-5, 2.5e-1 and 2e-05. In 2e-1 the e is Euler's number.
        (r"(?<![\d.])(\d*\.\d+|1|\d+(?=[eE](?:\d|[+-]\d\d)))[eE]([+-]?\d{1,3})(?![\d.])", r"(\1\\cdot 10^{\2})"),
        (
            r"(?<![\d.^_])(?<![_^] )(\d+) ?\\frac\{(\d+)\}\{(\d+)\}",
            lambda m: _mixed(m) if int(m[2]) < int(m[3]) else m[0],
        ),
    ]
]
# The parser misreads I as the imaginary unit, ^T as a transpose, d as a differential and the x of x(2) as a function.
_LETTER = re.compile(
    r"\\\\|\\(?:begin|end|operatorname|mathbb|text)\{\w+\}"
    r"|(?P<letter>\\(?:pi|alpha|beta|[gG]amma|theta|lambda|mu|omega)(?![A-Za-z])|[A-Za-z])"
    r"(?P<index>_(?:\w|\{[^{}]*\}))?(?P<call>(?=(?:\^(?:\w|\{[^{}]*\}))? ?\([^,()]*[()]))?|\\[A-Za-z]+"
)
_DERIVATIVE = re.compile(r"\\int|\\frac\{d.*\{d")
_RATIO = re.compile(r"[^,;=:]+(?::[^,;=:]+)+")
_NORMALISATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")


@lru_cache(maxsize=1024)
def parse(latex: str, is_real: bool) -> Any:
    """Parse the whole text. `math_verify.parse` would search it for some part that parses, and may `eval` that."""
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)  # type: ignore[call-overload]
    if latex.count(r"\pm") == 1 and not re.search("[,;]", latex):  # The parser knows \pm only outside brackets.
        latex = ", ".join(latex.replace(r"\pm", sign) for sign in "+-")
    latex = normalize_latex(_RATIO.sub(_quotients, latex) if ":" in latex else latex, _NORMALISATION)
    latex = _LETTER.sub(_letter, latex)
    parser = _Parser(is_real=is_real or None, config=ConversionConfig(lowercase_symbols=False))
    parser.intervals = bool(re.search(r"\\(?:cup|cap|setminus|backslash|in)\b", latex))
    parser.indexed = bool(re.search(r"\\(?:sum|prod) ?_\{ ?i ?=", latex))
    return parser.parse(latex)


def _mixed(match: re.Match[str]) -> str:
    return rf"({match[1]}+\frac{{{match[2]}}}{{{match[3]}}})"


def _quotients(ratio: re.Match[str]) -> str:
    """Rewrite a:b as a/b. A longer ratio becomes a tuple of its own kind, scaled so that it starts with 1."""
    first, *rest = ratio[0].split(":")
    if len(rest) == 1:
        return rf"\frac{{{first}}}{{{rest[0]}}}"
    return "(" + ", ".join([r"\text{ratio}", *(rf"\frac{{{term}}}{{{first}}}" for term in rest)]) + ")"


def _letter(match: re.Match[str]) -> str:
    """Rewrite a letter that the parser would misread, so that it is a plain variable."""
    letter, index, called = match["letter"], match["index"] or "", match["call"] is not None
    if (
        letter in ("I", "E", r"\gamma")
        or (letter == "T" and "matrix" not in match.string)
        or (letter == "e" and index)
        or (letter == r"\Gamma" and not called)
    ):
        name = letter.removeprefix("\\")
        return rf"{{\text{{{name}0}}{index}}}"  # This name has no special meaning to the parser.
    if letter == "d" and not _DERIVATIVE.search(match.string) or called and letter not in ("f", "g", "h", r"\Gamma"):
        return f"{{{match[0]}}}"
    return match[0]


class _Parser(_Latex2Sympy):
    intervals = False  # When this is true, (1, 2) is an interval, as in a union. Elsewhere it is a pair.
    indexed = False  # When this is true, i is the index of a sum.

    def parse_number(self, text: str) -> Any:
        """Read a number exactly, so that 8.7 \\times 10^8 is 870000000."""
        return sympy.Rational(Fraction(text.replace(",", "")))

    def convert_atom(self, atom: Any) -> Any:
        if atom.number_subexpr() and "_" in atom.getText():
            raise ValueError("a number in another base, which the parser would read in base ten")
        return super().convert_atom(atom)

    def convert_atom_expr(self, atom: Any) -> Any:
        found = super().convert_atom_expr(atom)
        unit = sympy.Symbol("i", real=self.is_real)
        return found if self.indexed else found.xreplace({unit: sympy.I})

    def convert_postfix_list(self, factors: Any, i: int = 0) -> Any:
        """Multiply neighbours. The parser would add two that are numbers, as if 2(3) were a mixed number."""
        if i == len(factors) - 1:
            return super().convert_postfix_list(factors, i)
        if (
            all(re.fullmatch(r"[\d.]+", factor.start.text) for factor in factors[i : i + 2])
            and factors[i].start is factors[i].stop
        ):
            raise ValueError("two numbers side by side")
        first = self.convert_postfix(factors[i])
        if not isinstance(first, sympy.Expr | sympy.MatrixBase):
            return super().convert_postfix_list(factors, i)  # The factor is an operator, such as d/dx.
        rest = self.convert_postfix_list(factors, i + 1)
        return (self.mat_mul_flat if first.is_Matrix or rest.is_Matrix else self.mul_flat)(first, rest)

    def convert_func(self, func: Any) -> Any:
        found = super().convert_func(func)
        if func.FUNC_SQRT() and found.exp.is_Rational and found.exp.q % 2 and found.base.is_negative:
            return -((-found.base) ** found.exp)  # The cube root of -8 is -2.
        return found

    def convert_interval(self, interval: Any) -> Any:
        """A pair in round brackets keeps its order, and so do ends that make no interval, as in (5, 3]."""
        ends, text = sympy.Tuple(*map(self.convert_expr, interval.expr())), interval.getText()
        if text.startswith("(") and text.endswith(")") and not self.intervals:
            return ends
        found = super().convert_interval(interval)
        return found if isinstance(found, sympy.Interval) else ends
