"""Each set's way to the gold answer. It is read off the rows, so a local copy needs no preset."""

import ast
import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from evaluation.files.json_text import DOUBLE_THEM, lost_backslash
from evaluation.files.limits import MAX_ANSWER_CHARS, check_length
from evaluation.files.sheets import LocalNumber
from evaluation.files.tables import gold_text
from rewards import last_boxed
from rewards.errors import UserError
from trainer.data.columns import ANSWER_COLUMNS, SOLUTION_COLUMNS
from trainer.data.sources import Row, Table, counted_rows

log = logging.getLogger(__name__)

CLOSING_LINE = re.compile(r"^#### |The answer is:")  # GSM8K and MetaMathQA
CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*=[^<>\n]*>>")  # GSM8K's, as in "48/2 = <<48/2=24>>24"


@dataclass(frozen=True)
class Reference:
    gold: str
    solution: str | None


def answer_column(table: Table, chosen: str | None, usual: Sequence[str] = ANSWER_COLUMNS) -> str | None:
    """In verl's layout the gold is `reward_model.ground_truth`, whichever columns remain from the set's source."""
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


def read_references(table: Table, chosen: str | None) -> list[Reference | None]:
    """One entry a row. None stands for a worked solution that states no answer."""
    return list(map(reference_reader(table, chosen), table.rows))


def reference_reader(table: Table, chosen: str | None) -> Callable[[Row], Reference | None]:
    """The table as a whole decides where the golds are."""
    answers = answer_column(table, chosen)
    solutions = table.column(SOLUTION_COLUMNS)
    if answers is not None:
        return lambda row: from_answer(row, answers, solutions if solutions != answers else None)
    remedy = f"set {table.key}.answer_column, or for a task without golds reward.verifier or your own reward.functions"
    if solutions is None:
        raise table.lacks("answer column", remedy)

    texts = [solution_text(row.cells[solutions]) or "" for row in table.rows]
    golds = [stated_answer(text) for text in counted_rows(texts, f"Finding the golds of {table.name}")]
    goldless = [row for row, gold in zip(table.rows, golds, strict=True) if not gold]
    if len(goldless) > len(golds) / 2:
        if are_bare_answers(texts):  # TRL's sets call the bare answer `solution`
            return lambda row: from_answer(row, solutions, None)
        for row, text in zip(table.rows, texts, strict=True):
            if (lost := lost_backslash(text)) and lost.grave:  # the boxes may be what was lost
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
    """A verifier needs no gold, but gets the one that the maths grader would. Countdown's `target` is not a gold.

    Without `worked`, no gold is taken from a worked solution.
    """
    answers = answer_column(table, chosen, [name for name in ANSWER_COLUMNS if name != "target"])
    solutions = table.column(SOLUTION_COLUMNS)
    texts = [solution_text(row.cells[solutions]) or "" for row in table.rows] if solutions and not answers else []
    bare = worked and bool(texts) and are_bare_answers(texts)

    def read(row: Row) -> Reference:
        solution, gold = solution_text(row.cells[solutions]) if solutions else None, None
        if answers:
            cell = _ground_truth(row.cells[answers])
            with suppress(UserError):  # a cell that is not text still reaches the verifier, under its column's name
                gold = gold_text(str(cell) if isinstance(cell, LocalNumber) else cell)
        stated = stated_answer((gold if answers else solution) or "") if worked else None
        return Reference(stated or (solution if bare else gold) or "", solution)

    return read


def from_answer(row: Row, column: str, solutions: str | None) -> Reference:
    try:
        gold = gold_text(_ground_truth(row.cells[column]))
    except UserError as error:
        raise UserError(f"{row.where}: {error}") from error
    solution = solution_text(row.cells[solutions]) if solutions else None
    if gold and (stated := stated_answer(gold)) is not None:  # the column holds worked solutions, as in GSM8K
        gold, solution = stated, solution or CALCULATOR_NOTE.sub("", gold)
    if not gold:
        raise UserError(f"{row.where}: no gold answer in `{column}`; fill it in or remove the row")
    check_length(gold, MAX_ANSWER_CHARS, f"{row.where}: the gold answer")
    return Reference(gold, solution)


def stated_answer(solution: str) -> str | None:
    """What follows a marker on the last line, else the last box. Empty if that is empty; None if there is neither."""
    *marked, ending = CLOSING_LINE.split(solution.rstrip().rpartition("\n")[2] + " ")
    if marked and last_boxed(ending) is None:
        return ending.strip()
    boxed = last_boxed(solution)
    if boxed is None:
        return "" if "\\boxed" in solution else None
    return boxed.strip()


def are_bare_answers(texts: list[str]) -> bool:
    return median(len(text.split()) for text in texts) <= 3


def solution_text(cell: Any) -> str | None:
    if isinstance(cell, list):  # OlympiadBench lists alternatives
        cell = cell[0] if cell else None
    return None if cell is None else str(cell).strip() or None
