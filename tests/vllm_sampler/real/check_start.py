"""An engine that fails halfway through its start leaves a process in which the next one works."""

import os
from unittest.mock import Mock

import pytest

from tests.vllm_sampler.support import started, wide
from trainer.sampler.vllm.start import NotStarted


def test_a_failed_start_is_cleaned_up(tiny, monkeypatch):
    with monkeypatch.context() as broken:
        fault = Mock(side_effect=FileNotFoundError("no nvcc"))
        broken.setattr("vllm.v1.engine.core.EngineCore._initialize_kv_caches", fault)
        with pytest.raises(NotStarted, match="no nvcc"), started(wide(tiny)):
            pass
    with started(wide(tiny)) as (_, _, sampler):
        sampler.refresh()
        assert sampler.gap < 1e-3 and os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
