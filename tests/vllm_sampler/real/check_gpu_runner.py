"""What vLLM does on a GPU, as far as a CPU can: its V2 model runner, under Triton's interpreter, a step ahead."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.vllm_sampler.support import (
    assert_same_tokens,
    builtin,
    check_before_and_after_a_refresh,
    check_under_pressure,
    requests,
    sample,
    started,
    wide,
)
from trainer.collect.groups import Reader
from trainer.sampler.vllm.process import contained


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    assert os.environ["TRITON_INTERPRET"] == "1"  # Triton reads it as it is imported
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None, compiler=None)  # vLLM looks for this before it uses Triton
    with contained(torch.device("cpu")):
        from vllm.platforms.cpu import CpuPlatform
    adjust = CpuPlatform.check_and_update_config

    def keep_scheduling_ahead(config):
        adjust(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_scheduling_ahead))


def test_stops_while_the_next_step_is_in_flight(tiny):
    with started(wide(tiny), "hardware.sample_rows=4") as (runtime, learner, sampler):
        assert "trainer.sampler.vllm.hook_v2" in sys.modules and sampler.engine.core.batch_queue is not None
        reader = Reader(runtime.model.info, [*"aeiou0123456789"])
        reader.stop_ids = tuple(range(0, 270, 20))
        wanted, sampling = requests((1, 9), 4), reader.sampling(temperature=2.0)
        for _ in range(2):
            sampler.refresh()
            completions = sample(sampler, wanted, sampling)
            assert_same_tokens(completions, sample(builtin(runtime, learner), wanted, sampling))
        assert {(c.truncated, c.ids[-1] in reader.stop_ids) for c in completions} >= {(False, True), (False, False)}


@pytest.mark.parametrize(
    ("kind", "adapter"), [("qwen2", "lora"), ("gemma3n", "none"), ("gemma3n", "lora"), ("qwen3_moe", "lora")]
)
def test_refresh(tiny, kind, adapter):
    check_before_and_after_a_refresh(wide(tiny, kind), f"adapter={adapter}")


def test_pre_emption_and_chunked_prefill(tiny, monkeypatch):
    check_under_pressure(wide(tiny), monkeypatch)
