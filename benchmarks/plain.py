"""The plain path against transformers' own ways: padding with whole logits, and `generate` on fixed batches.

    python -m benchmarks.plain

The models are random and small, and the head is about half of their arithmetic. Each measurement has a process of its
own. On a CPU, the time is that of the process, so that other work on the machine matters less.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import resource
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.measure import seconds
from benchmarks.synthetic import GROUP, Size
from trainer.learn.batching import split_micro_batches
from trainer.model.policy import Policy
from trainer.sampler import Request, Sampling
from trainer.sampler.continuous import ContinuousDecoder
from trainer.sampler.fixed import FixedDecoder
from trainer.sampler.rows import Row
from trainer.system.hardware import Hardware
from trainer.types import Completion

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 16384, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
        **{"linear_num_key_heads": 4, "linear_num_value_heads": 4},
    },
    "gemma3_text": {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 128},
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
}
PROMPT_TOKENS = 100


def update(policy: Policy, completions: list[Completion], tokens: int) -> None:
    for part in split_micro_batches(completions, tokens, policy.packs()):
        ids = torch.tensor([[token] for one in part for token in one.ids], device=policy.hardware.device)
        policy(part, ids)[0].sum().backward()


def sample(policy: Policy, completions: list[Completion], rows: int, ours: bool) -> None:
    waiting = deque(Row(seed, Request(one.prompt, seed, len(one.ids))) for seed, one in enumerate(completions))
    decoder = (ContinuousDecoder if ours else FixedDecoder)(policy.base, policy.hardware)
    list(decoder.decode(waiting, rows, Sampling(SHAPE["vocab_size"]), lambda _: []))


def measure(options: argparse.Namespace, family: str, stage: str, ours: bool) -> tuple[float, float]:
    """Return the seconds of one stage, and the megabytes by which it raised the peak of memory."""
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device, draw = torch.device("cuda" if torch.cuda.is_available() else "cpu"), random.Random(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | HEADS | FAMILIES[family], tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    hardware = Hardware(device, options.precision or ("bf16" if device.type == "cuda" else "fp32"))
    policy = Policy(model, hardware, fast=False, oracle=not ours)
    assert policy.plain_forward.packed == ours
    size = Size(SHAPE, PROMPT_TOKENS, median=options.cap // 5, cap=options.cap)
    ids, lengths = range(SHAPE["vocab_size"]), size.lengths(options.groups * GROUP)
    prompts = [tuple(draw.choices(ids, k=PROMPT_TOKENS)) for _ in range(options.groups)]
    completions = [Completion(prompts[n // GROUP], draw.choices(ids, k=length)) for n, length in enumerate(lengths)]

    def work(part: list[Completion]) -> Callable[[], None]:
        if stage == "update":
            return lambda: update(policy, part, options.tokens)
        return lambda: sample(policy, part, options.rows, ours)

    def peak() -> float:
        on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
        return (torch.cuda.max_memory_allocated() if device.type == "cuda" else on_cpu) / 2**20

    work([Completion((1, 2), [3, 4])])()  # This warms up, and allocates the gradients.
    before, started = peak(), time.process_time()
    taken = seconds(work(completions), device)
    return taken if device.type == "cuda" else time.process_time() - started, peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--stages", nargs="+", choices=("update", "sample"), default=["update", "sample"])
    parser.add_argument("--precision", choices=("bf16", "fp32"), help="by default, bf16 on a GPU and fp32 on a CPU")
    parser.add_argument("--groups", type=int, default=4, help=f"groups of {GROUP} completions")
    parser.add_argument("--rows", type=int, default=16, help="as hardware.sample_rows")
    parser.add_argument("--tokens", type=int, default=1536, help="as train.micro_batch_tokens")
    parser.add_argument("--cap", type=int, default=400, help="the most tokens of a completion; the median is a fifth")
    options = parser.parse_args()
    print("| Model | Stage | transformers, s | Tether, s | Speed-up | transformers, MB | Tether, MB | Memory |")
    print("|---" * 8 + "|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for family in options.families:
            for stage in options.stages:
                (slow, large), (fast, small) = (
                    pool.apply(measure, (options, family, stage, way)) for way in (False, True)
                )
                cells = f"{slow:.1f} | {fast:.1f} | {slow / fast:.1f}× | {large:.0f} | {small:.0f}"
                print(f"| {family} | {stage} | {cells} | {small / max(large, 1):.2f}× |", flush=True)


if __name__ == "__main__":
    main()
