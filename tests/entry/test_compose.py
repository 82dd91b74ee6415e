import re
import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaluation.files import keys
from rewards.errors import UserError
from trainer.cli.compose import compose_jobs, compose_plan
from trainer.cli.files import GROUPS, Files
from trainer.config import Config, StageConfig, check_files, quoted

flatten = partial(keys.flatten, deep=True)


def compose(line):
    (config,) = compose_jobs(shlex.split(line))
    return config


def values(line):
    return flatten(asdict(compose(line)))


NEEDS = {"optim=dimuon": "adapter=lora", "data=no_robots": "command=sft", "method=distill": "teacher.name=a/b"}


@pytest.mark.parametrize("line", [f"{group}={choice}" for group in GROUPS for choice in Files().choices(group)])
def test_every_choice_composes(line):
    config = compose(f"{line} {NEEDS.get(line, '')}")
    assert type(config) is Config and config.output_dir is None


PRESETS = {
    "": {"model.name": "Qwen/Qwen2.5-Math-1.5B", "train.steps": None, "train.minibatches": None, "optim.lr": 1e-6},
    "hardware=v100": {
        **{"hardware.precision": "fp16", "hardware.optimizer": "paged_8bit", "hardware.attention": "sdpa"},
        "hardware.gradient_checkpointing": True,
    },
    "hardware=h100": {
        **{"hardware.precision": "bf16", "hardware.optimizer": "fused", "hardware.attention": "flash_attention_3"}
    },
    "experiment=budget": {
        **{"data.name": "meta-math/MetaMathQA", "data.limit": 500, "rollout.prompts": 1, "rollout.group_size": 4},
        **{"train.minibatches": 1, "train.epochs": 1, "train.steps": 200, "optim.lr": 1e-6, "method.delta": 0.001},
        **{"rollout.temperature": 0.7, "rollout.top_p": 0.9, "rollout.max_new_tokens": 256},
        **{"eval.name": "HuggingFaceH4/MATH-500", "eval.limit": 20, "eval.samples": 256},
    },
    "experiment=dppo_activation": {
        **{"command": "diagnose", "model.name": "Qwen/Qwen3.5-2B", "adapter.name": "lora", "adapter.rank": 32},
        **{"prompt.thinking": False, "prompt.style": "few_shot", "data.name": "openai/gsm8k", "rollout.prompts": 32},
        **{"rollout.group_size": 8, "rollout.temperature": 1, "rollout.max_new_tokens": 512, "train.minibatches": 8},
        **{"train.epochs": 2, "optim.lr": 2e-5, "optim.betas": [0.9, 0.95], "optim.weight_decay": 0},
        **{"optim.max_grad_norm": None, "method.delta": 0.15, "method.ratio_cap": 10, "train.max_seconds": 720},
    },
    "experiment=sft_no_robots": {
        **{"command": "sft", "model.name": "Qwen/Qwen3.5-2B", "adapter.name": "lora", "adapter.rank": 32},
        **{"data.name": "HuggingFaceH4/no_robots", "sft.split_seed": 1234, "sft.holdout": 500, "sft.batch_size": 32},
        **{"sft.max_length": 2048, "optim.betas": [0.9, 0.95], "optim.eps": 1e-8, "sft.test_split": "test"},
    },
    "experiment=staged_grpo": {
        **{"method._target_": "trainer.methods.GRPO", "adapter.rank": 16, "adapter.alpha": 32, "adapter.dropout": 0.05},
        **{"optim.schedule": "cosine", "optim.warmup": 0.1, "optim.lr": 5e-6, "optim.betas": [0.9, 0.99]},
        **{"optim.weight_decay": 0.01, "prompt.max_tokens": 1024, "rollout.max_new_tokens": 2048},
        **{"rollout.temperature": 0.9, "rollout.top_p": 0.95, "kl.beta": 0.04, "kl.target": 0.04},
        **{"reward.clamp": [0, 1], "hardware.gradient_checkpointing": True, "train.log_every": 5},
        **{"checkpoint.every": 50, "checkpoint.keep": 10, "train.minibatches": 1},
    },
}


@pytest.mark.parametrize("line", PRESETS)
def test_presets_hold_their_recipes(line):
    found = values(line)
    assert {key: found[key] for key in PRESETS[line]} == PRESETS[line]


