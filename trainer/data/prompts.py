"""Turn a problem into the token ids that the model sees. Sampling, training and evaluation all do so here."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from rewards.errors import UserError
from rewards.verifiers import GYM, UNIT_TESTS
from trainer.config import MATHS_SYSTEM, PromptConfig, check_value
from trainer.data.quoting import Quoting
from trainer.model.templates import ASKED, REASONING_KEYS, REPLY, rules_of, with_clock
from trainer.system.downloads import one_line
from trainer.types import PLACEHOLDER, Messages, Problem

log = logging.getLogger(__name__)

IN_PLACE_OF_MATHS = {  # Sets with these verifiers get another default system prompt.
    None: None,
    GYM: "Reason step by step, then give only your final answer between <answer> and </answer>.",
    UNIT_TESTS: "Solve the task in Python. Give your whole program in one ```python code block.",
}

WITH_TOOLS = "set model.chat_template to a Jinja file that does, or for a ChatML model to chatml_tools"
THINK_ENDING = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")  # A template may open a reply with this.


class Prompter:
    def __init__(
        self, config: PromptConfig, tokenizer: Any, shots: Sequence[Problem] = (), tools: Sequence[dict[str, Any]] = ()
    ) -> None:
        check_value("prompt.style", config.style)
        if config.style == "chat" and not tokenizer.chat_template:
            raise UserError(
                "prompt=chat needs a chat template and this model has none; use prompt=few_shot or prompt=raw"
            )
        if config.thinking and (config.style != "chat" or "enable_thinking" not in str(tokenizer.chat_template)):
            log.warning("prompt.thinking has no effect: it needs prompt=chat and a template with a thinking switch")
        if config.style == "raw" and config.system:
            log.warning("prompt.system has no effect with prompt=raw, where the problem is the whole prompt")
        self.config, self.tokenizer, self.shots = config, tokenizer, list(shots)
        # A base model goes on to make up the next problem.
        self.stop_strings = ["\nProblem:"] if config.style == "few_shot" else []
        first = tokenizer.encode("a")[:1]
        self._bos = first if first == [tokenizer.bos_token_id] else []
        self.tools, self.rules = list(tools), rules_of(tokenizer)
        self._template = None
        if self.rules.clock and config.style == "chat":
            self._template = with_clock(tokenizer.get_chat_template(None, self.tools or None), self.rules.clock)
        frame = ""
        if config.style == "chat":
            if ASKED[0]["content"] not in self.render_chat(ASKED, "with one user's turn", reply=True):
                raise UserError("the model's chat template does not show a user's text; set model.chat_template")
            with suppress(UserError):  # A template may take only one turn.
                frame = self.render_chat([*ASKED, REPLY, *ASKED], "", reply=True).partition(PLACEHOLDER)[2]
        self.quoting = Quoting(tokenizer, frame)
        if tools:
            shown = self.render_chat([{"role": "user", "content": "?"}], "with rollout.tools", reply=True)
            if not all(tool["function"]["name"] in shown for tool in tools):
                raise UserError(f"the model's chat template does not show rollout.tools to the model; {WITH_TOOLS}")

    def encode(self, problem: Problem) -> tuple[int, ...]:
        """Encode the whole prompt, however long. The caller decides what to do past `prompt.max_tokens`."""
        text, is_raw = self._marked(problem), self.config.style == "raw"
        ids = self.quoting.encode(text) if is_raw else self.quoting.tokenize(text)
        if not ids:
            raise UserError(f"problem {problem.id} gives an empty prompt; fill it in or remove the row")
        # Some templates write the BOS token themselves, and some leave it to the tokenizer.
        return tuple(ids if ids[:1] == self._bos else self._bos + ids)

    def render(self, problem: Problem) -> str:
        return self.quoting.unquote(self._marked(problem))

    def quoted(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return a message of the data, with markers in place of the control tokens that its text spells."""
        return self.quoting.message(message) if self.rules.revised else message

    def _marked(self, problem: Problem) -> str:
        """Write the prompt with markers for control tokens. In a raw prompt they are meant as tokens, and stay."""
        messages, start = split_start(self.conversation(problem))
        if self.config.style == "chat":
            asked = self.render_chat(messages, problem.id, reply=True)
            if start.lstrip().startswith("<think>"):  # The start takes the place of the template's own think block.
                asked = THINK_ENDING.sub("", asked, count=1)
            return asked + self.reply_lead(messages, problem.id) + start if start else asked
        if problem.messages is not None and len(split_start(problem.messages)[0]) > 1:
            raise UserError(
                f"problem {problem.id} has several turns, which prompt={self.config.style} cannot show; use prompt=chat"
            )
        if self.config.style == "raw":
            return problem.text + start
        parts = [system] if (system := self.system(problem)) else []
        quote = self.quoting.quote if self.rules.revised else str
        parts += [quote(f"Problem: {shot.text}\nSolution: {shot.solution}") for shot in self.shots]
        return "\n\n".join([*parts, f"Problem: {quote(problem.text)}\nSolution:" + (start and f" {start}")])

    def reply_lead(self, messages: Messages, id: str) -> str:
        """Return what the template puts between the prompt and a reply's text, such as a space or a channel's name."""
        asked = self.render_chat(messages, id, reply=True)
        answered = self.render_chat([*messages, {"role": "assistant", "content": PLACEHOLDER}], id, reply=False)
        lead, found, _ = answered[len(asked) :].partition(PLACEHOLDER)
        return lead if found and answered.startswith(asked) and "think>" not in lead else ""

    def system(self, problem: Problem) -> str | None:
        """Choose the system prompt. The default asks for a boxed answer, which not every task has."""
        system = self.config.system
        return IN_PLACE_OF_MATHS.get(problem.verifier, system) if system == MATHS_SYSTEM else system

    def conversation(self, problem: Problem) -> Messages:
        """Build the chat. A row that is a conversation keeps its system turn, and never gets the default maths one."""
        system = self.system(problem)
        messages = [self.quoted(one) for one in problem.messages or [{"role": "user", "content": problem.text}]]
        if not system or messages[0]["role"] == "system" or (problem.messages and self.config.system == MATHS_SYSTEM):
            return messages
        return [{"role": "system", "content": system}, *messages]

    def render_chat(self, messages: Messages, id: str, *, reply: bool) -> str:
        """Apply the chat template. With `reply`, the text ends where the assistant begins to write."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=self.tools or None,
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=self.config.thinking,
                chat_template=self._template,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(
                f"the model's chat template refuses row {id} ({one_line(error)}); "
                "correct the row's turns, or set prompt.system=null if it takes no system turn"
            ) from error


def split_start(messages: Messages) -> tuple[Messages, str]:
    """Return the turns that ask, and the start of the reply if the conversation ends with one.

    The start never goes through the template, which would close its think block or drop it.
    """
    if messages[-1]["role"] != "assistant":
        return messages, ""
    last = messages[-1]
    still_thinking = reasoning_of(last) and not last["content"]
    return messages[:-1], f"<think>\n{reasoning_of(last)}" if still_thinking else as_written(last)


def reasoning_of(message: dict[str, Any]) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := message.get(key), str) and text.strip()), "")


def as_written(message: dict[str, Any]) -> str:
    """Return a reply's whole text. Reasoning that is kept apart goes in front, as a think block."""
    reasoning, content = reasoning_of(message).strip(), message["content"]
    return f"<think>\n{reasoning}\n</think>\n\n{content}" if reasoning and "</think>" not in content else content


def split_shots(config: PromptConfig, problems: Sequence[Problem]) -> tuple[list[Problem], list[Problem]]:
    """Split off the first `prompt.shots` problems that have a solution. The rest holds no copy of them."""
    if config.style != "few_shot":
        if config.shots:
            raise UserError(f"prompt.shots={config.shots} needs prompt=few_shot; choose that, or set prompt.shots=0")
        return [], list(problems)
    shots = [problem for problem in problems if problem.solution][: config.shots]
    if len(shots) < config.shots:
        raise UserError(
            f"prompt.shots={config.shots} needs worked solutions and the training data has {len(shots)}; "
            "add a `solution` column, lower prompt.shots, or use prompt=chat or prompt=raw"
        )
    shown = {shot.text for shot in shots}
    rest = [problem for problem in problems if problem.text not in shown]
    if not rest:
        raise UserError(f"prompt.shots={config.shots} takes every training problem; lower it or raise data.limit")
    return shots, rest
