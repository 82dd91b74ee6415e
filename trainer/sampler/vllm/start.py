"""Start vLLM on every rank, or on none."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from rewards.errors import UserError
from trainer.config import Config
from trainer.kernels.verify import describe_error
from trainer.model import ModelInfo
from trainer.model.policy import Policy
from trainer.sampler import vllm
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)
T = TypeVar("T")


class NotStarted(UserError):
    """vLLM did not start on some rank. Every rank raises this, and none has an engine left."""


def start_vllm(config: Config, policy: Policy, info: ModelInfo, ranks: Ranks, engines: ExitStack) -> vllm.VllmSampler:
    """Return a sampler whose engine is closed with `engines`."""
    hardware, length = config.hardware, vllm.longest_sequence(config, info.max_positions)
    cache = _on_every_rank(ranks, lambda: vllm.cache_bytes(hardware, policy))
    log.info("Starting vLLM with a cache of %.3g GiB", cache / 2**30)
    with ExitStack() as started:

        def start() -> vllm.VllmSampler:
            engine = vllm.Engine(policy, hardware, ranks.size, length, cache)
            started.callback(engine.close)
            return vllm.VllmSampler(engine, policy, info.tokenizer, ranks, hardware.sample_rows, length)

        sampler = _on_every_rank(ranks, start)
        engines.push(started.pop_all())
    return sampler


def _on_every_rank(ranks: Ranks, action: Callable[[], T]) -> T:
    """Run `action` on every rank. If it fails on any, raise `NotStarted` on all."""
    result: Any = None
    fault = None
    try:
        result = action()
    except Exception as error:  # vLLM imports and compiles much of itself only now.
        log.debug("vLLM did not start", exc_info=True)
        # Only the message is kept, since the error's traceback would keep the engine's memory alive.
        fault = str(error) if isinstance(error, UserError) else f"vLLM did not start ({describe_error(error)})"
    if fault := ranks.first(fault):
        raise NotStarted(fault)
    return result
