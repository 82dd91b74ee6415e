"""Copies of a problem are one problem to every interval, and a change between percentages is in points."""

import csv
import json

import numpy as np
import pytest

from evaluation.files.runs import load_run
from evaluation.files.writing import write_json
from evaluation.metrics.results import summarise
from evaluation.pages.text import print_table
from evaluation.report import write_report
from evaluation.stats.comparison import compare
from evaluation.stats.paired import bootstrap_interval

FIRST, SECOND = [0, 1, 4, 0, 2, 4, 0, 3, 0, 4], [1, 0, 4, 2, 4, 4, 0, 2, 3, 4]


def repeated(folders, name, correct, copies):
    folder = folders.scored(f"{name}-{copies}", correct)
    file = folder / "samples.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows = [row | {"problem_id": f"{row['problem_id']}/{copy}"} for copy in range(copies) for row in rows]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_json(folder / "results.json", summarise(file, answer="marked") | {"samples_file": file.name})
    return load_run(folder)


def test_copies_change_no_interval(folders, capsys):
    once, often = ([repeated(folders, "a", FIRST, n), repeated(folders, "b", SECOND, n)] for n in (1, 32))
    for metric, interval in once[0].results["intervals"].items():
        assert often[0].results["intervals"][metric] == pytest.approx(interval)
    expected, found = (compare(runs).pairs[0].differences["Pass@1"] for runs in (once, often))
    assert found.interval == pytest.approx(expected.interval) and found.verdict == expected.verdict
    print_table(often[0].results)
    assert "320 problems are copies of 10" in capsys.readouterr().out


def test_copies_are_not_more_problems_that_differ_or_are_gained(folders):
    runs = [repeated(folders, "a", [0] * 5, 32), repeated(folders, "b", [4] * 5, 32)]
    assert compare(runs).pairs[0].differences["Pass@1"].verdict == "within noise (too few problems differ)"
    assert "5 gained, 0 lost" in folders.compare(*(run.folder for run in runs)).read_text()


def test_a_report_mends_the_narrow_intervals_that_were_stored(folders):
    run = repeated(folders, "a", FIRST, 32)
    low, high = run.results["intervals"]["Pass@1"]
    del run.results["distinct_problems"]
    run.results["intervals"]["Pass@1"] = [44, 46]
    write_json(run.folder / "results.json", run.results)
    assert f"95% interval {low:.1f} to {high:.1f}" in write_report(run.folder).read_text()


def test_the_interval_with_uneven_copies_has_the_cluster_robust_width():
    draw = np.random.default_rng(0)
    rates, copies = draw.random(300), draw.integers(1, 20, 300)
    problems = np.repeat(np.arange(300), copies)
    values = draw.binomial(4, rates[problems]) / 4
    error = np.linalg.norm(np.bincount(problems, values - values.mean())) / len(values)
    low, high = bootstrap_interval(values, problems)
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.07)


def test_a_change_between_percentages_is_in_points(folders, capsys):
    run = folders.run("run", [3] * 8, before=[1] * 8)
    print_table(load_run(run).results)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert lines["Pass@1"].endswith("+50.0 points") and lines["unanswered"].endswith("+0.0 points")
    assert "points" not in lines["UCC@4"]
    assert "In points: +50.0 from 25.0" in write_report(run).read_text()

    page = folders.compare(run, folders.run("other", [4] * 8, method="zeta"))
    for text in (capsys.readouterr().out, page.read_text(), page.with_suffix(".md").read_text()):
        assert "+25.0 points" in text and "+25.0 to +25.0 points" in text and "+50.0 points" in text
    assert "Difference in Pass@1, points" in page.read_text()
    rows = csv.DictReader(page.with_suffix(".csv").read_text().splitlines())
    units = {(bool(row["against"]), row["unit"]) for row in rows if row["metric"] == "Pass@1"}
    assert units == {(False, "%"), (True, "points")}
