"""SmolLM2-135M-Instruct, with its real weights, on the small Countdown of `experiment=countdown`."""

import json
import operator
import re

import pytest

from evaluation.files.runs import load_run
from evaluation.stats.comparison import compare
from tests.parts import results, run_arguments

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def solves(row):
    """Without the verifier: two of the puzzle's digits, joined into its target."""
    *digits, target = re.findall(r"\d+", row["problem"])
    if not (found := re.fullmatch(r"(\d)([-+*/])(\d)", row["completion"].strip())):
        return False
    first, sign, second = found.groups()
    given = digits.count(first) > (first == second) and second in digits
    return given and OPERATORS[sign](int(first), int(second)) == int(target)


def samples(folder, summary):
    return [json.loads(line) for line in (folder / summary["samples_file"]).read_text().splitlines()]


@pytest.mark.slow
def test_answers_are_well_formed_before_rl_and_more_are_right_after(real_135m, tmp_path):
    warm = run_arguments(["experiment=countdown_sft", "seed=100", f"model.name={real_135m}"], tmp_path / "warm")
    folder = run_arguments(["experiment=countdown", f"model.name={warm / 'model'}"], tmp_path / "rl")
    after = results(folder)
    before = after["baseline"]

    rows = samples(folder, before)
    assert sum(bool(re.fullmatch(r"\d[-+*/]\d", row["completion"].strip())) for row in rows) >= 0.95 * len(rows)
    for summary in (before, after):
        rows = samples(folder, summary)
        assert 100 * sum(map(solves, rows)) / len(rows) == pytest.approx(summary["Pass@1"])
        assert summary["UCC@8"] > 1
    (gains,) = compare([load_run(folder)]).gains.values()
    assert gains["Pass@1"].direction == "better"
