"""Make tools of plain typed functions: describe them to the chat template, and reply to each call."""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rewards.errors import UserError
from rewards.user_code.secrets import hide_in_reply
from trainer.envs.arithmetic import calculator
from trainer.envs.calls import Call
from trainer.envs.timed import Overdue, within
from trainer.envs.workers import Workers, error_reply, obstacle
from trainer.system.sentinel import Sentinel

log = logging.getLogger(__name__)

Schema = dict[str, Any]


def _describe_tools(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Schema]:
    """Return each function's JSON schema, by its entry in `rollout.tools`. transformers makes them, as for TRL."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas: dict[str, Schema] = {}
    for path, function in functions.items():
        try:
            schema = get_json_schema(function)
        except (DocstringParsingException, TypeHintParsingException, TypeError, NameError, ValueError) as error:
            raise UserError(
                f"rollout.tools: {path} cannot be described to the model ({error}); a tool is a function with type "
                "hints, and a docstring that has a line for each argument under `Args:`"
            ) from None
        name = schema["function"]["name"]
        if any(other["function"]["name"] == name for other in schemas.values()):
            raise UserError(f"rollout.tools has two functions named {name}; rename one")
        schemas[path] = schema
    return schemas


class Tools:
    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        """The keys of `functions` are their entries in `rollout.tools`."""
        described = _describe_tools(functions)
        self.schemas = tuple(described.values())
        named = {path: schema["function"] for path, schema in described.items()}
        self.functions = {named[path]["name"]: function for path, function in functions.items()}
        self.types = {tool["name"]: tool["parameters"]["properties"] for tool in named.values()}
        self.workers: Workers | None = None

    def start_workers(self, others: list[Any], seconds: float) -> None:
        """Move each of the user's tools that shares no state with this process to worker processes."""
        movable = {}
        for name, function in self.functions.items():
            if function is calculator:  # The calculator bounds its own work.
                continue
            if reason := obstacle(function, [*self.functions.values(), *others]):
                log.info("The tool %s runs in the trainer's process, because %s", name, reason)
            else:
                log.info("The tool %s runs in worker processes, since it keeps no state", name)
                movable[name] = function
        self.workers = Workers(movable, seconds) if movable else None

    def answer(self, call: Call, seconds: float, sentinel: Sentinel) -> tuple[str, str | None]:
        """Return the reply, and the kind of fault that it reports: `malformed`, `error`, `timeout` or None."""
        if call.fault:
            return f"Error: {call.fault}", "malformed"
        if not (function := self.functions.get(call.name)):
            return f"Error: there is no tool {call.name!r}; use {', '.join(self.functions)}", "malformed"
        try:
            inspect.signature(function).bind(**call.arguments)
        except TypeError as error:
            return f"Error: {error}", "malformed"
        try:
            if self.workers and call.name in self.workers.names:
                return hide_in_reply(self.workers.run_tool(call.name, call.arguments)), None
            watch = partial(sentinel.watching, f"the tool {call.name}, called with {call.arguments!r:.200}")
            return hide_in_reply(str(within(seconds, partial(function, **call.arguments), watch))), None
        except Overdue:
            return f"Error: no result within {seconds:g} seconds", "timeout"
        except BaseException as error:  # This includes a call of sys.exit().
            return error_reply(error), "error"


def as_message(content: str, calls: list[Call]) -> dict[str, Any]:
    """Write an assistant's turn as chat templates and TRL's reward functions take it."""
    made = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": made} if made else {})
