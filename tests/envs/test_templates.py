"""A round trip through each chat template in TRL's package: Tether builds and reads back what the template writes."""

import importlib.util
import json
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pytest
from jinja2 import TemplateError
from transformers import AddedToken

from rewards.errors import UserError
from tests.envs.support import Stage
from tests.tiny import make_tokenizer
from trainer.config import PromptConfig
from trainer.data import Example, encode_example
from trainer.data.cleaning import read_messages
from trainer.data.prompts import Prompter
from trainer.data.turns import TurnWriter
from trainer.envs.calls import Call, choose_syntax
from trainer.envs.tools import Tools
from trainer.model.templates import PromptRules, turn_ends
from trainer.types import Problem

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
QUICK = ("gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_medium_3_5", "olmo3_instruct", "qwen3_5_think")
EVERY = [
    pytest.param(file.stem, marks=[] if file.stem in QUICK else [pytest.mark.slow])
    for file in sorted(FOLDER.glob("*.jinja"))
]
# What the real tokenizers hold as added tokens. The second kind is not special.
SPECIAL = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\|\"\|>|<\w+_of_\w+>|</s>|</?assistant>|\[/?(?:INST|ARGS|TOOL_[A-Z]+)\]"
PLAIN = r"</?(?:think|tool_call|tool_response|function_calls)>"
# A thought with nothing in it, which templates write in a prompt or in the last turn, and drop from earlier turns.
NO_THOUGHT = re.compile(r"(?:<think>\s*)?</think>\s*|<think>\s*|<\|channel>thought\n<channel\|>")
USER = {"role": "user", "content": "Where is it?"}
ARGUMENTS = {"place": "Oslo 2", "code": "007", "days": 3, "exact": False, "hours": [6, 18]}


def forecast(place: str, code: str, days: int, exact: bool, hours: list[int]) -> str:
    """Forecast the weather.

    Args:
        place: Where.
        code: Its code.
        days: How far ahead.
        exact: Whether to be exact.
        hours: At which hours.
    """


TOOLS = Tools({"my.forecast": forecast})


def tokenizer_for(template):
    tokenizer = make_tokenizer("qwen2")
    tokenizer.chat_template = template
    tokenizer.add_tokens([AddedToken(token, special=True) for token in sorted(set(re.findall(SPECIAL, template)))])
    tokenizer.add_tokens(sorted(set(re.findall(PLAIN, template))))
    own = [token for token in ("<｜end▁of▁sentence｜>", "</s>") if token in template]
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": own[0] if own else "<|endoftext|>"})
    return tokenizer


def published(name):
    return tokenizer_for((FOLDER / f"{name}.jinja").read_text("utf-8"))


def rendered(tokenizer, chat, tools=(), reply=True):
    settings = {"tools": list(tools) or None, "add_generation_prompt": reply, "enable_thinking": False}
    return tokenizer.apply_chat_template(chat, tokenize=False, **settings)


def said(text):
    return {"role": "assistant", "content": text}


