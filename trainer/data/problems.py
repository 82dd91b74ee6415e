"""Load problems, each with what decides whether an answer to it is correct: a gold, a verifier, or nothing."""

import logging
import re
from contextlib import suppress

from evaluation.files.cells import MAX_PROBLEM_CHARS, check_length
from rewards import extract_answer
from rewards.errors import UserError
from rewards.tasks.code import read_tests
from rewards.verifiers import COUNTDOWN, GYM, MATHS, UNIT_TESTS
from trainer.config import EvalConfig, RewardConfig, SourceConfig
from trainer.config.data import SEED_ROWS
from trainer.data.cleaning import check_characters, is_conversation, read_messages, read_valid, without_repeats
from trainer.data.columns import PROBLEM_COLUMNS, SOLUTION_COLUMNS
from trainer.data.golds import answer_column, optional_reference_reader, reference_reader
from trainer.data.sources import Records, Row, Table, load_table
from trainer.data.verifying import choose_verifier
from trainer.types import Messages, Problem

log = logging.getLogger(__name__)


def load_problems(
    source: SourceConfig, key: str, records: Records | None = None, reward: RewardConfig | None = None
) -> list[Problem]:
    """Load a set. `key` is the config's section that messages name, and `reward` says whether golds are needed."""
    table, reward = load_table(source, key, records), reward or RewardConfig()
    verifier = choose_verifier(table, source, reward)
    if source.name == SEED_ROWS and not source.path:
        if verifier == MATHS:
            raise UserError(f"{key}: seeds have no answers to grade; add rewards.environment to reward.functions")
        if source.unique:
            raise UserError(f"{key}.unique compares the problems' texts, and seeds have none; leave it out")
        return [Problem(row.id, "", "", columns=row.cells, verifier=verifier) for row in table.rows]
    if verifier == UNIT_TESTS:
        return _settle_repeats(_read_code_tasks(table, source), table, source)
    return read_problems(table, source, verifier, not reward.former_verifiers)


def read_problems(
    table: Table, source: SourceConfig, verifier: str | None = MATHS, worked: bool = True
) -> list[Problem]:
    """Read a table's problems. With `worked`, a verifier's gold may come from a worked solution."""
    column = problem_column(table, source)
    golds = [answer_column(table, source.answer_column), table.column(SOLUTION_COLUMNS)]
    chats = UserError(f"{table.name} holds whole chats, not problems with answers; train on it with command=sft")
    may_be_chats = column.casefold() == "messages"
    if may_be_chats and not any(golds) and any(ends_in_reply(row, column) for row in table.rows):
        raise chats
    if verifier == MATHS:
        read_reference = reference_reader(table, source.answer_column)
    else:  # A generated puzzle has many solutions, and the one that its row shows is no gold.
        worked = worked and verifier not in (COUNTDOWN, GYM)
        read_reference = optional_reference_reader(table, source.answer_column, worked)

    def read(row: Row) -> Problem | None:
        if (reference := read_reference(row)) is None:
            return None
        text, messages = read_prompt(row, column)
        return Problem(row.id, text, reference.gold, reference.solution, messages, row.cells, verifier)

    problems = read_valid(
        table, source, read, [column, *(golds if verifier == MATHS else []), *continuations(table, column)]
    )
    if may_be_chats and sum(map(_is_answered, problems)) > len(problems) / 2:
        raise chats
    return _settle_repeats(problems, table, source)


def _read_code_tasks(table: Table, source: SourceConfig) -> list[Problem]:
    """Read problems that have unit tests. MBPP's do not name their function, so they show their first test."""
    is_mbpp = "test_list" in table.columns
    named_text = is_mbpp and "text" in table.columns and not source.problem_column
    column = "text" if named_text else problem_column(table, source)

    def read(row: Row) -> Problem:
        try:
            tests = read_tests(row.cells)
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        text, messages = read_prompt(row, column)
        code = row.cells.get("code")
        problem = Problem(
            row.id, text, "", f"```python\n{code}\n```" if code else None, messages, row.cells, UNIT_TESTS
        )
        return problem.with_text(f"\nYour code must pass tests such as this one:\n{tests[0]}") if is_mbpp else problem

    return read_valid(table, source, read, [])


