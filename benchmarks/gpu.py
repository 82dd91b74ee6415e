"""Sampling and the update on a random model of Qwen2.5-Math-1.5B's shape, with set completion lengths.

`python -m benchmarks.gpu` needs no network, Hydra or TRL, and skips without a card. `--tiny` runs anywhere.
"""

from __future__ import annotations

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.measure import GIB, count_work, machine_limits, seconds
from trainer.config import Config
from trainer.hardware import resolve_hardware
from trainer.methods import GRPO
from trainer.policy import Policy
from trainer.ranks import Ranks
from trainer.sampler import FastSampler, Request, Sampling
from trainer.types import Completion
from trainer.update import Learner

FULL = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
TINY = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--compile", action="store_true", help="as hardware.compile=true")
    parser.add_argument("--micro-batch-tokens", type=int, default=8192)
    options = parser.parse_args()
    if not torch.cuda.is_available() and not options.tiny:
        print("Skipped: no CUDA card")
        return

    config = Config()
    config.hardware.compile, config.train.micro_batch_tokens = options.compile, options.micro_batch_tokens
    ranks = Ranks(config.hardware)
    device, hardware = ranks.device, resolve_hardware(config.hardware, ranks.device)
    limits = machine_limits(device, hardware.dtype)
    groups, prompt_tokens, longest = (2, 8, 16) if options.tiny else (32, 100, 1024)
    shape = Qwen2Config(
        **(TINY if options.tiny else FULL), num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True
    )
    draws = random.Random(0)
    prompts = [tuple(draws.choices(range(shape.vocab_size), k=prompt_tokens)) for _ in range(groups)]
    requests = [
        Request(p, draws.getrandbits(63), draws.randint(longest // 8, longest)) for p in prompts for _ in range(8)
    ]
    lengths = [request.max_new_tokens for request in requests]
    work = count_work(shape, [prompt_tokens] * groups, lengths, hardware.dtype.itemsize)

    with device:
        peer = AutoModelForCausalLM.from_config(shape, dtype=hardware.dtype).eval()
    inputs = torch.tensor([request.prompt for request in requests], device=device)

    def generate(tokens: int) -> None:  # it decodes every row until the longest ends
        peer.generate(inputs, do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=None)

    generate(4)
    peer_seconds = seconds(lambda: generate(max(lengths)), device)
    policy = Policy(peer.float(), hardware, fast=True)
    sampler, learner = FastSampler(policy, config.hardware), Learner(policy, GRPO(), config, ranks)
    completions: list[Completion] = []

    def sample() -> None:
        sampler.refresh()
        completions[:] = [c for _, c in sorted(dict(sampler.generate(requests, Sampling(shape.vocab_size))).items())]
        sampler.release()

    for _ in range(2):  # the first round is a warm-up
        sampling = seconds(sample, device)
        for completion in completions:
            completion.advantage = draws.gauss()
        update = seconds(lambda: learner.update(completions, 1e-6), device)

    print(f"{hardware.name}, {hardware.precision}, {hardware.attention}; {limits}; {sum(lengths):,} tokens")
    print(f"sampling {sampling:.2f} s: {peer_seconds / sampling:.1f} times generate's speed ({peer_seconds:.2f} s)")
    print(f"decoding: {work.decode_bytes / sampling / limits.bytes_a_second:.0%} of measured memory bandwidth")
    print(f"update {update:.2f} s: {work.update_flops / update / limits.flops:.0%} of measured matmul speed")
    if device.type == "cuda":
        print(f"peak memory {torch.cuda.max_memory_allocated() / GIB:.1f} GiB")


if __name__ == "__main__":
    main()
