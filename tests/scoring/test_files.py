"""The forms that a table comes in: packed, in shards, in a workbook, under a title, or typed by hand."""

import bz2
import datetime
import gzip
import json
import lzma
import zipfile

import openpyxl
import pyarrow
import pytest

from evaluation.files.cells import gold_text
from evaluation.files.json_text import lost_backslash
from evaluation.files.records import read_samples
from evaluation.files.tables import read_file, read_shards
from rewards.errors import UserError

ROWS = [{"problem": "é, b", "answer": "025"}, {"problem": "c\nd", "answer": "NA"}]
TEXTS = {
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "json": json.dumps(ROWS),
    "csv": 'problem,answer\n"é, b",025\n"c\nd",NA\n',
}
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def rows(path, **keys):
    return [row for _, _, row in read_shards(path, **keys)]


def shards(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"problem": name}))
    return folder


def problems(path, **keys):
    return [row["problem"] for row in rows(path, **keys)]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for number, cells in enumerate(table, 1):
            for column, cell in enumerate(cells, 1):
                value, form = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(number, column, value).number_format = form
    book.save(path)
    return path


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("form", TEXTS)
def test_a_packed_file_is_read_whole_or_refused(tmp_path, form, packing):
    path, packed = tmp_path / f"a [1].{form}.{packing}", PACKERS[packing](TEXTS[form].encode("utf-8-sig"))
    path.write_bytes(packed)
    assert rows(path) == ROWS
    for broken in (packed[:-6], TEXTS[form].encode()):
        path.write_bytes(broken)
        with pytest.raises(UserError, match="cannot be read"):
            rows(path)


def test_a_zip_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.writestr("a.csv", TEXTS["csv"])
    assert rows(tmp_path / "a.csv.zip") == ROWS


def test_shards_come_in_the_order_of_their_numbers(tmp_path, caplog):
    names = ["part-2.jsonl", "part-10.json", "sub/part-1.jsonl"]
    folder = shards(tmp_path / "set [1]", *names, ".hidden.jsonl", "dataset_info.json", "README.md", "part-3.txt")
    (folder / "part-4.jsonl").touch()
    shards(folder / "scored", "samples.jsonl", "results.json", "report.html")
    assert problems(folder) == names and "part-3.txt is left out" in caplog.text
    assert problems(folder / "part-*") == names[:2]
    assert problems(folder / "**/part-?.jsonl") == names[::2]
    with pytest.raises(UserError, match="no such file"):
        rows(folder / "*.csv")
    with pytest.raises(UserError, match="look like copies"):
        rows(shards(folder, "part-2.json"))


