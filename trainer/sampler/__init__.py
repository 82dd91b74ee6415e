"""Samplers take prompts as token ids, and return completions with their log-probabilities."""

from trainer.sampler.engine import FastSampler
from trainer.sampler.plain import PlainSampler
from trainer.sampler.protocol import Request, Sampler, Sampling
from trainer.sampler.stops import StopStrings

__all__ = ["FastSampler", "PlainSampler", "Request", "Sampler", "Sampling", "StopStrings"]
