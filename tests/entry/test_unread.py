"""The warnings, and that the rules behind them say what the commands really read."""

import importlib
import json
import sys
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path

import pytest

from evaluation.files.keys import flatten
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, configure, results
from trainer.cli.compose import compose_jobs
from trainer.cli.files import CONF
from trainer.config import CHOICES, Config, ContestConfig, why_unread
from trainer.config.unread import INHERITED
from trainer.system.disk import file_sha256

KEYS = [key for key in flatten(asdict(Config(method={}))) if "." in key]


@pytest.mark.parametrize(
    "line, warning",
    [
        ("command=evaluate diagnose.checkpoint=c", "diagnose.checkpoint has no effect: to evaluate a checkpoint, name"),
        (
            "command=evaluate optim.lr=1e-6 +train.steps=3",
            "optim.lr, train.steps have no effect: not read by",
        ),
        ("command=evaluate data.path=a.csv", "data.path has no effect: command=evaluate takes its problems from eval"),
        ("command=evaluate adapter=lora", "adapter=lora has no effect"),
        ("command=sft method=gspo", "method=gspo has no effect"),
        ("command=sft eval.samples=4", "eval.samples has no effect: command=sft samples only"),
        ("command=diagnose eval.path=a.csv", "eval.path has no effect"),
        ("command=preflight diagnose.batch=b", "diagnose.batch has no effect"),
        ("command=preflight sft.holdout=3 rollout.prompts=4", "rollout.prompts has no effect"),
        ("sft={batch_size:4}", "sft.batch_size has no effect"),
        ("adapter.rank=8", "adapter.rank has no effect: there is no adapter; add adapter=lora"),
        ("command=evaluate prompt.shots=2", "prompt.shots has no effect"),
        ("data=gsm8k data.path=a.csv", "data=gsm8k has no effect"),
        ("curriculum.stages=[{steps:1,prompts:4}] rollout.prompts=9", "rollout.prompts has no effect: every stage"),
        ("sweep.parallel=2", "sweep.parallel has no effect"),
        ("-m adapter=none,lora adapter.rank=8 sweep.parallel=2", "adapter.rank has no effect in 1 of 2 jobs"),
    ],
)
def test_one_warning(caplog, line, warning):
    compose_jobs(line.split())
    (message,) = caplog.messages
    assert message.startswith(warning)


@pytest.mark.parametrize(
    "line",
    [
        *(f"experiment={file.stem}" for file in CONF.glob("experiment/*.yaml")),
        "experiment=quickstart command=evaluate hardware=cpu adapter=qlora rollout.stop=[a] reward.answer=boxed",
        "experiment=staged_grpo command=sft curriculum=none kl.beta=0 kl.target=null eval=none hub.repo=null",
        "command=preflight checkpoint.every=5 rollout.prompts=4 eval.limit=3",
    ],
)
def test_no_warning_for_presets_or_for_turning_off(caplog, line):
    compose_jobs(line.split())
    assert not caplog.messages


