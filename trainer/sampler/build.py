"""Choose a run's sampler before any weights load, and start it afterwards."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from rewards.errors import UserError
from trainer.config import Config
from trainer.model.build import ModelPlan
from trainer.model.policy import Policy
from trainer.sampler import FastSampler, PlainSampler, Sampler, vllm
from trainer.sampler.vllm.start import NotStarted, start_vllm

log = logging.getLogger(__name__)


@dataclass
class SamplerPlan:
    config: Config
    model: ModelPlan
    name: str  # This is `builtin` or `vllm`.
    may_change: bool  # Neither the user nor an earlier part of the run has fixed the sampler.
    resumed: bool
    fast: bool  # The built-in sampler is the fast one, and not the plain one.
    plain_decode: str = "transformers"  # The plain sampler says how it decodes once it has started.

    def check(self) -> None:
        """Stop a resumed run that needs vLLM and cannot have it. A finished run loads nothing, so it needs no vLLM."""
        if self.name == "vllm" and self.resumed and (reason := _vllm_obstacle(self.config, self.model)):
            raise UserError(
                f"{self.config.output_dir} began with rollout.sampler=vllm, and a run keeps its sampler, but {reason}, "
                "or set another output_dir"
            )

    def start(self, policy: Policy, resources: ExitStack, own_copy: bool = False) -> Sampler:
        """Start the sampler, which closes with `resources`. A policy that will be sharded needs `own_copy`."""
        hardware = self.config.hardware
        if self.name == "vllm":
            try:
                return start_vllm(self.config, policy, self.model.info, self.model.ranks, resources)
            except NotStarted as error:
                if not self.may_change:
                    raise
                log.warning("This run goes on with the built-in sampler and not vLLM: %s", str(error))
            gc.collect()  # This frees the memory that the engine took before it failed.
            self.name = "builtin"
            if own_copy and not self.fast:  # The policy is sharded by now, and so cannot be copied.
                sampler = self._start_plain(self.model.load_trainable(), own_copy)
                sampler.source = policy.base
                return sampler
        return FastSampler(policy, hardware) if self.fast else self._start_plain(policy, own_copy)

    def _start_plain(self, policy: Policy, own_copy: bool) -> PlainSampler:
        sampler = PlainSampler(policy, self.config.hardware, own_copy)
        self.plain_decode = sampler.describe()
        return sampler


def plan_sampler(config: Config, model: ModelPlan, begun: dict[str, Any] | None) -> SamplerPlan:
    """`begun` is the `run` section of the record of the run that is being resumed, if there is one."""
    kept = begun["sampler"] if begun else None
    name = choose_sampler(config, model.hardware.device.type == "cuda", kept, partial(_vllm_obstacle, config, model))
    may_change = config.rollout.sampler == "auto" and not begun
    # QLoRA once had only the plain sampler, and a run keeps its sampler.
    stays_plain = begun and config.adapter.name == "qlora" and "shared_prompt" not in begun["kernels"]["decode"]
    return SamplerPlan(config, model, name, may_change, bool(begun), model.fast and not stays_plain)


def choose_sampler(config: Config, on_gpu: bool, kept: str | None, obstacle: Callable[[], str | None]) -> str:
    """Return `builtin` or `vllm`. Calling `obstacle` gives the reason why vLLM cannot run, or None."""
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


def _vllm_obstacle(config: Config, model: ModelPlan) -> str | None:
    """Return the reason why vLLM cannot run on some rank, or None."""
    return model.ranks.first(vllm.find_obstacle(config, model.info.config, model.hardware))
