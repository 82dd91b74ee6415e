"""Choose the back end of a run. No module outside this package asks which one it is."""

import importlib.util
import logging
import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.kernels.cpu.decoder import NativeDecoder
from trainer.kernels.cpu.library import load_library
from trainer.kernels.torch.decoder import Decoder, attention_shape
from trainer.kernels.verify import describe_error, failing_kernels, stand_in
from trainer.system.hardware import Hardware

log = logging.getLogger(__name__)

NATIVE_MICRO_BATCH = {"fp32": 2304, "bf16": 4608}  # The C++ keeps about half as much for the backward pass.
LOGIT_KERNELS = ("softmax", "draw")  # These read only logits, so they also serve the plain path, whatever the model.


def choose_kernels(config: HardwareConfig, hardware: Hardware, shape: Any, fast: bool = True) -> Hardware:
    """Return `hardware` with a back end that has passed its check. `shape` is the model's transformers config."""
    name, hardware = config.kernels, replace(hardware, native=False, triton=False, replaced=())
    if not fast:
        return _for_plain_path(config, hardware, shape.vocab_size)
    if name == "auto":
        name = _best(config, hardware, shape)
    elif obstacle := _obstacle(name, hardware, shape):
        raise UserError(f"hardware.kernels={name} cannot run: {obstacle}. Fix that, or set hardware.kernels=torch")
    return _verified(replace(hardware, native=name == "cpu", triton=name == "triton"), shape)


def build_decoder(model: Any, hardware: Hardware) -> Decoder:
    """Build the chosen back end, with torch's kernels in place of any that failed their check."""
    if not hardware.triton:
        return (NativeDecoder if backend_name(hardware) == "cpu" else Decoder)(model, hardware)
    from trainer.kernels.triton.decoder import TritonDecoder

    decoder, reference = TritonDecoder(model, hardware), Decoder(model, hardware)
    for kernel in hardware.replaced:
        setattr(decoder, kernel, getattr(reference, kernel))
    return decoder


def logit_kernels(hardware: Hardware) -> Decoder:
    """Build a back end for the plain path. It knows no model, so only its `LOGIT_KERNELS` may be used."""
    return build_decoder(_no_layers(hardware), replace(hardware, native=False, compile=False))


def backend_name(hardware: Hardware) -> str:
    if hardware.triton:
        return "triton"
    return "cpu" if hardware.native and hardware.suits_native else "torch"


def describe_kernels(hardware: Hardware) -> dict[str, Any]:
    """Describe the kernels that really run, for the run's record."""
    return {"backend": backend_name(hardware), "replaced": list(hardware.replaced), "native": hardware.native}


def pass_tokens(hardware: Hardware) -> int | None:
    """Return the back end's own default for `train.micro_batch_tokens`, if it has one."""
    return NATIVE_MICRO_BATCH.get(hardware.precision) if hardware.native else None


def _no_layers(hardware: Hardware, vocabulary: int = 0) -> Any:
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
    return stand_in(SimpleNamespace(**heads, rms_norm_eps=0.0, vocab_size=vocabulary), hardware.device)


def _for_plain_path(config: HardwareConfig, hardware: Hardware, vocabulary: int) -> Hardware:
    """transformers runs the layers, so Triton can take over only the head's softmax and the draw."""
    name = config.kernels
    if name == "auto":
        name = "torch" if hardware.device.type == "cpu" else _best(config, hardware, None)
    if name == "torch":
        return hardware
    if obstacle := "it has no kernel for that path" if name == "cpu" else _triton_obstacle(hardware):
        log.warning("hardware.kernels=%s has no effect on the plain transformers path: %s", name, obstacle)
        return hardware
    ours, model = replace(hardware, triton=True), _no_layers(hardware, vocabulary)
    faults = failing_kernels(logit_kernels(ours), logit_kernels(hardware), model, LOGIT_KERNELS)
    _warn_of(faults)
    return replace(ours, replaced=tuple(faults))


def _best(config: HardwareConfig, hardware: Hardware, shape: Any) -> str:
    """Resolve `hardware.kernels=auto`. Warn if the fastest back end for this device cannot run."""
    if hardware.device.type == "cpu":
        name, wanted = "cpu", config.native and hardware.suits_native
    else:
        name, wanted = "triton", not hardware.compile and torch.cuda.get_device_capability(hardware.device)[0] >= 8
    if not wanted:
        return "torch"
    if obstacle := _obstacle(name, hardware, shape):
        skip = "hardware.kernels=torch or hardware.native=false" if name == "cpu" else "hardware.kernels=torch"
        log.warning("Using torch's slower kernels, not the %s back end: %s. %s skips it", name, obstacle, skip)
        return "torch"
    return name


def _obstacle(name: str, hardware: Hardware, shape: Any) -> str | None:
    """Say why the back end `name` cannot run here, or return None if it can."""
    if name == "torch":
        return None
    if hardware.compile:
        return "hardware.compile=true compiles torch's kernels in its place"
    return _cpu_obstacle(hardware, shape) if name == "cpu" else _triton_obstacle(hardware)


def _cpu_obstacle(hardware: Hardware, shape: Any) -> str | None:
    if not hardware.suits_native:
        return "it needs hardware.device=cpu, in fp32 or bf16"
    try:
        load_library(hardware.dtype, *attention_shape(shape))
    except (OSError, RuntimeError) as error:  # A user without a home folder gets the RuntimeError.
        return (
            f"its C++ could not be built ({error}). That needs g++ or another compiler with OpenMP in CXX, "
            "and a writable ~/.cache or XDG_CACHE_HOME"
        )
    return None


def _triton_obstacle(hardware: Hardware) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    on_cpu, interpreted = hardware.device.type == "cpu", os.environ.get("TRITON_INTERPRET") == "1"
    if on_cpu and not interpreted:
        return "it needs a GPU, or TRITON_INTERPRET=1 for a slow trial on a CPU"
    if interpreted and not on_cpu:
        return "the interpreter cannot reach a GPU's cache, so unset TRITON_INTERPRET"
    if not on_cpu and torch.cuda.get_device_capability(hardware.device)[0] < 8:
        return "it needs an Ampere GPU or a later one"
    try:
        importlib.import_module("trainer.kernels.triton.probe").launch_a_kernel(hardware.device)
    except Exception as error:  # The import, the compiler and the driver each raise errors of their own.
        return (
            f"Triton cannot launch a kernel ({describe_error(error)}). It needs a C compiler, and torch's own version"
        )
    return None


def _verified(hardware: Hardware, shape: Any) -> Hardware:
    """Compare each kernel with torch's, and switch off those that fail."""
    if backend_name(hardware) == "torch" and hardware.attention in ("sdpa", "blocked"):
        return hardware  # These kernels are the reference.
    model = stand_in(shape, hardware.device)
    plain = replace(hardware, attention="sdpa", compile=False)
    faults = failing_kernels(build_decoder(model, replace(hardware, compile=False)), Decoder(model, plain), model)
    _warn_of(faults)
    if faults and hardware.native:  # One C++ call runs a whole decode step, so no single kernel can be left out.
        log.warning("The cpu back end is off for this run")
        return replace(hardware, native=False)
    attention = "sdpa" if faults.pop("attend", None) else hardware.attention
    return replace(hardware, attention=attention, replaced=tuple(faults))


def _warn_of(faults: dict[str, str]) -> None:
    for kernel, fault in faults.items():
        log.warning("The kernel `%s` failed its check (%s); using torch's slower one in its place", kernel, fault)
