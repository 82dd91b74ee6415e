"""`rewards.judge`: a model behind an OpenAI-compatible server scores each completion."""

import asyncio
import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from jinja2 import StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rewards.errors import UserError
from rewards.user_code.calls import BadValues
from trainer.config.endpoint import JudgeConfig
from trainer.system.server import Reply, Server
from trainer.types import Messages

log = logging.getLogger(__name__)

NUMBER = r"[-+]?\d+(?:\.\d+)?"
# The score must end the reply, so that one which the judge quotes from the completion never counts.
SCORE = re.compile(rf"(?:\A|\bscore[*_]*:)[\s*_`]*({NUMBER})(?:\s*/\s*({NUMBER}))?[\s*_`.]*\Z", re.I)


class Judge:
    always_applies = True  # Its None leaves the completion out, where another function's would add 0 to the total.

    def __init__(self, config: JudgeConfig, ranks: int) -> None:
        self.config, self.server = config, Server(config, "judge", str(config.model), ranks)
        self.template = ImmutableSandboxedEnvironment(undefined=StrictUndefined).from_string(config.prompt)
        self.form = "`Score: N`, where N is a number from {:g} (worst) to {:g} (best)".format(*config.scale)
        self._warned = False

    def start(self, resources: ExitStack) -> None:
        """Make one request, so that a wrong URL, model or key shows before any weights load."""
        resources.enter_context(self.server)
        self._ask([{"role": "user", "content": "Reply with OK."}]).result()

    async def __call__(
        self, prompts: list[Any], completions: list[Any], log_metric: Callable, log_extra: Callable, **columns: Any
    ) -> list[float | None]:
        questions = []
        for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: columns[name][index] for name in self.config.columns}
            question = self.template.render(row, prompt=as_text(prompt), completion=as_text(completion))
            questions.append(f"{question}\n\nEnd your reply with the line {self.form}.")
        # Equal completions share one request, so the judge's own noise never ranks one above the other.
        asked = {question: asyncio.ensure_future(self._score(question)) for question in dict.fromkeys(questions)}
        try:
            await asyncio.gather(*asked.values())
        except UserError as error:
            raise BadValues(str(error)) from None  # The mix does not call again to look for the row of such an error.
        finally:
            for request in asked.values():
                request.cancel()
        scores, replies = zip(*(asked[question].result() for question in questions), strict=True)
        log_metric("unreadable", scores.count(None) / len(scores))
        log_extra("reply", list(replies))
        return list(scores)

    async def _score(self, question: str) -> tuple[float | None, str]:
        """Return the reward and the judge's words. A reply without a score gets one reminder."""
        config, chat = self.config, [{"role": "user", "content": question}]
        reply = await asyncio.wrap_future(self._ask(chat))
        said = reply.text
        if self._reward(reply) is None and not reply.truncated:
            chat += [{"role": "assistant", "content": said}, {"role": "user", "content": f"Reply only {self.form}."}]
            reply = await asyncio.wrap_future(self._ask(chat))
            said += f"\n\n{reply.text}"
        if (reward := self._reward(reply)) is None:
            remedy = "raise judge.max_new_tokens" if reply.truncated else "change judge.prompt or judge.model"
            fault = f"the judge's reply {'was cut off' if reply.truncated else 'gives no score in judge.scale'}"
            fault += f", and ends {reply.text[-120:]!r}"
            if config.unreadable == "stop":
                raise UserError(f"{fault}; {remedy}, or leave such completions out with judge.unreadable=skip")
            if not self._warned:
                self._warned = True
                log.warning("Completions that get no score are left out: %s", fault)
        return reward, said

    def _ask(self, chat: Messages) -> Future[Reply]:
        return self.server.ask(chat, self.config.max_new_tokens, temperature=self.config.temperature)

    def _reward(self, reply: Reply) -> float | None:
        (low, high), found = self.config.scale, SCORE.search(reply.text.rpartition("</think>")[2].strip())
        if reply.truncated or not found or not low <= float(found[1]) <= high or float(found[2] or high) != high:
            return None
        return (float(found[1]) - low) / (high - low)


def as_text(turns: str | list[dict[str, Any]]) -> str:
    """Write a prompt or a completion as plain text. Several turns are told apart by their roles."""
    if isinstance(turns, str):
        return turns
    texts = [" ".join(str(turn[key]) for key in ("content", "tool_calls") if turn.get(key)) for turn in turns]
    labelled = (f"{turn['role']}: {text}" for turn, text in zip(turns, texts, strict=True))
    return texts[0] if len(turns) == 1 else "\n\n".join(labelled)
