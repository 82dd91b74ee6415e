"""The default step of each model family on an H100, against a dense model: `python -m benchmarks.families`.

It needs no GPU, and its seconds are modelled, as in `benchmarks.modelled`. docs/results.md states the assumptions.
"""

from __future__ import annotations

import argparse
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks.measure import Limits
from benchmarks.modelled import FREE_GB, META, Backend, Gpu, default_requests, meta_learner, meta_model
from benchmarks.roofline import Demand, rollout_seconds, start_steps
from benchmarks.synthetic import GROUP, REAL
from benchmarks.trace import Autocast, Lengths, Trace, tracing
from trainer.kernels.choice import logit_kernels
from trainer.kernels.packing import packed_size
from trainer.kernels.torch.decoder import attention_shape, unsupported
from trainer.learn.batching import DEFAULT_MINIBATCHES
from trainer.model.load import empty_model
from trainer.model.plain.head import Head
from trainer.model.policy import Policy
from trainer.sampler import Request, Sampling
from trainer.sampler.continuous import ContinuousDecoder
from trainer.sampler.row_cache import RowCache
from trainer.sampler.rows import GPU_CACHE_SHARE, LOGIT_COPIES, Row
from trainer.system.hardware import Hardware
from trainer.types import Completion

ROWS = 1024  # `hardware=h100` decodes this many rows at once.
HOST_SECONDS = 10e-6  # This is an assumption: what Python and torch spend on a launch outside a CUDA graph.
TRACED_GROUPS, TRACED_STEPS = 4, 12
SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def shaped(kind: str, *sizes: int, **more: Any) -> Any:
    return transformers.AutoConfig.for_model(kind, **dict(zip(SHAPE, sizes, strict=True)), **more)


class Family(NamedTuple):
    config: Any
    adapter: str = "none"  # A model is tuned in full if that fits in 80 GB.
    fast: bool = True  # This is `model.fast`.


