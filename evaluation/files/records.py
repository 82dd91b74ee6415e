"""Turn anybody's table of completions into samples: one record a completion, tied to its problem."""

import ast
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from evaluation.files.json_text import DOUBLE_THEM, lost_backslash, parse_json
from evaluation.files.limits import MAX_ANSWER_CHARS, MAX_COMPLETION_CHARS, MAX_PROBLEM_CHARS, MAX_SAMPLES, check_length
from evaluation.files.shards import format_of
from evaluation.files.tables import JSON_FORMATS, find_column, gold_text, read_shards
from evaluation.metrics.results import problem_key
from rewards.errors import UserError
from rewards.maths.extract import gold_answer

log = logging.getLogger(__name__)

# A bare `id` may number the problems or the samples, so it groups rows only where there is no problem text.
_BARE_IDS = ("id", "idx", "index")
_LISTS = ("completions", "responses", "generations", "outputs", "predictions")
USUAL_COLUMNS = {
    "id": ("problem_id", "unique_id", "question_id", "task_id", "prompt_id", *_BARE_IDS),
    "problem": ("problem", "question", "prompt", "query", "input"),
    "gold": (
        *("gold", "gold_answer", "ground_truth", "gt", "correct_answer", "expected_answer", "reference_answer"),
        *("final_answer", "answer", "reference", "target", "solution"),
    ),
    "completion": (
        "completion",
        "response",
        "generation",
        "output",
        "model_output",
        "generated_text",
        *_LISTS,
        "prediction",
    ),
}
_OPTIONAL = ("subject", "level", "truncated", "finish_reason", "tokens")
_FLAGS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}

Columns = dict[str, str | None]


