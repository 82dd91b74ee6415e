"""`benchmarks.routing` compares the same positions in the sampler and the trainer."""

import pytest

from benchmarks.routing import compare_routing
from tests.parts import learner_and_sampler
from tests.vllm_sampler.support import requests
from trainer.sampler import Sampling


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["qwen3_moe", "olmoe", "granitemoe"])
def test_in_fp32_the_builtin_sampler_takes_the_trainers_experts_and_imposing_them_changes_nothing(tiny, kind):
    learner, sampler = learner_and_sampler(tiny(kind))
    for found in compare_routing(learner.policy, sampler, requests((5, 9), 1), Sampling(270)).values():
        assert found.choices == 0 and found.largest_gap < 1e-4
