"""The main job, on real weights."""

import yaml

from tests.parts import metrics, results, run_arguments


def test_the_quickstart_learns_with_vllm(tmp_path):
    run_arguments(["experiment=quickstart", "rollout.sampler=vllm", "hardware.device=cpu"], tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["run"]["sampler"] == "vllm"
    assert all(row["entropy"] > 0 for row in metrics(tmp_path))
    assert results(tmp_path)["Pass@1"] > results(tmp_path)["baseline"]["Pass@1"] + 10
