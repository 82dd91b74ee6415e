"""Turn anybody's table of completions into samples: one record for each completion, tied to its problem."""

import ast
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from evaluation.files.cells import MAX_COMPLETION_CHARS, MAX_PROBLEM_CHARS, check_length, find_column, gold_text
from evaluation.files.json_text import DOUBLE_THEM, lost_backslash, parse_json
from evaluation.files.runs import Row
from evaluation.files.shards import format_of
from evaluation.files.tables import JSON_FORMATS, read_shards
from evaluation.metrics.results import problem_key
from rewards.errors import UserError
from rewards.maths.extract import MAX_ANSWER_CHARS, gold_answer
from rewards.verifiers import MATHS

log = logging.getLogger(__name__)

MAX_SAMPLES = 4096  # A problem may have this many samples, because clustering compares every pair of them.
# A bare `id` may number the problems or the samples, so it groups rows only where there is no problem text.
_BARE_IDS = ("id", "idx", "index")
_LISTS = ("completions", "responses", "generations", "outputs", "predictions")
_SINGLES = ("completion", "response", "generation", "output", "model_output", "generated_text")
# For each role that a column can play, these are the names to look for, in order.
USUAL_COLUMNS = {
    "id": ("problem_id", "unique_id", "question_id", "task_id", "prompt_id", *_BARE_IDS),
    "problem": ("problem", "question", "prompt", "query", "input"),
    "gold": (
        *("gold", "gold_answer", "ground_truth", "gt", "correct_answer", "expected_answer", "reference_answer"),
        *("final_answer", "answer", "reference", "target", "solution"),
    ),
    "completion": (*_SINGLES, *_LISTS, "prediction"),
}
_OPTIONAL = ("subject", "level", "truncated", "finish_reason", "tokens")
_FLAGS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def read_samples(
    path: Path, chosen: Mapping[str, str | None], *, skip_invalid: bool = False, verifier: str | None = None
) -> Iterator[Row]:
    """Yield the ungraded rows of samples.jsonl. `chosen` holds the user's column for any role in USUAL_COLUMNS.

    `verifier` is the one that the user named. Any but the maths grader needs no gold, and gets the row's columns.
    """
    reader = _SampleReader(path, chosen, verifier)
    names = [name for role, usual in USUAL_COLUMNS.items() for name in (*usual, chosen.get(role)) if name]
    rows, skipped = 0, []
    for file, number, row in read_shards(path, names):
        rows += 1
        try:
            yield from reader.samples(row, file, number)
        except UserError as error:
            if not skip_invalid or not reader.columns:
                remedy = ", or pass --skip-invalid to leave such rows out" if reader.columns else ""
                raise UserError(f"{file}, row {number}: {error}{remedy}") from error
            skipped.append(f"{file}, row {number}: {error}")
    if len(skipped) == rows:
        raise UserError(f"--skip-invalid leaves no rows; the first is {skipped[0]}")
    if skipped:
        log.warning("Skipped %d of %d rows as invalid; the first is %s", len(skipped), rows, skipped[0])
    if reader.slips:
        log.warning("A backslash was lost in %d of %d rows; the first is %s", len(reader.slips), rows, reader.slips[0])


