"""Which sampler a run uses."""

from __future__ import annotations

import logging
from collections.abc import Callable

from rewards.errors import UserError
from trainer.config import Config

log = logging.getLogger(__name__)


def choose_sampler(config: Config, on_gpu: bool, kept: str | None, obstacle: Callable[[], str | None]) -> str:
    """`builtin` or `vllm`. `kept` is the sampler of the run being resumed, and `obstacle` says why vLLM cannot run."""
    asked = config.rollout.sampler
    if config.command == "sft" or (config.command == "diagnose" and config.diagnose.batch):
        if asked == "vllm":
            log.info("vLLM is not started, as this command samples nothing")
        return "builtin"
    if kept and asked in ("auto", kept):
        return kept
    if asked == "builtin" or (asked == "auto" and not on_gpu):
        return "builtin"
    if not (reason := obstacle()):
        return "vllm"
    if asked == "vllm":
        raise UserError(f"rollout.sampler=vllm cannot serve this run: {reason}, or set rollout.sampler=builtin")
    log.info("Using the built-in sampler and not vLLM: %s", reason)
    return "builtin"