@pytest.mark.parametrize("layout", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/0.jsonl", "math_{}2.jsonl"])
def test_splits_in_a_folder_are_never_mixed(tmp_path, layout):
    folder = shards(tmp_path / "test_set", layout.format("train"), layout.format("test"))
    for split in ("train", "test"):
        assert problems(folder, split=split) == [layout.format(split)]
    for split in (None, "validation"):
        with pytest.raises(UserError, match="holds test, train"):
            rows(folder, split=split)


@pytest.mark.parametrize(
    "title", ["My problems", "My problems,", "Set 3, by Ann\n\nDate,2024\n,", "# a; b, c", "Problem", "Answer, week 2"]
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_above_the_header(tmp_path, caplog, title, delimiter):
    (tmp_path / "a.csv").write_text(f"{title}\nProblem{delimiter}Answer\nproblem{delimiter}answer\n")
    number = title.count("\n") + 2
    assert list(read_file(tmp_path / "a.csv")) == [(number + 1, {"Problem": "problem", "Answer": "answer"})]
    assert f"header is in row {number}" in caplog.text


def test_a_row_under_unusual_names_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("Quiz\nq,a\nWhich metal?,gold\n")
    assert rows(tmp_path / "a.csv") == [{"q": "Which metal?", "a": "gold"}]


def test_a_workbook_gives_what_was_typed(tmp_path):
    cells = ["025", (25, "000"), 7, 0.1 + 0.2, (0.5, "0%"), (1 / 3, "# ?/?"), 1e-7, (1234.5, "#,##0"), r"\frac12"]
    table = [["Quiz 1"], [], [None, "Problem", "Answer"], *([None, "p", cell] for cell in cells), [], [None, "last"]]
    found = list(read_file(workbook(tmp_path / "a.xlsx", Notes=[["Made by", "Ann"]], Data=table)))
    expected = ["025", "025", "7", "0.3", "50%", "1/3", "0.0000001", "1234.5", r"\frac12", ""]
    assert [row["Answer"] for _, row in found] == expected and (found[0][0], found[-1][0]) == (4, 14)


def test_what_a_workbook_leaves_in_doubt(tmp_path):
    header = ["problem", "answer"]
    path = workbook(
        tmp_path / "a.xlsx", Train=[header, ["a", (datetime.date(2024, 1, 2), "d-mmm")]], Hard=[header, "b1"]
    )
    assert problems(path, split="train", subset="hard") == ["b"]
    with pytest.raises(UserError, match="date or time 2024-01-02"):
        gold_text(rows(path, split="train")[0]["answer"])
    with pytest.raises(UserError, match="sheets Train, Hard"):
        rows(path)


@pytest.mark.parametrize(
    "typed",
    [
        *(r"\frac{1}{2}", r"So \boxed{2}", r"2 \times 3", r"\theta", r"x \neq 2", r"\text{cm}", r"\binom{4}{2}"),
        *(r"(a\right)", r"\tan x", r"\nabla f", r"\beta", r"\rho", r"Find $\nu$.", r"If $x \ne 0$", r"a \to b"),
        *(r"$\tau = 1$", r"\triangle ABC", r"x \notin A", r"\\boxed{\frac{1}{2}}", r"\\pi, so \boxed{2}"),
    ],
)
def test_a_single_backslash_is_found(typed):
    loss = lost_backslash([{"content": json.loads(f'"{typed}"')}])
    assert loss.grave and loss.command in typed
    assert lost_backslash(typed) is None


@pytest.mark.parametrize(
    "text",
    [
        *("Let\nu = 2x", "d) $5\ne) $6", "$x$\ne^x is $y$", "$$\nu = 1\n$$", "lo = 0\nmid = 3", "a\r\nb", "go\tto it"),
        *("x\tan apple", "\text = 3", "See\neq. 3", "page\fthe next", "first \ni think so", "costs $5\ni paid $6"),
    ],
)
def test_honest_lines_and_tabs_pass(text):
    assert lost_backslash(text) is None


@pytest.mark.parametrize("answer", ["a\ne\ni\no\nu", "d\ne", "x\to\no\tx", "yes\nnot sure\nu"])
def test_an_answer_of_several_lines_passes(answer):
    assert lost_backslash(answer, is_answer=True) is None


def test_an_answer_is_a_formula_throughout():
    assert all(lost_backslash(gold, is_answer=True) for gold in ("\nu", "2\tau", "x\ne2", "\neg p", "\fint"))
    assert not any(lost_backslash(gold, is_answer=True) for gold in ("v = 1\nu = 2", "1\t2", "7\n"))


GOOD = {"problem": "p", "gold": "1", "completion": "1"}


@pytest.mark.parametrize(
    "cells, message",
    [
        (r'"gold": "\frac{1}{2}"', r"'gold' has \\frac with a single backslash"),
        (r'"gold": "\sqrt{2}"', r"\\sqrt has a single backslash"),
        (r'"gold": "\underline{2}"', r"\\underline has a single backslash"),
        (r'"problem": "2 \times 3"', r"'problem' has \\times"),
        (r'"completion": ["1", {"content": "\boxed{1}"}]', r"'completion' has \\boxed"),
        ('"gold": ' + "7" * 5000, "5,000 characters"),
        ('"gold": 1e400', "too large"),
        ('"gold": ' + "[" * 900 + "]" * 900, "nested too deeply"),
    ],
    ids=lambda value: value[:25],
)
def test_a_sample_that_json_would_misread(tmp_path, cells, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(GOOD)}\n{json.dumps(GOOD)[:-1]}, {cells}}}\n")
    with pytest.raises(UserError, match=f"a.jsonl, row 2: .*{message}"):
        list(read_samples(tmp_path / "a.jsonl", {}))


def test_a_models_own_slip_is_scored(tmp_path, caplog):
    samples = [GOOD | {"completion": "\\pi \times 0 = \\boxed{0}"}, GOOD | {"completion": "\frac", "timed_out": False}]
    (tmp_path / "a.json").write_text(json.dumps(samples))
    assert len(list(read_samples(tmp_path / "a.json", {}))) == 2 and "lost in 1 of 2 rows" in caplog.text


def test_invalid_samples_are_skipped_on_request(tmp_path, caplog):
    for name, row in (("1.jsonl", GOOD), ("2.jsonl", GOOD | {"gold": ""})):
        (tmp_path / name).write_text(json.dumps(row))
    with pytest.raises(UserError, match="2.jsonl, row 1: .*--skip-invalid"):
        list(read_samples(tmp_path, {}))
    assert [sample["gold"] for sample in read_samples(tmp_path, {}, skip_invalid=True)] == ["1"]
    assert "Skipped 1 of 2 rows" in caplog.text
