"""Resolve the `hardware.*` keys to a device, a precision and an attention kernel that this machine has."""

import importlib.util
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.system.gpus import UnusableGpu, exact_requirement, suitable_build
from trainer.system.hub_kernels import Unavailable, load_build

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PAGED_NEEDS_BITSANDBYTES = "hardware.optimizer=paged_8bit needs `pip install bitsandbytes`; run that, or use fused"
ON_THE_CPU = "To run on the CPU, use hardware=cpu"
# Best first, each version has the module of a local build, the extra that fetches one, and the GPU generations it fits.
FLASH = {
    "flash_attention_3": ("flash_attn_interface", "flash-attn-3", range(9, 10)),
    "flash_attention_2": ("flash_attn", "flash-attn-2", range(8, 100)),
}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "fp32"
    attention: str = "sdpa"
    optimizer: str = "fused"
    gradient_checkpointing: bool = False
    compile: bool = False
    # Only `trainer.kernels.choice` sets and reads the next three. If neither flag is set, the back end is torch's.
    native: bool = False  # The back end is the C++ one.
    triton: bool = False
    replaced: tuple[str, ...] = ()  # These kernels failed their check, and torch's run in their place.
    sharded: bool = False  # If the weights are sharded, no whole copy of them may be kept for a backward pass.

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    @property
    def suits_native(self) -> bool:
        return self.device.type == "cpu" and self.precision != "fp16" and not self.compile

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")


def wants_gpu(config: HardwareConfig) -> bool:
    if config.device == "cpu":
        return False
    if torch.cuda.is_available():
        _require_code_for_gpu()
    elif config.device == "cuda":
        refuse_unseen_gpu()
        raise UserError("hardware.device=cuda, but torch sees no GPU; use hardware=cpu, or check CUDA_VISIBLE_DEVICES")
    return torch.cuda.is_available()


def refuse_unseen_gpu() -> None:
    """Call this when torch sees no GPU. It is an error if the driver has one that the user did not hide."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")  # Slurm sets NoDevFiles.
    if not hidden and (remedy := _gpu_remedy()):
        raise UserError(f"this machine has a GPU that torch {torch.__version__} cannot use: {remedy}. {ON_THE_CPU}")


def _require_code_for_gpu() -> None:
    """torch calls a GPU available even if it was built without code for it, and then fails at the first kernel."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # This is not a build for NVIDIA's GPUs.
        return
    gpu = torch.cuda.get_device_capability(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    # Machine code runs on later GPUs of its own generation, and PTX on all later GPUs.
    if not any((int(a), int(b)) <= gpu and (kind == "compute" or int(a) == gpu[0]) for kind, a, b in built):
        raise UserError(
            f"torch {torch.__version__} has no code for this GPU, of compute capability {gpu[0]}.{gpu[1]}: "
            f"{_gpu_remedy() or 'install a build that has'}. {ON_THE_CPU}"
        )


def _gpu_remedy() -> str | None:
    """Say how to get a torch that uses the machine's GPU, or return None if the driver reports no GPU."""
    try:
        build = suitable_build()
    except UnusableGpu as error:
        return str(error)
    if build is None:
        return None
    if f"cu{torch.version.cuda}".replace(".", "") == build.tag:
        return "its build suits the GPU and the driver, so check CUDA_VISIBLE_DEVICES and the state in nvidia-smi"
    return f"run `pip install {' '.join(exact_requirement(build))}`"


def resolve_hardware(config: HardwareConfig, device: torch.device, fp16_safe: bool = True) -> Hardware:
    precision = _precision(config.precision, device, fp16_safe)
    optimizer = "fused" if config.optimizer == "auto" else config.optimizer
    if optimizer == "paged_8bit" and importlib.util.find_spec("bitsandbytes") is None:
        raise UserError(PAGED_NEEDS_BITSANDBYTES)
    # Generation 0 rules out every flash kernel, as they all need a GPU and half precision.
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and precision != "fp32" else 0
    on_cpu = device.type == "cpu" and config.attention == "auto"
    attention = "blocked" if on_cpu else choose_attention(config.attention, generation)
    options = config.gradient_checkpointing, config.compile
    return Hardware(device, precision, attention, optimizer, *options, sharded=config.strategy == "fsdp2")


def _precision(asked: str, device: torch.device, fp16_safe: bool) -> str:
    on_gpu = device.type == "cuda"
    # Emulated bf16 is many times slower than fp32, on a GPU or a CPU.
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else torch.cpu._is_avx512_bf16_supported()
    if asked == "auto":
        if bf16:
            return "bf16"
        return "fp16" if on_gpu and fp16_safe else "fp32"
    if asked == "bf16" and on_gpu and not bf16:
        raise UserError("hardware.precision=bf16, but this GPU has no bf16; use hardware=v100 or hardware=auto")
    if asked == "fp16" and not fp16_safe:
        raise UserError(
            "hardware.precision=fp16 overflows in this model; "
            "set hardware.precision=fp32 (with adapter=lora on a 16 GB GPU), or bf16 on a newer GPU"
        )
    return asked


def choose_attention(asked: str, generation: int) -> str:
    """Take the first that works of FlashAttention 3, 2 and PyTorch's own, starting from the one that was asked for."""
    if asked == "sdpa":
        return "sdpa"
    names = list(FLASH)
    candidates = names if asked == "auto" else names[names.index(asked) :]
    chosen, faults = "sdpa_varlen" if generation >= 8 else "sdpa", {}
    for name in candidates:
        if generation in FLASH[name][2]:
            try:
                _require_flash(name)
            except Unavailable as error:
                faults[name] = str(error)
            else:
                chosen = name
                break
    if asked not in ("auto", chosen):
        why = faults.get(asked, "it does not run on this device")
        log.warning("hardware.attention=%s is not available (%s); using %s", asked, why, chosen)
    elif faults:
        best, why = next(iter(faults.items()))
        log.info("Using %s, as %s is not available (%s)", chosen, best, why)
    return chosen


@cache
def flash_function(name: str) -> Callable[..., Any]:
    """Return `flash_attn_varlen_func` from a local build if there is one, and else from the Hub's."""
    module = FLASH[name][0]
    return (importlib.import_module(module) if _imports(module) else load_build(name)).flash_attn_varlen_func


def _require_flash(name: str) -> None:
    """Raise `Unavailable` unless a local build, or else the Hub's, loads."""
    module, extra, _ = FLASH[name]
    if _imports(module):
        return
    try:
        if not _imports("kernels"):
            raise Unavailable(f'run pip install ".[{extra}]" in the clone to use it')
        load_build(name)
    except Unavailable as error:
        if importlib.util.find_spec(module):
            raise Unavailable(f"the installed {module} does not load, so build it again; or else {error}") from error
        raise


def _imports(module: str) -> bool:
    """Say whether the module imports and has what we call. FlashAttention 4 installs a `flash_attn` that has not."""
    try:
        loaded = importlib.import_module(module)
    except (ImportError, OSError, RuntimeError):  # A build for another torch raises the last two.
        return False
    return hasattr(loaded, "install_kernel" if module == "kernels" else "flash_attn_varlen_func")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
