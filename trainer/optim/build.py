"""Choose the optimiser for each parameter, and the learning rate for each update."""

import math
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rewards.errors import UserError
from trainer.config import DIMUON_NEEDS_LORA, PAGED_CANNOT_SHARD, OptimConfig, check_value
from trainer.optim.muon import Dimuon, ShardedMuon
from trainer.system.hardware import PAGED_NEEDS_BITSANDBYTES


def build_optimizers(model: nn.Module, config: OptimConfig, kernel: str) -> list[Optimizer]:
    """Build optimisers that hold each trainable parameter exactly once. `kernel` is `hardware.optimizer`."""
    check_value("optim.name", config.name)
    check_value("hardware.optimizer", kernel)
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not named:
        raise UserError("the model has no trainable parameters: check adapter.targets")
    parameters, embeddings = list(named.values()), _embeddings(model)

    if config.name == "adamw":
        return _adamw(parameters, embeddings, config, kernel)
    if config.name == "muon":
        hidden = [p for p in parameters if p.ndim == 2 and p not in embeddings]
        rest = [p for p in parameters if p.ndim != 2 or p in embeddings]
        optimizers = _adamw(rest, embeddings, config, kernel)
        if hidden:
            muon = ShardedMuon if isinstance(hidden[0], DTensor) else torch.optim.Muon
            # Muon's update is scaled to the size of AdamW's, so that one learning rate serves both.
            optimizers.insert(0, muon(hidden, config.lr, config.weight_decay, adjust_lr_fn="match_rms_adamw"))
        return optimizers
    if any("lora_" not in name or p.ndim != 2 for name, p in named.items()):
        raise UserError(DIMUON_NEEDS_LORA)
    return [Dimuon(parameters, config.lr, config.betas[0], config.weight_decay)]


def _embeddings(model: Any) -> set[nn.Parameter]:
    """Collect the parameters of the head and of every embedding table. Some models have a table for each layer."""
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        if hasattr(model, getter):
            modules.append(getattr(model, getter)())
    return {parameter for module in modules if module is not None for parameter in module.parameters()}


def _adamw(
    parameters: list[nn.Parameter], embeddings: set[nn.Parameter], config: OptimConfig, kernel: str
) -> list[Optimizer]:
    settings: dict[str, Any] = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps}
    if not parameters:
        return []
    if kernel != "paged_8bit":
        return [torch.optim.AdamW(_decay_groups(parameters, config), fused=True, **settings)]

    if any(isinstance(p, DTensor) for p in parameters):
        raise UserError(PAGED_CANNOT_SHARD)
    try:
        from bitsandbytes.optim import PagedAdamW8bit, PagedAdamW32bit
    except ImportError as error:
        raise UserError(PAGED_NEEDS_BITSANDBYTES) from error
    # Rare tokens' gradients span more than 8-bit state can hold, so embeddings keep 32 bits. They get their own
    # optimiser because bitsandbytes' overrides are global, and would affect the next job of a sweep.
    parts = (
        (PagedAdamW8bit, [p for p in parameters if p not in embeddings]),
        (PagedAdamW32bit, [p for p in parameters if p in embeddings]),
    )
    return [kind(_decay_groups(part, config), **settings) for kind, part in parts if part]


def _decay_groups(parameters: list[nn.Parameter], config: OptimConfig) -> list[dict[str, Any]]:
    """Biases and norm gains do not decay."""
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def learning_rate(
    config: OptimConfig, step: int, update: int, updates: int, total_steps: int, first_stage_steps: int
) -> float:
    """Return the rate for `update` (from 0) of the `updates` that are made in `step` (from 1).

    The rate depends on nothing else, so a resume has no scheduler to restore. Time is counted in steps, since stages
    may differ in their updates a step. Warm-up is read at an update's end and decay at its start, so no rate is 0.
    """
    check_value("optim.schedule", config.schedule)
    warmup = config.warmup * first_stage_steps if config.warmup < 1 else min(config.warmup, first_stage_steps)
    start, end = step - 1 + update / updates, step - 1 + (update + 1) / updates
    if start < warmup:
        return config.lr * min(end / warmup, 1.0)
    if config.schedule == "constant":
        return config.lr
    left = (total_steps - start) / (total_steps - warmup)
    return config.lr * (left if config.schedule == "linear" else math.sin(math.pi / 2 * left) ** 2)
