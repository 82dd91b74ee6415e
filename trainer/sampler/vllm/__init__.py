"""Sample with vLLM, which runs the model on Tether's weights while Tether draws. vLLM is imported only on use."""

from trainer.sampler.vllm.engine import Engine
from trainer.sampler.vllm.limits import cache_bytes, find_obstacle, longest_sequence
from trainer.sampler.vllm.sampler import VllmSampler

__all__ = ["Engine", "VllmSampler", "cache_bytes", "find_obstacle", "longest_sequence"]
