"""The tank puzzle of examples/tank.py, on which the study in docs/results.md rests."""

import runpy
from itertools import accumulate, islice, product
from pathlib import Path

import pytest

TANK = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples/tank.py"))
solved, puzzles = TANK["solved"], TANK["puzzles"]


def test_exactly_the_moves_that_keep_the_level_in_range_solve_a_puzzle():
    jugs, start, accepted = [3, 8, 5, 2, 7], 7, 0
    for signs in product((1, -1), repeat=len(jugs)):
        levels = list(accumulate((sign * jug for sign, jug in zip(signs, jugs, strict=True)), initial=start))
        text = " ".join("in" if sign > 0 else "out" for sign in signs)
        assert solved(text, jugs, start) == (min(levels) >= 0 and max(levels) <= 10)
        accepted += solved(text, jugs, start)
    assert accepted == 1


@pytest.mark.parametrize(
    ("completion", "expected"),
    [("c 3 in 10\nb 8 out 2", True), ("in 99, without doubt out 99", True), ("in", False), ("in out in", False)],
)
def test_every_move_counts_and_the_working_does_not(completion, expected):
    assert solved(completion, [3, 8], 7) == expected


def test_every_puzzle_can_be_solved_but_few_demonstrations_do():
    rows = list(islice(puzzles("test"), 200))
    for row in rows:
        levels = {row["start"]}
        for jug in row["jugs"]:
            levels = {level + change for level in levels for change in (jug, -jug)} & set(range(11))
        assert levels
    assert 0 < sum(solved(row["completion"], row["jugs"], row["start"]) for row in rows) < 0.2 * len(rows)
    trained_on = {row["problem"] for name in ("sft", "train") for row in islice(puzzles(name), 200)}
    assert not trained_on & {row["problem"] for row in rows}
