"""LoRA: which layers it adapts, adding it, and merging a saved one."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewards.errors import UserError
from trainer.config import AdapterConfig
from trainer.downloads import one_line

IN_A_BLOCK = re.compile(r"\.\d+\.")
# Linear layers in a block that are neither attention nor MLP: Gemma 3n's side paths, Qwen3.5's per-head gates, and
# the routers of mixtures of experts. They are tiny, and their models read some of their weights directly.
SIDE_PATHS = re.compile(r"\.(altup|laurel|router)\b|\.per_layer_|\.(in_proj_[ab]|gate|shared_expert_gate)$")


def linear_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def default_targets(model: nn.Module) -> list[str]:
    return [name for name in linear_layers(model) if IN_A_BLOCK.search(name) and not SIDE_PATHS.search(name)]


def find_targets(model: nn.Module, wanted: list[str] | None) -> list[str]:
    """Full names. The embeddings and the head are never adapted: they may be tied, and the head is run in chunks."""
    if wanted is None:
        return default_targets(model)
    layers = [name for name in linear_layers(model) if IN_A_BLOCK.search(name)]
    for ending in wanted or [""]:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"adapter.targets: {ending!r} is no linear layer of this model's blocks; choose from {known}"
            )
    return [name for name in layers if any(f".{name}".endswith(f".{ending}") for ending in wanted)]


def add_lora(model: Any, adapter: AdapterConfig) -> Any:
    """The A factors are drawn from torch's global generator, and the B factors are zero."""
    from peft import LoraConfig, get_peft_model

    targets = find_targets(model, adapter.targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )
    return get_peft_model(model, config)


def merge_saved(model: Any, folder: Path) -> Any:
    """Fold the adapter in `folder` into an fp32 model."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
    from safetensors import SafetensorError

    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} holds no adapter_model.safetensors; save or download the adapter again")
    try:
        config = PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = None
        saved = {text_name(k): v for k, v in load_peft_weights(str(folder), device="cpu").items()}
        with torch.random.fork_rng(devices=[]):  # peft draws factors, which the saved ones replace
            adapted = get_peft_model(model, config)
        # peft itself would only warn, and leave the adapter without effect.
        missing = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - saved.keys()
        stray = set_peft_model_state_dict(adapted, saved).unexpected_keys
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{folder}: the adapter did not load ({one_line(error)}); check it and its base model"
        ) from error
    if missing or stray:
        raise UserError(
            f"{folder}: the adapter does not fit its base at {min([*missing, *stray])}; check base_model_name_or_path"
        )
    return adapted.merge_and_unload()


def text_name(name: str) -> str:
    """A weight's name in the text-only model, if the adapter was trained on the multimodal one."""
    return name.replace(".model.language_model.", ".model.")


def dequantised_weights(model: nn.Module) -> dict[str, Tensor]:
    """The values that a QLoRA model's 4-bit layers stand for, named as in the model without its adapter."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    return {
        name.removeprefix("base_model.model.").removesuffix(".base_layer"): dequantize_4bit(
            layer.weight.data, layer.weight.quant_state
        ).cpu()
        for name, layer in model.named_modules()
        if isinstance(layer, Linear4bit)
    }
