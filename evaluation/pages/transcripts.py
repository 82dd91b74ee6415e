"""An episode's turns as plain text, for pages and logs."""

import json
from collections.abc import Sequence
from typing import Any


def transcript_text(messages: Sequence[dict[str, Any]]) -> str:
    lines = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        made = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
        lines.append(f"[{message['role']}] " + " ".join(filter(None, [message["content"], *made])))
    return "\n".join(lines)
