"""Chat templates: replace a model's own, fix the date that one writes, and find how one ends the model's turns."""

import re
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rewards.errors import UserError
from trainer.config import CHATML_TOOLS
from trainer.system.downloads import one_line
from trainer.types import PLACEHOLDER

# This is ChatML with tools, for models such as SmolLM2 whose own template has none. Calls look like Qwen's.
WITH_TOOLS = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- if system or tools %}
    {{- '<|im_start|>system\\n' + system + ('\\n\\n' if system and tools else '') }}
    {%- if tools %}
        {{- 'Tools:' }}
        {%- for tool in tools %}{{ '\\n' }}{{ tool.function | tojson }}{% endfor %}
        {{- '\\nCall one with <tool_call>{"name": ..., "arguments": {...}}</tool_call>' }}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if not (loop.first and message.role == 'system') %}
        {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {%- set call = call.function or call %}
            {{- '<tool_call>' }}{{ {'name': call.name, 'arguments': call.arguments} | tojson }}{{ '</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
""".strip()

# These are the parts of the small chats that are rendered to learn what a template writes.
ASKED = [{"role": "user", "content": "Hello"}]
REPLY = {"role": "assistant", "content": PLACEHOLDER}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # A message may hold its reasoning under these.
END_OF_MESSAGE = "<|eom_id|>"  # Llama 3 may end a call with this token, which its templates seldom write.
ARGUMENTS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "a1b2", "description": "A tool.", "parameters": ARGUMENTS}}


@dataclass(frozen=True)
class PromptRules:
    """What a run keeps from its start, so that its prompts are the same when it resumes."""

    clock: str | None = None  # A template that writes the date is given this time, in ISO form.
    # A run from before these rules has this false. It goes on without quoting its data's control tokens, without
    # closing empty think blocks in SFT, and without stopping at its teacher's end of turn.
    revised: bool = True


def rules_of(tokenizer: Any) -> PromptRules:
    """Return the rules that the run attached to its tokenizer. They are not saved with the tokenizer."""
    return getattr(tokenizer, "prompt_rules", PromptRules())


def with_clock(template: str, clock: str) -> str:
    """Give the template a `strftime_now` of its own, which always formats the time `clock`."""
    time, codes = datetime.fromisoformat(clock), sorted(set(re.findall(r"%-?[a-zA-Z]", template)))
    filters = "".join(f" | replace({code!r}, {time.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def set_template(tokenizer: Any, choice: str) -> None:
    where = f"model.chat_template={choice}"
    if choice == CHATML_TOOLS and not {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys():
        raise UserError(f"{where} needs the tokens <|im_start|> and <|im_end|>, which this model lacks; name a file")
    try:
        tokenizer.chat_template = WITH_TOOLS if choice == CHATML_TOOLS else Path(choice).read_text("utf-8-sig")
        shown = tokenizer.apply_chat_template([{"role": "user", "content": "a1b2"}], tokenize=False)
    except (OSError, ValueError, TypeError, TemplateError) as error:
        raise UserError(f"{where} is no chat template ({one_line(error)}); name a Jinja file in UTF-8") from error
    if "a1b2" not in shown:
        raise UserError(f"{where} does not show a user's message; name a Jinja chat template")


@dataclass(frozen=True)
class TurnEnds:
    """How a chat template ends the model's turns. A field is empty where the template writes nothing."""

    tokens: tuple[str, ...] = ()  # These are the tokenizer's added tokens, longest first.
    inner: str = ""  # The template writes this text inside a turn, between the reasoning and the answer.
    closing: str = ""  # It writes this text after the last reply of a chat.
    last: str = ""  # This token ends the last reply.
    middle: str = ""  # This token ends a reply that the user then answers.
    call: str = ""  # This token ends a turn with tool calls, if such a turn has an ending of its own.

    @property
    def stops(self) -> list[str]:
        """The tokens that end sampling. The <|end|> of gpt-oss is not among them, since it also ends the reasoning."""
        others = [token for token in (self.middle, self.call) if token not in self.inner]
        return [token for token in (self.last, *others) if token]

    def leading(self, text: str) -> tuple[str, str]:
        """Return the start of `text` up to and including the token that ends a turn, and that token."""
        found, rest = [], text
        while token := next((one for one in self.tokens if rest.lstrip().startswith(one)), ""):
            rest = rest.lstrip().removeprefix(token)
            found.append((text[: len(text) - len(rest)], token))
            if token not in self.inner:
                return found[-1]
        return found[0] if found else ("", "")


def turn_ends(tokenizer: Any) -> TurnEnds:
    """Find how the tokenizer's chat template ends the model's turns, by rendering small chats."""
    return _turn_ends(tokenizer, str(tokenizer.chat_template)) if tokenizer.chat_template else TurnEnds()


@lru_cache(maxsize=4)
def _turn_ends(tokenizer: Any, _template: str) -> TurnEnds:
    """`_template` is there for the cache's key, since a tokenizer's template may be replaced."""

    def render(*turns: dict[str, Any], **settings: Any) -> str:
        try:
            return tokenizer.apply_chat_template([*ASKED, *turns], tokenize=False, **settings)
        except (TemplateError, TypeError):  # A template that refuses such a chat has no ending for it.
            return ""

    def after(*turns: dict[str, Any], **settings: Any) -> str:
        return render(*turns, **settings).partition(PLACEHOLDER)[2]

    tokens = tuple(sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True))
    thought = REPLY | dict.fromkeys(REASONING_KEYS, "a1b2")
    inner = render(thought, enable_thinking=True).partition("a1b2")[2].partition(PLACEHOLDER)[0]
    closing, leading = after(REPLY), TurnEnds(tokens, inner).leading
    call = ""
    if "a1b2" in render(tools=[TOOL]):
        turns = called([{"role": "tool", "name": "a1b2", "content": "Done."}])
        alone = after(turns[0], tools=[TOOL])
        if not closing.strip():  # GLM ends a turn by opening the next one.
            call = leading(after(*turns, tools=[TOOL]).removeprefix(alone))[1]
        elif not alone.endswith(closing):
            call = next((token for token in tokens if alone.rstrip().endswith(token)), "")
    return TurnEnds(tokens, inner, closing, leading(closing)[1], leading(after(REPLY, *ASKED))[1], call)


def called(answers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `answers` after a made-up turn that calls a tool for each of them, as many templates require."""
    calls, linked = [], []
    for number, answer in enumerate(answers):
        if answer["role"] == "tool":
            # Mistral's templates want an id of nine letters and digits.
            answer = {"name": "tool"} | answer | {"tool_call_id": f"call{number:05}"}
            function = {"name": answer["name"], "arguments": {"text": PLACEHOLDER}}
            calls.append({"id": answer["tool_call_id"], "type": "function", "function": function})
        linked.append(answer)
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *linked]
