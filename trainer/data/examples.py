"""Load examples for supervised tuning, and turn them into tokens with the assistant's marked.

An example is a chat, a prompt with a completion, or a problem with a worked solution.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rewards.errors import UserError
from rewards.verifiers import GYM
from trainer.config import DataConfig
from trainer.data.cleaning import check_characters, is_conversation, read_messages, read_valid, without_repeats
from trainer.data.columns import ANSWER_COLUMNS, CHAT_COLUMNS, COMPLETION_COLUMNS, SOLUTION_COLUMNS
from trainer.data.golds import are_bare_answers, mostly_state_answers, solution_text, solution_texts
from trainer.data.problems import continuations, identity, problem_column, read_problems, read_prompt
from trainer.data.prompts import Prompter, as_written, split_start
from trainer.data.sources import Records, Row, Table, load_table
from trainer.data.turns import TurnWriter, eos_token
from trainer.model.templates import ASKED, called
from trainer.types import PLACEHOLDER, Completion, Messages, Problem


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


def encode_example(example: Example, prompter: Prompter, max_length: int) -> Completion:
    """Encode an example behind the prompt that RL would use, in at most `max_length` tokens with that prompt.

    A longer example loses its end and is marked `truncated`. If the prompt alone fills the length, `ids` is empty and
    `trained_tokens` is 0: the caller counts such an example and leaves it out.
    """
    prompt = prompter.encode(example.problem)
    ids: list[int] = []
    trained: list[bool] = []
    before = prompter.render(example.problem)
    pieces = _chat_pieces if prompter.config.style == "chat" else _plain_pieces
    for text, is_reply in pieces(example, prompter):
        tokens = prompter.quoting.tokenize(text, before)
        ids += tokens
        trained += [is_reply] * len(tokens)
        before = text
    kept = max(0, min(len(ids), max_length - len(prompt)))
    while kept and not trained[kept - 1]:  # Tokens after the last trained one would only cost time.
        kept -= 1
    return Completion(prompt[:max_length], ids[:kept], truncated=kept < len(ids), trained=trained[:kept])


def _chat_pieces(example: Example, prompter: Prompter) -> Iterator[tuple[str, bool]]:
    """Yield each reply with its end-of-turn token, and the text between replies. The flag marks the replies.

    Each reply is rendered as the last turn, behind the text that would prompt it. One rendering of the whole chat
    would not do: some templates rewrite earlier turns, and most do not mark the assistant's.
    """
    writer, id = _writer(prompter), example.id
    head, start = split_start(prompter.conversation(example.problem))
    messages = head + [_with_readable_calls(prompter.quoted(turn), id, prompter) for turn in example.turns]
    replies = [index for index in range(len(head), len(messages)) if messages[index]["role"] == "assistant"]
    for index, following in zip(replies, [*replies[1:], None], strict=True):
        before, message = messages[:index], messages[index]
        reply = _after_start(message, start) if start and index == replies[0] else writer.reply(before, message, id)
        between = writer.between(before, _named(messages[index + 1 : following], message), id) if following else ""
        yield reply + writer.ending(message, between), True
        if following:
            yield between.removeprefix(writer.ends.leading(between)[0]), False


@lru_cache(maxsize=1)
def _writer(prompter: Prompter) -> TurnWriter:
    return TurnWriter(prompter)


def _named(answers: Messages, message: dict[str, Any]) -> Messages:
    """Give each tool's reply the name of the tool that was called, since some templates write it."""
    calls = message.get("tool_calls") or []
    names = [call["function"]["name"] for call in calls if "function" in call]
    by_id = dict(zip((call.get("id") for call in calls), names, strict=False))
    for number, answer in enumerate(answers := list(answers)):
        if answer["role"] == "tool" and number < len(names):
            answers[number] = {"name": by_id.get(answer.get("tool_call_id", ""), names[number])} | answer
    return answers


def _with_readable_calls(message: dict[str, Any], id: str, prompter: Prompter) -> dict[str, Any]:
    """Put a message's calls into one form, however they were stored, since the model will learn to write them."""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise UserError(f"row {id}: `tool_calls` must be a list of calls, each with a `function`; correct the row")
    if not any(calls) and not (calls and prompter.tools):
        return message
    return message | {"tool_calls": [_readable_call(call, id, _takes_objects(prompter)) for call in calls]}


def _readable_call(call: dict[str, Any], id: str, as_object: bool) -> dict[str, Any]:
    """Give a call the arguments that the template takes. OpenAI's logs store them as JSON text."""
    function = call.get("function") or call
    stored = arguments = (function.get("arguments") or {}) if isinstance(function, dict) else None
    if isinstance(stored, str):
        with suppress(ValueError):
            arguments = json.loads(stored)
    if not isinstance(arguments, dict) or not function.get("name"):
        raise UserError(f"row {id}: give each tool call a `name`, and `arguments` that are a JSON object")
    if not as_object:
        arguments = stored if isinstance(stored, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


@lru_cache(maxsize=1)
def _takes_objects(prompter: Prompter) -> bool:
    """Say whether the template writes the arguments itself. DeepSeek's older ones paste in JSON text."""
    with suppress(UserError):
        chat = [*ASKED, called([{"role": "tool", "content": ""}])[0]]
        return repr({"text": PLACEHOLDER}) not in prompter.render_chat(chat, "", reply=False)
    return False


def _after_start(message: dict[str, str], start: str) -> str:
    """Return the reply without the start that its prompt ends with. The reply may repeat that start, or go on."""
    reply = as_written(message)
    return reply.removeprefix(start if reply.startswith(start) else start.rstrip())


def _plain_pieces(example: Example, prompter: Prompter) -> Iterator[tuple[str, bool]]:
    style = prompter.config.style
    if len(example.turns) > 1:
        raise UserError(f"row {example.id} has several turns, which prompt={style} cannot show; use prompt=chat")
    _, start = split_start(prompter.conversation(example.problem))
    space = " " if style == "few_shot" and not start else ""
    yield space + _after_start(example.turns[0], start) + eos_token(prompter.tokenizer), True