class _SampleReader:
    """Reads one row after another, and remembers what later rows must agree with."""

    def __init__(self, path: Path, chosen: Mapping[str, str | None], verifier: str | None) -> None:
        self.path, self.chosen, self.verifier = path, chosen, verifier
        self.is_maths = verifier in (None, MATHS)
        self.columns: dict[str, str] = {}  # This holds the first row's column for each role.
        self.slips: list[str] = []  # These rows lost a backslash, but are scored all the same.
        self._owners: dict[str, tuple[str, str]] = {}  # An id belongs to the problem key and row that first had it.
        self._ids: dict[str, str] = {}  # Where the text groups the rows, this holds the id of each problem key.
        self._counts: Counter[str] = Counter()
        self._layout = lru_cache(self._find_layout)

    def samples(self, row: Row, file: Path, number: int) -> list[Row]:
        columns, by_text = self._layout(tuple(row))
        self._check_columns(row, columns)
        cells = {role: row[name] for role, name in columns.items()}
        completions = _completions(cells["completion"], columns["completion"])
        is_ours = "timed_out" in row  # Tether wrote this row, so nobody mistyped its backslashes.
        if not is_ours and (slip := _check_backslashes(cells, completions, columns, file)):
            self.slips.append(f"{file}, row {number}: {slip}")

        gold = _maths_gold(cells, columns) if self.is_maths else _gold_if_text(cells)
        check_length(gold, MAX_ANSWER_CHARS if self.is_maths else MAX_COMPLETION_CHARS, "the gold")
        problem = "" if cells.get("problem") is None else _text(cells["problem"], "user")
        check_length(problem, MAX_PROBLEM_CHARS, "the problem")
        if by_text and not problem.strip():
            raise UserError(f"the problem in {columns['problem']!r} is empty; fill it in, or add a problem_id column")
        place = f"row {number}" if file == self.path else f"{file.name}, row {number}"
        problem_id = self._identify(_id(cells.get("id")), problem_key(problem, gold), by_text, place)
        self._counts[problem_id] += len(completions)
        if self._counts[problem_id] > MAX_SAMPLES:
            raise UserError(f"problem {problem_id!r} passes the limit of {MAX_SAMPLES:,} samples; score fewer")

        extras = {name: cells[name] for name in ("subject", "level") if isinstance(cells.get(name), str | int)}
        if not self.is_maths and is_ours and isinstance(row.get("columns"), dict):
            extras["columns"] = row["columns"]
        elif not self.is_maths:  # The verifier gets the same arguments as in training.
            others = {name: cell for name, cell in row.items() if name != columns["completion"]}
            extras["columns"] = {"prompt": problem, "gold": gold, **others}
        if is_ours and isinstance(row.get("env_row"), int):
            extras["env_row"] = row["env_row"]
        shared = {"problem_id": problem_id, "problem": problem, "gold": gold}
        return [shared | _details(cells, completions, index) | extras for index in range(len(completions))]

    def _find_layout(self, names: tuple[str, ...]) -> tuple[dict[str, str], bool]:
        """Find the column for each role, and whether rows are grouped by their problem's text instead of their id."""
        chosen = {role: name for role, name in self.chosen.items() if name}
        found = {role: find_column(names, usual, chosen.get(role)) for role, usual in USUAL_COLUMNS.items()}
        if not self.is_maths and "gold" not in chosen and str(found["gold"]).lower() in ("target", "solution"):
            found["gold"] = None  # Training does not take either of these for a verifier's gold.
        found |= {role: find_column(names, [role]) for role in _OPTIONAL}
        columns = {role: name for role, name in found.items() if name}
        needed = ["completion", *(["gold"] if self.is_maths else []), *chosen, "id" if "id" in columns else "problem"]
        if role := next((role for role in needed if role not in columns), None):
            wanted = f"column {chosen[role]!r}" if role in chosen else f"{role} column"
            remedy = ", or a check that needs none with --verifier" if role == "gold" else ""
            raise UserError(f"no {wanted} among {str(list(names))[1:-1]:.300}; name it with --{role}-column{remedy}")
        if columns.get("gold") == columns["completion"]:
            raise UserError(f"{found['gold']!r} is both the gold and the completion; name the gold with --gold-column")
        has_bare_id = "id" in columns and "id" not in chosen and bool(find_column([columns["id"]], _BARE_IDS))
        return columns, "id" not in columns or (has_bare_id and "problem" in columns)

    def _check_columns(self, row: Row, columns: dict[str, str]) -> None:
        """Refuse a row with other columns than the first. Without its `gold`, a row might fall back on `answer`."""
        if not self.columns and self.verifier is None and not self.chosen.get("gold"):
            _refuse_puzzles(row, columns["gold"])
        self.columns = self.columns or columns
        for role in USUAL_COLUMNS:
            expected, found = self.columns.get(role), columns.get(role)
            if expected != found and not (expected and found and find_column([found], [expected])):
                raise UserError(f"its {role} column is {found!r}, but the first row's is {expected!r}; use one")

    def _identify(self, problem_id: str | None, key: str, by_text: bool, place: str) -> str:
        """Return the id of a row's problem, and refuse an id that two problems share."""
        if by_text:
            problem_id = self._ids.setdefault(key, problem_id if problem_id and problem_id not in self._owners else key)
        if not problem_id:
            raise UserError("the problem's id is empty; fill it in, or remove the column to group the rows by text")
        first_key, first_row = self._owners.setdefault(problem_id, (key, place))
        if key != first_key:
            raise UserError(f"the id {problem_id!r} has another problem or gold in {first_row}; give each its own id")
        return problem_id


def _refuse_puzzles(row: Row, gold_column: str) -> None:
    """Refuse to grade as maths a row that seems to need another verifier."""
    if "timed_out" in row and "columns" in row:
        raise UserError("it was not graded as maths before; name its --verifier again, or add --verifier maths")
    if gold_column.lower() == "target" and find_column(row, ["numbers", "nums"]):
        raise UserError(
            "it looks like Countdown, where stating the target solves nothing; add --verifier rewards.countdown, or "
            "--verifier maths if the target is the gold"
        )


