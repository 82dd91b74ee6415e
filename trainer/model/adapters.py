"""LoRA: choose the layers to adapt, add an adapter, read its factors, and merge a saved one into the weights."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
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
# By default LoRA skips the linear layers that are neither attention nor MLP: Gemma 3n's side paths, Qwen3.5's per-head
# gates, and the routers of mixtures of experts. They are tiny, and models read some of their weights directly.
SIDE_PATHS = re.compile(r"\.(altup|laurel|router)\b|\.per_layer_|\.(in_proj_[ab]|gate|shared_expert_gate)$")
COPY = re.compile(r"\.(modules_to_save|token_adapter)\.")  # peft saves these twice with resized embeddings.
UNMERGEABLE = ("layer_replication", "alora_invocation_tokens")  # These are options of peft's LoRA.
# These are the names under which peft saves the embeddings or the head, each with the axis that counts the tokens.
TOKEN_AXES = {".weight": 0, ".base_layer.weight": 0, ".token_adapter.base_layer.weight": 0}
TOKEN_AXES |= {".lora_B.weight": 0, ".lora_embedding_A": 1}


def linear_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def default_targets(model: nn.Module) -> list[str]:
    return [name for name in linear_layers(model) if IN_A_BLOCK.search(name) and not SIDE_PATHS.search(name)]


def find_targets(model: nn.Module, wanted: list[str] | None) -> list[str]:
    """Resolve `adapter.targets` to full names. The embeddings and the head are never adapted, as they may be tied."""
    if wanted is None:
        return default_targets(model)
    layers = [name for name in linear_layers(model) if IN_A_BLOCK.search(name)]
    for ending in wanted or [""]:
        if not any(f".{name}".endswith(f".{ending}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"adapter.targets: {ending!r} is no linear layer in the blocks; choose from {known}")
    return [name for name in layers if any(f".{name}".endswith(f".{ending}") for ending in wanted)]


def add_lora(model: Any, adapter: AdapterConfig) -> Any:
    """Add a new adapter. Its A factors are drawn from torch's global generator, and its B factors are zero."""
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


def base_of(module: Any) -> Any:
    """Return the linear module inside peft's wrapper, or the module itself if it has no adapter."""
    return getattr(module, "base_layer", module)


def lora_of(module: Any) -> tuple[Tensor, Tensor, float] | None:
    """Return A, B and the scale of a linear module's adapter, or None if it has none."""
    if not hasattr(module, "lora_A"):
        return None
    (name,) = module.active_adapters
    return module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]


def lora_factors(
    modules: Sequence[Any], read: Callable[[Tensor], Tensor] = lambda weight: weight
) -> tuple[list[Tensor], Tensor]:
    """For modules that are fused into one projection, return each A, and one scaled, block-diagonal B."""
    downs, ups = [], []
    for module in modules:
        if lora := lora_of(module):
            downs.append(read(lora[0]))
            ups.append(read(lora[1]) * lora[2])
        else:
            ups.append(torch.zeros(module.out_features, 0, device=module.weight.device))
    return downs, torch.block_diag(*ups)


def saved_factors(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name and cast trained LoRA factors as peft saves them."""
    return {name.replace(".default.", "."): weight.float().contiguous() for name, weight in weights.items()}


def merge_saved(model: Any, folder: Path) -> Any:
    """Merge the adapter in `folder` into an fp32 model."""
    return merge(model, *read_saved(folder), folder)


def read_saved(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    """Read the config and the weights of the adapter in `folder`."""
    from peft import PeftConfig, load_peft_weights

    if not any(folder.glob("adapter_model.*")):
        raise UserError(f"{folder} holds no adapter_model.safetensors; save or download the adapter again")
    with explained(folder):
        config = PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = None
        saved = load_peft_weights(str(folder), device="cpu")
    # An adapter that was trained on a multimodal model has longer names than the text-only model.
    return config, {name.replace(".model.language_model.", ".model."): weight for name, weight in saved.items()}


def why_idle(folder: Path) -> str | None:
    """Say why the LoRA factors in `folder` would change no weight, with the remedy, or return None if they would."""
    config, saved = read_saved(folder)
    if getattr(config, "lora_alpha", None) == 0 and not any(getattr(config, "alpha_pattern", {}).values()):
        return "its lora_alpha is 0; set the value that it was trained with in adapter_config.json"
    factors = [[weight for name, weight in saved.items() if re.search(rf"\.lora_(embedding_)?{x}", name)] for x in "AB"]
    if saved and sum(map(len, factors)) == len(saved) and not all(any(map(torch.any, some)) for some in factors):
        return "its factors multiply to zero, as they do before training; save the trained adapter, or name its base"
    return None


def merge(model: Any, config: Any, saved: dict[str, Tensor], folder: Path) -> Any:
    """Return a plain model that gives the same logits as peft does with this adapter on `model`."""
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    if config.is_prompt_learning or config.is_adaption_prompt or any(getattr(config, k, None) for k in UNMERGEABLE):
        raise UserError(
            f"{folder}: this adapter changes the model's input or layers ({', '.join(UNMERGEABLE)} or prompt "
            "learning), so it cannot be merged into the weights; name another model"
        )
    with explained(folder), torch.random.fork_rng(devices=[]), warnings.catch_warnings():  # peft draws factors.
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")  # Tied weights are handled below.
        resized = fit_vocabulary(model, config, saved)
        head, tied = model.get_output_embeddings(), is_tied(model)
        adapted = get_peft_model(model, config)
        # For weights that do not match, peft would only warn, and leave the adapter without effect.
        wrong = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - saved.keys()
        if not wrong:
            wrong = {key for key in set_peft_model_state_dict(adapted, saved).unexpected_keys if not COPY.search(key)}
        if wrong:
            raise UserError(f"{folder} does not fit its base model at {min(wrong)}; check base_model_name_or_path")
        if tied:  # The merge would otherwise apply a change of the head to the embeddings too, and the reverse.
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
    """Turn the many errors that peft raises for a bad adapter into one that names the folder."""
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
    """Return the names of the embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


@torch.no_grad()
def fit_vocabulary(model: Any, config: Any, saved: dict[str, Tensor]) -> bool:
    """Resize the vocabulary to the adapter's, and say if it changed. New rows are NaN, so that an unset one shows."""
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


def round_as(model: nn.Module, quantised: nn.Module) -> None:
    """Give an fp32 model the values of a 4-bit model's layers, since a QLoRA adapter was trained against those."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    for name, source in quantised.named_modules():
        if isinstance(source, Linear4bit):
            weight = dequantize_4bit(source.weight.data, source.weight.quant_state).cpu()
            layer: Any = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".base_layer"))
            layer.weight.data = (weight.T if isinstance(layer, Conv1D) else weight).float().contiguous()
