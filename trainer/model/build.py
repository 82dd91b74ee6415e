"""Choose how a model will run, from its small files alone, and later load it as a policy."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from rewards.errors import UserError
from trainer.config import AdapterConfig, Config, ModelConfig
from trainer.kernels.choice import choose_kernels
from trainer.kernels.torch.decoder import unsupported
from trainer.model import ModelInfo, load_model
from trainer.model.adapters import why_idle
from trainer.model.files import ADAPTER_CONFIG, Source, deciding, fetch_weights
from trainer.model.origin import find_run
from trainer.model.policy import Policy
from trainer.system.hardware import Hardware, resolve_hardware
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass
class ModelPlan:
    """A model whose precision and kernels are chosen, and whose weights are not yet loaded."""

    config: ModelConfig
    adapter: AdapterConfig
    info: ModelInfo
    hardware: Hardware
    fast: bool  # This is false on the plain transformers path.
    ranks: Ranks
    plain: dict[str, str] = field(default_factory=dict)  # The plain path's trials decide this, once the weights load.

    def load_trainable(self, temperature: float = 1.0, dropout: bool = False) -> Policy:
        return self._policy(self._load(self.adapter, True), temperature, dropout)

    def load_frozen(self, temperature: float = 1.0, dtype: torch.dtype | None = None) -> Policy:
        """Load the model without a new adapter. Under QLoRA its weights are still quantised."""
        adapter = self.adapter if self.adapter.name == "qlora" else AdapterConfig()
        return self._policy(self._load(adapter, False, dtype), temperature)

    def describe(self) -> dict[str, Any]:
        """Return the model's part of the run's record. A resume compares `weights`."""
        facts = {"model": self.info.sources[-1].name, "weights": self._weights}
        return facts | {"path": "fast" if self.fast else "plain"} | ({"plain": self.plain} if self.plain else {})

    @cached_property
    def _weights(self) -> list[str]:
        return self.ranks.on_main(lambda: [source.identity() for source in deciding(self.info.sources)])

    def _policy(self, model: Any, temperature: float, dropout: bool = False) -> Policy:
        policy = Policy(model, self.hardware, self.fast, temperature, dropout)
        if not (self.fast or self.plain):
            self.plain = policy.plain_forward.describe()
        return policy

    def _load(self, adapter: AdapterConfig, trainable: bool, dtype: torch.dtype | None = None) -> Any:
        hardware = self.hardware
        log.info("Loading %s on %s in %s", self.config.name, hardware.name, hardware.precision)
        dtype = dtype or hardware.dtype
        return load_model(self.config, adapter, frozen_dtype=dtype, device=hardware.device, trainable=trainable)


def plan_model(config: Config, info: ModelInfo, ranks: Ranks, role: str = "The model") -> ModelPlan:
    """Choose the precision and the kernels, and whether the model takes the fast path."""
    hardware = resolve_hardware(config.hardware, ranks.device, info.fp16_safe)
    obstacle = unsupported(info.config)
    if config.model.fast and obstacle:
        log.warning("%s takes the plain transformers path, which is slower than the fast path: %s", role, obstacle)
    fast = config.model.fast and obstacle is None
    if not fast:
        if hardware.attention.startswith("flash"):
            log.info("The plain path uses transformers' own SDPA attention")
        hardware = replace(hardware, attention="sdpa")
    hardware = choose_kernels(config.hardware, hardware, info.config, fast)
    return ModelPlan(config.model, config.adapter, info, hardware, fast, ranks)


def refuse_idle_adapter(source: Source) -> None:
    """Refuse a model that seems to hold an adapter, and yet would behave as the adapter's base does."""
    folder, where = source.folder, f"model.name={source.name}"
    if (folder / ADAPTER_CONFIG).is_file():
        fetch_weights(source)
        if (reason := why_idle(folder)) and not find_run(folder):
            raise UserError(f"{where} is an adapter without effect: {reason}")
        if reason:  # A run whose gradients were all zero rightly exports such an adapter.
            log.warning("%s is the model that its run began with, since that run left its adapter at zero", source.name)
    elif not source.run and not find_run(folder):
        # verl leaves its adapter unmerged in lora_adapter/. A Trainer's checkpoint-N/ is only an earlier state.
        inside = [file.parent for file in sorted(folder.glob("*/adapter_model.*"))]
        if places := [place for place in inside if not place.name.startswith("checkpoint-")]:
            raise UserError(
                f"{where} holds an adapter in {places[0].name}/, which would not be applied; name {places[0]} to apply "
                "it, or move it out of the folder if the weights already include it"
            )
        if any(folder.glob("adapter_model.*")):
            raise UserError(f"{where} holds an adapter's weights but no {ADAPTER_CONFIG}; restore it, or remove them")
