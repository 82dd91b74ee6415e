"""A verifier is `fn(completion, **columns) -> bool`, and says what is correct in place of the maths grader.

One with a method `answer(completion, mode)` also says where a completion's answer is, or that it has none.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import MAX_ANSWER_CHARS, extract_answer
from rewards.user_code.blame import blame

MATHS, NONE = "maths", "none"  # the two verifiers that are no dotted path
COUNTDOWN, GYM = "rewards.countdown", "rewards.reasoning_gym"
CORRECTNESS = ("rewards.correctness", "rewards.functions.correctness")  # the reward that a verdict gives

Verifier = Callable[..., Any]


def verify(verifier: Verifier, completion: str, mode: str, columns: Mapping[str, Any]) -> tuple[str | None, bool]:
    """The completion's answer, and whether it is correct."""
    find = getattr(verifier, "answer", None)
    extracted = find(completion, mode) if callable(find) else extract_answer(completion, mode)
    correct = verifier(completion, **arguments_for(verifier, {**columns, "extracted": extracted}))
    correct = correct.tolist() if hasattr(correct, "tolist") else correct  # numpy's booleans
    if not isinstance(correct, int | float) or correct not in (0, 1):
        hint = "; a score belongs in reward.functions" if isinstance(correct, int | float) else ""
        raise UserError(f"it returned {correct!r:.60}, and must return True or False{hint}")
    if not callable(find):  # such a verifier may read the whole text, so only an empty one is surely unanswered
        extracted = extracted or completion.strip() or None
    return None if extracted is None else str(extracted)[:MAX_ANSWER_CHARS], bool(correct)


def arguments_for(verifier: Verifier, columns: Mapping[str, Any]) -> dict[str, Any]:
    """As for a reward function: without **kwargs it gets only the columns that it names."""
    with blame("it has no signature"):
        parameters = list(inspect.signature(verifier).parameters.values())
    if not parameters or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
        raise UserError("it must take the completion first, as in fn(completion, **columns)")
    first, *others = parameters
    offered = {name: value for name, value in columns.items() if name not in (first.name, "self")}
    named = {item.name: item for item in others if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)}
    for name, item in named.items():
        if item.default is item.empty and name not in offered:
            raise UserError(f"it needs the column {name!r}, which is not among {', '.join(sorted(offered))}")
    if any(item.kind is item.VAR_KEYWORD for item in others):
        return offered
    return {name: value for name, value in offered.items() if name in named}