def test_staged_grpo_has_32_completions_in_each_of_500_steps():
    config = compose("experiment=staged_grpo")
    stages, rollout = config.curriculum.stages, config.rollout
    shapes = [(stage.prompts or rollout.prompts, stage.group_size or rollout.group_size) for stage in stages]
    assert shapes == [(8, 4), (8, 4), (4, 8)]
    assert sum(stage.steps for stage in stages) == 500
    assert (
        compose("experiment=staged_grpo curriculum=none command=sft kl.beta=0 kl.target=null").curriculum.stages == []
    )


@pytest.mark.parametrize("choice", ["cpu", "v100", "h100"])
def test_hardware_changes_neither_the_batch_nor_the_maths(choice):
    default, chosen = values(""), values(f"hardware={choice}")
    assert {key.partition(".")[0] for key in default if default[key] != chosen[key]} == {"hardware"}


@pytest.mark.parametrize("method", ["gspo", "dppo"])
def test_an_experiments_method_values_apply_to_that_method_alone(method):
    assert compose(f"experiment=quickstart method={method}").method == compose(f"method={method}").method


def test_the_command_line_beats_an_experiment_in_any_order():
    assert compose("experiment=quickstart").method["delta"] != compose("").method["delta"]
    config = compose("method.delta=0.7 optim.lr=0.5 data=gsm8k +experiment=quickstart seed=1 seed=2")
    assert (config.method["delta"], config.optim.lr, config.data.name, config.seed) == (0.7, 0.5, "openai/gsm8k", 2)
    assert compose("experiment=quickstart method=dppo method.delta=0.3").method["delta"] == 0.3


def test_stages_and_filters_are_set_without_a_plus():
    config = compose("'curriculum.stages=[{steps:2},{steps:3,data:{limit:4}}]' curriculum.stages.0.filter.level=[1]")
    assert config.curriculum.stages == [
        StageConfig(steps=2, filter={"level": [1]}),
        StageConfig(steps=3, data={"limit": 4}),
    ]
    assert compose("data.filter.level=[1,2]").data.filter == {"level": [1, 2]}
    assert compose("data.filter.level=[1] data.filter={type:[a]}").data.filter == {"type": ["a"]}


@pytest.mark.parametrize("path", ["2024_01", "1e3", "s/method=gspo,seed=0/model", "données (1)", "it's here"])
def test_a_path_means_itself(path):
    (config,) = compose_jobs([f"model.name={path}", f"output_dir={path}"])
    assert (config.model.name, config.output_dir) == (path, str(Path.cwd() / path))


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = compose("data.path=~/a.jsonl output_dir=~/run")
    assert (config.data.path, config.output_dir) == (str(tmp_path / "a.jsonl"), str(tmp_path / "run"))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.sampled_from(["\\", "'", '"', "${", "}", ",", " ", "=", "é", "a"]), max_size=6).map("".join))
def test_quoted_text_comes_back_unchanged(text):
    assert compose_jobs([quoted("prompt.system", text)])[0].prompt.system == text


def test_a_key_of_ones_own_serves_an_interpolation():
    assert compose("adapter=lora +lr=2e-5 'optim.lr=${lr}'").optim.lr == 2e-5
    jobs = compose_jobs(shlex.split("-m +size.n=2,4 'rollout.prompts=${size.n}' 'eval.limit=${oc.select:size.n}'"))
    assert [(job.rollout.prompts, job.eval.limit) for job in jobs] == [(2, 2), (4, 4)]


