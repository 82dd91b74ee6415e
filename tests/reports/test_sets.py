"""The mean of several sets, and comparisons on each."""

import json

import numpy as np
import pytest

from evaluation.files.runs import load_run
from evaluation.files.writing import write_json
from evaluation.metrics.results import mean_of
from evaluation.stats.comparison import compare
from rewards.errors import UserError


def with_sets(folders, name, method, big, small, **options):
    """`options` are for the small set."""
    folder = folders.run(name, big, method=method, steps=0)
    sets = {
        "big": folders._evaluate(folder, "eval/step-0/samples.jsonl", big),
        "small": folders._evaluate(folder, "eval/step-0/sets/small/samples.jsonl", small, n=2, **options),
    }
    results = json.loads((folder / "results.json").read_text())
    write_json(folder / "results.json", results | {"sets": sets, "mean": mean_of(folder, sets)})
    return load_run(folder)


def test_the_mean_counts_each_set_the_same_and_has_the_interval_of_independent_means(folders):
    draw = np.random.default_rng(0)
    big, small = draw.integers(5, size=200), draw.choice([0, 0, 0, 1, 2], size=50)
    mean = with_sets(folders, "run", "quatro", big.tolist(), small.tolist()).results["mean"]
    assert mean["Pass@1"] == pytest.approx((25 * big.mean() + 50 * small.mean()) / 2)
    assert "Pass@2" in mean and "Pass@4" not in mean
    error = np.sqrt((25 * big).var() / 200 + (50 * small).var() / 50) / 2
    assert np.ptp(mean["intervals"]["Pass@1"]) == pytest.approx(2 * 1.96 * error, rel=0.06)


def test_arms_are_compared_on_each_set_and_on_the_mean(folders):
    runs = with_sets(folders, "a", "quatro", [2] * 20, [0] * 8), with_sets(folders, "b", "gspo", [1] * 20, [2] * 8)
    result = compare(list(runs))
    gaps = {label: one.pairs[0].differences["Pass@1"] for label, one in result.sets.items()}
    assert {label: gap.value for label, gap in gaps.items()} == pytest.approx({"big": -25, "small": 100, "mean": 37.5})
    assert gaps["mean"].interval == pytest.approx((37.5, 37.5))
    assert result.pairs[0].differences["Pass@1"].value == -25
    out = folders.compare(*(one.folder for one in runs), "--set=mean")
    assert "Paired differences by set" in out.read_text() and "small Pass@1" in out.with_suffix(".md").read_text()
    assert "small/p7,What is 7 + 1?,0,2,2,2" in out.with_name("report-problems.csv").read_text()


def test_a_set_that_differs_is_left_out_with_its_mean_and_the_reason(folders):
    first = with_sets(folders, "a", "quatro", [2] * 4, [0] * 3)
    second = with_sets(folders, "b", "gspo", [2] * 4, [0] * 3, sampling={"max_new_tokens": 9})
    result = compare([first, second])
    assert list(result.sets) == ["big"] and sum("max_new_tokens (64 and 9)" in note for note in result.notes) == 2
    with pytest.raises(UserError, match="measured differently"):
        compare([first, second], label="mean")
    with pytest.raises(UserError, match="choose from big, small, mean"):
        compare([first, second], label="tiny")
    alone = load_run(folders.run("c", [2] * 4))
    assert "The set small is left out: not every run has it." in compare([first, alone]).notes
