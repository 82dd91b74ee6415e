"""Decide whether vLLM can serve a run, and how long a sequence and how large a cache it gets."""

import importlib.util
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rewards.errors import UserError
from trainer.config import Config, HardwareConfig, StageConfig
from trainer.model.policy import Policy
from trainer.sampler.rows import CPU_CACHE_GB, GPU_CACHE_SHARE, LOGIT_COPIES
from trainer.sampler.vllm.process import contained
from trainer.sampler.vllm.weights import trained_shards
from trainer.sampler.weights import copy_bytes
from trainer.system.downloads import one_line
from trainer.system.hardware import Hardware

VERSIONS = ">=0.32,<0.37"
INSTALL = f"pip install 'vllm{VERSIONS}'"
MIXTURES = ("qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "mixtral", "olmoe", "granitemoe")
MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "gemma3n_text", "gpt2", *MIXTURES)
HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256)
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
OLDEST_GPU = (7, 5)
ENGINE_BYTES = 2 * 2**30  # This much is set aside for vLLM's activations, CUDA graphs and workspaces.
PROBE_TOKENS = 4  # The check after each refresh draws this many tokens a prompt.


def find_obstacle(config: Config, model: Any, hardware: Hardware) -> str | None:
    """Say why vLLM cannot serve this run, with the remedy, or return None. `model` is the text config."""
    return _in_options(config, model, hardware) or _in_installation(hardware.device)


def _in_options(config: Config, model: Any, hardware: Hardware) -> str | None:
    name, kind, adapter = f"model.name={config.model.name}", model.model_type, config.adapter
    lora = adapter.name != "none" and config.command != "evaluate"  # An evaluation adds no adapter.
    if kind not in MODEL_TYPES:
        return f"{name} is of type {kind}, whose weights Tether cannot send to vLLM; use {', '.join(MODEL_TYPES)}"
    head_size = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    if head_size not in HEAD_SIZES:
        return f"{name} has attention heads of size {head_size}, for which vLLM has no kernel; use another model"
    if kind == "gpt2" and (lora or adapter.name == "qlora"):
        return f"adapter={adapter.name} is not served by vLLM for {kind}; use adapter=none"
    if lora and adapter.rank > LORA_RANKS[-1]:
        return f"adapter.rank={adapter.rank} is above vLLM's largest, {LORA_RANKS[-1]}; lower it"
    if kind.startswith("qwen3_5") and hardware.precision != "bf16":
        return f"hardware.precision={hardware.precision} is not served by vLLM's linear attention; use bf16"
    if lora and hardware.device.type == "cuda" and hardware.precision == "fp32":
        return "hardware.precision=fp32 is not served by vLLM's LoRA kernels; use bf16 or fp16"
    return None


def _in_installation(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return "vLLM needs compute capability 7.5, and this GPU has {}.{}; use a newer one".format(*capability)
    if importlib.util.find_spec("vllm") is None:
        return f"vLLM is not installed; {INSTALL}"
    try:
        with contained(device):
            import vllm

            if Version(vllm.__version__).base_version not in SpecifierSet(VERSIONS):
                return f"vLLM {vllm.__version__} is installed, which Tether was not written for; {INSTALL}"
            from vllm.platforms import current_platform

            built_for = current_platform.device_type
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        return f"vLLM does not import ({one_line(error)}); install it again"
    if built_for != device.type:
        return f"the installed vLLM does not run on hardware.device={device.type}; install a build that does"
    return None


def longest_sequence(config: Config, positions: int | None) -> int:
    """Return the most tokens that a prompt and its completion have together, in any stage or evaluation."""
    lengths = [
        (stage.max_prompt_tokens or config.prompt.max_tokens) + (stage.max_new_tokens or config.rollout.max_new_tokens)
        for stage in config.curriculum.stages or [StageConfig()]
        if config.command != "evaluate"
    ]
    if config.eval.name or config.eval.path:
        lengths += [one.prompt_limit(config.prompt) + one.max_new_tokens for one in config.eval.every_set().values()]
    longest = max(*lengths, 2 * PROBE_TOKENS)  # The check after a refresh needs this many.
    return min(longest, positions or longest)


def cache_bytes(config: HardwareConfig, policy: Policy) -> int:
    """Size the KV cache. The size is fixed before the first update, so it leaves room for the optimiser's state."""
    hardware = policy.hardware
    if config.cache_gb is not None or hardware.device.type == "cpu":
        return int((config.cache_gb or CPU_CACHE_GB) * 2**30)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(hardware.device)[0]
    weights = copy_bytes(policy, hardware.dtype)
    # AdamW keeps two moments, and the other optimisers keep less.
    moments = (2 if hardware.optimizer == "paged_8bit" else 8) * sum(shard.numel() for shard in trained_shards(policy))
    logits = config.sample_rows * policy.base.config.vocab_size * 4 * LOGIT_COPIES
    needed = weights + moments + logits + ENGINE_BYTES
    if needed >= free:
        adapter = "" if hasattr(policy.model, "peft_config") else "use adapter=lora, "
        raise UserError(
            f"vLLM and the optimiser need {needed / 2**30:.1f} GiB before any cache, and {free / 2**30:.1f} are free; "
            f"lower hardware.sample_rows, {adapter}or set rollout.sampler=builtin"
        )
    return int((free - needed) * GPU_CACHE_SHARE)
