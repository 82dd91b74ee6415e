"""Checks for the reasoning-gym tasks whose own scorers give full marks to wrong answers."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Entry = dict[str, Any]

# No check can mend these tasks, so no problems are drawn from them.
UNCHECKABLE = {"propositional_logic": "any consequence of the premises is correct there, even a premise itself"}


def _makes_24(answer: str, entry: Entry) -> bool:
    """The scorer takes any four numbers, allows powers, and rounds the value down."""
    import sympy

    if not re.fullmatch(r"[\d\s()+*/-]+", answer) or re.search(r"[*/]\s*[*/]", answer):
        return False
    given = sorted(map(int, re.findall(r"\d+", answer))) == sorted(entry["metadata"]["numbers"])
    return given and sympy.parse_expr(answer) == 24


def _is_the_probability(answer: str, entry: Entry) -> bool:
    """The scorer takes any start of the right decimal, such as 0."""
    given, right = (float(Fraction(text.replace(",", ""))) for text in (answer, entry["answer"]))
    return abs(given - right) <= 1e-4 and math.isclose(given, right, rel_tol=0.05)


# An answer that has the scorer's full marks must pass its task's check too.
CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "puzzle24": _makes_24,
    "coin_flip": _is_the_probability,
    "complex_arithmetic": lambda answer, _: "n" not in answer.casefold(),  # The scorer takes nan for any number.
}


def as_sympy_writes(formula: str) -> str:
    """Respell an antiderivative, since the scorers read only SymPy's own names."""
    formula = re.sub(r"\barc(?=sin|cos|tan|cot|sec|csc)", "a", formula.replace("^", "**"))
    return re.sub(r"\be(?=\s*\*\*)", "E", formula)


def with_evaluated_reference(entry: Entry) -> Entry | None:
    """Some references of `intermediate_integration` still hold an integral. Give None if it cannot be evaluated."""
    if entry["metadata"].get("source_dataset") != "intermediate_integration" or "Integral(" not in entry["answer"]:
        return entry
    import sympy

    variable = sympy.Symbol(entry["metadata"]["variable"])
    integral = sympy.integrate(sympy.parse_expr(entry["metadata"]["integrand"]), variable, manual=True)
    return None if integral.has(sympy.Integral, sympy.Piecewise) else entry | {"answer": f"{integral} + C"}