def calling(*arguments):
    calls = [{"name": "forecast", "arguments": one} for one in arguments]
    made = [{"id": f"call{n:05}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return said("") | {"tool_calls": made}


def answered(*texts):
    return [
        {"role": "tool", "name": "forecast", "tool_call_id": f"call{n:05}", "content": text}
        for n, text in enumerate(texts)
    ]


def assert_round_trip(tokenizer, turn, answers, tools=()):
    """SFT's tokens are the template's, its trained turns end at a stop, and an episode is given the same tokens."""
    prompter = Prompter(PromptConfig(system=None), tokenizer, tools=tools)
    example = encode_example(
        Example(Problem("p", USER["content"], ""), [turn, *answers, said("Done")]), prompter, 10**5
    )
    start = example.trained.index(False) if False in example.trained else None
    end = example.trained.index(True, start)
    own, gap = example.ids[:start], example.ids[start:end]

    built = tokenizer.decode([*example.prompt, *own, *gap])
    wanted = rendered(tokenizer, [USER, turn, *answers], tools)
    # Sampling cannot stop at the <|end|> of gpt-oss, so the model's turn keeps the ending of a last turn.
    wanted = wanted.replace("North<|end|><|start|>", "North<|return|><|start|>")
    assert NO_THOUGHT.sub("", built) == NO_THOUGHT.sub("", wanted)
    assert built[-8:] == wanted[-8:]

    stops = {tokenizer.eos_token, *turn_ends(tokenizer).stops}
    for reply in (own, example.ids[end:]):
        tokens = tokenizer.convert_ids_to_tokens(reply)
        assert [token for token in tokens if token in stops] == tokens[-1:]
        assert not re.search(r"<think>(?!.*</think>)", tokenizer.decode([*example.prompt[-3:], *reply]), re.S)
    assert TurnWriter(prompter).after(own[-1], answers) == gap
    return prompter, tokenizer.decode(own[:-1])


@pytest.mark.parametrize("name", EVERY)
def test_a_chat_is_built_as_the_template_writes_it(name):
    tokenizer = published(name)
    if USER["content"] not in rendered(tokenizer, [USER]):  # These vision templates show only lists of parts.
        assert name.startswith(("idefics", "llava", "smolvlm"))
        with pytest.raises(UserError, match="does not show"):
            Prompter(PromptConfig(system=None), tokenizer)
        return
    assert_round_trip(tokenizer, said("North"), [{"role": "user", "content": "Go on."}])


@pytest.mark.parametrize("name", EVERY)
def test_calls_are_built_and_read_back_or_refused_for_the_true_reason(name):
    tokenizer, tools = published(name), TOOLS.schemas
    if "forecast" not in rendered(tokenizer, [USER], tools):
        with pytest.raises(UserError, match="does not show"):
            Prompter(PromptConfig(system=None), tokenizer, tools=tools)
        return
    if "Oslo" not in rendered(tokenizer, [USER, calling(ARGUMENTS)], tools, reply=False):
        with pytest.raises(UserError, match="does not write the tool calls"):
            choose_syntax(TurnWriter(Prompter(PromptConfig(system=None), tokenizer, tools=tools)))
        return
    prompter, turn = assert_round_trip(tokenizer, calling(ARGUMENTS), answered("Rain"), tools)
    writer = TurnWriter(prompter)
    writer.check("tool")
    syntax = choose_syntax(writer)
    content, (call,) = syntax(turn, TOOLS.types)
    assert NO_THOUGHT.sub("", content).strip() == "" and call.name == "forecast"
    assert repr(sorted(call.arguments.items())) == repr(sorted(ARGUMENTS.items()))

    tags = ARGUMENTS | {"place": "a </think> b </tool_call> c <tool_call> d </parameter> e </function_calls> f"}
    assert syntax(writer.written(calling(tags)), TOOLS.types)[1] == [Call("forecast", tags)]
    assert syntax(writer.written(said('{"name": "Oslo", "rain": 3}')), TOOLS.types)[1] == []

    two = calling(ARGUMENTS, ARGUMENTS | {"place": "Bergen"})
    try:
        writes_two = "Bergen" in rendered(tokenizer, [USER, two], tools, reply=False)
    except TemplateError:
        writes_two = False
    if writes_two:
        _, turn = assert_round_trip(tokenizer, two, answered("Rain", "Snow"), tools)
        assert [call.arguments["place"] for call in syntax(turn, TOOLS.types)[1]] == ["Oslo 2", "Bergen"]
    else:
        with pytest.raises(UserError, match="every tool call|refuses row"):
            writer.written(two)


def gap_after(tokenizer, last, answers, tools=()):
    writer = TurnWriter(Prompter(PromptConfig(), tokenizer, tools=tools))
    return tokenizer.decode(writer.after(tokenizer.convert_tokens_to_ids(last), answers))


@pytest.mark.parametrize(
    ("name", "last", "opening"),
    [
        ("olmo3_instruct", "<|endoftext|>", "\n<|im_start|>user"),
        ("olmo3_instruct", "<|im_end|>", "\n<|im_start|>user"),
        ("gptoss", "<|return|>", "<|start|>user"),
        ("llama3_1", "<|eom_id|>", "<|start_header_id|>user"),
        ("glm4moe", "<|user|>", "\nMore"),
        ("glm4moe", "<|endoftext|>", "<|user|>\nMore"),
        ("gptoss", "a", "<|end|><|start|>user"),
    ],
)
def test_a_turn_is_closed_once_whichever_end_it_drew(name, last, opening):
    assert gap_after(published(name), last, [{"role": "user", "content": "More"}]).startswith(opening)


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("inkling", ["<|content_model_end_sampling|>"]),
    ],
)
def test_sampling_stops_at_the_end_of_a_turn_and_not_at_the_end_of_a_thought(name, stops):
    assert set(turn_ends(published(name)).stops) == set(stops)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "glm5_3", "qwen3_thinking_2507"])
def test_a_reply_without_reasoning_closes_the_block_that_the_prompt_opened(name):
    tokenizer = published(name)
    for reply, closes in (
        ("Nine", r"\s*</think>\s*Nine"),
        ("<think>\nHm\n</think>\n\nNine", r"\s*Hm\s*</think>\s*Nine"),
    ):
        example = encode_example(
            Example(Problem("p", "?", ""), [said(reply)]), Prompter(PromptConfig(), tokenizer), 999
        )
        assert tokenizer.decode(example.prompt).rstrip().endswith("<think>")
        assert re.fullmatch(closes, tokenizer.decode(example.ids[:-1]))


