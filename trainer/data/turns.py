"""Write the model's turns and the text between them. Earlier turns are never rendered again, so none is altered."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from rewards.errors import UserError
from trainer.data.prompts import WITH_TOOLS, Prompter, as_written, reasoning_of
from trainer.model.templates import ASKED, END_OF_MESSAGE, REASONING_KEYS, REPLY, called, turn_ends
from trainer.types import PLACEHOLDER, Messages

WHERE = "an episode's turns"
OPEN_THOUGHT = re.compile(r"<think>(\s*)\Z")


class TurnWriter:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter, self.ends = prompter, turn_ends(prompter.tokenizer)

    def check(self, role: str) -> None:
        """Refuse a template that leaves out the turns of this role."""
        if "a1b2" not in self.between(ASKED, [{"role": role, "name": "tool", "content": "a1b2"}], WHERE):
            raise UserError(f"the model's chat template leaves out {role} turns; set model.chat_template to another")

    def written(self, message: dict[str, Any]) -> str:
        """Return what the template makes of an assistant's message."""
        return self.reply(ASKED, message, WHERE)

    def after(self, last: int, answers: Messages) -> list[int]:
        """Encode what comes between a turn's `last` id and the next reply. This closes a turn that was left open."""
        ends, quoting = self.ends, self.prompter.quoting
        text = self.between(ASKED, [quoting.message(answer) for answer in answers], WHERE)
        text = text.encode(errors="replace").decode()  # Half of a surrogate pair cannot be tokenized.
        (ending, token), drawn = ends.leading(text), self.prompter.tokenizer.convert_ids_to_tokens(last)
        # One end token stands in for another, unless the template's also opens the answer, as GLM's do.
        replaceable = ends.last and token in (ends.last, ends.middle)
        if drawn == token or (replaceable and drawn in (*ends.stops, END_OF_MESSAGE)):
            return quoting.tokenize(text.removeprefix(ending), ending)
        return quoting.tokenize(text, ".")

    def between(self, before: Messages, answers: Messages, id: str) -> str:
        """Return what the template writes from the end of the reply to `before` until the next reply begins."""
        render = self.prompter.render_chat
        if not any(answer["role"] == "tool" for answer in answers) or not self._replies_need_calls:
            return render([*before, REPLY, *answers], id, reply=True).partition(PLACEHOLDER)[2]
        turns = called(answers)
        rest_of_call = self._unclosed(render([*before, turns[0]], id, reply=False).rpartition(PLACEHOLDER)[2])
        return render([*before, *turns], id, reply=True).rpartition(PLACEHOLDER)[2].removeprefix(rest_of_call)

    @cached_property
    def _replies_need_calls(self) -> bool:
        """Say whether the template writes a tool's reply only after a call, as Gemma 4's and gpt-oss's do."""
        with suppress(UserError):
            chat = [*ASKED, REPLY, {"role": "tool", "name": "tool", "content": "a1b2"}]
            return bool(self.ends.call) or "a1b2" not in self.prompter.render_chat(chat, WHERE, reply=True)
        return True

    def ending(self, message: dict[str, Any], following: str = "") -> str:
        """Return the end of a reply as the model must learn it, which is with a token that stops sampling."""
        ending, token = self.ends.leading(following)
        if token in self.ends.stops:
            return ending
        if message.get("tool_calls") and self.ends.call:
            return self.ends.call
        return self.ends.leading(self.ends.closing)[0] or eos_token(self.prompter.tokenizer)

    def reply(self, before: Messages, message: dict[str, Any], id: str) -> str:
        """Write a reply without its ending, and with its tool calls, which only the template can write."""
        asked = self.prompter.render_chat(before, id, reply=True)
        reply = self._as_kept(before, asked, message, id)
        if calls := message.get("tool_calls"):
            # Mistral's templates refuse a turn with neither text nor calls.
            turns = [REPLY | ({"tool_calls": some} if some else {}) for some in (calls, calls[:-1])]
            if len({self._as_kept(before, asked, turn, id) for turn in turns}) == 1:
                which = "every tool call" if calls[1:] else "the tool calls"
                raise UserError(f"the model's chat template does not write {which} of row {id}; {WITH_TOOLS}")
        opened = OPEN_THOUGHT.search(asked)
        if opened and "</think>" not in reply and "<think>" not in message["content"] and self.prompter.rules.revised:
            return ("\n</think>\n\n" if opened[1] else "</think>") + reply
        return reply

    def _as_kept(self, before: Messages, asked: str, message: dict[str, Any], id: str) -> str:
        """Write the reply in the template's form if that keeps all of it, and else as the data has it."""
        prompter = self.prompter

        def answered(message: dict[str, Any]) -> str:
            return self._unclosed(prompter.render_chat([*before, message], id, reply=False))

        whole = answered(message)
        if whole.startswith(asked) and _keeps_all(reply := whole[len(asked) :], message):
            return reply
        if before is not ASKED and not whole.startswith(asked) and "<" in prompter.reply_lead(ASKED, id):
            # The template of gpt-oss rewrites earlier turns once a reply follows, and its replies need their channels.
            return self._as_kept(ASKED, prompter.render_chat(ASKED, id, reply=True), message, id)
        has_reasoning = "</think>" in message["content"] or reasoning_of(message)
        if asked.rstrip().endswith("</think>") and has_reasoning and not prompter.config.thinking:
            raise UserError(f"row {id} holds reasoning, but the prompt switches it off; set prompt.thinking=true")
        reply = as_written(message)
        if OPEN_THOUGHT.search(asked):
            reply = (reply.partition("<think>")[2] if reply.lstrip().startswith("<think>") else reply).lstrip("\n")
        if not message.get("tool_calls"):
            return prompter.reply_lead(before, id) + reply
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if calls := answered(bare | {"content": PLACEHOLDER}).partition(PLACEHOLDER)[2]:
            return prompter.reply_lead(before, id) + reply + calls
        # This template writes a turn's calls before its text, or in place of it.
        whole = answered(bare | {"content": ""})
        plain = answered(REPLY).partition(PLACEHOLDER)[0]
        start = plain if whole.startswith(plain) else os.path.commonprefix([asked, whole])
        return (reply and prompter.reply_lead(before, id) + reply) + whole.removeprefix(start)

    def _unclosed(self, text: str) -> str:
        if self.ends.call and text.rstrip().endswith(self.ends.call):
            return text.rstrip().removesuffix(self.ends.call)
        return text.removesuffix(self.ends.closing)


def _keeps_all(reply: str, message: dict[str, Any]) -> bool:
    """Say whether the reply holds the whole message, but for spacing and a tag that the prompt may have opened."""
    reasoning = "" if "</think>" in message["content"] else reasoning_of(message)
    rest, reasoning, content = ("".join(text.split()) for text in (reply, reasoning, message["content"]))
    return reasoning in rest and content.removeprefix("<think>") in rest.replace(reasoning, "", 1)


def eos_token(tokenizer: Any) -> str:
    if tokenizer.eos_token is None:
        raise UserError("model.name: the tokenizer has no EOS token to end a reply with; save it with an eos_token")
    return tokenizer.eos_token
