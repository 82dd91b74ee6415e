"""LoRA: which layers it adapts, adding it, and merging a saved one."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewards.errors import UserError
from trainer.config import AdapterConfig
from trainer.system.downloads import one_line

IN_A_BLOCK = re.compile(r"\.\d+\.")
# Linear layers in a block that are neither attention nor MLP: Gemma 3n's side paths, Qwen3.5's per-head gates, and
# the routers of mixtures of experts. They are tiny, and their models read some of their weights directly.
SIDE_PATHS = re.compile(r"\.(altup|laurel|router)\b|\.per_layer_|\.(in_proj_[ab]|gate|shared_expert_gate)$")
COPY = re.compile(r"\.(modules_to_save|token_adapter)\.")  # peft saves these twice beside resized embeddings
UNMERGEABLE = ("layer_replication", "alora_invocation_tokens")  # options of peft's LoRA
# What peft saves of the embeddings or the head, and which axis counts the tokens.
TOKEN_AXES = {".weight": 0, ".base_layer.weight": 0, ".token_adapter.base_layer.weight": 0}
TOKEN_AXES |= {".lora_B.weight": 0, ".lora_embedding_A": 1}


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
    from peft import get_peft_model

    return get_peft_model(model, lora_config(model, adapter))


def lora_config(model: Any, adapter: AdapterConfig) -> Any:
    from peft import LoraConfig

    targets = find_targets(model, adapter.targets)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
    )


def saved_factors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Trained LoRA factors as peft saves them."""
    return {name.replace(".default.", "."): weight.float().contiguous() for name, weight in weights.items()}


def merge_saved(model: Any, folder: Path) -> Any:
    """Fold the adapter in `folder` into an fp32 model."""
    return merge(model, *read_saved(folder), folder)


def read_saved(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    """The config and the weights of the adapter in `folder`."""
    from peft import PeftConfig, load_peft_weights

    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} holds no adapter_model.safetensors; save or download the adapter again")
    with explained(folder):
        config = PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = None
        return config, {text_name(k): v for k, v in load_peft_weights(str(folder), device="cpu").items()}


def why_idle(folder: Path) -> str | None:
    """Why the LoRA factors in `folder` would change no weight, with the remedy, or None if they would."""
    config, saved = read_saved(folder)
    if getattr(config, "lora_alpha", None) == 0 and not any(getattr(config, "alpha_pattern", {}).values()):
        return "its lora_alpha is 0; set the value that it was trained with in adapter_config.json"
    factors = [[weight for name, weight in saved.items() if re.search(rf"\.lora_(embedding_)?{x}", name)] for x in "AB"]
    if saved and sum(map(len, factors)) == len(saved) and not all(any(map(torch.any, some)) for some in factors):
        return "its factors multiply to zero, as they do before training; save the trained adapter, or name its base"
    return None


def merge(model: Any, config: Any, saved: dict[str, Tensor], folder: Path) -> Any:
    """A plain model that gives the logits which peft gives with this adapter on `model`."""
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    if config.is_prompt_learning or config.is_adaption_prompt or any(getattr(config, k, None) for k in UNMERGEABLE):
        raise UserError(
            f"{folder}: this adapter changes the model's input or layers ({', '.join(UNMERGEABLE)} or prompt "
            "learning), so it cannot be merged into the weights; name another model"
        )
    with explained(folder), torch.random.fork_rng(devices=[]), warnings.catch_warnings():  # peft draws factors
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")  # seen to below
        resized = fit_vocabulary(model, config, saved)
        head, tied = model.get_output_embeddings(), is_tied(model)
        adapted = get_peft_model(model, config)
        # peft itself would only warn, and leave the adapter without effect.
        wrong = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - saved.keys()
        if not wrong:
            wrong = {key for key in set_peft_model_state_dict(adapted, saved).unexpected_keys if not COPY.search(key)}
        if wrong:
            raise UserError(
                f"{folder}: the adapter does not fit its base at {min(wrong)}; check base_model_name_or_path"
            )
        if tied:  # else a change to the head or to the embeddings would change both
            head.weight = nn.Parameter(head.weight.detach().clone())
        model = adapted.merge_and_unload()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if resized and (embeddings.weight.isnan().any() or head.weight.isnan().any()):
        raise UserError(
            f"{folder}: the adapter added tokens but holds no embeddings for them, which would be random; "
            "save it again with save_embedding_layers=True"
        )
    if tied and torch.equal(head.weight, embeddings.weight):
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = is_tied(model)
    return model


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, RuntimeError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise UserError(
            f"{folder}: the adapter did not load or merge ({one_line(error)}); check it and its base model"
        ) from error


def is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def table_names(model: Any) -> tuple[str, str]:
    """The names of the embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


@torch.no_grad()
def fit_vocabulary(model: Any, config: Any, saved: dict[str, Tensor]) -> bool:
    """Resize the model as the adapter's author did. New rows are NaN, which shows any that the adapter leaves unset."""
    rows = len(model.get_input_embeddings().weight)
    tables = [f"base_model.model.{name}" for name in table_names(model)]
    sizes = [saved[key].shape[axis] for t in tables for end, axis in TOKEN_AXES.items() if (key := t + end) in saved]
    trained = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    ids = [id for some in (trained.values() if isinstance(trained, dict) else [trained]) for id in some]
    size = max(sizes or [rows, *(id + 1 for id in ids)])
    if size != rows:
        model.resize_token_embeddings(size, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[rows:] = torch.nan
    return size != rows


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


def round_as(model: nn.Module, quantised: nn.Module) -> None:
    """Give an fp32 model the 4-bit model's values, since a QLoRA adapter was trained against those."""
    for name, weight in dequantised_weights(quantised).items():
        layer: Any = model.get_submodule(name)
        layer.weight.data = (weight.T if isinstance(layer, Conv1D) else weight).float().contiguous()
