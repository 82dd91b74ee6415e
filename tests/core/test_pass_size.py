"""Whose word decides the size of a pass."""

import pytest

from tests.parts import learner_and_sampler
from trainer.learn.micro_batches import PASS_TOKENS

H100_HERE = ["hardware=h100", "hardware.device=cpu", "hardware.precision=fp32", "hardware.attention=sdpa"]


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [([], 8192), (["train.micro_batch_tokens=100"], 100), (["model.fast=false"], PASS_TOKENS["cpu"])],
)
def test_a_presets_pass_is_only_the_fast_paths_default(tiny, overrides, tokens):
    learner, _ = learner_and_sampler(tiny(), *H100_HERE, *overrides)
    assert learner.batcher.tokens == tokens
