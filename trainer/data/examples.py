"""Load examples for supervised tuning: chats, prompts with completions, or problems with worked solutions."""

from collections.abc import Callable
from dataclasses import dataclass

from rewards.errors import UserError
from rewards.verifiers import GYM
from trainer.config import DataConfig
from trainer.data.cleaning import check_characters, is_conversation, read_messages, read_valid, without_repeats
from trainer.data.columns import ANSWER_COLUMNS, CHAT_COLUMNS, COMPLETION_COLUMNS, SOLUTION_COLUMNS
from trainer.data.golds import are_bare_answers, mostly_state_answers, solution_text, solution_texts
from trainer.data.problems import continuations, identity, problem_column, read_problems, read_prompt
from trainer.data.sources import Records, Row, Table, load_table
from trainer.types import Messages, Problem


@dataclass(frozen=True)
class Example:
    problem: Problem  # This comes before the first trained turn, and is prompted as in RL. Its gold may be empty.
    turns: Messages  # These are the remaining turns, which begin and end with the assistant's.

    @property
    def id(self) -> str:
        return self.problem.id


def load_examples(source: DataConfig, key: str = "data", records: Records | None = None) -> list[Example]:
    table = load_table(source, key, records)
    if source.name == "reasoning_gym":  # These problems are prompted as in RL.
        problems = read_problems(table, source, GYM)
        if not all(problem.solution for problem in problems):
            raise UserError(f"{key}.task={source.task} gives no reference answers to tune on; choose another task")
        return [Example(problem, _assistant(str(problem.solution))) for problem in problems]
    chats = table.column(CHAT_COLUMNS)
    if chats and source.problem_column is None and source.answer_column is None:
        return _read_examples(table, source, lambda row: _from_chat(row, chats), [chats])
    prompts = problem_column(table, source)
    # Here the answer column is what the model learns to write, so it may hold any text.
    replies = table.column(
        COMPLETION_COLUMNS + SOLUTION_COLUMNS + ANSWER_COLUMNS, source.answer_column, "answer_column"
    )
    if replies is None:
        raise table.lacks("messages, completion or solution column", f"set {key}.answer_column")
    maths = _is_maths(table, replies)
    if maths and source.answer_column is None and replies == table.column(ANSWER_COLUMNS):  # GSM8K has this form.
        return [Example(p, _assistant(p.solution or p.gold)) for p in read_problems(table, source)]
    columns = [prompts, replies, *continuations(table, prompts)]
    return _read_examples(table, source, lambda row: _from_pair(row, prompts, replies, maths), columns)


def _read_examples(
    table: Table, source: DataConfig, read: Callable[[Row], Example], columns: list[str | None]
) -> list[Example]:
    def asked(example: Example) -> tuple[str, ...]:
        return (*identity(example.problem), *(turn["content"] for turn in example.turns if turn["role"] != "assistant"))

    examples = read_valid(table, source, read, columns)
    return without_repeats(examples, table, asked) if source.unique else examples


def _is_maths(table: Table, replies: str) -> bool:
    """Say whether RL could find golds here, and so would prompt these rows as maths problems."""
    answers = table.column(ANSWER_COLUMNS)
    if answers is not None and answers != replies:
        return True
    texts = solution_texts(table, replies)
    if replies in (answers, table.column(["solution"])) and are_bare_answers(texts):
        return True
    return mostly_state_answers(texts)


def _from_chat(row: Row, column: str) -> Example:
    messages = read_messages(row.cells[column], row.where)
    roles = [message["role"] for message in messages]
    replies = [i for i, role in enumerate(roles) if role == "assistant" and "user" in roles[:i]]
    if not replies:
        raise UserError(f"{row.where}: no assistant turn follows a user turn; add one or remove the row")
    head = messages[: replies[0]]
    text = [message["content"] for message in head if message["role"] == "user"][-1]
    return Example(Problem(row.id, text, "", None, head, row.cells), messages[replies[0] : replies[-1] + 1])


def _from_pair(row: Row, prompts: str, replies: str, maths: bool) -> Example:
    text, messages = read_prompt(row, prompts)
    if messages is None and not maths:
        messages = [{"role": "user", "content": text}]
    cell = row.cells[replies]
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        cell = solution_text(cell)
    if is_conversation(cell):
        turns = read_messages(cell, row.where)
        if turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
            raise UserError(f"{row.where}: `{replies}` must begin and end with an assistant turn; correct the row")
    elif cell is None or not str(cell).strip():
        raise UserError(f"{row.where}: no text in `{replies}`; fill it in or remove the row")
    else:
        check_characters(str(cell), row.where)
        turns = _assistant(str(cell))
    return Example(Problem(row.id, text, "", None, messages, row.cells), turns)


def _assistant(text: str) -> Messages:
    return [{"role": "assistant", "content": text}]
