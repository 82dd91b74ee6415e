"""Hydra's own flags, keys and files."""

import ast
import json
import re
import shlex
import sys

import pytest
import yaml

from rewards.errors import UserError
from tests.entry.conftest import ROOT
from trainer.__main__ import run
from trainer.cli.compose import compose_jobs, compose_plan


@pytest.fixture
def shown(capsys, monkeypatch, tmp_path):
    """What a command line prints, run in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trainer.__main__.set_up_logging", lambda _: None)

    def shown(line):
        assert run(shlex.split(line)) == 0
        assert list(tmp_path.iterdir()) == []
        return capsys.readouterr().out

    return shown


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_cfg_shows_interpolations_until_asked_to_resolve(shown):
    line = "experiment=quickstart 'wandb.group=${hydra:runtime.choices.method}-${seed}'"
    raw, resolved, bare = (
        yaml.safe_load(shown(f"{flag} {line}")) for flag in ("--cfg job", "-c job --resolve", "--cfg")
    )
    assert raw["wandb"].pop("group") == "${hydra:runtime.choices.method}-${seed}"
    assert resolved == bare and resolved["wandb"].pop("group") == "quatro-0" and raw == resolved
    assert shown(f"--cfg=job -p method.delta {line}") == "0.05\n"  # from the experiment's `when`
    assert list(yaml.safe_load(shown("--cfg hydra"))) == ["hydra"]


def test_completion_offers_keys_and_choices(shown, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/tether"])
    assert shown("-sc install=bash").endswith("hydra_bash_completion tether\n")
    for typed, offered in (("optim.l", "optim.lr=\n"), ("seed=1 method=gs", "method=gspo\n")):
        monkeypatch.setenv("COMP_LINE", f"tether {typed}")
        assert shown("-sc query=bash") == offered


@pytest.mark.parametrize(
    ("line", "said"),
    [("+experiment=quickstart data.filter.a=[1] --info defaults", "model/smollm2-135m"), ("--hydra-help", "--resolve")],
)
def test_hydra_answers_questions(line, said, tether):
    assert said in tether(*line.split()).stdout


def test_a_primary_config_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "mine": "defaults: [config, override method: gspo, _self_]\nseed: 7\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {optim.lr: '0.1,0.2'}}}",
        "bare": "seed: 7",
        "size/small": "# @package _global_\nrollout: {prompts: 5}",
    }.items():
        (tmp_path / "own" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "own" / f"{name}.yaml").write_text(text)
    for flag in ("--config-path", "--config-dir"):
        jobs = compose_plan([flag, "own", "--config-name", "mine", "size=small", "adapter=lora"]).jobs
        assert [job.name for job in jobs] == ["optim.lr=0.1", "optim.lr=0.2"]
        config = jobs[1].config
        assert (config.seed, config.rollout.prompts, config.optim.lr, config.adapter.name) == (7, 5, 0.2, "lora")
        assert config.method == compose_jobs(["method=gspo"])[0].method
    with pytest.raises(UserError, match="chooses no method"):
        compose_jobs(["-cp", "own", "-cn", "bare"])


def test_hydra_runs_the_job_and_its_record_runs_again(tether, tmp_path):
    (tmp_path / "spy.py").write_text(
        "import os\nclass Spy:\n    def __getattr__(self, name):\n"
        "        return lambda **_: print(name, os.environ.get('NOTE'))"
    )
    typed = [
        "experiment=quickstart",
        "prompt.system=record",
        "data.subset='1e3'",
        "wandb.group=${hydra:runtime.output_dir}",
    ]
    own = ["hydra.run.dir=runs/${seed}", "+hydra.callbacks.spy._target_=spy.Spy", "hydra.job.env_copy=[KEY]"]
    done = tether(*typed, *own, "+hydra.job.env_set.NOTE=set", KEY="a secret")
    assert done.stdout.splitlines() == ["on_run_start None", "on_job_start set", "on_job_end None", "on_run_end None"]
    folder = tmp_path / "runs/0"
    assert yaml.safe_load((folder / ".hydra/overrides.yaml").read_text()) == typed
    assert "a secret" not in (folder / ".hydra/hydra.yaml").read_text()
    (again,) = compose_jobs([f"--config-path={folder / '.hydra'}"])
    seen = json.loads((folder / "seen.json").read_text())["config"]
    assert seen["wandb"]["group"] == str(folder) and seen == json.loads(json.dumps(again, default=vars))

    before = files(tmp_path / "runs")
    assert tether("output_dir=runs/0", "prompt.system=refuse").returncode == 1 and files(tmp_path / "runs") == before
    tether("output_dir=runs/0", "prompt.system=record")
    assert "quickstart" not in (folder / ".hydra/overrides.yaml").read_text()


@pytest.mark.slow
def test_a_key_of_ones_own_is_swept_and_recorded(tether, tmp_path):
    own = ["+lr=0.1,0.2", "optim.lr=${lr}", "+place=s", "output_dir=${place}"]
    done = tether("-m", *own, "~eval.name", "~adapter", "prompt.system=record")
    assert done.returncode == 0, done.stderr
    (again,) = compose_jobs([f"--config-path={tmp_path}/s/lr=0.2/.hydra"])
    seen = json.loads((tmp_path / "s/lr=0.2/seen.json").read_text())["config"]
    assert (seen["optim"]["lr"], seen["eval"]["name"]) == (again.optim.lr, again.eval.name) == (0.2, None)


@pytest.mark.slow
def test_a_glob_sweeps_the_choices_that_exist_and_no_others(tether, tmp_path):
    assert tether("-m", "experiment=glob([budget,n*])", "output_dir=s").returncode == 0
    assert [file.parent.name for file in tmp_path.rglob("seen.json")] == ["experiment=budget"]


def test_nothing_private_of_hydra_or_omegaconf_is_used():
    """Nor is any of their singletons changed by hand. Only `cli` imports them, as tests/test_imports.py checks."""
    singletons = {"Singleton", "JobRuntime", "VersionBase", "BaseContainer", "setattr", "set_config", "set_instance"}
    faults = []
    for file in (ROOT / "trainer/cli").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = []
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                is_swap = isinstance(node.ctx, ast.Store) and ".instance()" in ast.unparse(node.value)
                names = [node.attr, *["setattr"] * is_swap]
            elif isinstance(node, ast.Name) and node.id == "setattr":
                names = [node.id]
            private = [name for name in names if name in singletons or re.fullmatch(r"_[a-z]\w*", name)]
            faults += [f"{file.name}, line {node.lineno}: {name}" for name in private]
    assert not faults


def test_another_programs_files_are_not_replaced(tether, tmp_path):
    (tmp_path / "run/.hydra").mkdir(parents=True)
    for name in (".hydra/config.yaml", "multirun.yaml"):
        (tmp_path / "run" / name).write_text("theirs: 1")
    before = files(tmp_path)
    assert "multirun.yaml that Tether did not write" in tether("-m", "output_dir=run").stderr
    assert "is not Tether's" in tether("output_dir=run", "prompt.system=record").stderr
    assert before.items() <= files(tmp_path).items() and len(list(tmp_path.glob("run/.hydra/*"))) == 1


@pytest.mark.slow
def test_a_sweeps_jobs_get_keys_that_only_their_choices_have(tether, tmp_path):
    line = "-m experiment=null,budget method=choice(gspo) curriculum=choice(three_stage)"
    line += " curriculum.stages.0.steps=3 method.clip_low=0.1"
    done = tether(*line.split(), "train.steps=null", "seed=${hydra:job.num}", "output_dir=s")
    assert done.returncode == 0, done.stderr
    for seed, experiment in enumerate(["null", "budget"]):
        name = f"curriculum=three_stage,experiment={experiment},method=gspo"
        config = json.loads((tmp_path / "s" / name / "seen.json").read_text())["config"]
        assert (config["seed"], config["curriculum"]["stages"][0]["steps"]) == (seed, 3)
