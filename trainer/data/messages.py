"""Conversations as they stand in a cell."""

import json
import re
from typing import Any

from rewards.errors import UserError
from trainer.types import Messages

ROLES = ("system", "developer", "user", "assistant", "tool")
WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")  # a conversation in a CSV cell


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and WRITTEN_OUT.match(cell) is not None)


def read_messages(cell: Any, where: str) -> Messages:
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except ValueError:
            raise UserError(f"{where}: the conversation is text but not JSON; save the file as JSONL") from None
    if not isinstance(cell, list) or not cell:
        raise UserError(f"{where}: the conversation is empty or not a list of messages; correct or remove the row")
    return [read_message(message, where) for message in cell]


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
    # Parquet gives every message the keys of all the others, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
