"""Episodes through real samplers and whole commands."""

import json
import multiprocessing
import os
import signal

import pytest
import torch

import trainer
from rewards.errors import UserError
from tests.core.test_ranks import TORCHRUN, launch
from tests.envs.support import CHAT, ECHO, Echo, Stage, up
from tests.oracle import plain_logp
from tests.parts import arguments, assert_same_run, configure, metrics, results, run, weights
from tests.vllm_sampler.support import wide
from tests.vllm_sampler.test_stand_in import installed  # noqa: F401
from trainer.sampler.step import Stepper

METHODS = ["quatro", "gspo", "dppo", "grpo", "dr_grpo", "dapo", "cispo", "importance_sampling", "score_centering"]
METHODS += ["distill"]
SAMPLERS = {
    "torch": [],
    "few rows": ["hardware.sample_rows=3"],
    "cpp": ["hardware.kernels=cpu"],
    "plain": ["model.fast=false", "hardware.sample_rows=5"],
    "vllm": ["rollout.sampler=vllm"],
}
EVAL = ["eval=arithmetic", "eval.limit=2", "eval.samples=3", "eval.max_new_tokens=200", "reward.answer=last_number"]


def play(tiny, *overrides, count=12):
    stage = Stage(wide(tiny), *ECHO, *overrides)
    policy = stage.runtime.model.load_frozen()
    sampler = stage.runtime.sampler.start(policy, stage.runtime.resources)
    sampler.refresh()
    return stage.play(sampler=sampler, count=count, tokens=110, support_size=2), policy.base


@pytest.fixture(scope="module")
def expected(tiny):
    completions, _ = play(tiny)
    assert {completion.episode.turns for completion in completions} == {1, 2, 3}
    return [(completion.ids, completion.trained, completion.truncated) for completion in completions]


def assert_drawn_from(model, completions):
    for completion in completions:
        at = torch.tensor(completion.trained)
        everything = plain_logp(model, completion).detach()
        drawn = everything[range(len(at)), completion.ids]
        torch.testing.assert_close(completion.sampler_logp[at], drawn[at], atol=2e-4, rtol=0)
        top = everything.gather(1, completion.support_ids)
        torch.testing.assert_close(completion.support_logp[at], top[at], atol=2e-4, rtol=0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_draws_the_same_episodes_from_the_whole_sequence(tiny, installed, expected, name):  # noqa: F811
    completions, model = play(tiny, *SAMPLERS[name])
    assert [(c.ids, c.trained, c.truncated) for c in completions] == expected
    assert_drawn_from(model, completions)


@pytest.mark.slow
def test_so_does_the_paged_cache(tiny, expected):
    completions, model = play(tiny, "hardware.kernels=triton", count=3)
    assert [(c.ids, c.trained, c.truncated) for c in completions] == expected[:3]
    assert max(completion.episode.turns for completion in completions) > 1
    assert_drawn_from(model, completions)


@pytest.mark.slow
def test_running_out_of_memory_in_a_later_turn_loses_no_episode(tiny, expected, monkeypatch, caplog):
    restore, calls = Stepper.restore, []

    def cramped(self, rows):
        calls.append(rows)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        restore(self, rows)

    monkeypatch.setattr(Stepper, "restore", cramped)
    assert [(c.ids, c.trained, c.truncated) for c in play(tiny)[0]] == expected
    assert "Out of memory" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_episodes(tiny, tmp_path, method):
    teacher = [f"teacher.name={tiny('qwen2', hidden_size=48)}"] if method == "distill" else []
    folder = run(
        tiny("qwen2"), tmp_path, *ECHO, *EVAL, *teacher, f"method={method}", "kl.beta=0.01", "rollout.prompts=2"
    )
    assert not teacher or 0 < results(folder)["teacher_kl"] < 10
    for row in metrics(folder):
        assert row["updates"] == 2 and not row["nonfinite"] and row["trust/sampler_gap"] < 1e-4
        assert row["env/turns"] > 1 and row["env/tokens"] > 10 and row["reward"] == row["reward/environment"]
    samples = [json.loads(line) for line in (folder / results(folder)["samples_file"]).read_text().splitlines()]
    longest = max(samples, key=lambda sample: sample["turns"])
    assert longest["transcript"][-1]["content"].startswith(longest["completion"]) and longest["turns"] > 1
    assert results(folder)["measured"]["sampling"]["max_turns"] == 3
    assert "[assistant]" in (folder / "report.html").read_text()


def test_an_environments_reward_is_measured_on_held_out_prompts(tiny, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"problem": "Go."}))
    held_out = [f"eval.path={path}", "eval.samples=4", "eval.max_new_tokens=200"]
    summary = results(run(tiny("qwen2"), tmp_path / "run", *ECHO, *held_out, "command=evaluate"))
    rows = [json.loads(line) for line in (tmp_path / "run" / summary["samples_file"]).read_text().splitlines()]
    turns = [turn["content"] for row in rows for turn in row["transcript"] if turn["role"] == "assistant"]
    assert len(turns) > 4 and summary["Reward"] == sum(len(turn) % 4 for turn in turns) / 4