def _is_answered(problem: Problem) -> bool:
    """Say whether the conversation ends with a finished reply, which would give the answer away."""
    if not problem.messages or problem.messages[-1]["role"] != "assistant":
        return False
    reply = problem.messages[-1]["content"]
    gives_gold = problem.gold and re.search(rf"(?<!\w){re.escape(problem.gold)}(?!\w)", reply)
    return extract_answer(reply) is not None or bool(gives_gold)


def identity(problem: Problem) -> tuple[str, ...]:
    """Return a key that is equal for rows that ask the same, whatever their spacing. Letter case matters in maths."""
    texts = [message["content"] for message in problem.messages] if problem.messages else [problem.text]
    return tuple(" ".join(text.split()) for text in texts)


def _settle_repeats(problems: list[Problem], table: Table, source: SourceConfig) -> list[Problem]:
    if source.unique:
        kept = without_repeats(problems, table, identity)
        golds = {identity(problem): problem.gold for problem in kept}
        if other := [problem.id for problem in problems if problem.gold != golds[identity(problem)]]:
            log.warning("%d of those repeats, such as %s, give another gold than the row kept", len(other), other[0])
        return kept
    repeats = len(problems) - len(set(map(identity, problems)))
    tolerated = 0 if isinstance(source, EvalConfig) else len(problems) / 2
    if repeats > tolerated:
        message = "%d of the %d problems of %s repeat an earlier one; %s.unique=true keeps only the first"
        log.warning(message, repeats, len(problems), table.name, table.key)
    return problems


def continuations(table: Table, column: str) -> list[str | None]:
    """List the other columns that `read_prompt` may add to the problem."""
    alpaca = table.column(["input"]) if column.casefold() == "instruction" else None
    return [alpaca, "context" if {"context", "final_answer"} <= set(table.columns) else None]


def problem_column(table: Table, source: SourceConfig) -> str:
    column = table.column(PROBLEM_COLUMNS, source.problem_column, "problem_column")
    if column is None:
        raise table.lacks("problem column", f"set {table.key}.problem_column")
    # A set that has both a problem and a conversation made from it means the model to see the conversation.
    prompt = table.column(["prompt"])
    filled = (row.cells[prompt] for row in table.rows if prompt and row.cells[prompt])
    if source.problem_column is None and prompt and is_conversation(next(filled, None)):
        return prompt
    return column


def ends_in_reply(row: Row, column: str) -> bool:
    with suppress(UserError):  # A bad row is named, or skipped, when it is read.
        return read_messages(row.cells[column], row.where)[-1]["role"] == "assistant"
    return False


def read_prompt(row: Row, column: str) -> tuple[str, Messages | None]:
    """Return the problem's text, and its conversation if it has one, which may end with the start of the reply."""
    cell, messages = row.cells[column], None
    if is_conversation(cell):
        messages = read_messages(cell, row.where)
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not asked or asked[-1]["role"] != "user":
            raise UserError(
                f"{row.where}: `{column}` must end with a user turn, or with one and the start of its reply; correct it"
            )
        cell = asked[-1]["content"]
    if not isinstance(cell, str) or not cell.strip():
        raise UserError(f"{row.where}: no problem text in `{column}`; fill it in or remove the row")
    if messages is None and "final_answer" in row.cells and row.cells.get("context"):
        cell = f"{row.cells['context']}\n\n{cell}"  # OlympiadBench keeps a problem's shared preamble apart.
    if messages is None and column.casefold() == "instruction":  # Alpaca's form goes on in `input`.
        more = [str(text) for name, text in row.cells.items() if name.casefold() == "input" and text]
        cell = "\n\n".join([cell, *more])
    whole = "".join(message["content"] for message in messages) if messages else cell
    check_length(whole, MAX_PROBLEM_CHARS, f"{row.where}: the problem")
    check_characters(cell, row.where)
    return cell, messages
