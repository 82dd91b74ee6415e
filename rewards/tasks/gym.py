"""The verifier for reasoning-gym's tasks: an answer is correct when the task's own scorer gives it full marks."""

import ast
import datetime
import json
import re
from dataclasses import fields
from functools import lru_cache
from types import FunctionType
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import extract_answer, tagged_answer
from rewards.tasks.gym_checks import CHECKS, as_sympy_writes

INSTALL = "reasoning_gym needs the package reasoning-gym; run `pip install 'tether-rl[reasoning-gym]'`"
FULL_MARKS = 1 - 1e-9  # some scorers add up shares
# No quotes, attributes or other names, so that SymPy's parser, which calls `eval`, can only calculate.
_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi"
_FORMULA = re.compile(rf"(?:\d++(?:\.\d++)?|(?:{_FUNCTIONS}|[A-Za-z])\b|[-+*/^()\s])*+", re.ASCII)


class ReasoningGym:
    def __call__(
        self, completion: str, task: str, args: dict[str, Any], question: str, answer: Any, metadata: Any, **more: Any
    ) -> bool:
        given = more["extracted"] if "extracted" in more else self.answer(completion)
        entry = {"question": question, "answer": answer, "metadata": metadata}
        return given is not None and bool(score(given, task, args, entry) >= FULL_MARKS)

    def answer(self, completion: str, mode: str = "marked") -> str | None:
        """A tag's content stays as it is written, since lines and full stops matter in many tasks."""
        return (tagged_answer(completion) if mode == "marked" else None) or extract_answer(completion, mode)

    def prepare(self) -> None:
        _library()


reasoning_gym = ReasoningGym()


def score(answer: str, task: str, args: dict[str, Any], entry: dict[str, Any]) -> float:
    """The task's own score. Some scorers would run the answer as Python, and are kept from that."""
    dataset = _scoring_dataset(task, json.dumps(args, sort_keys=True))
    if task == "composite":
        task = entry["metadata"]["source_dataset"]
        dataset = dataset.datasets[task]
    if task in ("arc_agi", "rearc"):  # they compare with tuples, of which a samples file has made lists
        entry = entry | {"metadata": entry["metadata"] | {"output": tuple(map(tuple, entry["metadata"]["output"]))}}
    if task == "game_of_life_halting":  # its scorer takes any text for True, and the answer "False" too
        return float(answer.casefold() == entry["answer"].casefold())
    if task.endswith("_integration"):
        answer = as_sympy_writes(answer)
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
        scorer(dataset, entry["answer"], entry)  # if it fails on the reference too, the answer is not to blame
        return 0.0


def create_dataset(task: str, args: dict[str, Any], size: int) -> Any:
    """`args` are as YAML holds them."""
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
