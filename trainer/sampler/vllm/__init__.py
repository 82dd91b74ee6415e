"""vLLM as a sampler. It runs the model and keeps the cache; the draws and the weights are ours.

Importing this package does not import vLLM.
"""

from trainer.sampler.vllm.engine import Engine
from trainer.sampler.vllm.limits import cache_bytes, find_obstacle, longest_sequence
from trainer.sampler.vllm.sampler import VllmSampler

__all__ = ["Engine", "VllmSampler", "cache_bytes", "find_obstacle", "longest_sequence"]
