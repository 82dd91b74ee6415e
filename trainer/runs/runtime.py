"""What a run really uses: the ranks, tokenizer, precision, kernels and sampler. No weights are read to decide."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trainer.config import Config
from trainer.kernels.choice import choose_kernels
from trainer.kernels.torch.decoder import unsupported
from trainer.model import ModelInfo, describe_model
from trainer.model.files import deciding
from trainer.model.tokenizer import former_tokenizer
from trainer.runs.folder import begun_record, kept_sampler
from trainer.sampler import vllm
from trainer.sampler.choice import choose_sampler
from trainer.system.hardware import Hardware, refuse_unseen_gpu, resolve_hardware
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass
class Runtime:
    ranks: Ranks
    info: ModelInfo
    hardware: Hardware
    fast: bool  # false on the plain transformers path
    sampler: str  # builtin or vllm
    sampler_may_change: bool = False  # Neither the user nor an earlier part of the run has fixed the sampler.

    @cached_property
    def weights_identity(self) -> list[str]:
        return self.ranks.on_main(lambda: [source.identity() for source in deciding(self.info.sources)])


def choose_runtime(config: Config, ranks: Ranks) -> Runtime:
    """A run that has begun in `config.output_dir` keeps its tokenizer and its sampler, and may stay on the CPU."""
    folder = Path(config.output_dir) if config.output_dir else None
    record = ranks.on_main(partial(begun_record, folder)) if folder else None
    if ranks.device.type == "cuda":
        # On Hopper, SDPA prefers cuDNN, which builds a plan for every new length. The switch holds for the whole run,
        # because checkpointed layers call SDPA again in the backward pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif config.hardware.device == "auto" and not (record and record["run"]["hardware"]["device"] == "cpu"):
        refuse_unseen_gpu()
    info = describe_model(config.model)
    if folder and record:
        info = _keep_tokenizer(info, record, folder)

    hardware, fast = choose_path(config, info, ranks.device)
    kept = ranks.on_main(partial(kept_sampler, folder)) if folder else None
    obstacle = partial(vllm_obstacle, config, ranks, info, hardware)
    sampler = choose_sampler(config, hardware.device.type == "cuda", kept, obstacle)
    return Runtime(ranks, info, hardware, fast, sampler, config.rollout.sampler == "auto" and kept is None)


def choose_path(config: Config, info: ModelInfo, device: torch.device, taking: str = "Taking") -> tuple[Hardware, bool]:
    """The precision and kernels for a model, and whether it takes the fast path."""
    hardware = resolve_hardware(config.hardware, device, info.fp16_safe)
    obstacle = "it reads no 4-bit weights" if config.adapter.name == "qlora" else unsupported(info.config)
    if config.model.fast and obstacle:
        log.warning("%s the plain transformers path, which is slower than the fast path: %s", taking, obstacle)
    fast = config.model.fast and obstacle is None
    if not fast:
        if hardware.attention.startswith("flash"):
            log.info("The plain path uses transformers' own SDPA attention")
        hardware = replace(hardware, attention="sdpa")
    return choose_kernels(config.hardware, hardware, info.config, fast), fast


def vllm_obstacle(config: Config, ranks: Ranks, info: ModelInfo, hardware: Hardware) -> str | None:
    """Why vLLM cannot run on some rank, or None."""
    reasons = ranks.gather(vllm.find_obstacle(config, info.config, hardware))
    return next(filter(None, reasons), None)


def _keep_tokenizer(info: ModelInfo, record: dict[str, Any], folder: Path) -> ModelInfo:
    """A run goes on with the class of tokenizer that it began with, or its prompts would change."""
    recorded, current = record["run"].get("tokenizer"), type(info.tokenizer).__name__
    if recorded == current:
        return info
    former = former_tokenizer(info.sources, info.config)
    if former is None or type(former) is type(info.tokenizer) or recorded not in (None, type(former).__name__):
        return info
    log.warning("%s keeps the %s that it began with; a new run would take %s", folder, type(former).__name__, current)
    return replace(info, tokenizer=former)
