"""Run trained experts in half precision, as autocast does for every other trained weight.

Autocast does not cover the grouped product of a mixture's fused experts. Their fp32 weights would multiply in fp32,
which on a GPU means one expert at a time, and no tensor cores.
"""

from functools import partial

import torch
from torch import nn


def fp32_experts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """List the fp32 weights that stack a layer's experts, each as its module and its name there."""
    return [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if hasattr(module, "num_experts") and weight.ndim == 3 and weight.dtype == torch.float32
    ]


def autocast_experts(model: nn.Module) -> None:
    for module, name in fp32_experts(model):
        module.register_forward_pre_hook(partial(_cast, name))
        module.register_forward_hook(partial(_restore, name), always_call=True)


def _cast(name: str, module: nn.Module, _: object) -> None:
    weight = getattr(module, name)
    if torch.is_autocast_enabled(device := weight.device.type):
        vars(module)[name] = weight.to(torch.get_autocast_dtype(device))  # This hides the parameter for one call.


def _restore(name: str, module: nn.Module, *_: object) -> None:
    vars(module).pop(name, None)
