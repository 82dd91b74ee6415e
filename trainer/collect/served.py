"""Sample from an OpenAI-compatible server, whose tokens nobody here knows.

A tokenizer of single bytes stands in for the server's, so prompts, stop strings and grading take their usual code.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rewards.errors import UserError
from trainer.collect.episodes import LOOK_EVERY
from trainer.config import Config
from trainer.data.prompts import split_start
from trainer.errors import StepFailed
from trainer.model import ModelInfo
from trainer.sampler import Request, Sampling
from trainer.system.server import Reply, Server
from trainer.types import Completion, Problem

log = logging.getLogger(__name__)


def describe_served() -> ModelInfo:
    """The server applies the real chat template, so this one only writes the messages down."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    template = "{{ messages | tojson }}{# enable_thinking goes to the server as a field of the request. #}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    return ModelInfo(tokenizer, config=None, stop_ids=(), max_positions=None, fp16_safe=True, sources=[])


def refuse_begun_replies(problems: Iterable[Problem]) -> None:
    for problem in problems:
        if problem.messages and split_start(problem.messages)[1]:
            raise UserError(
                f"problem {problem.id} begins the assistant's reply, which OpenAI's chat format cannot continue; "
                "remove that turn, or evaluate without endpoint.url"
            )


class ServedSampler:
    def __init__(self, server: Server, config: Config, tokenizer: Any) -> None:
        self.server, self.config, self.tokenizer = server, config, tokenizer
        self._warned = False

    def served_model(self) -> str:
        """Make one request, and return the server's own name for the model that answered."""
        prompt = [{"role": "user", "content": "Hello"}] if self.config.prompt.style == "chat" else "Hello"
        return self.server.ask(prompt, 16).result().model

    def refresh(self) -> None:
        """The server holds the weights."""

    def release(self) -> None:
        """The server holds the memory."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        waiting, asked = iter(enumerate(requests)), dict[Future[Reply], int]()
        try:
            while not sampling.interrupted():
                # Some requests queue behind those in flight, so the server stays busy while the caller grades.
                for index, request in islice(waiting, 2 * self.server.slots - len(asked)):
                    asked[self._ask(request, sampling)] = index
                if not asked:
                    return
                for future in sorted(wait(asked, LOOK_EVERY, FIRST_COMPLETED).done, key=asked.__getitem__):
                    index = asked.pop(future)
                    yield index, self._completion(requests[index], future.result(), sampling)
        finally:
            for future in asked:
                future.cancel()

    def _ask(self, request: Request, sampling: Sampling) -> Future[Reply]:
        prompt, text = self.config.prompt, self.tokenizer.decode(list(request.prompt))
        fields: dict[str, Any] = {"temperature": sampling.temperature, "seed": request.seed % 2**31}
        fields |= {"top_p": sampling.top_p} if sampling.temperature else {}
        # A server does not say which string stopped it, so it is not given those that a grader or a reward must see.
        stops = [stop for stop in sampling.stop_strings if "</answer>" not in stop.lower()]
        fields |= {"stop": stops} if stops and not self.config.reward.keep_stop else {}
        if prompt.style != "chat":
            return self.server.ask(text, request.max_new_tokens, **fields)
        fields |= {"chat_template_kwargs": {"enable_thinking": True}} if prompt.thinking else {}
        return self.server.ask(json.loads(text), request.max_new_tokens, **fields)

    def _completion(self, request: Request, reply: Reply, sampling: Sampling) -> Completion:
        if not isinstance(reply.tokens, int):
            raise StepFailed("endpoint.url does not report usage.completion_tokens; use a server that does")
        if reply.tokens > request.max_new_tokens + 1:  # A server may count the stop token beyond the limit.
            raise StepFailed(
                f"endpoint.url wrote {reply.tokens} tokens for a limit of {request.max_new_tokens}; "
                "set endpoint.limit_field to the field that it reads"
            )
        text = reply.text
        if reply.reasoning:  # A thought that was cut off stays open, and so holds no answer.
            text = f"<think>\n{reply.reasoning}" + ("" if reply.truncated and not text else f"\n</think>\n\n{text}")
        if text.lstrip().startswith("<think>") and not (self.config.prompt.thinking or self._warned):
            self._warned = True
            log.warning("The served model thinks, although prompt.thinking is false; endpoint.extra may turn that off")
        truncated = reply.truncated and not any(stop in text for stop in sampling.stop_strings)
        return Completion(request.prompt, self.tokenizer.encode(text), truncated, served_tokens=reply.tokens)
