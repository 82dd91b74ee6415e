import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import evaluation
from evaluation.__main__ import main

PROBLEMS = [
    ("What is 20 + 5?", "025", [r"\boxed{25}", "#### 24", "Add: the answer is 25"]),
    ("Half?", "1/2", ["0.5", ""]),
]
FLAT = [
    {"problem_id": index, "problem": problem, "gold": gold, "completion": completion}
    for index, (problem, gold, completions) in enumerate(PROBLEMS)
    for completion in completions
]
LISTED = [{"Question": problem, "Answer": gold, "Responses": texts} for problem, gold, texts in PROBLEMS]


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def chat(role, text):
    return [{"role": role, "content": text}]


def save(folder, rows, name="in.jsonl"):
    with (folder / name).open("w", newline="") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return folder / name


@pytest.fixture
def score(tmp_path, monkeypatch):
    # The report is drawn once, in the test of the whole command.
    monkeypatch.setattr("evaluation.commands.score.write_report", lambda folder: folder)

    def run(source, *options):
        assert main(["score", str(source), "--out", str(tmp_path / "out"), *options]) == 0
        return json.loads((tmp_path / "out" / "results.json").read_text())

    return run


LAYOUTS = {
    "flat.jsonl": FLAT,
    "flat.csv": FLAT,
    "apart.jsonl": FLAT[::2] + FLAT[1::2],
    "no_id.jsonl": [without(row, "problem_id") for row in FLAT],
    "no_text.jsonl": [without(row, "problem") for row in FLAT],
    "sample_ids.jsonl": [without(row, "problem_id") | {"id": index} for index, row in enumerate(FLAT)],
    "one_bare_id.jsonl": [without(row, "problem_id") | {"idx": 0} for row in FLAT],
    "mixed_ids.jsonl": [FLAT[0] | {"problem_id": "0"}, FLAT[1] | {"problem_id": 0.0}, *FLAT[2:]],
    "graded.jsonl": [row | {"answer": "9", "correct": True} for row in FLAT],
    "solutions.jsonl": [without(row, "gold") | {"solution": f"Work.\n#### {row['gold']}"} for row in FLAT],
    "chat.jsonl": [
        {
            "prompt": chat("user", row["problem"]),
            "gt": [row["gold"]],
            "completion": chat("assistant", row["completion"]),
        }
        for row in FLAT
    ],
    "listed.jsonl": LISTED,
    "listed.csv": LISTED,
    "listed_as_json.csv": [row | {"Responses": json.dumps(row["Responses"])} for row in LISTED],
    "listed_chats.jsonl": [row | {"Responses": [chat("assistant", t) for t in row["Responses"]]} for row in LISTED],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_figures_worked_by_hand(tmp_path, score, name):
    results = score(save(tmp_path, LAYOUTS[name], name))
    expected = {"Pass@1": 100 / 3, "Pass@2": 50, "UCC@2": 2 / 3, "unanswered": 0.4, "problems": 2, "samples": 5}
    assert {key: results[key] for key in expected} == pytest.approx(expected)
    assert "Pass@3" not in results


def test_options_are_used_and_recorded(tmp_path, score):
    rows = [{"q": row["problem"], "key": row["gold"], "text": row["completion"]} for row in FLAT]
    columns = ["--problem-column", "Q", "--gold-column", "key", "--completion-column", "text"]
    results = score(save(tmp_path, rows), *columns, "--answer", "last_number", "--similarity", "exact")
    assert results["Pass@1"] == pytest.approx(100 * (2 / 3 + 1 / 2) / 2)
    assert (results["measured"]["answer"], results["measured"]["similarity"]) == ("last_number", "exact")


def test_details_are_kept_and_scoring_the_output_again_changes_nothing(tmp_path, score):
    rows = [LISTED[0] | {"finish_reason": ["stop", "length", "stop"], "tokens": [4, 9, 6], "level": 2}]
    results = score(save(tmp_path, rows))
    samples = [json.loads(line) for line in (tmp_path / "out" / "samples.jsonl").read_text().splitlines()]
    assert [(s["answer"], s["correct"], s["truncated"], s["tokens"], s["level"]) for s in samples] == [
        ("25", True, False, 4, 2),
        ("24", False, True, 9, 2),
        ("25", True, False, 6, 2),
    ]
    assert score(save(tmp_path, samples, "again.csv")) == results


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (FLAT[0] | {"gold": ""}, "gold in 'gold' is empty"),
        (without(FLAT[0], "gold") | {"answer": "25"}, "first row's is 'gold'"),
        (without(FLAT[0], "completion"), "--completion-column"),
        (without(FLAT[0], "problem_id"), "id column"),
        (FLAT[0] | {"problem_id": None}, "id is empty"),
        (FLAT[0] | {"gold": "26"}, "another problem or gold in row 1"),
        (FLAT[0] | {"completion": None}, "no completion"),
        (FLAT[0] | {"completion": []}, "no completion"),
        (FLAT[0] | {"completion": ["a", None]}, "neither text nor messages"),
        (FLAT[0] | {"truncated": "perhaps"}, "true or false"),
        (FLAT[0] | {"completion": "a" * 1_000_001}, "limit is 1,000,000"),
        (FLAT[0] | {"problem": "a" * 200_001}, "limit is 200,000"),
        (FLAT[0] | {"gold": "1" * 2001}, "limit is 2,000"),
        (FLAT[0] | {"completion": ["a"] * 4096}, "limit of 4,096"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_written(tmp_path, capsys, last, message):
    assert main(["score", str(save(tmp_path, [*FLAT, last])), "--out", str(tmp_path / "out")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and "in.jsonl, row 6" in line and message in line
    assert not (tmp_path / "out").exists()


def test_a_list_printed_by_numpy_is_not_read_as_one_completion(tmp_path, capsys):
    source = save(tmp_path, [LISTED[0] | {"Responses": "['a' 'b']"}], "in.csv")
    assert main(["score", str(source), "--out", str(tmp_path / "out")]) == 1
    assert "JSONL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "other"),
    [
        ("samples.jsonl", "notes.txt"),
        ("a.jsonl", "config.yaml"),
        ("a.jsonl", "results.json"),
        ("a.jsonl", "samples.jsonl"),
    ],
)
def test_files_that_are_not_an_earlier_score_are_not_overwritten(tmp_path, source, other):
    files = [save(tmp_path, FLAT, name) for name in (source, other)]
    before = [path.read_text() for path in files]
    assert main(["score", str(files[0]), "--out", str(tmp_path)]) == 1
    assert [path.read_text() for path in files] == before


def command(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(evaluation.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )


def test_the_command_writes_its_folder_without_torch(tmp_path):
    done = command(tmp_path, "-X", "importtime", "-m", "evaluation", "score", save(tmp_path, FLAT), "--out", "out")
    assert done.returncode == 0 and "33.3%" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not {"torch", "sympy"} & imported
    assert sorted(os.listdir(tmp_path / "out")) == ["problems.jsonl", "report.html", "results.json", "samples.jsonl"]


def test_a_rewards_file_in_the_working_folder_does_no_harm(tmp_path):
    (tmp_path / "rewards.py").write_text("raise SystemExit('imported')")
    done = command(tmp_path, "-m", "evaluation", "score", "in.jsonl", "--out", "out")
    assert done.returncode == 1 and "in.jsonl" in done.stderr and "Traceback" not in done.stderr


def test_real_samples(test_data, score):
    results = score(test_data / "samples_n16.jsonl")
    assert results["Pass@1"] == pytest.approx(44.3, abs=1)
    assert results["Pass@16"] == pytest.approx(84, abs=1)
    assert results["UCC@16"] == pytest.approx(3.3, abs=0.2)
