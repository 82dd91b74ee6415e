import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from evaluation.files import tables
from evaluation.files.cells import find_column, gold_text
from evaluation.files.tables import read_shards
from rewards.errors import UserError

GOLDS = ["025", "27.0", "1,000", "1/2", "NA", "1.10", "null", r"\frac{1}{2}"]
ROWS = [{"problem": f'Say "é"; then,\n\n\tadd {gold}\u2028', "answer": gold} for gold in GOLDS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read_rows(path):
    return [(number, row) for _, number, row in read_shards(path)]


def as_csv(delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    return text.getvalue()


FILES = {
    "plain.jsonl": LINES,
    "windows [1].JSONL": "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": LINES,
    "comma.csv": "\ufeff\r\n" + as_csv(",") + ",\r\n\r\n",
    "semicolon.csv": "sep=;\r\n" + as_csv(";"),
    "quoted.csv": as_csv(",", quoting=csv.QUOTE_ALL),
    "tab.csv": as_csv("\t"),
    "tab.tsv": as_csv("\t", lineterminator="\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_text(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert [row for _, row in read_rows(tmp_path / name)] == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 10), tmp_path / "a [1].parquet")
    assert list(read_rows(tmp_path / "a [1].parquet")) == list(enumerate(ROWS * 10, 1))


def test_csv_as_typed_or_indexed_keeps_its_line_numbers(tmp_path):
    (tmp_path / "a.csv").write_text(', problem, answer\n0, "a,\nb", 1\n\n1, c, 2\n')
    assert list(read_rows(tmp_path / "a.csv")) == [
        (2, {"problem": "a,\nb", "answer": "1"}),
        (5, {"problem": "c", "answer": "2"}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "no such file"),
        ("a.xls", b"PK", r"\.parquet"),
        ("a.xlsx", b"PK", "not a whole workbook"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.json", b"", "no rows"),
        ("a.csv", b"problem,answer\n", "no rows"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "row 3: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n5\n', "row 2: expected named columns"),
        ("a.jsonl", b'[{"a": 1}]', r"name the file \.json"),
        ("a.jsonl", b"[" * 100_000, "row 1"),
        ("a.json", b'[{"a": 1},\n{"a" 1}]', "line 2"),
        ("a.json", b'{"problem": {"0": "a"}, "answer": {"0": "1"}}', "records"),
        ("a.csv", "problem,answer\né,1".encode("latin-1"), "UTF-8"),
        ("a.csv", "problem,answer\na,1".encode("utf-16"), "UTF-8"),
        ("a.csv", "problem,answer\na,1".encode("utf-16-le"), "UTF-8"),
        ("a.csv", b"problem,answer\na,1,000\n", "row 2: 3 cells.*quotes"),
        ("a.csv", b"problem,answer\na\n", "row 2: 1 cells"),
        ("a.csv", b'problem,answer\n"a,1\nb,2\n', "row 2: not valid CSV"),
        ("a.csv", b"problem|answer\na|1\n", "no comma, semicolon or tab"),
        ("a.csv", b"problem,answer,answer\na,1,2\n", "'answer' twice"),
        ("a.csv", b"a,b;c\n1,2;3\n", "as often as"),
        ("a.parquet", b"PAR1 cut short", "Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        list(read_rows(tmp_path / name))
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(("limit", "name"), [("MAX_ROW_CHARS", "plain.jsonl"), ("MAX_JSON_BYTES", "array.json")])
def test_size_limits(tmp_path, monkeypatch, limit, name):
    monkeypatch.setattr(tables, limit, 20)
    (tmp_path / name).write_bytes(FILES[name].encode())
    with pytest.raises(UserError, match="limit of 20"):
        list(read_rows(tmp_path / name))


def test_find_column():
    assert find_column(["Answer", "Final Answer"], ["final_answer", "answer"]) == "Final Answer"
    assert find_column(["Answer", "Key"], ["answer"], "key") == "Key"
    assert find_column(["answer"], ["answer"], "key") is None
    assert find_column(["Answer", "answer"], [], "Answer") == "Answer"
    with pytest.raises(UserError, match="could both be"):
        find_column(["Answer", "answer"], ["answer"])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(gold, gold) for gold in [*GOLDS, "[1, 2]"]],
        *[(empty, None) for empty in [None, " ", [], [""], float("nan")]],
        *[(0, "0"), (27.0, "27.0"), (1e-7, "0.0000001"), (1e21, "1" + "0" * 21), (["2"], "2"), ([2], "2")],
        *[(r"['\\frac{1}{2}']", r"\frac{1}{2}"), (r'["\frac{1}{2}"]', r"\frac{1}{2}")],
    ],
)
def test_gold_text(cell, expected):
    assert gold_text(cell) == expected


@pytest.mark.parametrize("cell", [["1", "2"], "['1', '2']", {"value": 1}, "#DIV/0!"])
def test_an_ambiguous_gold_is_refused(cell):
    with pytest.raises(UserError):
        gold_text(cell)
