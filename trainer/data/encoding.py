"""Turn a supervised example into tokens, and mark those that the assistant writes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rewards.errors import UserError
from trainer.data.examples import Example
from trainer.data.prompts import Prompter, as_written, split_start
from trainer.data.turns import TurnWriter, eos_token
from trainer.model.turn_ends import ASKED, called
from trainer.types import PLACEHOLDER, Completion, Messages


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
