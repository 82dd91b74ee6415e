"""No command replaces a file that Tether did not write, and each replaces its own."""

import json

import pytest

from evaluation.__main__ import main
from evaluation.commands import compare, score
from evaluation.report import write_report
from rewards.errors import UserError

SCORED = ["samples.jsonl", "problems.jsonl", "results.json", "report.html"]
COMPARED = ["results.html", "results.md", "results.csv", "results-problems.csv"]
THEIRS = [
    b"",
    b"\xff\xfe mine",
    b'{"format_version": 1, "problem_id": "a", "problem": "1+1?", "timed_out": false}\n',
    b"problem_id,problem,answer\n1,1+1?,2\n",
    b"<!doctype html><title>Notes on Tether</title>",
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def commands(folders):
    source, out = folders.root / "gen.jsonl", folders.root / "out"
    source.write_text(json.dumps({"problem": "1+1?", "gold": "2", "completion": r"\boxed{2}"}) + "\n")
    out.mkdir()
    scoring = ["score", str(source), "--out", str(out)]
    comparing = ["compare", str(folders.scored("one", [1, 2])), "--out", str(out / "results.html")]
    return dict.fromkeys(SCORED, scoring) | dict.fromkeys(COMPARED, comparing)


@pytest.mark.parametrize("name", SCORED + COMPARED)
def test_a_users_file_is_refused_before_any_work(commands, name, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(score, "Grader")
    monkeypatch.delattr(compare, "compare")
    path = tmp_path / "out" / name
    for text in THEIRS:
        path.write_bytes(text)
        before = contents(tmp_path)
        assert main(commands[name]) == 1
        assert f"{path}, which Tether did not write" in capsys.readouterr().err
        assert contents(tmp_path) == before
    path.unlink()
    path.symlink_to(tmp_path / "elsewhere")
    assert main(commands[name]) == 1 and path.is_symlink() and not path.exists()


def test_commands_replace_their_own_output_and_that_of_the_first_release(commands, tmp_path):
    both = commands["report.html"], commands["results.html"]
    assert [main(command) for command in both] == [0, 0]
    before = contents(tmp_path)
    figures = tmp_path / "out/results.csv"
    figures.write_text("arm,against,metric,value,low,high,seeds,seed_sd,seed_low,seed_high,verdict\r\n")
    assert [main(command) for command in both] == [0, 0]
    assert contents(tmp_path) == before

    with (tmp_path / "out/results.md").open("a") as file:
        file.write("My own conclusions.\n")
    assert main(both[1]) == 1


def test_drawing_a_report_again_keeps_a_users_page(folders):
    page = folders.scored("one", [1, 2]) / "report.html"
    page.write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        write_report(page.parent)
    assert page.read_text() == "mine"
