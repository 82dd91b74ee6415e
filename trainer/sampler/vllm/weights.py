"""Build vLLM's copy of the model from the config alone, and fill it with the policy's weights.

One update moves a weight by less than bf16's rounding, so no comparison of outputs could reveal a layer that is a step
behind. The checks here therefore prove exactly that every weight arrived.
"""

import copy
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.model.adapters import lora_of
from trainer.model.policy import trainable
from trainer.sampler.weights import values
from trainer.system.downloads import one_line
from trainer.system.shards import whole

Factors = dict[str, tuple[Tensor, Tensor]]  # This maps a layer's name to LoRA's A and scaled B.
LOAD_FORMAT = "tether"
# vLLM knows these parts of a model type by the names in its first checkpoints, which transformers has since changed.
RENAMED = {"mixtral": {".mlp.": ".block_sparse_moe.", ".gate_up_proj": ".w13", ".down_proj": ".w2"}}


def config_folder(model: Any) -> str:
    """Write a folder with only a config.json. Its name is a hash, since vLLM's compile cache goes by the path."""
    from vllm import envs

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    vars(config).pop("quantization_config", None)  # vLLM gets the values that QLoRA's 4-bit weights stand for.
    text = config.to_json_string(use_diff=False)
    folder = Path(envs.VLLM_CACHE_ROOT, "tether", hashlib.sha256(text.encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".config-{os.urandom(8).hex()}"  # Other ranks and jobs write the same file.
    draft.write_text(text)
    draft.replace(folder / "config.json")
    return str(folder)


def register_loader(body: type) -> None:
    """Give vLLM a loader that reads no checkpoint. `body` is the policy's transformers class without the head."""
    from vllm.model_executor.layers.fused_moe import layer as experts
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
    from vllm.model_executor.models.interfaces import SupportsLoRA

    @register_model_loader(LOAD_FORMAT)
    class Zeros(BaseModelLoader):
        """A weight that a refresh misses is then plainly wrong, where a checkpoint would leave it nearly right."""

        def download_model(self, model_config: Any) -> None:
            pass

        def create_model(self, *args: Any, **kwargs: Any) -> Any:
            # The experts never have an adapter, but vLLM 0.32 gives them LoRA's kernels if any other layer has one.
            usual = experts.FusedMoEConfig
            with patch.object(experts, "FusedMoEConfig", lambda **given: usual(**given | {"is_lora_enabled": False})):
                return _with_own_class(body, partial(super().create_model, *args, **kwargs))

        def load_weights(self, model: Any, model_config: Any) -> None:
            for parameter in model.parameters():
                parameter.data.zero_()
            for layer in model.modules():  # On a CPU, vLLM would pack a weight and drop the parameter.
                layer._cpu_skip_gemm_dispatch = getattr(getattr(layer, "weight", None), "ndim", 0) == 2
            if model_config.hf_config.model_type == "gemma3n_text":
                model.register_forward_pre_hook(_add_per_layer_inputs, with_kwargs=True)
                # The class does not declare that it takes LoRA, although all of its layers do.
                model.__class__ = type(type(model).__name__, (type(model), SupportsLoRA), {})


def unpack_products(model: Any) -> None:
    """Make the head read its weights. On a CPU it would read a packed copy of the first ones, which goes stale."""
    for layer in model.modules():
        if hasattr(layer, "cpu_linear"):
            layer.cpu_linear = F.linear


@contextmanager
def convolutions_unpacked(model: Any) -> Iterator[None]:
    """Unpack the convolutions' weights for a load, and pack them again afterwards, as the CPU's kernel needs."""
    packed = [layer for layer in model.modules() if "_cpu_unpacked_conv_weight" in vars(layer)]
    for layer in packed:
        layer.weight.data = layer._cpu_unpacked_conv_weight[:, None].clone()
    yield
    for layer in packed:
        layer.quant_method.process_weights_after_loading(layer)


def pack_experts(model: Any) -> None:
    """Rearrange the experts' new weights for the CPU's kernel, which vLLM itself does only after its first load."""
    for layer in model.modules():
        if "w13_weight" in layer._parameters:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _with_own_class(shared: type, create: Callable[[], Any]) -> Any:
    """Create vLLM's model, and undo what that does to the class `shared`, which the trainer's model has too.

    From 0.35, vLLM runs Llama and Qwen2 through transformers' class, and rewrites that class for its compiler. The
    rewritten parts move to a subclass that only vLLM's model has.
    """
    bases, before = shared.__bases__, {name: getattr(shared, name) for name in ("__init__", "__call__")}
    model = create()
    if shared.__bases__ == bases:
        return model
    added = tuple(base for base in shared.__bases__ if base not in bases)
    changed = {name: getattr(shared, name) for name in before}
    shared.__bases__ = bases
    for name, method in before.items():
        setattr(shared, name, method)
    own = type(shared.__name__, (shared, *added), {**changed, "__module__": shared.__module__})
    for module in model.modules():
        if type(module) is shared:
            module.__class__ = own
    return model


def _add_per_layer_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Look up Gemma 3n's per-layer embeddings. vLLM's text-only class would silently run without them."""
    ids = kwargs["input_ids"]
    embeddings = model.model.get_per_layer_input_embeddings(ids).view(len(ids), model.config.num_hidden_layers, -1)
    return args, {**kwargs, "per_layer_inputs": embeddings}


def base_weights(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights one whole tensor at a time, named as in a checkpoint. Every rank must read to the end."""
    renamed = {".base_layer.": ".", **RENAMED.get(model.config.model_type, {})}
    for name, parameter in model.named_parameters():
        if ".lora_" not in name:
            kept = torch.float32 if name.endswith(".A_log") else dtype  # vLLM holds Qwen3.5's decay rates in fp32.
            for old, new in renamed.items():
                name = name.replace(old, new)
            yield name, values(parameter).to(kept)


def trained_shards(model: Any) -> Iterator[Tensor]:
    """Yield this rank's part of each trained weight."""
    return (p.to_local() if isinstance(p, DTensor) else p for _, p in trainable(model))


def lora_weights(model: Any, dtype: torch.dtype) -> Factors:
    """Return LoRA's factors. They are not merged, since half precision would round most of a small adapter away."""
    adapted = ((name, lora) for name, module in model.named_modules() if (lora := lora_of(module)))
    return {name: (whole(a).to(dtype), (whole(b) * scale).to(dtype)) for name, (a, b, scale) in adapted}


def under_first_names(target: Any, factors: Factors) -> Factors:
    """Rename the layers of a module that vLLM holds twice, such as a shared expert. Its LoRA knows only one name."""
    first = {module: name for name, module in target.named_modules()}
    names = {name: first[module] for name, module in target.named_modules(remove_duplicate=False)}
    parts = ((name.rpartition("."), pair) for name, pair in factors.items())
    return {f"{names.get(parent, parent)}.{layer}": pair for (parent, _, layer), pair in parts}


@torch.no_grad()
def replace_weights(target: Any, weights: Iterator[tuple[str, Tensor]]) -> str | None:
    """Load `weights` into vLLM's model, and say what went wrong, if anything.

    All parameters are first set to NaN. A layer that then still gives numbers must work from a copy, which no load
    reaches. A NaN that is left after the load marks a weight, or part of one, that was not loaded.
    """
    for parameter in target.parameters():
        parameter.fill_(torch.nan)
    copies = _flagged(
        {
            name: ~layer.quant_method.apply(layer, layer.weight.new_ones(1, layer.weight.shape[1])).isnan().all()
            for name, layer in target.named_modules()
            if "quant_method" in vars(layer) and getattr(getattr(layer, "weight", None), "ndim", 0) == 2
        }
    )
    fault = copies and f"{copies} computes with a copy that new weights do not reach"
    try:
        target.load_weights(weights)
    except (AssertionError, AttributeError, KeyError, ValueError) as error:  # vLLM's model lacks such a name or shape.
        fault = f"it refused them ({one_line(error)})"
    for _ in weights:  # Sharded ranks gather each weight together, so none may stop early.
        pass
    missed = _flagged({name: parameter.isnan().any() for name, parameter in target.named_parameters()})
    return fault or (missed and f"{missed} was not loaded whole")


def missing_factors(target: Any, factors: Factors) -> str | None:
    """Look for every factor in vLLM's buffers, since it silently skips an adapter's layer that it cannot place."""
    layers = [layer for layer in target.modules() if isinstance(getattr(layer, "lora_a_stacked", None), tuple)]
    held_a = set(_checksums([a for layer in layers for a in layer.lora_a_stacked]))
    held_b = sum(_checksums([b for layer in layers for b in layer.lora_b_stacked]))  # vLLM may split a B.
    for name, checksum in zip(factors, _checksums([a for a, _ in factors.values()]), strict=True):
        if checksum not in held_a:
            return f"the adapter of {name} was not loaded"
    return None if held_b == sum(_checksums([b for _, b in factors.values()])) else "the adapter was not loaded whole"


def _checksums(tensors: list[Tensor]) -> list[int]:
    """Sum each tensor's bit patterns. Neither reordering nor padding with zeros changes such a sum."""
    sums = [tensor.contiguous().view(torch.int16).sum() for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []


def _flagged(flags: dict[str, Tensor]) -> str | None:
    """Return the first name whose flag is true, with a single read from the device."""
    return next((name for name, flag in zip(flags, torch.stack([*flags.values()]).tolist(), strict=True) if flag), None)
