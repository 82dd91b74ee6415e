"""Draw and verify the problems of reasoning-gym's tasks.

An answer is correct when the task's own scorer gives it full marks. Where that scorer also gives them to wrong answers,
the answer must pass a check of ours too.
"""

import ast
import datetime
import json
import math
import os
import random
import re
import sys
from collections.abc import Callable, Generator
from dataclasses import fields
from fractions import Fraction
from functools import lru_cache, partial
from itertools import count
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import extract_answer, tagged_answer
from rewards.processes import search_path, spawn
from rewards.user_code.blame import describe

INSTALL = "reasoning_gym needs the package reasoning-gym; run `pip install 'tether-rl[reasoning-gym]'`"
FULL_MARKS = 1 - 1e-9  # Some scorers add up shares, which may round below 1.
# A formula has no quotes, attributes or other names, so SymPy's parser, which calls `eval`, can only calculate.
_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi"
_FORMULA = re.compile(rf"(?:\d++(?:\.\d++)?|(?:{_FUNCTIONS}|[A-Za-z])\b|[-+*/^()\s])*+", re.ASCII)
CHUNK = 500  # A dataset is made for this many entries at a time, since a few tasks draw them all at once.

Entry = dict[str, Any]

# No check can mend these tasks, so no problems are drawn from them.
UNCHECKABLE = {"propositional_logic": "any consequence of the premises is correct there, even a premise itself"}


class ReasoningGym:
    def __call__(
        self, completion: str, task: str, args: dict[str, Any], question: str, answer: Any, metadata: Any, **more: Any
    ) -> bool:
        given = more["extracted"] if "extracted" in more else self.answer(completion)
        entry = {"question": question, "answer": answer, "metadata": metadata}
        return given is not None and bool(score(given, task, args, entry) >= FULL_MARKS)

    def answer(self, completion: str, mode: str = "marked") -> str | None:
        """Find the answer. A tag's content stays as written, since lines and full stops matter in many tasks."""
        return (tagged_answer(completion) if mode == "marked" else None) or extract_answer(completion, mode)

    def prepare(self) -> None:
        _library()


reasoning_gym = ReasoningGym()


def score(answer: str, task: str, args: dict[str, Any], entry: Entry) -> float:
    """Return the task's own score. Some scorers would run the answer as Python, and are kept from that."""
    dataset = _scoring_dataset(task, json.dumps(args, sort_keys=True))
    if task == "composite":
        task = entry["metadata"]["source_dataset"]
        dataset = dataset.datasets[task]
    if task in ("arc_agi", "rearc"):  # These scorers expect tuples, which a samples file stores as lists.
        entry = entry | {"metadata": entry["metadata"] | {"output": tuple(map(tuple, entry["metadata"]["output"]))}}
    if task == "game_of_life_halting":  # Its scorer takes any text for True, even "False".
        return float(answer.casefold() == entry["answer"].casefold())
    if task.endswith("_integration"):
        answer = _as_sympy_writes(answer)
    scorer = type(dataset).score_answer
    calls = set(scorer.__code__.co_names)
    if calls & {"parse_expr", "sympify"} and not _FORMULA.fullmatch(answer):
        return 0.0
    if "eval" in calls:
        names = scorer.__globals__ | {"eval": ast.literal_eval}
        scorer = FunctionType(scorer.__code__, names, argdefs=scorer.__defaults__, closure=scorer.__closure__)
    try:
        marks = float(scorer(dataset, answer, entry))
        return 0.0 if marks >= FULL_MARKS and task in CHECKS and not CHECKS[task](answer, entry) else marks
    except MemoryError:
        raise
    except Exception:
        scorer(dataset, entry["answer"], entry)  # If the scorer fails on the reference too, the answer is not to blame.
        return 0.0


def create_dataset(task: str, args: dict[str, Any], size: int) -> Any:
    """Make the library's dataset from arguments as YAML holds them."""
    library, settings = _library(), _typed(task, args)
    if task == "composite":
        settings["datasets"] = [
            library.composite.DatasetSpec(
                **{"weight": 1.0, **part, "config": _typed(part.get("name"), part.get("config", {}))}
            )
            for part in args.get("datasets") or ()
        ]
    return library.create_dataset(task, **{"seed": 0, **settings, "size": size})


@lru_cache(maxsize=32)
def _scoring_dataset(task: str, args: str) -> Any:
    return create_dataset(task, json.loads(args), size=1)


