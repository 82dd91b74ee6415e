"""Conversations as they stand in a cell."""

import re
from typing import Any

from evaluation.files.json_text import DOUBLE_THEM, lost_backslash, parse_json, reason
from rewards.errors import UserError
from trainer.data.cleaning import check_characters
from trainer.types import Messages

ROLES = ("system", "developer", "user", "assistant", "tool")
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")  # a conversation in a CSV cell


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and WRITTEN_OUT.match(cell) is not None)


def read_messages(cell: Any, where: str) -> Messages:
    if isinstance(cell, str):
        try:
            cell = parse_json(cell)
        except ValueError as error:
            raise UserError(
                f"{where}: the conversation is text but not JSON ({reason(error)}); fix it, or save the file as JSONL"
            ) from None
        if (lost := lost_backslash(cell)) and lost.grave:
            raise UserError(f"{where}: the conversation has {lost}; {DOUBLE_THEM}")
    if not isinstance(cell, list) or not cell:
        raise UserError(f"{where}: the conversation is empty or not a list of messages; correct or remove the row")
    messages = [read_message(message, where) for message in cell]
    # Parquet gives every message and every call the keys of all the others, as nulls. Elsewhere a null is a value.
    if all("tool_calls" in message for message in cell):
        return [without_nulls(message) for message in messages]
    return messages


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def read_message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise UserError(f"{where}: give each message a `content` and a `role`, one of {', '.join(ROLES)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UserError(f"{where}: a {message['role']} message's `content` is not text; correct or remove the row")
    check_characters(content, where)
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
