"""Find the gold answers of a table. Their place is read off the rows, so a local copy of a set needs no preset."""

import ast
import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from evaluation.files.cells import LocalNumber, check_length, gold_text
from evaluation.files.json_text import DOUBLE_THEM, lost_backslash
from rewards import last_boxed
from rewards.errors import UserError
from rewards.maths.extract import MAX_ANSWER_CHARS
from trainer.data.columns import ANSWER_COLUMNS, SOLUTION_COLUMNS
from trainer.data.sources import Row, Table, counted_rows

log = logging.getLogger(__name__)

CLOSING_LINE = re.compile(r"^#### |The answer is:")  # GSM8K and MetaMathQA end their solutions so.
CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")  # GSM8K has such notes, as in "48/2 = <<48/2=24>>24".


@dataclass(frozen=True)
class Reference:
    gold: str
    solution: str | None


def answer_column(table: Table, chosen: str | None, usual: Sequence[str] = ANSWER_COLUMNS) -> str | None:
    """Find the column of golds. In verl's layout that is `reward_model`, whichever other columns the set has."""
    if not chosen and (verl := table.column(["reward_model"])):
        first = next(filter(None, (row.cells[verl] for row in table.rows)), None)
        if _ground_truth(first) not in (first, None, ""):
            return verl
    return table.column(usual, chosen, "answer_column")


def _ground_truth(cell: Any) -> Any:
    """Open a cell of verl's `reward_model`, which a CSV file holds as JSON or as Python prints it."""
    if isinstance(cell, str) and cell.startswith("{") and "ground_truth" in cell:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(cell)["ground_truth"]
    return cell.get("ground_truth") if isinstance(cell, dict) else cell


def reference_reader(table: Table, chosen: str | None) -> Callable[[Row], Reference | None]:
    """Return a function that reads a row's gold and solution. It gives None for a solution with no answer.

    The table as a whole decides where the golds are.
    """
    answers = answer_column(table, chosen)
    solutions = table.column(SOLUTION_COLUMNS)
    if answers is not None:
        return lambda row: _from_answer(row, answers, solutions if solutions != answers else None)
    remedy = f"set {table.key}.answer_column, or for a task without golds reward.verifier or your own reward.functions"
    if solutions is None:
        raise table.lacks("answer column", remedy)

    texts = solution_texts(table, solutions)
    golds = [stated_answer(text) for text in counted_rows(texts, f"Finding the golds of {table.name}")]
    goldless = [row for row, gold in zip(table.rows, golds, strict=True) if not gold]
    if len(goldless) > len(golds) / 2:
        if are_bare_answers(texts):  # TRL's sets call the bare answer `solution`.
            return lambda row: _from_answer(row, solutions, None)
        for row, text in zip(table.rows, texts, strict=True):
            if (lost := lost_backslash(text)) and lost.grave:  # The lost backslashes may be those of the boxes.
                raise UserError(f"{row.where}: `{solutions}` has {lost}; {DOUBLE_THEM}")
        raise table.lacks(f"answer column, and most of `{solutions}` marks no final answer", remedy)
    if goldless:
        log.warning(
            "Skipped %d of %d rows, whose `%s` states no answer; the first is %s",
            *(len(goldless), len(golds), solutions, goldless[0].where),
        )
    found = dict(zip(texts, golds, strict=True))

    def read(row: Row) -> Reference | None:
        text = solution_text(row.cells[solutions]) or ""  # A lost backslash may have been restored in it since.
        gold = found[text] if text in found else stated_answer(text)
        return Reference(gold, text) if gold else None

    return read


def optional_reference_reader(table: Table, chosen: str | None, worked: bool) -> Callable[[Row], Reference | None]:
    """Return a reader for a verifier, which needs no gold but gets the one that the maths grader would.

    Countdown's `target` is not a gold. Without `worked`, no gold is taken from a worked solution.
    """
    answers = answer_column(table, chosen, [name for name in ANSWER_COLUMNS if name != "target"])
    solutions = table.column(SOLUTION_COLUMNS)
    bare = worked and solutions and not answers and are_bare_answers(solution_texts(table, solutions))

    def read(row: Row) -> Reference:
        solution, gold = solution_text(row.cells[solutions]) if solutions else None, None
        if answers:
            cell = _ground_truth(row.cells[answers])
            with suppress(UserError):  # A cell that is not text still reaches the verifier, under its column's name.
                gold = gold_text(str(cell) if isinstance(cell, LocalNumber) else cell)
        stated = stated_answer((gold if answers else solution) or "") if worked else None
        return Reference(stated or (solution if bare else gold) or "", solution)

    return read


def _from_answer(row: Row, column: str, solutions: str | None) -> Reference:
    try:
        gold = gold_text(_ground_truth(row.cells[column]))
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    solution = solution_text(row.cells[solutions]) if solutions else None
    if gold and (stated := stated_answer(gold)) is not None:  # The column holds worked solutions, as in GSM8K.
        gold, solution = stated, solution or CALCULATOR_NOTE.sub("", gold)
    if not gold:
        raise UserError(f"{row.where}: no gold answer in `{column}`; fill it in or remove the row")
    check_length(gold, MAX_ANSWER_CHARS, f"{row.where}: the gold answer")
    return Reference(gold, solution)


def stated_answer(solution: str) -> str | None:
    """Return what follows a marker on the last line, or else the last box, or None if there is neither."""
    *marked, ending = CLOSING_LINE.split(solution.rstrip().rpartition("\n")[2] + " ")
    if marked and last_boxed(ending) is None:
        return ending.strip()
    boxed = last_boxed(solution)
    if boxed is None:
        return "" if "\\boxed" in solution else None
    return boxed.strip()


def are_bare_answers(texts: list[str]) -> bool:
    return median(len(text.split()) for text in texts) <= 3


def mostly_state_answers(texts: list[str]) -> bool:
    return sum(bool(stated_answer(text)) for text in texts) >= len(texts) / 2


def solution_texts(table: Table, column: str) -> list[str]:
    return [solution_text(row.cells[column]) or "" for row in table.rows]


def solution_text(cell: Any) -> str | None:
    if isinstance(cell, list):  # OlympiadBench lists alternatives.
        cell = cell[0] if cell else None
    return None if cell is None else str(cell).strip() or None