def test_the_users_own_files_count(tmp_path, caplog):
    for name, text in {
        "experiment/mine": "# @package _global_\ndefaults: [override /eval: gsm8k, override /optim: own]\n"
        "command: sft\nrollout: {top_k: 3}\nwhen: {method=quatro: {adapter.rank: 4}, method=dppo: {kl.gain: 0.5}}",
        "optim/own": "lr: 0.1",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(text)
    assert compose_jobs([f"--config-dir={tmp_path}", "experiment=mine"])[0].sft.evaluate
    assert {message.split()[0] for message in caplog.messages} == {"rollout.top_k", "adapter.rank"}


@pytest.mark.slow
def test_a_sweep_warns_once_and_not_of_what_it_adds(tether):
    done = tether("-m", "seed=0,1", "adapter.rank=8", "sweep.parallel=1", "wandb.mode=disabled")
    assert done.stderr.count("no effect") == done.stderr.count("warning: adapter.rank has no effect") == 1


def test_the_checks_of_the_later_keys():
    for line in ("checkpoint.models=bets", "checkpoint.best_by=''", "command=sft eval=none sft.evaluate=true"):
        with pytest.raises(UserError, match=line.split()[-1].partition("=")[0]):
            compose_jobs(line.split())
    (config,) = compose_jobs(["curriculum.stages=[{steps:1,data:{unique:false,skip_invalid:true}}]"])
    assert config.curriculum.stages[0].data == {"unique": False, "skip_invalid": True}


def test_rules_name_real_keys():
    """The other rules stand on their keys' fields."""
    replaced = ContestConfig(lrs=[1e-6], updates=[1]).replaced_keys()
    assert {*replaced, *INHERITED} <= {*KEYS, "method._target_"}


# Read only on a GPU, by the sweep, after a fault, or under a setting that these runs lack.
RARELY_READ = {"hardware.cuda_graphs", "sweep.parallel", "train.max_nonfinite", "wandb.project", "wandb.group"}
RARELY_READ |= {"data.skip_invalid", "eval.skip_invalid", "sweep.objective"}
RARELY_READ |= {"data.mend_backslashes", "eval.mend_backslashes", "train.accept_edits"}
REFUSED = {"hub.repo", "kl.target", "train.steps", "train.holdout"}  # by the checks, where they would not be read
LORA = ["adapter=lora", "optim=dimuon", "optim.lr=1e-2"]
SFT = ["command=sft", "sft.holdout=2", "sft.batch_size=2"]
STAGES = "curriculum.stages=[{steps:2,prompts:2,group_size:3,max_new_tokens:5}]"
RUNS = {
    "train": [*SMALL_EVAL, "kl.beta=0.1", "kl.target=0.1"],
    "evaluate": ["command=evaluate", *SMALL_EVAL, "eval.temperature=0", "eval.similarity=exact"],
    "sft": SFT,
    "diagnose": ["command=diagnose"],
    "train, the other way": [*LORA, STAGES, "data.path=rows.jsonl", "model.fast=false", "hardware.kernels=auto"],
    # With no verifier named, a file's columns decide whether rewards are read, and the run warns once it has seen them.
    "evaluate, few-shot": [
        "command=evaluate",
        *SMALL_EVAL,
        "prompt=few_shot",
        "eval.path=rows.jsonl",
        "eval.verifier=maths",
    ],
    "sft, the other way": [*SFT, *LORA, *SMALL_EVAL, "train.steps=null", "sft.test_path=rows.jsonl"],
    "diagnose, replayed": ["command=diagnose", "diagnose.batch=study"],
}


def outputs(config, folder):
    """The hash of every weight and sample that a run writes, and its metrics."""
    config.output_dir = str(folder)
    importlib.import_module(f"trainer.commands.{config.command}").run(config)
    files = [file for kind in ("*.safetensors", "samples.jsonl", "nll.jsonl") for file in folder.rglob(kind)]
    metrics = {key: value for key, value in results(folder).items() if key != "measured"}  # that repeats settings
    return {file.relative_to(folder): file_sha256(file) for file in files}, metrics


FOR_RUNS = ("prompt_limit", "every_set", "evaluates")  # A run reads keys through these methods of the config.


def trace(patch, config):
    """A set that collects the keys which are read, other than to copy, check or record the config."""
    read, skipped = set(), ("dataclasses.py", "<string>", "copy.py")

    def reader(section):
        def get(self, name):
            caller = sys._getframe(1).f_code
            only_checks = "/trainer/config/" in caller.co_filename and caller.co_name not in FOR_RUNS
            if not (only_checks or caller.co_filename.endswith(skipped)):
                read.add(f"{section}.{name}")
            return object.__getattribute__(self, name)

        return get

    for item in fields(config):
        if is_dataclass(section := getattr(config, item.name)):
            patch.setattr(type(section), "__getattribute__", reader(item.name))
    return read


def another(key, value):
    """Another value, if one can be told from this one. A set's name, say, is made one that would not load."""
    special = {"adapter.name": value, "model.revision": "none", "optim.betas": [0.5, 0.5], "data.filter": {"a": [1]}}
    special |= {"curriculum.stages": value, "checkpoint.best_by": value, "reward.clamp": [5, 6], "kl.beta": value}
    special |= {"hardware.optimizer": "fused", "wandb.mode": "disabled", "prompt.shots": value, "sft.evaluate": value}
    if key in special or key in CHOICES:
        return special[key] if key in special else next(choice for choice in CHOICES[key] if choice != value)
    if isinstance(value, bool | list):
        return not value if isinstance(value, bool) else ["a"]
    if isinstance(value, int | float):
        return value + 1 if isinstance(value, int) else value / 2 + 0.01
    kind = next(
        str(item.type) for item in fields(getattr(Config(), key.split(".")[0])) if key.endswith(f".{item.name}")
    )
    return ["a"] if "list" in kind else "absent" if "str" in kind else 1


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow if "," in name else ()) for name in RUNS])
def test_a_key_is_read_unless_a_rule_says_not_and_then_it_changes_nothing(tiny, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rows = [{"problem": f"{n}+1?", "answer": str(n + 1), "solution": f"\\boxed{{{n + 1}}}"} for n in range(6)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if "replayed" in name:
        outputs(configure(tiny(), "study", "command=diagnose"), tmp_path / "study")
    config, changed = (configure(tiny(), "unused", *RUNS[name]) for _ in range(2))
    unread = {key for key in KEYS if why_unread(config, key)}
    with monkeypatch.context() as patch:
        read = trace(patch, config)
        expected = outputs(config, tmp_path / "first")

    for key in unread:
        section, name = key.split(".")
        setattr(getattr(changed, section), name, another(key, getattr(getattr(config, section), name)))
    assert outputs(changed, tmp_path / "second") == expected
    ignored = set(KEYS) - unread - read - RARELY_READ - REFUSED
    assert not ignored, f"read {sorted(ignored)}, or give them a rule"


def test_rewards_are_called_unread_once_a_file_turns_out_to_have_answers(tiny, tmp_path, caplog):
    (rows := tmp_path / "rows.csv").write_text("problem,answer\n1+1?,2\n2+2?,4\n")
    folder = tmp_path / "run"
    outputs(configure(tiny(), folder, "command=evaluate", *SMALL_EVAL, f"eval.path={rows}"), folder)
    assert "reward.functions has no effect: the eval set has answers" in caplog.text


def test_a_holdout_that_nothing_would_evaluate_is_refused(tiny):
    with pytest.raises(UserError, match=r"train\.holdout evaluates with the settings of an eval set"):
        configure(tiny(), "unused", "eval=none", "train.holdout=2")
