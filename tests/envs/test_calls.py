"""Calls as models write them, which is not always as their templates do."""

from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.envs.calls import SYNTAXES, Call
from trainer.envs.tools import Tools

JSON, XML, BARE, GLM, HARMONY, MISTRAL, GEMMA, OLMO, LFM, *_ = SYNTAXES
F = Call("f", {"x": "y"})


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (float | None, "None", None),
        (float | None, "null", None),
        (float | None, "2.5", 2.5),
        (str | None, "None", None),
        (str | None, "12", "12"),
        (str, "None", "None"),
        (str, "[1]", "[1]"),
        (str | list[str], '["a"]', ["a"]),
        (str | list[str], "12", "12"),
        (int | str, "012", "012"),
        (int | dict[str, int], '{"a": 1}', {"a": 1}),
        (list[bool], "[True, false]", [True, False]),
        (Any, "4", 4),
        (Any, "four", "four"),
        (int, "many", "many"),
    ],
)
def test_the_type_hint_decides_what_untyped_text_means(hint, text, value):
    def f(x):
        """Do it.

        Args:
            x: A value.
        """

    f.__annotations__["x"] = hint
    types = Tools({"my.f": f}).types
    for syntax, turn in (
        (XML, f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"),
        (GLM, f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call>"),
    ):
        assert repr(syntax(turn, types)[1]) == repr([Call("f", {"x": value})])


@pytest.mark.parametrize(
    ("syntax", "turn", "calls"),
    [
        (JSON, '<tool_call>{"name": "f", "arguments": {"x": "y"}}', [F]),
        (JSON, '<tool_call>{"name": "f", "arguments": {"x": "y"}}' * 2, [F, F]),
        (JSON, 'I need <tool_call> tags.</think><tool_call>{"name": "f", "arguments": {"x": "y"}}</tool_call>', [F]),
        (JSON, '<tool_call>{"name": "f"}</tool_call></think>No.', []),
        (BARE, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": "y"}}', [F]),
        (BARE, '<think>Hm.</think>\n{"name": "f", "parameters": {"x": "y"}}', [F]),
        (BARE, '{"name": "f"}', [Call("f")]),
        (BARE, '{"name": "g", "parameters": {}}', [Call("g")]),
        (BARE, '{"name": "Ada"}', []),
        (BARE, '{"type": "prime", "value": 7}', []),
        (BARE, '{"name": "BERT", "parameters": 110, "year": 2018}', []),
        (BARE, '{"name": "Ada", "born": 1815} is the record.', []),
        (HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": "y"}', [F]),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Use to=functions.f?<|end|><|start|>assistant<|channel|>final<|message|>No",
            [],
        ),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"x": "y"}, "id": "a"}, {"name": "f"}]', [F, Call("f")]),
        (
            GEMMA,
            '<|tool_call>call:f{x:{a:[1,<|"|>{c:"d"}<|"|>]}}<tool_call|>',
            [Call("f", {"x": {"a": [1, '{c:"d"}']}})],
        ),
        (GEMMA, '<|tool_call>call:f{x:<|"|><|"|>,y:None}<tool_call|>', [Call("f", {"x": "", "y": None})]),
        (OLMO, '<function_calls>f(x="y")\nf(x=null)</function_calls>', [F, Call("f", {"x": None})]),
        (LFM, "<|tool_call_start|>[f(x='a\nb')]<|tool_call_end|>", [Call("f", {"x": "a\nb"})]),
    ],
)
def test_variants_of_each_form(syntax, turn, calls):
    assert syntax(turn, {"f": {}})[1] == calls


@pytest.mark.parametrize(
    ("syntax", "turn"),
    [
        (JSON, '<tool_call>{"name": "f"} and more</tool_call>'),
        (XML, '<tool_call>{"name": "f"}</tool_call>'),
        (XML, "<tool_call><function=f><parameter=x>y</function></tool_call>"),
        (BARE, '{"name": "f", "parameters": {"x": }}'),
        (GLM, "<tool_call>f<arg_key>x</arg_key></tool_call>"),
        (HARMONY, " to=functions.f<|channel|>commentary json<|message|>{oops"),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]x"),
        (GEMMA, "<|tool_call>call:f{x:<tool_call|>"),
        (OLMO, "<function_calls>f(x=open('a'))</function_calls>"),
        (LFM, "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
    ],
)
def test_a_broken_call_is_one_fault(syntax, turn):
    (call,) = syntax(turn, {"f": {}})[1]
    assert call.fault


PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "<parameter=x>", "</parameter>", "</function>", "</think>"]
PIECES += ["<|tool_call>call:f", '<|"|>', "<function_calls>", "[TOOL_CALLS]", '{"name": ', '"f"', "f(x=", *"{}[]():1\0"]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_text_raises(text):
    for syntax in SYNTAXES:
        content, calls = syntax(text, {"f": {"x": {"type": "integer"}}})
        assert calls or content == text
