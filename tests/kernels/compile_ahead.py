"""Compile, for a GPU that is not there, every kernel that sampling and an update launch, with their real arguments.

Run as `python -m tests.kernels.compile_ahead CAPABILITY PRECISION HEAD_SIZE`. It prints a line of JSON a kernel.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from transformers import Qwen2Config
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import KernelInterface

from benchmarks.trace import tracing
from trainer.kernels.triton.probe import launch_a_kernel
from trainer.model.fast.change import Snapshot
from trainer.model.load import empty_model
from trainer.model.policy import Policy
from trainer.sampler import Sampling
from trainer.sampler.step import Shape, Stepper
from trainer.sampler.weights import SamplingWeights
from trainer.system.hardware import Hardware
from trainer.types import Completion


def exercise(precision, head_size):
    launch_a_kernel(torch.device("meta"))
    shape = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
    model = empty_model(Qwen2Config(**shape, head_dim=head_size, num_hidden_layers=2, vocab_size=151936))
    hardware = Hardware(torch.device("meta"), precision, triton=True)
    policy = Policy(model, hardware, fast=True)
    for trained in (True, False):
        model.lm_head.requires_grad_(trained)
        logp, _ = policy([Completion((0,) * 9, [0] * 500)], torch.zeros(500, 1, dtype=torch.long, device="meta"))
        logp.sum().backward()
    tokens = torch.zeros(500, dtype=torch.long, device="meta")
    if precision != "fp32":
        policy.change_since(Snapshot(model), [Completion((0,) * 9, [0] * 500)], tokens)
    decoder, size = policy.packed_forward.decoder, Shape(64, 3016, 8)
    weights = SamplingWeights(model, hardware.dtype, decoder.products)
    for lanes, settings in ((8, {}), (16, {"top_p": 0.95, "top_k": 50}), (1, {"temperature": 0})):
        with torch.no_grad():
            Stepper(decoder, weights, Sampling(151665, **settings), size, lanes, 512).step(size)


def main(capability, precision, head_size):
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def launcher(kernel, grid):
        def compile_only(*args, **kwargs):
            binary = kernel.run(*args, grid=grid, warmup=True, **kwargs)
            compiled[binary.hash] = binary

        return compile_only

    with tracing(), patch.object(KernelInterface, "__getitem__", launcher):
        exercise(precision, int(head_size))
    for binary in compiled.values():
        facts = {"name": binary.name, "shared": binary.metadata.shared, "cubin": len(binary.asm["cubin"])}
        print(json.dumps(facts | {"ptx": binary.asm["ptx"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
