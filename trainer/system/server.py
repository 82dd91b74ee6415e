"""The one client of an OpenAI-compatible server. The `openai` package retries, and this limits the concurrency."""

import asyncio
import logging
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from rewards.errors import UserError
from rewards.user_code.secrets import hide_values, redact
from trainer.config.endpoint import ServerConfig
from trainer.errors import StepFailed
from trainer.types import Messages


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str  # Some servers give the model's thinking apart from its text.
    truncated: bool
    tokens: int | None  # This is the server's count of the new tokens, if it gives one.
    model: str  # The server says that this model answered.


class Server:
    """Inside `with`, a thread of its own makes the requests, so that plain and async code can both wait for them."""

    def __init__(self, config: ServerConfig, section: str, model: str, ranks: int) -> None:
        """`section` names the config's section in errors. The ranks share `concurrency` evenly."""
        if not find_spec("openai"):
            raise UserError(f"{section}.url needs the openai package; install Tether with its extra `openai`")
        if config.concurrency < ranks:
            raise UserError(f"{section}.concurrency={config.concurrency} is less than the {ranks} ranks; raise it")
        self.config, self.section, self.model, self.slots = config, section, model, config.concurrency // ranks

    def __enter__(self) -> Self:
        import openai

        config, variable = self.config, self.config.key_variable
        key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (key and key.isascii() and key.isprintable()):
            raise UserError(f"the variable that {self.section}.key_variable names holds no API key; export the key")
        for library in ("openai", "httpx", "httpx2"):  # These would log a line for every request.
            logging.getLogger(library).setLevel(logging.WARNING)
        # Without a key of its own, the client would send OPENAI_API_KEY to whatever server this is.
        # It also reads headers and account ids from the environment, which are meant only for that key's server.
        meant = variable == "OPENAI_API_KEY"
        withheld = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_") and not meant}
        try:
            self._client = openai.AsyncOpenAI(
                base_url=config.url, api_key=key or "none", max_retries=config.retries, timeout=config.timeout
            )
        finally:
            os.environ.update(withheld)
        self._free, self._loop = asyncio.Semaphore(self.slots), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=self.section, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        async def close() -> None:
            requests = asyncio.all_tasks() - {asyncio.current_task()}
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)
            await self._client.close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def ask(self, prompt: Messages | str, max_new_tokens: int, **fields: Any) -> Future[Reply]:
        """Ask for a chat's next turn, or for what follows a text. Cancelling the future drops the request."""
        body = {"model": self.model, self.config.limit_field: max_new_tokens, **fields, **self.config.extra}
        return asyncio.run_coroutine_threadsafe(self._ask(prompt, body), self._loop)

    async def _ask(self, prompt: Messages | str, body: dict[str, Any]) -> Reply:
        import openai

        path, field = ("/completions", "prompt") if isinstance(prompt, str) else ("/chat/completions", "messages")
        name, answer = self.section, None
        try:
            async with self._free:
                answer = await self._client.post(path, cast_to=object, body=body | {field: prompt})
            return self._read(answer)
        except openai.APIStatusError as error:
            remedy = f"check {name}.key_variable" if error.status_code in (401, 403) else "check its URL and model"
            remedy = f"run again later, or lower {name}.concurrency" if error.status_code in (429, 503) else remedy
            fault = f"answered with status {error.status_code} ({self._quote(error.body)}); {remedy}"
        except openai.APITimeoutError:
            fault = f"gave no answer in time; raise {name}.timeout, or lower {name}.concurrency"
        except openai.APIError as error:
            fault = f"could not be reached ({self._quote(error.__cause__ or error)}); check that the server runs"
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            fault = f"gave no completion in OpenAI's format ({self._quote(answer or error)}); check its URL"
        # This is raised outside the handlers, since the client's errors hold the request and with it the key.
        raise StepFailed(f"{name}.url={self.config.url} {fault}")

    def _read(self, answer: Any) -> Reply:
        choice = answer["choices"][0]
        if (reason := choice.get("finish_reason")) in ("abort", "error"):
            raise StepFailed(f"{self.section}.url={self.config.url} broke off a reply ({reason}); run again to go on")
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        parts = (
            message.get("content") or message.get("refusal"),
            message.get("reasoning_content", message.get("reasoning")),
        )
        # JSON can spell half of a character, which no file could hold.
        text, reasoning = (
            hide_values(part or "", [self._client.api_key]).encode(errors="replace").decode() for part in parts
        )
        tokens = (answer.get("usage") or {}).get("completion_tokens")
        return Reply(
            text, reasoning, choice.get("finish_reason") == "length", tokens, answer.get("model") or self.model
        )

    def _quote(self, said: object) -> str:
        return " ".join(redact(str(said), [self._client.api_key]).split())[:300]