def test_a_reply_keeps_its_channel_where_the_template_rewrites_earlier_turns():
    tokenizer = published("gptoss")
    turns = [calling(ARGUMENTS) | {"thinking": "Ask."}, *answered("Rain"), said("Wet") | {"thinking": "So."}]
    prompter = Prompter(PromptConfig(), tokenizer, tools=TOOLS.schemas)
    text = tokenizer.decode(encode_example(Example(Problem("p", "?", ""), turns), prompter, 10**5).ids)
    assert text.startswith("<|channel|>analysis<|message|>Ask.")
    assert text.endswith("analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Wet<|return|>")


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_fixed_clock_changes_only_the_date(name, monkeypatch):
    tokenizer, then = published(name), datetime(2031, 2, 3)
    tokenizer.prompt_rules = PromptRules(then.isoformat())
    fixed = Prompter(PromptConfig(system=None), tokenizer).render(Problem("p", USER["content"], ""))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: then))
    assert "2031" in fixed and fixed == rendered(tokenizer, [USER])


def test_an_unknown_form_is_refused_unless_the_tokenizer_has_a_response_template():
    template = (FOLDER / "qwen2_5.jinja").read_text().replace("tool_call>", "action>")
    tokenizer, tools = tokenizer_for(template), TOOLS.schemas
    prompter, turn = assert_round_trip(tokenizer, calling(ARGUMENTS), answered("Rain"), tools)
    with pytest.raises(UserError, match="writes a tool call as '<action>.*cannot read.*response_template"):
        choose_syntax(TurnWriter(prompter))
    calls = {"open": "<action>", "close": "</action>", "content": "json", "repeats": True}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    syntax = choose_syntax(TurnWriter(prompter))
    assert syntax("Wait." + turn, TOOLS.types) == ("Wait.", [Call("forecast", ARGUMENTS)])
    assert syntax(turn.replace('"days"', "days"), TOOLS.types)[1][0].fault
    assert syntax("Rain", TOOLS.types) == ("Rain", [])


STORED = [{"place": "Oslo", "near": {"lake": "Mjøsa"}}, {"place": "Rome", "days": 2, "near": {"hill": 7}}]


@pytest.mark.parametrize("tools", [(), TOOLS.schemas], ids=["no tools", "tools"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4"])
def test_sft_trains_on_the_same_tokens_however_the_calls_are_stored(name, tools):
    prompter = Prompter(PromptConfig(), published(name), tools=tools)

    def encoded(chats):
        chats = [read_messages(chat, "row") for chat in chats]
        return [encode_example(Example(Problem("p", "?", ""), chat[1:]), prompter, 10**5).ids for chat in chats]

    def chats(stored, answers=None):
        return [[USER, calling(arguments), *(answers or answered("Rain")), said("Wet")] for arguments in stored]

    wanted = encoded(chats(STORED))
    assert encoded(chats(map(json.dumps, STORED))) == wanted
    assert encoded(pyarrow.array(chats(STORED[::-1])).to_pylist())[::-1] == wanted
    assert encoded(chats(STORED, [{"role": "tool", "tool_call_id": "call00000", "content": "Rain"}])) == wanted
    assert "days" in prompter.tokenizer.decode(encoded(chats([{"days": None}]))[0])


@pytest.mark.parametrize("arguments", [{"days": 2}, '{"days": 2}'])
def test_a_template_that_pastes_arguments_in_gets_json_text(arguments):
    turn = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ 'CALL ' + c.function.arguments }}{% endfor %}<|im_end|>"
    tokenizer = tokenizer_for("{% for m in messages %}" + turn + "{% endfor %}")
    example = Example(Problem("p", "?", ""), [calling(arguments)])
    ids = encode_example(example, Prompter(PromptConfig(), tokenizer), 999).ids
    assert tokenizer.decode(ids) == 'CALL {"days": 2}<|im_end|>'


def test_a_tool_gets_the_tags_that_its_argument_holds(tiny):
    def echo(text: str) -> str:
        """Repeat.

        Args:
            text: What.
        """
        return text

    stage = Stage(tiny("qwen3"), "model.chat_template=chatml_tools", "rollout.tools=[my.echo]", **{"my.echo": echo})
    text = "split on </think> or </tool_call>"
    call = f'<tool_call>{{"name": "echo", "arguments": {{"text": "{text}"}}}}</tool_call>'
    (completion,) = stage.play([f"<think>Hm.</think>{call}<|im_end|>", "<|im_end|>"])
    assert [message["content"] for message in completion.episode.messages] == ["<think>Hm.</think>", text, ""]
