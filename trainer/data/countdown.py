"""Generate Countdown puzzles, each with a worked solution. `rewards.countdown` accepts other solutions too."""

import random
from collections.abc import Generator
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

from rewards.errors import UserError
from rewards.tasks.countdown import Form, join_forms
from trainer.config import suggest

MOST_NUMBERS, MOST_SEARCHED = 8, 4  # Counting every solution of five numbers takes too long.


@dataclass(frozen=True)
class Rules:
    """These are the settings that `data.args` may hold for Countdown."""

    numbers: int = 4
    smallest: int = 1
    largest: int = 25
    max_target: int = 100
    operators: str = "+-*/"  # The generator uses only these, though an answer may use all four.
    use_all: bool = True  # When this is false, an answer may leave numbers out.
    min_solutions: int = 1  # Solutions count as one if they differ only in the order of terms and factors.
    working: bool = True  # The solution shows each step before its answer.
    seed: int = 0
    most_used: int = MOST_NUMBERS  # Without `use_all`, a drawn or counted solution has at most this many numbers.
    terse: bool = False  # A terse problem is `3,8,5,2:6=` and its solution `8-2`, for a model tuned on that form.

    @property
    def longest(self) -> int:
        return min(self.numbers, self.most_used)


class Term(NamedTuple):
    value: int
    text: str
    operator: str = ""
    steps: tuple[str, ...] = ()


def read_rules(args: dict[str, Any], key: str) -> Rules:
    kinds = {item.name: type(item.default) for item in fields(Rules)}
    for name, value in args.items():
        if name not in kinds:
            raise UserError(f"unknown key {key}.args.{name}{suggest(name, kinds)} (countdown has {', '.join(kinds)})")
        if type(value) is not kinds[name]:
            raise UserError(f"{key}.args.{name} must be like {getattr(Rules, name)!r}, not {value!r}")
    rules = Rules(**args)
    for name, holds, wanted in (
        ("numbers", 2 <= rules.numbers <= MOST_NUMBERS, f"from 2 to {MOST_NUMBERS}"),
        ("smallest", 1 <= rules.smallest <= rules.largest, f"from 1 to {key}.args.largest"),
        ("max_target", rules.max_target >= 1, "1 or more"),
        ("operators", rules.operators and set(rules.operators) <= set("+-*/"), "some of +-*/"),
        ("min_solutions", rules.min_solutions >= 1, "1 or more"),
        ("most_used", rules.most_used >= 2, "2 or more"),
        ("use_all", not rules.use_all or rules.longest == rules.numbers, "false if most_used leaves numbers out"),
        ("min_solutions", rules.min_solutions == 1 or rules.longest <= MOST_SEARCHED, "1 with over four numbers used"),
        ("working", not (rules.terse and args.get("working")), "false or left out with terse"),
    ):
        if not holds:
            raise UserError(f"{key}.args.{name} must be {wanted}, not {getattr(rules, name)!r}")
    return rules


def draw_puzzles(rules: Rules) -> Generator[tuple[str, dict[str, Any] | None], None, None]:
    """Yield without end the text that identifies a puzzle, and its row. A draw that breaks the rules has no row."""
    draw = random.Random(rules.seed)
    while True:
        numbers = [draw.randint(rules.smallest, rules.largest) for _ in range(rules.numbers)]
        used = draw.sample(numbers, rules.numbers if rules.use_all else draw.randint(2, rules.longest))
        solution = _random_term(used, rules.operators, draw)
        if (
            solution is None
            or solution.value > rules.max_target
            or (not rules.use_all and solution.value in numbers)
            or rules.min_solutions > 1
            and count_solutions(numbers, solution.value, rules) < rules.min_solutions
        ):
            yield "", None
        else:
            identity = f"{'-'.join(map(str, sorted(numbers)))}={solution.value}"
            yield identity, {"id": identity, **_row(numbers, solution, rules)}


def _row(numbers: list[int], solution: Term, rules: Rules) -> dict[str, Any]:
    listed, how = ", ".join(map(str, numbers)), "exactly" if rules.use_all else "at most"
    steps = solution.steps if rules.working else ()
    problem = f"Write an expression that equals {solution.value}, with + - * / and each of {listed} {how} once."
    worked = "\n".join([*steps, f"\\boxed{{{solution.text}}}"])
    if rules.terse:
        problem, worked = f"{listed}:{solution.value}=".replace(" ", ""), solution.text.replace(" ", "")
    return {
        "problem": problem,
        "numbers": numbers,
        "target": solution.value,
        "use_all": rules.use_all,
        "solution": worked,
    }


def _random_term(numbers: list[int], operators: str, draw: random.Random) -> Term | None:
    """Join two terms at random until one is left. Every step gives a whole number above zero."""
    terms = [Term(number, str(number)) for number in numbers]
    while len(terms) > 1:
        left, right = (terms.pop(draw.randrange(len(terms))) for _ in range(2))
        operator = draw.choice(operators)
        if operator in "-/" and left.value < right.value:
            left, right = right, left
        if not (value := _apply(left.value, operator, right.value)):
            return None
        first = f"({left.text})" if left.operator in ("+", "-") and operator in "*/" else left.text
        loose = right.operator in {"+": (), "-": ("+", "-"), "*": ("+", "-"), "/": ("+", "-", "*", "/")}[operator]
        second = f"({right.text})" if loose else right.text
        step = f"{left.value} {operator} {right.value} = {value}"
        terms.append(Term(value, f"{first} {operator} {second}", operator, (*left.steps, *right.steps, step)))
    return terms[0]


def _apply(left: int, operator: str, right: int) -> int:
    """Return the result, or 0 where that is not a whole number above zero."""
    if operator == "/":
        return 0 if left % right else left // right
    return max({"+": left + right, "-": left - right, "*": left * right}[operator], 0)


def count_solutions(numbers: list[int], target: int, rules: Rules) -> int:
    """Count the solutions whose steps are whole and above zero. Reordering or regrouping makes no new solution."""
    sizes = [len(numbers)] if rules.use_all else range(2, min(len(numbers), rules.most_used) + 1)
    choices = {chosen for size in sizes for chosen in combinations(sorted(numbers), size)}
    return sum(len(_forms(chosen, rules.operators).get(target, ())) for chosen in choices)


@lru_cache(maxsize=4096)
def _forms(numbers: tuple[int, ...], operators: str) -> dict[int, set[Form]]:
    """Map each value that these numbers can make to the forms of the expressions that make it."""
    if len(numbers) == 1:
        return {numbers[0]: {(str(numbers[0]), (), ())}}
    found: dict[int, set[Form]] = {}
    for mask in range(1, 2 ** len(numbers) - 1):
        sides = (tuple(n for at, n in enumerate(numbers) if mask >> at & 1 == bit) for bit in (0, 1))
        lefts, rights = (_forms(side, operators) for side in sides)
        for left, operator, right in ((a, operator, b) for a in lefts for operator in operators for b in rights):
            if value := _apply(left, operator, right):
                joined = (join_forms(a, operator, b) for a in lefts[left] for b in rights[right])
                found.setdefault(value, set()).update(joined)
    return found
