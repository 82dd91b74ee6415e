"""Encode the prompts of problems, and check their lengths."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from rewards.verifiers import MATHS
from trainer.data.prompts import Prompter
from trainer.data.sources import counted_rows
from trainer.model import ModelInfo
from trainer.types import Problem

log = logging.getLogger(__name__)

FAIR_ROOM = 1024  # Where the model's positions end, an eval prompt may leave only this many new tokens.


@dataclass(frozen=True)
class Task:
    """A task is a problem together with its encoded prompt."""

    problem: Problem
    prompt: tuple[int, ...]
    # The positions leave room for this many new tokens. It is None if no task is short of room.
    room: int | None = None


def encode_tasks(
    problems: Sequence[Problem], prompter: Prompter, info: ModelInfo, max_tokens: int, new_tokens: int, section: str
) -> list[Task]:
    """Encode each prompt whole. One that is too long is skipped in training, and is an error in evaluation."""
    limit, cause = max_tokens, f"prompt.max_tokens={max_tokens}"
    positions = info.max_positions
    may_shorten = section.startswith("eval") and FAIR_ROOM < new_tokens < (positions or 0)
    reserved = FAIR_ROOM if may_shorten else new_tokens
    if positions is not None and positions - reserved < limit:
        limit = positions - reserved
        cause = f"what {section}.max_new_tokens={new_tokens} leaves of the model's {positions} positions"
    remedy = "raise it" if limit == max_tokens else f"lower {section}.max_new_tokens"
    if limit == max_tokens and section.startswith("eval"):
        cause, remedy = f"{max_tokens} tokens", f"raise {section}.max_prompt_tokens"
    tasks = [Task(problem, prompter.encode(problem)) for problem in counted_rows(problems, f"Encoding {section}")]
    fitting = [task for task in tasks if len(task.prompt) <= limit]
    if len(fitting) < len(tasks):
        first = next(task for task in tasks if len(task.prompt) > limit)
        fault = f"{len(tasks) - len(fitting)} of {len(tasks)} prompts are longer than {cause}"
        if section.startswith("eval") or not fitting:
            raise UserError(f"{section}: {fault}, such as {first.problem.id} with {len(first.prompt)} tokens; {remedy}")
        log.warning("Training skips some problems: %s", fault)
    if positions is None or not (tight := [task for task in fitting if len(task.prompt) + new_tokens > positions]):
        return fitting
    message = "%s: the model's %d positions leave %d problems fewer than %d new tokens, and at least %d"
    log.info(message, section, positions, len(tight), new_tokens, positions - max(len(task.prompt) for task in tight))
    return [replace(task, room=min(new_tokens, positions - len(task.prompt))) for task in fitting]


def tasks_sha256(tasks: Iterable[Task]) -> str:
    """Hash the prompts and golds, to tell whether a resumed run sees the same ones wherever the file now lies."""
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps([task.prompt, task.problem.gold]).encode())
        if task.problem.verifier != MATHS:  # Any column may stand in for the gold.
            digest.update(json.dumps(as_json(task.problem.columns)).encode())
    return digest.hexdigest()
