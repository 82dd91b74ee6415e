"""Every model preset under every command, and every experiment, on tiny random models of the real classes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from rewards.errors import UserError
from tests.oracle import drawn_logp
from tests.parts import SMALL_EVAL, metrics, results, run, run_arguments
from trainer.cli.compose import compose_jobs
from trainer.config import AdapterConfig, ModelConfig, check_files
from trainer.model import load_model
from trainer.model.policy import Policy

CPU = torch.device("cpu")
CONF = Path(__file__).parents[2] / "conf"
KINDS = {"qwen2.5-math-1.5b": "qwen2", "qwen3.5-2b": "qwen3_5", "gemma-3n-e2b": "gemma3n", "smollm2-135m": "llama"}
COMMANDS = {
    "train": ["train.steps=1", "train.minibatches=1"],
    "evaluate": SMALL_EVAL,
    "sft": ["train.steps=1", "sft.batch_size=2", "sft.holdout=0"],
    "diagnose": [],
    "preflight": ["rollout.max_new_tokens=6"],
}


def test_no_preset_is_left_out():
    assert {path.stem for path in CONF.glob("model/*.yaml")} == KINDS.keys()
    assert {path.stem for path in CONF.glob("experiment/*.yaml")} == EXPERIMENTS.keys()


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("preset", KINDS)
def test_a_preset_runs_with_the_log_probabilities_of_the_plain_forward(tiny, tmp_path, monkeypatch, preset, command):
    from trainer.sampler.rows import Row

    first, score, finish = {}, Policy.score, Row.completion

    def scored(self, completions, *rest):
        scores = score(self, completions, *rest)
        first.setdefault("scored", (completions[0], scores.logp[: len(completions[0].ids)].detach()))
        return scores

    def sampled(self):
        completion = finish(self)
        first.setdefault("sampled", (completion, completion.sampler_logp))
        return completion

    monkeypatch.setattr(Policy, "score", scored)
    monkeypatch.setattr(Row, "completion", sampled)
    model = tiny(KINDS[preset])
    common = f"model={preset}", f"command={command}", "prompt=chat", "prompt.system=null", "eval.temperature=1"
    run(model, tmp_path, *common, *COMMANDS[command])

    assert first.keys() == {"evaluate": {"sampled"}, "sft": {"scored"}}.get(command, {"sampled", "scored"})
    plain = load_model(
        ModelConfig(str(model)), AdapterConfig(), frozen_dtype=torch.float32, device=CPU, trainable=False
    )
    for completion, logp in first.values():
        expected = drawn_logp(plain, completion)
        torch.testing.assert_close(logp, expected, atol=1e-4, rtol=0)


SHORT = ["rollout.max_new_tokens=6", "reward.functions=[tests.parts.letters]", "eval.max_new_tokens=4", "eval.limit=2"]
STAGES = [f"curriculum.stages.{index}.{key}" for index in range(3) for key in ("steps=1", "max_new_tokens=6")]
ONE_RUN = ["command=train", "train.steps=1", "rollout.prompts=2", "eval.samples=2"]  # of a contest
EXPERIMENTS = {
    "quickstart": ("llama", [*SHORT, "train.steps=2"]),
    "distill": ("llama", [*SHORT, "train.steps=2", "teacher.name={teacher}"]),
    "calculator_sft": ("qwen3", ["eval.max_new_tokens=4", "eval.limit=2", "train.steps=1"]),
    "calculator": ("qwen3", [*SHORT, "train.steps=1"]),
    "chain_sum": ("llama", [*SHORT, "data.size=8", "eval.size=2", "train.steps=1"]),
    "selectors": ("llama", [*SHORT, "data.size=8", "eval.size=2", "train.steps=1"]),
    "gem": ("qwen2", [*SHORT, "rollout.prompts=2", "train.steps=1"]),
    "mbpp": ("qwen3_5", [*SHORT, "rollout.prompts=4", "train.steps=1", "data.path={code}", "eval.path={code}"]),
    "countdown_sft": ("llama", ["data.size=32", "sft.holdout=4"]),
    "countdown": ("llama", [*SHORT, "data.size=8", "eval.size=2", "train.steps=1"]),
    "budget": ("qwen2", [*SHORT, "train.steps=2", "data.path={maths}", "eval.path={maths}"]),
    "study_countdown": ("llama", [*SHORT, *ONE_RUN, "data.size=8", "eval.size=2"]),
    "study_math": ("qwen2", [*SHORT, *ONE_RUN, "data.path={maths}", "eval.path={maths}"]),
    "quatro_vs_gspo": ("qwen2", [*SHORT, *ONE_RUN, "data.path={maths}", "eval.path={maths}"]),
    "staged_grpo": ("gemma3n", [*SHORT, *STAGES, "data.path={maths}", "eval.path={maths}", "eval.samples=2"]),
    "dppo_activation": ("qwen3_5", [*SHORT, "data.path={maths}", "rollout.prompts=8", "rollout.group_size=2"]),
    "sft_no_robots": ("qwen3_5", ["data.path={chats}", "sft.test_path={chats}", "sft.holdout=4", "sft.batch_size=8"]),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_runs_when_shrunk(tiny, tmp_path, name):
    if name == "gem":
        pytest.importorskip("gem")
    if name == "mbpp" and not shutil.which("bwrap"):
        pytest.skip("install bubblewrap")
    code = [{"text": f"Return {n}.", "test_list": [f"assert f() == {n}"]} for n in range(8)]
    maths = [
        {"problem": f"{n}+1?", "solution": f"\\boxed{{{n + 1}}}", "level": f"Level {n % 5 + 1}"} for n in range(20)
    ]
    chats = [
        {"messages": [{"role": "user", "content": row["problem"]}, {"role": "assistant", "content": row["solution"]}]}
        for row in maths
    ]
    files = {kind: tmp_path / f"{kind}.jsonl" for kind in ("maths", "chats", "code")}
    for path, rows in zip(files.values(), (maths, chats, code), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    kind, overrides = EXPERIMENTS[name]
    own = [override.format(**files, teacher=tiny(hidden_size=48, num_hidden_layers=3)) for override in overrides]
    folder = run_arguments([f"experiment={name}", f"model.name={tiny(kind)}", "hardware=cpu", *own], tmp_path / "run")

    assert results(folder)["finished"] and (folder / "report.html").exists()
    if name == "dppo_activation":
        assert results(folder)["updates"] == 16 and np.load(folder / "tensors/update-16.npz")["logp"].size
    else:
        assert all(row["updates"] for row in metrics(folder)) and "baseline" in results(folder)


@pytest.mark.parametrize("name", ["countdown", "study_countdown", "calculator"])
def test_an_experiment_that_needs_a_warm_start_does_not_run_without_one(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"model\.name: there is no folder runs/"):
        check_files(*compose_jobs([f"experiment={name}"]))
    (config,) = compose_jobs([f"experiment={name}", "model=qwen2.5-math-1.5b"])
    assert config.model.name == compose_jobs(["model=qwen2.5-math-1.5b"])[0].model.name
