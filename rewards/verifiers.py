"""A verifier is `fn(completion, **columns) -> bool`, and says what is correct in place of the maths grader.

A verifier that has a method `answer(completion, mode)` also finds the completion's answer, or says that it has none.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import MAX_ANSWER_CHARS, extract_answer
from rewards.user_code.blame import blame
from rewards.user_code.calls import accepted_arguments, missing_argument

MATHS, NONE = "maths", "none"  # These two names of verifiers import nothing.
COUNTDOWN, GYM, UNIT_TESTS = "rewards.countdown", "rewards.reasoning_gym", "rewards.unit_tests"
CORRECTNESS = ("rewards.correctness", "rewards.functions.correctness")  # This reward is the verdict.

Verifier = Callable[..., Any]


def verify(verifier: Verifier, completion: str, mode: str, columns: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Return the completion's answer, and whether it is correct."""
    find = getattr(verifier, "answer", None)
    extracted = find(completion, mode) if callable(find) else extract_answer(completion, mode)
    correct = verifier(completion, **_arguments_for(verifier, {**columns, "extracted": extracted}))
    correct = correct.tolist() if hasattr(correct, "tolist") else correct  # This converts numpy's booleans.
    if not isinstance(correct, int | float) or correct not in (0, 1):
        hint = "; a score belongs in reward.functions" if isinstance(correct, int | float) else ""
        raise UserError(f"it returned {correct!r:.60}, and must return True or False{hint}")
    if not callable(find):  # Such a verifier may read the whole text, so only an empty text has no answer.
        extracted = extracted or completion.strip() or None
    return None if extracted is None else str(extracted)[:MAX_ANSWER_CHARS], bool(correct)


def _arguments_for(verifier: Verifier, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Choose the columns that the verifier takes after the completion."""
    with blame("it has no signature"):
        parameters = list(inspect.signature(verifier).parameters.values())
    if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
        raise UserError("it must take the completion first, as in fn(completion, **columns)")
    first, *others = parameters
    offered = {name: value for name, value in columns.items() if name not in (first.name, "self")}
    if missing := missing_argument(others, offered):
        raise UserError(f"it needs the column {missing!r}, which is not among {', '.join(sorted(offered))}")
    return accepted_arguments(others, offered)
