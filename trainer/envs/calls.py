"""Read tool calls out of a model's turn, in the forms that chat templates write them.

A turn is read from left to right, and each call to its own end, so a tag inside an argument is part of the argument.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rewards.errors import UserError

Types = Mapping[str, Mapping[str, Any]]  # This holds the JSON schema of each argument of each tool.

END_OF_THOUGHT = r"</(?:seed:)?think>|\[/THINK\]|<channel\|>"
UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
JSON_TYPES = {"integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}
DECODER = json.JSONDecoder(strict=False)
GEMMA_PARTS = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s{}\[\],:<]+)(?=\s*:)|(?P<end><tool_call\|>|\Z)', re.S
)


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # This says why the call cannot be read.


Syntax = Callable[[str, Types], tuple[str, list[Call]]]  # A syntax returns the text around the calls, and the calls.
# A body returns the calls after an opening, and where they end.
Body = Callable[[re.Match[str], Types], tuple[list[Call], int]]


@dataclass(frozen=True)
class Form:
    """In this form, calls stand between an opening and a closing pattern. A stop token may replace the closing."""

    opening: str
    body: Body
    closing: str
    fault: str = "the call is not valid JSON"

    def __call__(self, text: str, types: Types) -> tuple[str, list[Call]]:
        marks = re.compile(f"(?P<thought>{END_OF_THOUGHT})|{self.opening}")
        ending = re.compile(rf"\s*(?:{self.closing}|\Z)")
        content, calls, at = "", list[Call](), 0
        while mark := marks.search(text, at):
            if mark["thought"]:  # A call that is only thought about is not made.
                content, calls, at = text[: mark.end()], [], mark.end()
                continue
            content += text[at : mark.start()]
            try:
                found, at = self.body(mark, types)
                at = _after_spaces(text, at)
                if not (closed := ending.match(text, at)) and not marks.match(text, at):
                    raise ValueError("text follows the call's arguments")
                calls, at = calls + found, closed.end() if closed else at
            except UNREADABLE:
                calls, at = [*calls, Call(fault=self.fault)], mark.end()
        return content + text[at:], calls


def _json(mark: re.Match[str], types: Types) -> tuple[list[Call], int]:
    """Read JSON: only the arguments if the opening named the tool, and else a whole call or a list of calls."""
    value, end = DECODER.raw_decode(mark.string, _after_spaces(mark.string, mark.end()))
    if name := _name(mark):
        value = {"name": name, "arguments": value}
    return [_from_object(one) for one in (value if isinstance(value, list) and value else [value])], end


def _after_spaces(text: str, at: int) -> int:
    return found.start() if (found := re.compile(r"\S").search(text, at)) else len(text)


def _name(mark: re.Match[str]) -> str:
    return mark.groupdict().get("name") or ""


def _from_object(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call(fault='the call has no "name"')
    arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
    return Call(call["name"], arguments) if isinstance(arguments, dict) else Call(fault="the arguments have no names")


def _gemma(mark: re.Match[str], types: Types) -> tuple[list[Call], int]:
    """Read Gemma 4's calls, which are JSON with bare keys and with a token for the quotation mark."""
    text, at, rewritten = mark.string, mark.end(), ""
    for part in GEMMA_PARTS.finditer(text, at):
        rewritten += re.sub(r"\bNone\b", "null", text[at : part.start()])
        if part["end"] is not None:
            break
        rewritten, at = rewritten + json.dumps(part["key"] or part["text"]), part.end()
    return [_from_object({"name": _name(mark), "arguments": json.loads(rewritten)})], part.start()


def _python(closing: str, mark: re.Match[str], types: Types) -> tuple[list[Call], int]:
    """Read Python calls with literal keyword arguments, one to a line or in a list. Nothing is evaluated."""
    for end in re.compile(rf"{closing}|\Z").finditer(mark.string, mark.end()):
        with suppress(SyntaxError):  # The closing tag may be inside a string.
            lines = ast.parse(_escaped(mark.string[mark.end() : end.start()].strip())).body
            values = [getattr(line, "value", None) for line in lines]
            nodes = [node for value in values for node in getattr(value, "elts", [value])]
            return [_from_node(node) for node in nodes or [None]], end.start()
    raise ValueError("no call")


