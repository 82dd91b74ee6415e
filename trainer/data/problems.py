"""Problems with gold answers."""

from collections.abc import Sequence

from evaluation.limits import MAX_PROBLEM_CHARS, check_length
from rewards.errors import UserError
from trainer.config import SourceConfig
from trainer.data.golds import read_references
from trainer.data.messages import is_conversation, read_messages
from trainer.data.sources import Row, Table, load_table
from trainer.types import Messages, Problem

PROBLEM_COLUMNS = ("problem", "question", "query", "prompt", "instruction", "input", "messages")


def load_problems(source: SourceConfig, key: str) -> list[Problem]:
    """`key` is the config group, "data" or "eval", that messages name."""
    return read_problems(load_table(source, key), source)


def read_problems(table: Table, source: SourceConfig) -> list[Problem]:
    column = problem_column(table, source)
    if column.casefold() == "messages" and ends_in_reply(table.rows[0], column):
        raise UserError(f"{table.name} holds whole chats, not problems with answers; train on it with command=sft")
    problems = []
    for row, reference in zip(table.rows, read_references(table, source.answer_column), strict=True):
        if reference is not None:
            text, messages = read_prompt(row, column)
            problems.append(Problem(row.id, text, reference.gold, reference.solution, messages, row.cells))
    return problems


def problem_column(table: Table, source: SourceConfig) -> str:
    column = table.column(PROBLEM_COLUMNS, source.problem_column, "problem_column")
    if column is None:
        raise table.lacks("problem column", f"set {table.key}.problem_column")
    # A set that has both a problem and a conversation made from it means the model to see the conversation.
    prompt = table.column(["prompt"])
    if source.problem_column is None and prompt and is_conversation(table.rows[0].cells[prompt]):
        return prompt
    return column


def ends_in_reply(row: Row, column: str) -> bool:
    return read_messages(row.cells[column], row.where)[-1]["role"] == "assistant"


def read_prompt(row: Row, column: str) -> tuple[str, Messages | None]:
    """The problem's text, and its conversation if the cell holds one."""
    cell, messages = row.cells[column], None
    if is_conversation(cell):
        messages = read_messages(cell, row.where)
        if messages[-1]["role"] != "user":
            raise UserError(f"{row.where}: `{column}` ends with a {messages[-1]['role']} turn; end it with a user turn")
        cell = messages[-1]["content"]
    if not isinstance(cell, str) or not cell.strip():
        raise UserError(f"{row.where}: no problem text in `{column}`; fill it in or remove the row")
    if messages is None and "final_answer" in row.cells and row.cells.get("context"):
        cell = f"{row.cells['context']}\n\n{cell}"  # OlympiadBench keeps a problem's shared preamble apart
    if messages is None and column.casefold() == "instruction":  # Alpaca's form goes on in `input`
        more = [str(text) for name, text in row.cells.items() if name.casefold() == "input" and text]
        cell = "\n\n".join([cell, *more])
    whole = "".join(message["content"] for message in messages) if messages else cell
    check_length(whole, MAX_PROBLEM_CHARS, f"{row.where}: the problem")
    return cell, messages


def shared_problems(train: Sequence[Problem], held_out: Sequence[Problem]) -> int:
    """How many held-out problems are also trained on, whatever their spacing and letter case."""
    seen = {"".join(problem.text.casefold().split()) for problem in train}
    return sum("".join(problem.text.casefold().split()) in seen for problem in held_out)
