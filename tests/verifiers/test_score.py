import json

import pytest

from evaluation.__main__ import main

ROWS = [
    *(("a", "[2, 3]", 5, text) for text in (r"\boxed{2+3}", r"\boxed{3 + 2}", r"\boxed{5}", "It is 5")),
    *(("b", "[2, 4]", 8, text) for text in (r"\boxed{2*4}", r"\boxed{8}", r"\boxed{8}", r"\boxed{2+4}")),
]
COUNTDOWN = "--verifier", "rewards.countdown"


@pytest.fixture
def puzzles(tmp_path):
    path = tmp_path / "puzzles.csv"
    path.write_text("prompt,nums,target,completion\n" + "".join('{},"{}",{},{}\n'.format(*row) for row in ROWS))
    return path


def score(path, out, *options):
    assert main(["score", str(path), "--out", str(out), *options]) == 0
    return json.loads((out / "results.json").read_text())


def test_a_verifier_grades_a_file_without_golds_and_then_its_own_output(puzzles, tmp_path):
    first = score(puzzles, tmp_path / "first", *COUNTDOWN)
    assert (first["Pass@1"], first["Pass@4"], first["Maj@4"]) == (37.5, 100, 50)
    assert first["measured"]["verifier"] == "rewards.countdown"
    assert score(tmp_path / "first" / "samples.jsonl", tmp_path / "again", *COUNTDOWN) == first


@pytest.mark.slow
def test_without_it_the_target_is_not_quietly_the_gold(puzzles, tmp_path, capsys):
    assert main(["score", str(puzzles), "--out", str(tmp_path / "out")]) == 1
    assert "add --verifier rewards.countdown" in capsys.readouterr().err
    assert score(puzzles, tmp_path / "out", "--verifier", "maths")["Pass@1"] == 100 * 6 / 8
    score(puzzles, tmp_path / "first", *COUNTDOWN)
    assert main(["score", str(tmp_path / "first" / "samples.jsonl"), "--out", str(tmp_path / "again")]) == 1


@pytest.mark.parametrize(
    "verifier, message",
    [
        ("absent.check", "--verifier: cannot import absent"),
        ("tests.verifiers.examples.has_letter", "needs the column 'letter'"),
    ],
)
def test_faults(puzzles, tmp_path, capsys, verifier, message):
    assert main(["score", str(puzzles), "--out", str(tmp_path / "out"), "--verifier", verifier]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out/*"))