@pytest.mark.slow
def test_preflight_checks_later_turns(tiny, tmp_path):
    run(tiny("qwen2"), tmp_path, *ECHO, "command=preflight", "rollout.prompts=2", "rollout.max_new_tokens=80")
    checks = {check["name"]: check for check in json.loads((tmp_path / "preflight.json").read_text())["checks"]}
    assert checks["later turns"]["status"] == checks["episodes"]["status"] == "pass"


@pytest.mark.slow
def test_objects_take_the_place_of_paths(tiny, tmp_path):
    class Local(Echo):
        pass

    seen = []

    def spy(prompts, completions, episodes):
        seen.extend(zip(prompts, completions, episodes, strict=True))
        return [episode.turns for episode in episodes]

    overrides = [line for line in ECHO if not line.startswith(("rollout.env", "reward"))]
    config = configure(tiny("qwen2"), tmp_path, *overrides, "model.chat_template=chatml_tools", "train.steps=1")
    config.rollout.prompts = 2
    rows = [{"prompt": [{"role": "user", "content": "Go."}], "answer": "1"}]
    with pytest.raises(UserError, match="env=Local"):
        trainer.train(config, env=Local())
    trainer.train(config, tools=[up], env=Local, rewards=spy, data=rows)
    prompt, completion, episode = max(seen, key=lambda row: row[2].turns)
    assert prompt[-1]["content"][:-1] == "Go. #" and episode.turns > 1
    assert [message["role"] for message in completion] == ["assistant", "user"] * (episode.turns - 1) + ["assistant"]


TOOLS = [*CHAT, "rollout.tools=[tests.envs.support.up]", "rollout.max_new_tokens=130", "reward.answer=last_number"]


@pytest.fixture(scope="module")
def caller(tiny, tmp_path_factory):
    """A tiny model that `command=sft` has taught to call a tool, and problems for it."""
    folder = tmp_path_factory.mktemp("caller")
    chats = [
        [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "tool_calls": [{"function": {"name": "up", "arguments": {"n": n}}}]},
            {"role": "tool", "content": str(n + 1)},
            {"role": "assistant", "content": str(n % 2)},
        ]
        for n in range(4)
    ]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    (folder / "problems.jsonl").write_text(json.dumps({"problem": "Go.", "answer": "1"}))
    sft = ["command=sft", f"data.path={folder}/chats.jsonl", "sft.batch_size=2", "sft.holdout=0", "optim.lr=2e-2"]
    sft += ["train.steps=90", "optim.schedule=linear", "model.chat_template=chatml_tools", "checkpoint.every=0"]
    run(tiny("qwen2"), folder / "sft", *TOOLS, *sft)
    rl = [f"data.path={folder}/problems.jsonl", "reward.functions=[rewards.correctness]", "rollout.prompts=2"]
    return folder / "sft" / "model", [*TOOLS, *rl, "optim.lr=1e-4", "train.steps=3", "checkpoint.every=1"]


