"""How vLLM builds its copy of the model: from the text config alone, and so that its weights can be replaced."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F

LOAD_FORMAT = "tether"


def config_folder(model: Any) -> str:
    """A folder with nothing but config.json. It is named by its content, as vLLM's compile cache goes by the path."""
    from vllm import envs

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    text = config.to_json_string(use_diff=False)
    folder = Path(envs.VLLM_CACHE_ROOT, "tether", hashlib.sha256(text.encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".config-{os.urandom(8).hex()}"  # other ranks and jobs write the same file
    draft.write_text(text)
    draft.replace(folder / "config.json")
    return str(folder)


def register_loader(body: type) -> None:
    """`body` is the transformers class of the policy without its head."""
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader(LOAD_FORMAT)
    class Zeros(BaseModelLoader):
        """Whatever a refresh fails to reach is then plainly wrong, where a checkpoint would leave it nearly right."""

        def download_model(self, model_config: Any) -> None:
            pass

        def create_model(self, *args: Any, **kwargs: Any) -> Any:
            return _with_own_class(body, partial(super().create_model, *args, **kwargs))

        def load_weights(self, model: Any, model_config: Any) -> None:
            for parameter in model.parameters():
                parameter.data.zero_()
            for layer in model.modules():  # on a CPU, vLLM would pack a weight and drop the parameter
                layer._cpu_skip_gemm_dispatch = getattr(getattr(layer, "weight", None), "ndim", 0) == 2
            if model_config.hf_config.model_type == "gemma3n_text":
                model.register_forward_pre_hook(_add_per_layer_inputs, with_kwargs=True)


def unpack_products(model: Any) -> None:
    """On a CPU the head multiplies by a packed copy of its first weights, which would go stale."""
    for layer in model.modules():
        if hasattr(layer, "cpu_linear"):
            layer.cpu_linear = F.linear


@contextmanager
def convolutions_unpacked(model: Any) -> Iterator[None]:
    """The CPU's kernel reads a convolution's weights packed, so they are packed again after each load."""
    packed = [layer for layer in model.modules() if "_cpu_unpacked_conv_weight" in vars(layer)]
    for layer in packed:
        layer.weight.data = layer._cpu_unpacked_conv_weight[:, None].clone()
    yield
    for layer in packed:
        layer.quant_method.process_weights_after_loading(layer)


def _with_own_class(shared: type, create: Callable[[], Any]) -> Any:
    """From 0.35 vLLM runs Llama and Qwen2 through transformers' class, which it rewrites for its compiler. The
    trainer's model is of that class too, so the changes move to a subclass that only vLLM's model has."""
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
    """Only vLLM's multimodal Gemma 3n looks up the per-layer embeddings. Its text class would run without them."""
    ids = kwargs["input_ids"]
    embeddings = model.model.get_per_layer_input_embeddings(ids).view(len(ids), model.config.num_hidden_layers, -1)
    return args, {**kwargs, "per_layer_inputs": embeddings}
