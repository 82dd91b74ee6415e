"""A pattern of shards through each command that takes one."""

import gzip
import json

import pytest

from evaluation.__main__ import main
from launch.shipping import gather
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, arguments, results, run
from trainer.cli.compose import compose_plan
from trainer.config import check_files


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for n, answer in enumerate(["0", "1", ""]):
        row = {"problem": f"{n}+0?", "answer": answer, "completion": "\\boxed{1}"}
        (tmp_path / f"set/part-{n}.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    (tmp_path / "set/other.jsonl").write_text("not JSON")
    return "set/part-*.jsonl.gz"


def test_a_run_reads_them(tiny, tmp_path, shards):
    keys = [f"{key}.{setting}" for key in ("data", "eval") for setting in (f"path={shards}", "skip_invalid=true")]
    keys.append("train.keep_shared=true")
    check_files(compose_plan(arguments(tiny(), "run", *keys)).jobs[0].config)
    assert results(run(tiny(), tmp_path / "run", *SMALL_EVAL, *keys, "train.steps=1"))["problems"] == 2
    with pytest.raises(UserError, match="data.path: there is no file"):
        check_files(compose_plan(["data.path=set/*.csv"]).jobs[0].config)


def test_a_job_gets_those_that_match(tmp_path, shards):
    overrides = [f"data.path={tmp_path / shards}"]
    shipment = gather(compose_plan(overrides), overrides, [])
    assert shipment.files == [tmp_path / f"set/part-{n}.jsonl.gz" for n in range(3)]
    assert shipment.arguments == [f"data.path='{shards}'"]


def test_score_reads_them(tmp_path, shards, caplog):
    assert main(["score", shards, "--out", "scored"]) == 1
    assert main(["score", shards, "--out", "scored", "--skip-invalid"]) == 0
    assert json.loads((tmp_path / "scored/results.json").read_text())["Pass@1"] == 50
    assert caplog.text.count("Skipped 1 of 3 rows") == 1
    assert main(["score", "scored/s*.jsonl", "--out", "scored"]) == 1
