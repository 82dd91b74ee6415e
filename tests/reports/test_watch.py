"""`python -m evaluation report`, on runs and sweeps that are going, killed and finished."""

import json
import shutil

import pytest

import trainer
from evaluation.__main__ import main
from evaluation.commands import report as watch
from evaluation.files.runs import load_run
from evaluation.files.writing import atomic_writer, write_json
from tests.parts import SMALL_EVAL, configure

RELOADS = 'http-equiv="refresh"'


def page(folder, *options):
    assert main(["report", str(folder), *options]) == 0
    return (folder / "report.html").read_text()


def going(folders, name, *arguments, **options):
    """A run before it writes results.json, and a function that finishes it."""
    folder = folders.run(name, *arguments, **options)
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    for file in folder.glob("eval/*/results.json"):
        write_json(file, json.loads(file.read_text()) | {"samples_file": "samples.jsonl"})
    return folder, lambda: write_json(folder / "results.json", results)


def between_looks(monkeypatch, *events):
    """Each takes the place of one wait. After the last comes Ctrl-C."""
    left = list(events)

    def sleep(_):
        if not left:
            raise KeyboardInterrupt
        left.pop(0)()

    monkeypatch.setattr(watch.time, "sleep", sleep)
    return left


@pytest.mark.slow
def test_a_real_run_is_drawn_as_it_goes_and_ends_with_its_own_page(tiny, tmp_path):
    sets = "eval.sets.more={name:arithmetic,split:train}"
    config, pages = configure(tiny(), tmp_path, *SMALL_EVAL, sets, "eval.every=1"), []
    trainer.train(config, on_step=lambda row: row["step"] == 2 and pages.append(page(tmp_path)))
    assert "stopped at step 2 of 2" in pages[0] and "those of step 2" in pages[0] and "Pass@1 by set" in pages[0]
    assert "unfinished" not in (tmp_path / "report.html").read_text()
    whole = load_run(tmp_path).results
    (tmp_path / "results.json").unlink()
    rebuilt = load_run(tmp_path).so_far().results
    for one in (rebuilt, rebuilt["baseline"]):
        del one["seconds"]
    assert rebuilt == whole | {"finished": False}


def test_a_killed_run_shows_what_is_whole_and_nothing_else_changes(folders):
    folder, _ = going(folders, "run", [4] * 8, before=[1] * 8)
    (folder / "eval/step-3/results.json").unlink()  # killed in this evaluation
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    html = page(folder)
    assert "stopped at step 3" in html and "those of step 0" in html and "<b>25.0%</b>" in html
    assert RELOADS not in html
    (folder / "report.html").unlink()
    assert files == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_watch_waits_for_a_run_redraws_on_a_change_and_ends_with_it(folders, monkeypatch):
    made, finish = going(folders, "made", [4] * 8, before=[1] * 8)
    (folder := folders.root / "run").mkdir()

    def drawn():
        assert f'{RELOADS} content="3"' in (folder / "report.html").read_text()
        (folder / "report.html").unlink()

    def left_alone():
        assert not (folder / "report.html").exists()
        finish()
        shutil.copy(made / "results.json", folder)

    left = between_looks(monkeypatch, lambda: shutil.copytree(made, folder, dirs_exist_ok=True), drawn, left_alone)
    html = page(folder, "--watch", "--every=2.5")
    assert not left and "unfinished" not in html and RELOADS not in html


def test_watch_outlives_a_resume_that_removes_what_it_is_reading(folders, monkeypatch):
    folder, _ = going(folders, "run", [4] * 8, before=[1] * 8)
    write_run = watch.write_run

    def rewound(*arguments):
        shutil.rmtree(folder / "eval/step-3", ignore_errors=True)
        return write_run(*arguments)

    monkeypatch.setattr(watch, "write_run", rewound)
    between_looks(monkeypatch)
    assert main(["report", str(folder), "--watch"]) == 130
    html = (folder / "report.html").read_text()
    assert "those of step 0" in html and RELOADS not in html


def test_a_sweep_compares_only_the_runs_that_have_ended(folders):
    _, finish = going(folders, "sweep/<b>gspo", [4] * 8, before=[1] * 8, method="gspo")
    html = page(folders.root / "sweep")
    assert "Pass@1 25.0 → 100.0 at step 3" in html and "&lt;b&gt;gspo" in html and "Reward" in html
    folders.run("sweep/quatro", [2] * 8)
    html = page(folders.root / "sweep")
    assert "1 of 2 runs finished" in html and "may yet change" in html and "quatro − gspo" not in html
    finish()
    html = page(folders.root / "sweep")
    assert "quatro − gspo" in html and "-50.0 points" in html and "may yet change" not in html


def test_a_sweep_of_runs_that_cannot_be_compared_says_why(folders):
    folders.run("sweep/a", [2] * 8, steps=0)
    folders.run("sweep/b", [2] * 5, steps=0)
    html = page(folders.root / "sweep")
    assert "scored on different problems" in html and "2 of 2 runs finished" in html


def test_two_processes_may_draw_one_page(tmp_path, monkeypatch):
    with atomic_writer(tmp_path / "report.html", shared=True) as ours:
        monkeypatch.setattr("os.getpid", lambda: 0)
        with atomic_writer(tmp_path / "report.html", shared=True) as theirs:
            theirs.write("the first")
        ours.write("last")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last"]


@pytest.mark.parametrize(
    "line, said",
    [
        ("absent --watch", "is not a folder"),
        ("empty", "holds no run"),
        ("run --every=5", "goes with --watch"),
        ("run --watch --every=0", "above 0"),
        ("run --watch", "which Tether did not write"),
        ("study", "draws its own page"),
    ],
)
def test_mistakes(folders, monkeypatch, capsys, line, said):
    monkeypatch.chdir(folders.root)
    (folders.root / "empty").mkdir()
    folders.run("study", None, settings={"command": "diagnose"})
    (mine := folders.run("run", None, steps=0) / "report.html").write_text("mine")
    assert main(["report", *line.split()]) == 1
    assert said in capsys.readouterr().err and mine.read_text() == "mine"