def _escaped(source: str) -> str:
    """Escape the line breaks inside strings, which some templates write as they are."""
    strings = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
    return re.sub(strings, lambda found: found[0].replace("\n", "\\n"), source, flags=re.S)


def _from_node(node: Any) -> Call:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("no call with named arguments")
    return Call(ast.unparse(node.func), {str(keyword.arg): _literal(keyword.value) for keyword in node.keywords})


def _literal(node: ast.AST) -> Any:
    """Read a value in Python's or in JSON's spelling, and return it as JSON would give it."""
    return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(node))))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _tags(opening: str, closing: str, last: str, mark: re.Match[str], types: Types) -> tuple[list[Call], int]:
    """Read arguments in tags. A value ends at the closing tag that comes before the next argument or the call's end."""
    following = re.sub(r"\?P<\w+>", "?:", opening)
    argument = re.compile(rf"\s*{opening}(?P<value>.*?){closing}(?=\s*(?:{following}|{last}|\Z))", re.S)
    arguments: dict[str, Any] = {}
    at, schemas = mark.end(), types.get(name := _name(mark), {})
    if not name:
        raise ValueError("no name")
    while found := argument.match(mark.string, at):
        schema = schemas.get(found["key"], {"type": "string"})
        if is_text := found.groupdict().get("is_text"):  # DeepSeek V4 says which values are text.
            schema = {"type": "string"} if is_text == "true" else {}
        arguments[found["key"]], at = _typed(found["value"], schema), found.end()
    return [Call(name, arguments)], at


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Convert an argument by the tool's type hint, since tags write 7 and "7" alike."""
    kinds = _kinds(schema)
    if kinds == {"string"}:
        return text
    try:
        value = json.loads(text, strict=False)
    except UNREADABLE:
        try:
            value = _literal(ast.parse(text.strip(), mode="eval"))
        except UNREADABLE:
            return text
    if kinds and "string" not in kinds:
        return value
    fits = [isinstance(value, JSON_TYPES[kind]) for kind in kinds & JSON_TYPES.keys()]
    return value if any(fits) or (value is None and "null" in kinds) or not (kinds or isinstance(value, str)) else text


