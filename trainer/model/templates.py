"""Set `model.chat_template` in place of the model's own template, and hold the rules by which a run renders it."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rewards.errors import UserError
from trainer.keys import CHATML_TOOLS
from trainer.system.downloads import one_line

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


@dataclass(frozen=True)
class PromptRules:
    """What a run keeps from its start, so that its prompts are the same when it resumes."""

    clock: str | None = None  # A template that writes the date is given this time, in ISO form.
    # This is false in a run that began before these rules were recorded. Such a run goes on without quoting its data's
    # control tokens, without closing empty think blocks in SFT, and without stopping at its teacher's end of turn.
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
