import json
import sys

import pytest

from benchmarks import rounding


@pytest.mark.slow
def test_the_benchmark_tells_the_two_kinds_of_ratio_apart(published, tmp_path, monkeypatch, capsys):
    rows = [{"problem": f"What is {n} + 1?", "answer": n + 1} for n in range(4)]
    (tmp_path / "math_train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--model", str(published("qwen2")), "--data", str(tmp_path), "--samples", "2", "--new-tokens", "100"]
    monkeypatch.setattr(sys, "argv", ["rounding", *options, "--rounds", "1"])
    monkeypatch.setattr(rounding, "tune_process", lambda: None)
    rounding.main()
    lines = capsys.readouterr().out.splitlines()
    _, two_passes, ours = map(float, next(line for line in lines if line.startswith("| 1e-06")).split("|")[2:5])
    assert ours < two_passes / 10 and "times as long" in lines[-1]