def read_samples(
    path: Path,
    chosen: Mapping[str, str | None],
    *,
    skip_invalid: bool = False,
    verified: bool = False,
    as_maths: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield ungraded rows of samples.jsonl. `chosen` names columns by the roles of USUAL_COLUMNS.

    Rows that are to be `verified` need no gold, and keep their `columns`. Rows that look like another
    verifier's are refused, unless the user asked to grade them `as_maths`.
    """
    problems = _Problems()
    first: Columns | None = None
    names = [name for role, usual in USUAL_COLUMNS.items() for name in (*usual, chosen.get(role)) if name]
    rows, skipped, doubts = 0, [], []
    for file, number, row in read_shards(path, names):
        rows += 1
        try:
            columns = _columns(tuple(row), tuple(chosen.items()), verified)
            if not (verified or as_maths or chosen.get("gold")) and first is None:
                _refuse_puzzles(row, columns)
            first = first or columns
            for role in USUAL_COLUMNS:
                # Without this a row that lacks `gold` would fall back on `answer`, which may be the model's own.
                expected, found = first[role], columns[role]
                if expected != found and not (expected and found and find_column([found], [expected])):
                    raise UserError(f"its {role} column is {found!r}, but the first row's is {expected!r}; use one")
            cells = {role: row[name] for role, name in columns.items() if name}
            completions = _completions(cells["completion"], columns["completion"] or "")
            # Tether's own samples were never typed, whatever the model wrote in them.
            if "timed_out" not in row and (doubt := _check_backslashes(cells, completions, columns, file)):
                doubts.append(f"{file}, row {number}: {doubt}")
            place = f"row {number}" if file == path else f"{file.name}, row {number}"
            samples = _samples(cells, completions, columns, problems, place, verified)
            if verified:
                given = _verifier_columns(row, columns, samples[0])
                samples = [sample | {"columns": given} for sample in samples]
            if "timed_out" in row and isinstance(row.get("env_row"), int):
                samples = [sample | {"env_row": row["env_row"]} for sample in samples]
        except UserError as error:
            if not skip_invalid or first is None:
                remedy = ", or pass --skip-invalid to leave such rows out" if first else ""
                raise UserError(f"{file}, row {number}: {error}{remedy}") from error
            skipped.append(f"{file}, row {number}: {error}")
            continue
        yield from samples
    if len(skipped) == rows:
        raise UserError(f"--skip-invalid leaves no rows; the first is {skipped[0]}")
    if skipped:
        log.warning("Skipped %d of %d rows as invalid; the first is %s", len(skipped), rows, skipped[0])
    if doubts:
        log.warning("A backslash was lost in %d of %d rows; the first is %s", len(doubts), rows, doubts[0])


def _refuse_puzzles(row: dict[str, Any], columns: Columns) -> None:
    if "timed_out" in row and "columns" in row:
        raise UserError("it was not graded as maths before; name its --verifier again, or add --verifier maths")
    if str(columns["gold"]).lower() == "target" and find_column(list(row), ["numbers", "nums"]):
        raise UserError(
            "it looks like Countdown, where stating the target solves nothing; add --verifier rewards.countdown, or "
            "--verifier maths if the target is the gold"
        )


def _verifier_columns(row: dict[str, Any], columns: Columns, sample: dict[str, Any]) -> dict[str, Any]:
    """As in training. Tether's own samples hold them in one cell."""
    if "timed_out" in row and isinstance(row.get("columns"), dict):
        return row["columns"]
    cells = {name: cell for name, cell in row.items() if name != columns["completion"]}
    return {"prompt": sample["problem"], "gold": sample["gold"], **cells}


def _check_backslashes(cells: dict[str, Any], completions: list[str], columns: Columns, file: Path) -> str | None:
    """Refuses LaTeX that JSON has misread. Returns what may as well be a model's own slip, or older damage."""
    gold = _gold(cells, needed=False)
    texts = [("gold", cells.get("gold")), ("problem", cells.get("problem")), *(("completion", c) for c in completions)]
    doubt = None
    for role, text in texts:
        if lost := lost_backslash(text, is_answer=role == "gold" and gold_answer(gold) == gold):
            doubt = f"{columns[role]!r} has {lost}"
            parsed = role == "completion" and isinstance(cells[role], str) and text != cells[role]  # JSON in a cell
            if lost.grave and (parsed or format_of(file) in JSON_FORMATS):
                raise UserError(f"{doubt}; {DOUBLE_THEM}")
    return doubt


@lru_cache(maxsize=64)
def _columns(names: tuple[str, ...], chosen: tuple[tuple[str, str | None], ...], verified: bool = False) -> Columns:
    columns = {role: find_column(names, usual, dict(chosen).get(role)) for role, usual in USUAL_COLUMNS.items()}
    if verified and not dict(chosen).get("gold") and str(columns["gold"]).lower() in ("target", "solution"):
        columns["gold"] = None  # as in training, where neither is a verifier's gold
    needed = ["completion"] + ([] if verified else ["gold"]) + [role for role, name in chosen if name]
    needed += [] if columns["id"] else ["problem"]
    for role in needed:
        if columns[role] is None:
            wanted = f"column {dict(chosen)[role]!r}" if dict(chosen).get(role) else f"{role} column"
            remedy = f"name it with --{role}-column" + (
                ", or a check that needs none with --verifier" * (role == "gold")
            )
            raise UserError(f"no {wanted} among {str(list(names))[1:-1]:.300}; {remedy}")
    if columns["gold"] == columns["completion"]:
        raise UserError(f"{columns['gold']!r} is both the gold and the completion; name the gold with --gold-column")
    bare = (
        columns["id"] and columns["problem"] and not dict(chosen).get("id") and find_column([columns["id"]], _BARE_IDS)
    )
    return columns | {role: find_column(names, [role]) for role in _OPTIONAL} | {"bare_id": bare or None}


class _Problems:
    """Gives each row its problem's id, and notices ids that two problems share."""

    def __init__(self) -> None:
        self._keys: dict[str, tuple[str, str]] = {}  # id → key and first row
        self._ids: dict[str, str] = {}  # key → id, where the text does the grouping
        self._counts: Counter[str] = Counter()

    def identify(self, problem_id: str | None, key: str, by_text: bool, samples: int, place: str) -> str:
        if by_text:
            problem_id = self._ids.setdefault(key, problem_id if problem_id and problem_id not in self._keys else key)
        if not problem_id:
            raise UserError(
                "the problem's id is empty; fill it in, or remove the column to group by the problem's text"
            )
        first_key, first_row = self._keys.setdefault(problem_id, (key, place))
        if key != first_key:
            raise UserError(f"the id {problem_id!r} has another problem or gold in {first_row}; give each its own id")
        self._counts[problem_id] += samples
        if self._counts[problem_id] > MAX_SAMPLES:
            raise UserError(f"problem {problem_id!r} passes the limit of {MAX_SAMPLES:,} samples; score fewer")
        return problem_id


def _gold(cells: dict[str, Any], needed: bool) -> str:
    """Where it is not needed, a cell that is not text reaches the verifier only under its column's name."""
    with suppress(*(() if needed else (UserError,))):
        return gold_text(cells.get("gold")) or ""
    return ""


def _samples(
    cells: dict[str, Any], completions: list[str], columns: Columns, problems: _Problems, place: str, verified: bool
) -> list[dict[str, Any]]:
    gold = _gold(cells, needed=not verified)
    check_length(gold, MAX_COMPLETION_CHARS, "the gold")
    if not verified:
        if not gold:
            raise UserError(
                f"the gold in {columns['gold']!r} is empty; fill it in or remove the row, or use --verifier"
            )
        gold = gold_answer(gold)
        check_length(gold, MAX_ANSWER_CHARS, "the gold")
    problem = "" if cells.get("problem") is None else _text(cells["problem"], "user")
    check_length(problem, MAX_PROBLEM_CHARS, "the problem")
    by_text = bool(columns["bare_id"]) or not columns["id"]
    if by_text and not problem.strip():
        raise UserError(f"the problem in {columns['problem']!r} is empty; fill it in, or add a problem_id column")
    problem_id = problems.identify(_id(cells.get("id")), problem_key(problem, gold), by_text, len(completions), place)

    shared = {"problem_id": problem_id, "problem": problem, "gold": gold}
    labels = {name: cells[name] for name in ("subject", "level") if isinstance(cells.get(name), str | int)}
    samples = []
    for index, completion in enumerate(completions):
        check_length(completion, MAX_COMPLETION_CHARS, "a completion")
        samples.append(shared | {"completion": completion} | _details(cells, index, len(completions)) | labels)
    return samples


def _id(value: Any) -> str | None:
    if isinstance(value, float):  # a column of integers that went through pandas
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
    """A list in a CSV cell, as JSON or as pandas prints it."""
    with suppress(ValueError):
        return parse_json(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        # Only an exact round trip counts: NumPy prints no commas, and Python would join its strings into one.
        if repr(value := ast.literal_eval(text)) == text:
            return value
    raise UserError(f"{column!r} looks like a list but is not valid JSON; save the file as JSONL")


def _is_conversation(items: list[Any]) -> bool:
    """Several assistant messages and nothing else are several completions."""
    return all(isinstance(item, dict) and "role" in item for item in items) and any(
        item["role"] != "assistant" for item in items
    )


def _text(value: Any, role: str) -> str:
    """Text, a message, or a conversation's last message from `role`."""
    if isinstance(value, list):
        value = next((item for item in reversed(value) if isinstance(item, dict) and item.get("role") == role), None)
    if isinstance(value, dict):
        value = value.get("content", value.get("text"))
    if isinstance(value, str) or (isinstance(value, int | float) and value == value):
        return str(value)
    what = "a completion" if role == "assistant" else "the problem"
    raise UserError(f"{what} is neither text nor messages with the role {role!r}; write it as text")


def _details(cells: dict[str, Any], index: int, count: int) -> dict[str, Any]:
    """Whether one of the row's completions was cut off, and its length, where the file says."""

    def cell(name: str) -> str:
        value = cells.get(name)
        if isinstance(value, list):
            value = value[index] if len(value) == count else None
        return "" if value is None or value != value else str(value).strip().lower()

    details: dict[str, Any] = {}
    if flag := cell("truncated"):
        if flag not in _FLAGS:
            raise UserError(f"truncated is {flag[:40]!r}; write true or false")
        details["truncated"] = _FLAGS[flag]
    elif (reason := cell("finish_reason")) and not reason.startswith("["):
        details["truncated"] = reason in ("length", "max_tokens")
    if not isinstance(cells.get("tokens"), list) or count > 1:  # beside one completion, a list is its token ids
        with suppress(ValueError):
            if abs(tokens := int(cell("tokens"))) < 2**63:
                details["tokens"] = tokens
    return details