def _check_backslashes(cells: Row, completions: list[str], columns: dict[str, str], file: Path) -> str | None:
    """Refuse LaTeX that JSON has misread. Return a loss that may be the model's own slip, or older than this file."""
    gold = _gold_if_text(cells)
    texts = [("gold", cells.get("gold")), ("problem", cells.get("problem")), *(("completion", c) for c in completions)]
    slip = None
    for role, text in texts:
        if lost := lost_backslash(text, is_answer=role == "gold" and gold_answer(gold) == gold):
            slip = f"{columns[role]!r} has {lost}"
            was_json_in_a_cell = role == "completion" and isinstance(cells[role], str) and text != cells[role]
            if lost.grave and (was_json_in_a_cell or format_of(file) in JSON_FORMATS):
                raise UserError(f"{slip}; {DOUBLE_THEM}")
    return slip


def _maths_gold(cells: Row, columns: dict[str, str]) -> str:
    if not (gold := gold_text(cells["gold"])):
        raise UserError(f"the gold in {columns['gold']!r} is empty; fill it in or remove the row, or use --verifier")
    check_length(gold, MAX_COMPLETION_CHARS, "the gold")  # The cell may hold a whole worked solution.
    return gold_answer(gold)


def _gold_if_text(cells: Row) -> str:
    """Return the gold, or "" if it is not text. A verifier still gets such a cell under its column's name."""
    with suppress(UserError):
        return gold_text(cells.get("gold")) or ""
    return ""


def _id(value: Any) -> str | None:
    if isinstance(value, float):  # pandas turns a column of integers into floats, with NaN for an empty cell.
        return None if value != value else str(value).removesuffix(".0")
    return None if value is None else str(value).strip()


def _completions(value: Any, column: str) -> list[str]:
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]")) and find_column([column], _LISTS):
        value = _printed_list(value.strip(), column)
    if value is None or value == []:
        raise UserError(f'{column!r} holds no completion; write "" for an empty one, or remove the row')
    several = isinstance(value, list) and not _is_conversation(value)
    return [_text(item, "assistant") for item in (value if several else [value])]


def _printed_list(text: str, column: str) -> Any:
    """Read a list from a CSV cell, where it stands as JSON or as pandas prints it."""
    with suppress(ValueError):
        return parse_json(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        # Only an exact round trip counts: NumPy prints no commas, and Python would join its strings into one.
        if repr(value := ast.literal_eval(text)) == text:
            return value
    raise UserError(f"{column!r} looks like a list but is not valid JSON; save the file as JSONL")


def _is_conversation(items: list[Any]) -> bool:
    """Tell one conversation from several completions. A list of only assistant messages is several completions."""
    are_messages = all(isinstance(item, dict) and "role" in item for item in items)
    return are_messages and any(item["role"] != "assistant" for item in items)


def _text(value: Any, role: str) -> str:
    """Read a cell that holds text, a message or a conversation. A conversation gives its last message from `role`."""
    if isinstance(value, list):
        value = next((item for item in reversed(value) if isinstance(item, dict) and item.get("role") == role), None)
    if isinstance(value, dict):
        value = value.get("content", value.get("text"))
    if isinstance(value, str) or (isinstance(value, int | float) and value == value):
        return str(value)
    what = "a completion" if role == "assistant" else "the problem"
    raise UserError(f"{what} is neither text nor messages with the role {role!r}; write it as text")


def _details(cells: Row, completions: list[str], index: int) -> Row:
    """Return one of a row's completions and, where the file says so, whether it was cut off and how long it is."""

    def cell(name: str) -> str:
        value = cells.get(name)
        if isinstance(value, list):
            value = value[index] if len(value) == len(completions) else None
        return "" if value is None or value != value else str(value).strip().lower()

    check_length(completions[index], MAX_COMPLETION_CHARS, "a completion")
    details: Row = {"completion": completions[index]}
    if flag := cell("truncated"):
        if flag not in _FLAGS:
            raise UserError(f"truncated is {flag[:40]!r}; write true or false")
        details["truncated"] = _FLAGS[flag]
    elif (reason := cell("finish_reason")) and not reason.startswith("["):
        details["truncated"] = reason in ("length", "max_tokens")
    # Beside a single completion, a list under `tokens` holds its token ids and not its length.
    if not isinstance(cells.get("tokens"), list) or len(completions) > 1:
        with suppress(ValueError):
            if abs(tokens := int(cell("tokens"))) < 2**63:
                details["tokens"] = tokens
    return details