def test_rl_teaches_which_call_to_make(caller, tmp_path):
    """The answer follows from the tool's reply, so only a change in the first turn can raise the score."""
    model, overrides = caller
    held_out = [f"eval.path={model.parents[1]}/problems.jsonl", "eval.samples=24", "eval.max_new_tokens=130"]
    settings = ["optim.lr=1e-3", "train.steps=4", "train.minibatches=1", "checkpoint.every=0", "eval.temperature=1"]
    settings += ["train.keep_shared=true"]
    after = results(run(model, tmp_path, *overrides, *held_out, *settings, "rollout.group_size=8"))

    def odd_calls(summary):
        rows = map(json.loads, (tmp_path / summary["samples_file"]).read_text().splitlines())
        return sum(row["transcript"][1]["content"] in "24" for row in rows if row["tool_calls"])

    assert after["Pass@1"] > after["baseline"]["Pass@1"] + 15 and odd_calls(after) > odd_calls(after["baseline"])


def test_stopped_after_a_step_a_run_with_tools_ends_as_one_never_stopped(caller, tmp_path):
    model, overrides = caller[0], [*caller[1], "train.steps=2"]

    def stop(row):
        raise KeyError

    with pytest.raises(KeyError):
        trainer.train(configure(model, tmp_path / "stopped", *overrides), on_step=stop)
    assert len(metrics(tmp_path / "stopped")) == 1
    assert_same_run(*(run(model, tmp_path / name, *overrides) for name in ("stopped", "whole")))
    assert all(row["env/tool_calls"] > 0.5 and row["updates"] for row in metrics(tmp_path / "whole"))


def run_with_fuse(model, folder, overrides):
    os.environ["FUSE"] = str(folder.parent / f"{folder.name}.fuse")
    os.environ["FUSE_PID"] = str(os.getpid())
    torch.set_num_threads(1)
    run(model, folder, *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [["method=dppo"], ["method=gspo", "hardware.kernels=cpu", "adapter=lora"]])
def test_killed_inside_a_tool_a_run_ends_as_one_never_stopped(caller, tmp_path, overrides):
    model, overrides = caller[0], caller[1] + overrides
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(["trainer.commands.train", "tests.parts", "peft", "matplotlib.figure"])

    def attempt(name):
        process = context.Process(target=run_with_fuse, args=(model, tmp_path / name, overrides))
        process.start()
        process.join(300)
        return process.exitcode

    (tmp_path / "killed.fuse").touch()
    assert [attempt(name) for name in ("killed", "killed", "whole")] == [-signal.SIGKILL, 0, 0]
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    rows = metrics(tmp_path / "whole")
    assert all(row["env/tool_calls"] > 0.5 for row in rows) and sum(row["updates"] for row in rows) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_train_as_one_does_and_fail_together(tiny, tmp_path, strategy, monkeypatch):
    model, overrides = tiny("qwen2"), [*ECHO, *EVAL, "rollout.prompts=3", "optim.eps=1e-3", "eval.limit=1"]

    def on_two(name):
        line = arguments(model, tmp_path / name, *overrides, f"hardware.strategy={strategy}")
        return launch([*TORCHRUN, "-m", "trainer", *line])

    assert (done := on_two("two")).returncode == 0, done.stderr[-4000:]
    one = run(model, tmp_path / "one", *overrides)
    assert [row["batch_sha256"] for row in metrics(tmp_path / "two")] == [row["batch_sha256"] for row in metrics(one)]
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one), atol=1e-5, rtol=0)
    monkeypatch.setenv("BAD_RANK", "1")
    failed = on_two("bad")
    assert failed.returncode and "must return a trainer.envs.Step" in failed.stdout + failed.stderr


@pytest.mark.slow
def test_a_verifier_that_fails_on_one_rank_stops_the_episodes_of_both(tiny, tmp_path):
    rows = [{"problem": f"Say {letter}.", "letter": letter} for letter in "az"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = [f"data.path={tmp_path}/rows.jsonl", "reward.verifier=tests.verifiers.examples.fails_on_z"]
    line = arguments(tiny("qwen2"), tmp_path / "run", *ECHO, *own, "rollout.prompts=2")
    failed = launch([*TORCHRUN, "-m", "trainer", *line])
    assert failed.returncode and "no z" in failed.stdout + failed.stderr
    assert "rank0]: Traceback" not in failed.stderr and "rank1]: Traceback" not in failed.stderr