def _kinds(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type", [])
    kinds = {declared} if isinstance(declared, str) else set(declared)
    kinds = kinds.union(*map(_kinds, schema.get("anyOf", [])))
    return kinds | {"null"} if kinds and schema.get("nullable") else kinds


def _tagged(opening: str, argument: tuple[str, str], closing: str, example: str) -> Form:
    return Form(opening, partial(_tags, *argument, closing), closing, f"the call is not {example}")


def _in_python(opening: str, closing: str) -> Form:
    return Form(opening, partial(_python, closing), closing, "the call is not name(argument=value)")


def bare_json(text: str, types: Types) -> tuple[str, list[Call]]:
    """Read Llama 3's form, where the whole turn is `{"name": …, "parameters": {…}}`. Other JSON is an answer."""
    thought = re.match(rf"(?!\s*(?:<\|python_tag\|>|\{{)).*?(?:{END_OF_THOUGHT})|", text, re.S)[0]  # type: ignore[index]
    said = text.removeprefix(thought).strip()
    body = said.removeprefix("<|python_tag|>").lstrip()
    if not body.startswith("{"):
        return text, []
    try:
        value = DECODER.decode(body)
    except UNREADABLE:
        named = re.match(
            r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"(,\s*"(?:parameters|arguments)")?', body
        )
        meant = body != said or (named and (named[1] in types or named[2]))
        return (thought, [Call(fault=Form.fault)]) if meant else (text, [])
    keys = value.keys() - {"type", "id"}
    has_arguments = keys in ({"name", "parameters"}, {"name", "arguments"})
    meant = body != said or has_arguments or (keys == {"name"} and str(value["name"]) in types)
    return (thought, [_from_object(value)]) if meant else (text, [])


NAME = r"(?P<name>[\w.-]++)"
# The comment on each form names the models that write it.
SYNTAXES: tuple[Syntax, ...] = (
    Form("<tool_call>", _json, "</tool_call>"),  # Qwen2.5, Qwen3 and Hermes
    _tagged(  # Qwen3.5, Qwen3-Coder and Nemotron 3
        r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>)?",
        (r"<parameter=(?P<key>[^>\n]+)>\n?", r"\n?</parameter>"),
        r"</function>\s*(?:</tool_call>|(?=<tool_call>)|\Z)",
        "<function=name><parameter=name>value</parameter></function>",
    ),
    bare_json,
    _tagged(  # GLM and Laguna
        rf"<tool_call>\s*{NAME}?",
        (r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>"),
        "</tool_call>",
        "name<arg_key>name</arg_key><arg_value>value</arg_value>",
    ),
    Form(  # gpt-oss, which may name the tool before or after the channel
        rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.{NAME}"
        r"(?:[\w ]|<\|(?:channel|constrain)\|>){0,40}<\|message\|>",
        _json,
        r"<\|(?:call|end)\|>",
    ),
    Form(rf"\[TOOL_CALLS\](?:{NAME}(?:\[CALL_ID\]\w+)?\[ARGS\])?", _json, r"(?=\[TOOL_CALLS\])"),  # Mistral
    Form(rf"<\|tool_call>(?:call:{NAME})?", _gemma, r"<tool_call\|>", "the call is not call:name{argument:value}"),
    _in_python("<function_calls>", "</function_calls>"),  # OLMo 3
    _in_python(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"),  # LFM2
    _tagged(  # DeepSeek V4
        rf'(?:<｜DSML｜ calls>\s*)?<｜DSML｜ invoke name="{NAME}">',
        (r'<｜DSML｜ parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">', "</｜DSML｜ parameter>"),
        r"</｜DSML｜ invoke>(?:\s*</｜DSML｜ calls>)?",
        "in the form that the prompt describes",
    ),
    _tagged(  # Muse
        rf"(?:(?:<\|eom\|><\|start\|>assistant)? ?to=[\w.-]+<\|message\|>)?(?:<atem:function_calls>\s*)?"
        rf'<atem:invoke name="{NAME}">',
        (r'<atem:parameter name="(?P<key>[^"]+)">', "</atem:parameter>"),
        r"</atem:invoke>(?:\s*</atem:function_calls>)?",
        "in the form that the prompt describes",
    ),
    Form(  # Inkling
        r"(?:<\|content_text\|><\|end_message\|>)?(?:<\|message_model\|>)?[\w.-]{0,64}<\|content_invoke_tool_json\|>",
        _json,
        r"<\|end_message\|>",
    ),
)


def from_tokenizer(tokenizer: Any, asked: str, ending: str, tools: Sequence[dict[str, Any]]) -> Syntax:
    """Read calls with the tokenizer's `response_template`, which needs the prompt and the turn's stop token too."""

    def read(text: str, types: Types) -> tuple[str, list[Call]]:
        try:
            message = tokenizer.parse_response(text + ending, prefix=asked, tools=list(tools))
        except (*UNREADABLE, KeyError):
            return text, [Call(fault="the call is not in the form that the prompt describes")]
        calls = [_from_object(call.get("function", call)) for call in message.get("tool_calls") or []]
        return message.get("content") or "", calls

    return read


def choose_syntax(writer: Any) -> Syntax:
    """Choose the form that reads back a call which the chat template has written. `writer` is its `TurnWriter`."""
    prompter = writer.prompter
    call = Call(prompter.tools[0]["function"]["name"], {"first": "a b", "second": "c"})
    made = {"id": "call00000", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    message = {"role": "assistant", "content": "", "tool_calls": [made]}
    written, syntaxes = writer.written(message), list(SYNTAXES)
    if prompter.tokenizer.response_template:
        asked = prompter.render_chat([{"role": "user", "content": "?"}], "with rollout.tools", reply=True)
        syntaxes.append(from_tokenizer(prompter.tokenizer, asked, writer.ending(message), prompter.tools))
    for syntax in syntaxes:
        if syntax(written, {})[1] == [call]:
            return syntax
    raise UserError(
        f"the model's chat template writes a tool call as {written!r:.200}, which Tether cannot read; save the "
        "tokenizer with a response_template, set model.chat_template to another, or read the calls in a rollout.env"
    )