TIED = {"tie_word_embeddings": True}
WIDE = {"head_dim": 256, **TIED}
LINEAR = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
SHARING = {"num_kv_shared_layers": 10, "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 20}
FAMILIES = {
    "Qwen2.5-Math-1.5B": Family(REAL.config),
    "QLoRA": Family(REAL.config, "qlora"),
    "plain": Family(REAL.config, fast=False),
    "Qwen3-1.7B": Family(shaped("qwen3", 2048, 6144, 28, 16, 8, head_dim=128, **TIED)),
    "Gemma-3-1B": Family(shaped("gemma3_text", 1152, 6912, 26, 4, 1, vocab_size=262144, sliding_window=512, **WIDE)),
    "Qwen3.5-2B": Family(shaped("qwen3_5_text", 2048, 6144, 24, 8, 2, vocab_size=248320, **WIDE, **LINEAR)),
    "Gemma-3n-E2B": Family(shaped("gemma3n_text", 2048, 8192, 30, 8, 2, sliding_window=512, **WIDE, **SHARING), "lora"),
    "Qwen3-30B-A3B": Family(
        shaped("qwen3_moe", 2048, 6144, 48, 32, 4, head_dim=128, moe_intermediate_size=768), "lora"
    ),
}


def demand_of(config: Any) -> Demand:
    """Count from the model's own modules. A table that is only looked up multiplies nothing."""
    model = empty_model(config)
    head = model.get_output_embeddings().weight.numel()
    linear = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    layers = Counter(getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers)
    heads, key_heads, size = attention_shape(config)
    windows = {
        math.inf: layers["full_attention"],
        getattr(config, "sliding_window", None) or 0: layers["sliding_attention"],
    }
    attention = {window: (count * heads * size, count * key_heads * size) for window, count in windows.items() if count}
    state = layers["linear_attention"]
    state *= state and config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    routed = config.num_experts_per_tok / config.num_experts if experts else 0.0
    return Demand(linear - head, head, attention, experts, routed, state)


def dense_twin(config: Any) -> Any:
    """Return a Qwen2 of the same width, depth, heads and vocabulary, whose MLP gives it as many active parameters."""
    heads, key_heads, size = attention_shape(config)
    width, layers = config.hidden_size, config.num_hidden_layers
    per_layer = demand_of(config).active / width - config.vocab_size
    mlp = round((per_layer / layers - 2 * (heads + key_heads) * size) / 3)
    same = {name: getattr(config, name) for name in ("vocab_size", "tie_word_embeddings")}
    return shaped("qwen2", width, mlp, layers, heads, key_heads, head_dim=size, **same)


@dataclass(frozen=True)
class MetaHardware(Hardware):
    def autocast(self) -> Any:
        return Autocast()


def plain_policy(config: Any, adapter: str) -> Policy:
    """The trials need real weights. Every family here passes them, so they are taken as passed."""
    head = Head(config.vocab_size, cap=getattr(config, "final_logit_softcapping", None))
    with patch.multiple("trainer.model.plain.forward", measure_head=lambda _: head, find_fault=lambda *_, **__: None):
        return Policy(meta_model(config, adapter), MetaHardware(META, "bf16", triton=True), fast=False)


def eager_seconds(trace: Trace, gpu: Gpu) -> float:
    """Outside a CUDA graph, the slower of the GPU and the host sets the pace."""
    return max(gpu.seconds(Counter(trace.launches), Lengths()), HOST_SECONDS * len(trace.launches))


def update_seconds(policy: Policy, gpu: Gpu) -> tuple[float, float]:
    """Return the time of a step's training passes, and of the further passes that its later updates' ratios need."""
    requests, learner = default_requests(), meta_learner(policy)
    whole = packed_size([Completion(one.prompt, [0] * one.max_new_tokens) for one in requests])
    sample = [
        Completion(one.prompt, [0] * length, sampler_logp=torch.zeros(length), advantage=1.0)
        for one, length in zip(requests, REAL.lengths(TRACED_GROUPS * GROUP), strict=False)
    ]
    with tracing() as first:
        learner.gradient(sample)
    with tracing() as later:
        learner.earlier.keep_old(sample)
        learner.gradient(sample, on_policy=False)
    training, with_ratios = (whole / packed_size(sample) * eager_seconds(trace, gpu) for trace in (first, later))
    return training, (1 - 1 / DEFAULT_MINIBATCHES) * (with_ratios - training)


def plain_rollout_seconds(policy: Policy, gpu: Gpu) -> float:
    """Trace a few decode steps of the plain path's sampler, and interpolate between them. The prefill is left out."""
    requests, vocabulary = default_requests(), policy.base.config.vocab_size
    prompts, lengths = np.array([(len(one.prompt), one.max_new_tokens) for one in requests]).T
    with tracing():
        decoder = ContinuousDecoder(policy.base, policy.hardware)
    row_bytes = decoder.row_bytes(int((prompts + lengths).max())) + 4 * LOGIT_COPIES * vocabulary
    seats = min(ROWS, int(FREE_GB * 1e9 * GPU_CACHE_SHARE / row_bytes))
    starts = np.array(start_steps(lengths.tolist(), seats))
    steps, draw = (starts + lengths).max(), logit_kernels(policy.hardware).draw

    def seconds(step: int) -> float:
        live = (starts <= step) & (step < starts + lengths)
        rows = [
            Row(0, Request((0,) * p, 0, 1), [0] * (step - s + 1))
            for p, s in zip(prompts[live], starts[live], strict=True)
        ]
        cache, numbers = (
            RowCache(decoder.example, seats, torch.bfloat16),
            torch.zeros(len(rows), dtype=torch.long, device=META),
        )
        for _ in range(2):  # The first step makes the cache's buffers.
            with torch.no_grad(), tracing() as trace:
                draw(decoder._step(rows, cache).float(), numbers, numbers, Sampling(vocabulary))
        return eager_seconds(trace, gpu)

    traced = (np.linspace(0, 1, TRACED_STEPS) ** 2 * (steps - 1)).astype(int)  # The early steps change fastest.
    return float(np.interp(range(steps), traced, list(map(seconds, traced))).sum())


def roofline(config: Any, gpu: Gpu) -> float:
    requests = default_requests()
    prompts, lengths = [len(one.prompt) for one in requests[::GROUP]], [one.max_new_tokens for one in requests]
    return rollout_seconds(demand_of(config), prompts, lengths, ROWS, 2, Limits(gpu.flops, gpu.bandwidth))


class Step(NamedTuple):
    """These are the seconds of the default step's parts. The first two are its rollout, with either sampler."""

    vllm: float
    builtin: float
    training: float
    ratios: float


FAST_STEPS: dict[tuple[Any, ...], Step] = {}  # Several rows of the table have the same dense twin.


def fast_step(config: Any, adapter: str, gpu: Gpu) -> Step:
    """vLLM cannot be traced here, and is taken to be as fast as the fast sampler."""
    key = config.model_type, config.vocab_size, *(getattr(config, name) for name in SHAPE), adapter, gpu
    if key not in FAST_STEPS:
        backend = Backend("triton", config, adapter)
        rollout = backend.rollout(ROWS, gpu)[0]
        FAST_STEPS[key] = Step(rollout, rollout, *update_seconds(backend.policy, gpu))
    return FAST_STEPS[key]


def steps_of(family: Family, gpu: Gpu) -> tuple[Step, Step]:
    """Return the model's step, and that of its dense twin on the fast path, which has LoRA in place of QLoRA.

    On the plain path, vLLM is taken to come as near to the model's roofline as the fast sampler does to the twin's.
    """
    config, adapter, fast = family
    twin = dense_twin(config)
    dense = fast_step(twin, adapter.removeprefix("q"), gpu)
    if fast and not unsupported(config):
        return fast_step(config, adapter, gpu), dense
    policy, vllm = plain_policy(config, adapter), dense.vllm * roofline(config, gpu) / roofline(twin, gpu)
    return Step(vllm, plain_rollout_seconds(policy, gpu), *update_seconds(policy, gpu)), dense


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    names, gpu = parser.parse_args().only, Gpu()
    transformers.utils.logging.set_verbosity_error()
    parts = "Rollout, vLLM | Rollout, built-in | Training | Ratios | Dense: rollout, training and ratios"
    print(f"| Model | Adapter | Active | {parts} | With vLLM | Built-in | One update, with vLLM |\n{'|---' * 11}|")
    for name in names:
        family = FAMILIES[name]
        own, dense = steps_of(family, gpu)
        ratios = [(rollout + own.training + own.ratios) / sum(dense[1:]) for rollout in own[:2]]
        ratios.append((own.vllm + own.training) / (dense.vllm + dense.training))
        cells = [name, family.adapter, f"{demand_of(family.config).active / 1e9:.2f}B"]
        cells += [*(f"{seconds:.1f} s" for seconds in own), " + ".join(f"{seconds:.1f}" for seconds in dense[1:])]
        print(f"| {' | '.join([*cells, *(f'{ratio:.2f}×' for ratio in ratios)])} |", flush=True)


if __name__ == "__main__":
    main()
