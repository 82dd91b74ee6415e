"""`rollout.max_lag` on real vLLM."""

from tests.core.test_ranks import assert_close_runs
from tests.lag.support import LAG, UNEVEN
from tests.parts import assert_same_run, metrics, run
from tests.vllm_sampler.support import VLLM, wide


def test_a_run_under_lag_is_the_builtin_samplers_run_and_resumes_exactly(tiny, tmp_path):
    keys = [*VLLM, *UNEVEN, LAG, "optim.eps=1e-3"]
    whole = run(wide(tiny), tmp_path / "whole", *keys)
    assert metrics(whole)[-1]["lag_max"] == 2
    assert_close_runs(whole, run(wide(tiny), tmp_path / "builtin", *keys, "rollout.sampler=builtin"))
    run(wide(tiny), tmp_path / "resumed", *keys, "train.stop_after=2")
    assert_same_run(whole, run(wide(tiny), tmp_path / "resumed", *keys))
