"""Folders, invalid and repeated rows, and the published sets that have them."""

import csv
import json

import datasets
import pytest

from rewards import is_correct
from rewards.errors import UserError
from tests.tiny import make_tokenizer
from trainer.cli.compose import compose_jobs
from trainer.config import DataConfig, EvalConfig
from trainer.data import load_examples, load_problems
from trainer.data.prompts import Prompter

GOLDS = ["025", "NA", "1.10", "2024-01-02", "7"]
ROWS = [{"problem": f"p{n}", "answer": gold} for n, gold in enumerate(GOLDS)]
USER = {"role": "user", "content": "p"}


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def golds(**keys):
    return [problem.gold for problem in load_problems(DataConfig(**keys), "data")]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("key", ["name", "path"])
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_folder_of_shards_keeps_text_as_text(tmp_path, key, form):
    for number, row in enumerate(ROWS):
        save(tmp_path / f"train-{number}.{form}", [row])
    save(tmp_path / f"test.{form}", ROWS[:1])
    assert golds(**{key: str(tmp_path)}) == GOLDS
    assert golds(**{key: str(tmp_path)}, split="test") == ["025"]
    with pytest.raises(UserError, match="no split 'dev'"):
        golds(**{key: str(tmp_path)}, split="dev")
    save(tmp_path / f"train-3.{form}", [ROWS[0] | {"answer": ""}])
    with pytest.raises(UserError, match=f"train-3.{form}, row .: no gold"):
        golds(**{key: str(tmp_path)})


def test_subsets_and_slices(tmp_path):
    card = "".join(f"- config_name: {name}\n  data_files: {name}/*.csv\n" for name in ("easy", "hard"))
    save(tmp_path / "easy/a.csv", ROWS[:1])
    save(tmp_path / "hard/a.csv", ROWS[1:])
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{card}---\n")
    assert golds(path=str(tmp_path), subset="easy") == ["025"]
    assert golds(name=str(tmp_path), subset="hard", split="train[:50%]+train[-1:]") == ["NA", "1.10", "7"]


@pytest.mark.parametrize("key", ["name", "path"])
def test_save_to_disk(tmp_path, key):
    whole, folder = datasets.Dataset.from_list(ROWS), tmp_path / "set"
    whole.with_format("numpy", ["problem"]).save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=whole, test=whole.select([1])).save_to_disk(folder)
    assert golds(**{key: str(tmp_path / "one")}) == golds(**{key: str(folder)}) == GOLDS
    assert golds(**{key: str(folder)}, split="test") == ["NA"]


@pytest.mark.parametrize(
    "bad",
    [
        *({"answer": answer} for answer in ("", None, ["1", "2"], "#N/A", "\frac{1}{2}", "\nu")),
        *({"problem": problem} for problem in (" ", "2 \times 3", "half \ud83d", [], '[{"role": ' + "[" * 50_000)),
        {"problem": [USER | {"content": "\frac{1}{2}"}]},
        {"problem": r'[{"role": "user", "content": "\frac{1}{2}"}]'},
    ],
    ids=lambda bad: ascii(bad)[:40],
)
def test_an_invalid_row_is_refused_or_skipped_and_counted(tmp_path, caplog, bad):
    path = save(tmp_path / "a.jsonl", [ROWS[0] | bad, ROWS[1], ROWS[2] | bad])
    with pytest.raises(UserError, match=r"row 1: .*eval.skip_invalid=true.*2 of 3 rows"):
        load_problems(EvalConfig(path=path), "eval")
    assert [problem.id for problem in load_problems(EvalConfig(path=path, skip_invalid=True), "eval")] == ["2"]
    assert "Skipped 2 of 3 rows" in caplog.text
    with pytest.raises(UserError, match="row 1"):
        golds(path=path, skip_invalid=True, limit=1)


def test_huge_integers(tmp_path):
    (tmp_path / "a.json").write_text(f'[{{"problem": "p", "answer": {"7" * 1000}, "seed": {"7" * 5000}}}]')
    assert golds(path=str(tmp_path / "a.json")) == ["7" * 1000]
    with pytest.raises(UserError, match="row 1: the gold answer has 5,000 characters"):
        golds(path=str(tmp_path / "a.json"), answer_column="seed")


def test_lost_boxes_are_named_as_the_cause(tmp_path):
    with pytest.raises(UserError, match=r"row 1: `solution` has \\boxed with a single backslash"):
        golds(path=save(tmp_path / "a.jsonl", [{"problem": "p", "solution": "Add them up to get \boxed{2}"}]))


def test_repeats(tmp_path, caplog):
    rows = [ROWS[0] | {"answer": ""}, *[ROWS[0]] * 3, ROWS[1], {"problem": " p1\n", "answer": "2"}, ROWS[2]]
    path = save(tmp_path / "a.jsonl", [row | {"idx": n} for n, row in enumerate(rows)])
    assert len(load_problems(EvalConfig(path=path, skip_invalid=True), "eval")) == 6
    assert "3 of the 6 problems" in caplog.text and "eval.unique=true" in caplog.text
    kept = load_problems(EvalConfig(path=path, skip_invalid=True, unique=True), "eval")
    assert [(problem.id, problem.gold) for problem in kept] == [("2", "025"), ("5", "NA"), ("7", "1.10")]
    assert "left out 3 repeats" in caplog.text and "1 of those repeats, such as 6, give another gold" in caplog.text
    assert golds(path=path, skip_invalid=True, unique=True, limit=3) == ["025", "NA"]


def test_examples_are_skipped_and_thinned_too(tmp_path):
    reply = {"role": "assistant", "content": "r"}
    chats = [[USER], [USER, reply], [USER, reply | {"content": "s"}], [USER, reply] * 2]
    path = save(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    assert [example.id for example in load_examples(DataConfig(path=path, skip_invalid=True, unique=True))] == [
        "2",
        "4",
    ]
    with pytest.raises(UserError, match="data.skip_invalid"):
        load_examples(DataConfig(path=path))


def test_dapo_presets(tmp_path):
    def row(n):
        asked = f'Solve it.\n\n{n}+0?\n\nRemember to put your answer on its own line after "Answer:".'
        gold = {"ground_truth": str(n), "style": "rule-lighteval/MATH_v2"}
        return {"data_source": "math_dapo", "prompt": [USER | {"content": asked}], "reward_model": gold}

    rows = [row(n % 3) | {"extra_info": {"index": n}} for n in range(96)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "data/all.parquet")
    (config,) = compose_jobs(["data=dapo_math", "eval=dapo_aime24", f"data.name={tmp_path}", f"eval.name={tmp_path}"])
    for key in ("data", "eval"):
        problems = load_problems(getattr(config, key), key)
        assert [problem.gold for problem in problems] == ["0", "1", "2"]
        assert "boxed" not in Prompter(config.prompt, make_tokenizer()).render(problems[1])
        assert is_correct("Adding nothing leaves it.\nAnswer: 1", problems[1].gold)


def test_deepscaler_preset(tmp_path):
    rows = [{"problem": "p", "answer": answer, "solution": ""} for answer in (r"-\frac{2}{3}", "", "26")]
    (tmp_path / "deepscaler.json").write_text(json.dumps(rows, indent=4))
    (config,) = compose_jobs(["data=deepscaler", f"data.name={tmp_path}"])
    assert [problem.gold for problem in load_problems(config.data, "data")] == [r"-\frac{2}{3}", "26"]
