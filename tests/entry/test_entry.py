import json
from datetime import datetime
from functools import partial

import pytest
import yaml

from trainer.api import output_folder


def test_a_command_gets_a_typed_config_and_plain_logging(tether, tmp_path):
    done = tether("output_dir=run", "seed=3")
    assert (done.returncode, done.stderr) == (0, "our news\nwarning: our worry\n")
    seen = json.loads((tmp_path / "run/seen.json").read_text())
    assert (seen["type"], seen["torch"], seen["config"]["seed"]) == ("Config", False, 3)
    assert seen["config"]["output_dir"] == str(tmp_path / "run")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["results.json", "run", "seen.json"]


@pytest.mark.parametrize(
    "arguments", [["optim.lrr=1"], ["data.path=gone.jsonl"], ["prompt.system=refuse"], ["-m", "seed=0,-1"]]
)
def test_a_refusal_is_one_line_and_leaves_nothing(arguments, tether, tmp_path):
    done = tether(*arguments)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("argument", "said"), [("--help", "quickstart, selectors"), ("sed=1", "mean seed")])
def test_help_and_mistakes_come_back_without_torch(argument, said, tether):
    done = tether(argument, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not {"torch", "transformers"} & imported
    assert said in done.stdout + done.stderr


def test_cfg_prints_the_config_and_runs_nothing(tether, tmp_path):
    assert yaml.safe_load(tether("seed=4", "--cfg", "job").stdout)["seed"] == 4
    assert list(tmp_path.iterdir()) == []


def test_two_runs_in_one_second_get_two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh = partial(output_folder, None, "outputs", make=True, now=datetime(2030, 1, 2, 3, 4, 5))
    with fresh() as one, fresh() as two:
        assert (one, two) == (tmp_path / "outputs/2030-01-02/03-04-05", tmp_path / "outputs/2030-01-02/03-04-05-2")
        assert one.is_dir() and two.is_dir()
    assert list(tmp_path.iterdir()) == []


def test_an_output_dir_that_is_a_file_is_refused(tether, tmp_path):
    (tmp_path / "run").write_text("mine")
    assert tether("output_dir=run").stderr.startswith("error: output_dir: cannot make")
    assert (tmp_path / "run").read_text() == "mine"


def test_other_ranks_make_no_folder_and_only_warn(tether, tmp_path):
    done = tether(RANK="1", WORLD_SIZE="2")
    assert (done.returncode, done.stderr) == (0, "warning: our worry\n")
    assert done.stdout.startswith(str(tmp_path / "outputs")) and list(tmp_path.iterdir()) == []


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("file", ["rewards.py", "evaluation.py", "rewards/__init__.py"])
def test_a_file_with_the_name_of_one_of_our_packages_does_not_take_its_place(file, tether, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit('imported')")
    done = tether("output_dir=run")
    assert done.returncode == 0 and (tmp_path / "run/seen.json").exists(), done.stderr


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("words", ["score", "compare", "report", "launch", "launch fetch"])
def test_a_subcommand_gets_its_own_arguments(words, tether, tmp_path):
    for name in ("rewards", "evaluation", "launch"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    assert tether(*words.split(), "--help").stdout.startswith(f"usage: tether {words} ")


def test_a_users_own_conf_package_and_results_folder_do_no_harm(tether, tmp_path):
    for name in ("conf", "evaluation"):
        (tmp_path / name).mkdir()
    (tmp_path / "conf/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "conf/config.yaml").write_text("theirs: 1")
    assert tether("--config-dir", "conf").returncode == 0