def _typed(task: str, args: dict[str, Any]) -> dict[str, Any]:
    """Check the task's arguments, and convert them to the types that the library expects."""
    tasks = _library().factory.DATASETS
    if task not in tasks:
        raise UserError(f"there is no task {task!r}; choose one of {', '.join(sorted(tasks))}")
    defaults = {item.name: item.default for item in fields(tasks[task][1]) if item.name != "size"}
    typed = dict(args)
    for name, value in args.items():
        if name not in defaults:
            raise UserError(f"{task} has no argument {name!r}; it has {', '.join(defaults)}")
        default = defaults[name]
        if isinstance(default, tuple) and isinstance(value, list):
            typed[name] = tuple(value)
        elif isinstance(default, datetime.date | datetime.time):
            typed[name] = type(default).fromisoformat(value)
        elif isinstance(default, int | float) and isinstance(value, str | list | dict):
            raise UserError(f"the argument {name} must be like {default!r}, not {value!r}")
    return typed


def _library() -> Any:
    try:
        import reasoning_gym.composite
    except ModuleNotFoundError as error:
        raise UserError(INSTALL) from error
    return reasoning_gym


def _makes_24(answer: str, entry: Entry) -> bool:
    """Check the arithmetic, since the scorer takes any four numbers, allows powers, and rounds the value down."""
    import sympy

    if not re.fullmatch(r"[\d\s()+*/-]+", answer) or re.search(r"[*/]\s*[*/]", answer):
        return False
    given = sorted(map(int, re.findall(r"\d+", answer))) == sorted(entry["metadata"]["numbers"])
    return given and sympy.parse_expr(answer) == 24


def _is_the_probability(answer: str, entry: Entry) -> bool:
    """Check the value, since the scorer takes any start of the right decimal, such as 0."""
    given, right = (float(Fraction(text.replace(",", ""))) for text in (answer, entry["answer"]))
    return abs(given - right) <= 1e-4 and math.isclose(given, right, rel_tol=0.05)


# An answer that has the scorer's full marks must pass its task's check too.
CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "puzzle24": _makes_24,
    "coin_flip": _is_the_probability,
    "complex_arithmetic": lambda answer, _: "n" not in answer.casefold(),  # The scorer takes nan for any number.
}


def _as_sympy_writes(formula: str) -> str:
    """Respell an antiderivative, since the scorers read only SymPy's own names."""
    formula = re.sub(r"\barc(?=sin|cos|tan|cot|sec|csc)", "a", formula.replace("^", "**"))
    return re.sub(r"\be(?=\s*\*\*)", "E", formula)


def draw_entries(task: str, args: dict[str, Any]) -> Generator[Entry, None, None]:
    """Yield the task's entries without end.

    Some tasks depend on the order of a set or on the global random state, and ranks and a resumed run must all see
    the same problems. So a worker process draws them, with both fixed.
    """
    worker = spawn(partial(_send_entries, search_path(), task, args), {"PYTHONHASHSEED": "0"})
    try:
        while not isinstance(entry := worker.pipe.recv(), str):
            yield entry
    except (EOFError, OSError):
        entry = f"its generator ended with the status {worker.stop()}"
    finally:
        worker.stop()
    raise UserError(entry)


def _send_entries(path: list[str], task: str, args: dict[str, Any], pipe: Connection) -> None:
    """Send entries to the parent until it kills this worker. An error is sent as text."""
    sys.path[:], sys.stdout = path, sys.__stdout__
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Some tasks print.
    import numpy as np

    try:
        for name in [task, *(part.get("name") for part in args.get("datasets") or ())]:
            if name in UNCHECKABLE:
                raise UserError(f"{name} cannot be graded, since {UNCHECKABLE[name]}; choose another task")
        for seed in count(args.get("seed") or 0, CHUNK):  # The library draws entry i from the seed + i.
            random.seed(seed)
            np.random.seed(seed % 2**32)
            dataset = create_dataset(task, {**args, "seed": seed}, CHUNK)
            for index in range(CHUNK):
                if entry := _with_evaluated_reference(dataset[index]):
                    pipe.send({name: entry[name] for name in ("question", "answer", "metadata")})
    except Exception as error:
        pipe.send(str(error) if isinstance(error, UserError) else describe(error))


def _with_evaluated_reference(entry: Entry) -> Entry | None:
    """Evaluate the integral that some references of `intermediate_integration` still hold, or give None."""
    if entry["metadata"].get("source_dataset") != "intermediate_integration" or "Integral(" not in entry["answer"]:
        return entry
    import sympy

    variable = sympy.Symbol(entry["metadata"]["variable"])
    integral = sympy.integrate(sympy.parse_expr(entry["metadata"]["integrand"]), variable, manual=True)
    return None if integral.has(sympy.Integral, sympy.Piecewise) else entry | {"answer": f"{integral} + C"}