def test_a_files_own_key_may_be_set_or_passed_over(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nlr: 0.1\noptim:\n  lr: ${lr}")
    jobs = compose_jobs(["-cd", str(tmp_path), "-m", "experiment=mine", "lr=0.2", "optim.lr=${lr},0.3"])
    assert [job.optim.lr for job in jobs] == [0.2, 0.3]
    assert compose(f"-cd {tmp_path} experiment=mine optim.lr=0.3").optim.lr == 0.3


def test_a_deleted_key_takes_its_default():
    config = compose("experiment=quickstart ~optim.lr ~train.steps=36 ~method.delta ~eval.limit")
    assert (config.optim.lr, config.train.steps, config.eval.limit) == (Config().optim.lr, None, None)
    assert "delta" not in config.method and config.rollout.prompts == 8
    stages = compose("curriculum=three_stage ~curriculum.stages.0 ~curriculum.stages.1.filter").curriculum.stages
    assert [stage.filter for stage in stages] == [{"level": ["Level 3", "Level 4"]}, {}]


def test_a_group_can_be_deleted_or_moved():
    config = compose("~eval method=distill model@teacher=smollm2-135m")
    assert (config.eval.name, config.teacher.name) == (None, "HuggingFaceTB/SmolLM2-135M-Instruct")


REFUSED = {
    "optim.lrr=1": "unknown key optim.lrr; did you mean optim.lr?",
    "+optim.lrr=1": "unknown key optim.lrr",
    "lr=1": "did you mean optim.lr?",
    "experimnt=quickstart": "did you mean experiment?",
    "method=gspo method.delta=1": "this method has clip_low",
    "+method.delat=1": "unknown key method.delat",
    "method=gpso": "did you mean gspo?",
    "model=Qwen/Qwen3-4B": "set model.name",
    "hardware.precision=bf61": "did you mean bf16?",
    "command=eval": "unknown choice command=eval",
    "seed=1.5": "seed must be a whole number",
    "optim.lr=null": "optim.lr must be a number",
    "rollout.stop=END": "rollout.stop must be a list",
    "method.stabiliser=maybe": "true or false",
    "method.delta=-1": "method.delta must be",
    "method=dppo method.delta=big": "method.delta must be",
    "rollout=3": "rollout is a section",
    "optim.betas=[0.9": "cannot read the override",
    "seed = 1": "is not an override",
    "seed=0,1": "add -m",
    "~sed": "did you mean seed?",
    "~seed=4": "seed is 0",
    "~optim.betas.2": "unknown key optim.betas.2",
    "+lr=1e-5": "did you mean optim.lr?",
    "+lr=1e-5 'wandb.group=${optim.lr}'": "unknown key lr",
    "+my.lr=1e-5 +my.eps=1 'optim.lr=${my.lr}'": "unknown key my.eps",
    "model@techer=smollm2-135m": "unknown key techer.name",
    "seed.low=1": "unknown key seed.low",
    "--sede 1": "unrecognized",
    "--config-dir nowhere": "is not a folder",
    "hydra.job.chdir=true": "has no effect",
    "'output_dir=${nothing}'": "output_dir",
    "optim.lr=nan": "optim.lr must be finite",
    "reward.weights=[inf]": "reward.weights must be finite",
    "rollout.group_size=1": "rollout.group_size=1",
    "curriculum=three_stage curriculum.stages.1.group_size=1": "curriculum.stages.1.group_size=1",
    "reward.weights=[1,2]": "2 entries for 1",
    "reward.clamp=[1,0]": "low below high",
    "reward.functions=[]": "reward.functions must be",
    "rollout.prompts=2 train.minibatches=3": "more than rollout.prompts=2",
    "experiment=staged_grpo train.minibatches=8": "more than curriculum.stages.2.prompts=4",
    "optim=dimuon": "add adapter=lora",
    "hardware.strategy=fsdp2 adapter=qlora": "qlora",
    "command=sft kl.beta=0.04": "KL penalty is for RL",
    "hardware.strategy=fsdp2 hardware=v100": "paged_8bit",
    "hardware=h100 hardware.precision=fp32": "only bf16 and fp16",
    "hardware=cpu hardware.attention=flash_attention_2": "needs a GPU",
    "kl.target=0.1": "kl.beta",
    "curriculum=three_stage train.steps=7": "add up to 500",
    "curriculum=three_stage curriculum.stop_after=4": "has 3 stages",
    "curriculum=three_stage curriculum.stages.0.data.pth=a": "did you mean curriculum.stages.0.data.path?",
    "curriculum=three_stage curriculum.stages.0.data.limit=0": "data.limit",
    "curriculum.stages=[{step:1}]": "unknown key curriculum.stages.0.step",
    "curriculum=three_stage command=sft": "curriculum=none",
    "data=no_robots": "command=sft",
    "command=evaluate eval=none": "eval=none",
    "method=score_centering rollout.top_p=0.9": "rollout.top_p=1",
    "hub.repo=a/b/c": "Hub id",
    "-m rollout.group_size=2,1": "job rollout.group_size=1:",
    "-m hydra.job.name=a,b": "cannot be swept",
    "hydra.job.nme=a": "hydra.job.nme",
    "hydra.job.env_copy=[NO_SUCH_VARIABLE]": "'NO_SUCH_VARIABLE' is not set",
    "-m hydra/launcher=slurm": "choose from basic",
    "--config-name mine": "there is no mine.yaml",
    "--resolve": "go with --cfg",
    "-m hydra/sweeper=optuna 'rollout.top_p=interval(0.5,2)'": "rollout.top_p must be",
    "-m +hydra.sweeper.params.seed=1": "only in a file",
    "-m seed=0,0": "share the folder",
    "-m seed=0,1 hub.repo=me/model": "would push to me/model",
    "-m output_dir=a,b": "cannot differ",
    "-m 'optim.lr=interval(0,1)'": "no list of values",
}


@pytest.mark.parametrize("line", REFUSED)
def test_a_mistake_is_one_line_that_names_it(line):
    with pytest.raises(UserError, match=re.escape(REFUSED[line])) as caught:
        compose_jobs(shlex.split(line))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "line", ["data.path=a.jsonl", "eval.path=a.jsonl", "model.name=./gone", "diagnose.batch=gone", "sft.test_path=a"]
)
def test_a_missing_file_is_named(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose(line)
    with pytest.raises(UserError, match=f"{line.partition('=')[0]}: there is no"):
        check_files(config)
    (tmp_path / line.partition("=")[2]).mkdir()
    check_files(config)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "# @package _global_\noptim: {lrr: 1}", "did you mean optim.lr?"),
        ("mine", "# @package _global_\nseed: many", "seed"),
        ("mine", "# @package _global_\nseed: [1", "mine.yaml"),
        ("mine", "# @package _global_\nwhen: {method=qatro: {seed: 1}}", "method=qatro"),
        ("mine", "seed: 1", "# @package _global_"),
        ("mine", "\ufeff# @package _global_\nseed: 1", "byte-order mark"),
        ("mine", "# @package _global_\ndefaults:\n  - override /method: nothing", "method/nothing"),
        ("quickstart", "# @package _global_\nseed: 1", "rename yours"),
    ],
)
def test_a_fault_in_a_users_file_is_one_line(name, text, message, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / f"{name}.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)) as caught:
        compose_jobs(["--config-dir", str(tmp_path), f"experiment={name}"])
    assert "\n" not in str(caught.value)


def test_sweep_folders_are_named_by_what_varies():
    jobs = compose_jobs(shlex.split("-m seed=range(0,2) optim.lr=0.1 method=quatro,gspo output_dir=/runs/s"))
    names = {f"/runs/s/method={method},seed={seed}" for method in ("quatro", "gspo") for seed in (0, 1)}
    assert {job.output_dir for job in jobs} == names and len(jobs) == 4


def test_sweep_folders_are_safe_and_distinct_for_any_value():
    plan = compose_plan(["-m", f"prompt.system=a/b,a_b,'../../x','a b',{'y' * 300},{'y' * 301},'é','è'"])
    names = [job.name for job in plan.jobs]
    assert len(set(names)) == 8
    assert all(re.fullmatch(r"prompt\.system=[\w.=,+-]{1,140}", name, re.ASCII) for name in names)


def test_hydras_folder_keys_are_honoured():
    assert compose("hydra.run.dir=/runs/a").output_dir == "/runs/a"
    jobs = compose_jobs(["-m", "seed=5,6", "hydra.sweep.dir=/runs/${now:%f}", "hydra.sweep.subdir=${hydra.job.num}"])
    assert [Path(job.output_dir).name for job in jobs] == ["0", "1"]
    assert Path(jobs[0].output_dir).parent == Path(jobs[1].output_dir).parent


@pytest.mark.parametrize(
    ("line", "folders"),
    [
        ("-m output_dir=sw 'hydra.sweep.subdir=b${kl.beta}' kl.beta=0,0.04", ["b0.0", "b0.04"]),
        ("'output_dir=r/${optim.warmup}_${seed}' optim.warmup=10", ["10.0_0"]),
        ("'output_dir=r/${curriculum.stages.0.prompts}' curriculum.stages=[{steps:2}]", ["None"]),
        ("-m output_dir=sw experiment=quickstart ~optim.lr optim.lr=0.1,0.2", ["optim.lr=0.1", "optim.lr=0.2"]),
        ("'output_dir=r/${train.steps}' train.steps=5 ~train.steps train.steps=7", ["7"]),
    ],
)
def test_a_folder_is_named_by_the_values_that_the_run_gets(line, folders):
    assert [Path(config.output_dir).name for config in compose_jobs(shlex.split(line))] == folders


@pytest.mark.parametrize(
    ("line", "message"),
    [("when.x=1", "unknown key when.x"), ("reward.weights=[true]", "must be a number"), ("experiment=bare", "section")],
)
def test_values_that_would_be_ignored_or_misread_are_refused(tmp_path, line, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/bare.yaml").write_text("# @package _global_\noptim:\nwhen:\n")
    with pytest.raises(UserError, match=message):
        compose_jobs([f"--config-dir={tmp_path}", line])
