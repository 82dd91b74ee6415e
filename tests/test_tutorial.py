"""The tutorial quotes the files in examples/, and its commands run as written, on the real model."""

import csv
import json
import os
import re
import subprocess

import pytest

from tests.test_docs import ROOT, TETHER, blocks, commands

PAGE = ROOT / "docs/tutorial.md"
QUOTED = {
    "csv": ["problems.csv"],
    "yaml": ["experiment/tutorial.yaml", "method/rloo.yaml"],
    "python": ["my_rewards.py", "rloo.py"],
}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("language", QUOTED)
def test_it_quotes_the_files_that_it_runs(language):
    for block, name in zip(blocks(PAGE, language), QUOTED[language], strict=True):
        assert f"`examples/{name}`" in PAGE.read_text()
        parts = re.split(r"^ *\.\.\.\n", block, flags=re.M)  # "..." stands for a docstring.
        assert re.search(".*".join(map(re.escape, parts)), (ROOT / "examples" / name).read_text(), re.S), name


def test_its_answers_are_right_and_its_held_out_problems_unseen():
    factors = []
    for row in rows(ROOT / "examples/problems.csv") + rows(ROOT / "examples/held_out.csv"):
        a, b = sorted(map(int, re.findall(r"\d+", row["problem"])))
        assert a * b == int(row["answer"])
        factors.append((a, b))
    assert len(set(factors)) == len(factors)


@pytest.mark.slow
def test_its_commands_run_as_written(real_135m, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    for program, *arguments in commands(PAGE):
        if program == "tether":  # tests/entry/test_install.py covers the commands that install.
            done = subprocess.run([TETHER, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, (arguments, done.stdout[-2000:], done.stderr[-2000:])

    out = tmp_path / "outputs/tutorial"
    metrics = {
        name: [json.loads(line) for line in (out / name / "metrics.jsonl").read_text().splitlines()]
        for name in ("data", "reward", "loss")
    }
    for name, steps in metrics.items():
        assert any(step["grad_norm"] for step in steps), f"{name} had nothing to learn from"
        assert (out / name / "report.html").exists() and (out / name / "model/config.json").exists()
    assert any(step["reward/shows_working"] for step in metrics["reward"])
    assert "rloo.RLOO" in (out / "loss/config.yaml").read_text()
    assert len(list(out.glob("sweep/*/results.json"))) == 4
    assert "rloo" in done.stdout.lower() and "within noise" in done.stdout
