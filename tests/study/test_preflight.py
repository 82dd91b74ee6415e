import json
import sys
from dataclasses import replace

import pytest
import torch

from rewards.errors import UserError
from tests import parts
from trainer.__main__ import main
from trainer.collect.training_data import load_training_data
from trainer.diagnose.frozen import load_batch
from trainer.learn.update import Learner
from trainer.methods import Quatro, ScoreCentering
from trainer.model.fast.head import ChunkedHead
from trainer.preflight import cost, parity
from trainer.preflight.update import check_descent
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler

SHORT = ("command=preflight", "rollout.max_new_tokens=8")


def check(model, folder, *overrides):
    """The checks by name, and the names of those that failed."""
    try:
        parts.run(model, folder, *SHORT, *overrides)
        raised = False
    except UserError as error:
        assert str(error).startswith("preflight failed")
        raised = True
    record = json.loads((folder / "preflight.json").read_text(), parse_constant=pytest.fail)
    failed = {row["name"] for row in record["checks"] if row["status"] == "fail"}
    assert raised == bool(failed) == (not record["passed"])
    return {row["name"]: row for row in record["checks"]}, failed


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sound_config_passes_and_leaves_model_and_run_alone(tiny, tmp_path, capsys):
    model = contents(tiny())
    checks, failed = check(tiny(), tmp_path, *parts.SMALL_EVAL, "train.steps=7", "eval.every=3")
    table = capsys.readouterr().out
    assert not failed and all(name in table for name in checks)
    assert checks["reference solutions"]["figures"] == {"accepted": 10, "graded": 10}
    assert checks["importance sampling"]["figures"]["top_k_gradient"] == 0
    assert checks["score centering"]["figures"]["top_k_gradient"] > 0
    assert checks["peak memory"]["figures"]["peak_bytes"] > 0
    projected, step = checks["projected time"]["figures"], checks["training step"]["figures"]["seconds"]
    assert projected["seconds"] == pytest.approx(7 * step + 4 * projected["evaluation_seconds"])  # at 0, 3, 6 and 7
    batch = load_batch(tmp_path / "preflight")
    assert [len(group.completions) for group in batch.groups] == [8] * 4
    assert json.loads((tmp_path / "preflight.json").read_text())["fixture"]["sha256"] == batch.sha256

    parts.run(tiny(), tmp_path, "train.steps=1")
    run = {path: data for path, data in contents(tmp_path).items() if path.name != "preflight.json"}
    check(tiny(), tmp_path, "reward.answer=last_number")
    assert run.items() <= contents(tmp_path).items() and contents(tiny()) == model  # the fixture is the same too


SLOW = pytest.mark.slow
SOUND = [
    "llama optim.lr=1e-6 hardware.precision=bf16 method=gspo",
    "qwen3 optim.lr=1e-6 hardware.precision=fp16 method=quatro kl.beta=0.1 hardware.gradient_checkpointing=true",
    "gpt2 optim=muon rollout.top_p=0.8 rollout.temperature=0.7 method=dapo rollout.mask_truncated=false",
    *(
        pytest.param(line, marks=SLOW)
        for line in [
            "qwen2 optim.lr=1e-6 hardware.precision=bf16 adapter=lora optim=dimuon method=dppo",
            "llama optim.lr=1e-6 method=score_centering",
            "llama optim.lr=1e-6 hardware.optimizer=paged_8bit hardware.precision=fp16 method=cispo",
            "llama optim.lr=1e-6 adapter=qlora method=grpo kl.beta=0.1",
            "llama optim.lr=1e-6 adapter=lora hardware.precision=fp16 method=importance_sampling optim.warmup=0.5",
            "qwen3_5 optim.lr=1e-6 adapter=lora hardware.precision=bf16 method=dr_grpo",
            "gemma3n optim.lr=1e-6 hardware.precision=bf16 optim=muon",
        ]
    ),
]


@pytest.mark.parametrize("line", SOUND)
def test_sound_configs_pass(tiny, tmp_path, line):
    kind, *overrides = line.split()
    checks, failed = check(tiny(kind), tmp_path, *overrides)
    assert not failed, [checks[name] for name in failed]
    plain = kind in ("gpt2", "qwen3_5", "gemma3n")
    assert checks["fast against plain"]["status"] == ("skip" if plain else "pass")


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=SLOW), "bf16"])
def test_a_wrong_temperature_fails(tiny, tmp_path, monkeypatch, precision):
    generate = FastSampler.generate
    monkeypatch.setattr(FastSampler, "generate", lambda self, r, s: generate(self, r, replace(s, temperature=0.95)))
    checks, failed = check(tiny(), tmp_path, f"hardware.precision={precision}")
    assert "sampler against trainer" in failed
    assert checks["sampler against trainer"]["figures"]["temperature_ratio"] == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("overrides", [["adapter=lora"], ["hardware.precision=bf16"]], ids=str)
def test_stale_sampler_weights_fail(tiny, tmp_path, monkeypatch, overrides):
    refresh = FastSampler.refresh
    monkeypatch.setattr(FastSampler, "release", lambda self: None)
    monkeypatch.setattr(FastSampler, "refresh", lambda self: self.weights or refresh(self))
    assert check(tiny(), tmp_path, "optim.lr=1e-6", *overrides)[1] == {"sampler refresh"}


@pytest.mark.parametrize("solutions", ["solution", "answer"])
def test_a_wrong_gold_column_fails(tiny, tmp_path, solutions):
    rows = [{"problem": f"{n} + {n}?", solutions: f"Add them.\n#### {2 * n}", "number": n} for n in range(1, 9)]
    overrides = [f"data.path={write(tmp_path / 'data.jsonl', rows)}", "data.answer_column=number"]
    assert check(tiny(), tmp_path, *overrides)[1] == {"reference solutions"}


@SLOW
def test_solutions_need_no_box_unless_they_are_the_worked_examples(tiny, tmp_path):
    rows = [{"question": f"{n} + {n}?", "answer": f"Add them.\n#### {2 * n}"} for n in range(1, 9)]
    overrides = [f"data.path={write(tmp_path / 'data.jsonl', rows)}", "reward.answer=boxed"]
    assert check(tiny(), tmp_path, *overrides)[0]["reference solutions"]["status"] == "pass"
    assert check(tiny(), tmp_path, *overrides, "prompt=few_shot")[1] == {"reference solutions"}


def test_a_zero_learning_rate_fails_and_exits_non_zero_after_the_table(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trainer.__main__.set_up_logging", lambda _: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["tether", *parts.arguments(tiny(), tmp_path, *SHORT, "optim.lr=0")])
    with pytest.raises(SystemExit, match="error: preflight failed: optimiser step;"):
        main()
    assert "no weight moved at optim.lr=0" in capsys.readouterr().out


def test_no_signal_fails_and_the_parity_checks_still_have_a_gradient(tiny, tmp_path):
    checks, failed = check(tiny(), tmp_path, "reward.functions=[rewards.correctness]", "rollout.prompts=32")
    assert failed == {"reward signal"} and checks["reward signal"]["figures"]["groups"] == 64
    assert checks["importance sampling"]["figures"]["grad_norm"] > 0.01


def test_a_wrong_fast_gradient_fails(tiny, tmp_path, monkeypatch):
    backward = ChunkedHead.backward
    monkeypatch.setattr(ChunkedHead, "backward", lambda ctx, gradient, _: backward(ctx, gradient * 1.02, _))
    assert check(tiny(), tmp_path)[1] == {"fast against plain"}


def test_a_lost_importance_weight_fails_off_policy(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ScoreCentering, "_weighted", lambda self, p, q: q)
    assert check(tiny(), tmp_path)[1] == {"importance sampling, off policy"}


@SLOW
def test_a_gradient_on_the_top_k_fails(tiny, tmp_path, monkeypatch):
    loss = ScoreCentering.loss
    monkeypatch.setattr(ScoreCentering, "loss", lambda self, s, b: loss(self, s, b) + 1e-12 * s.support_logp.sum(1))
    assert check(tiny(), tmp_path)[1] == {"importance sampling", "importance sampling, off policy"}


@SLOW
@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_a_method_with_no_usable_gradient_fails(tiny, tmp_path, monkeypatch, factor):
    monkeypatch.setattr(Quatro, "loss", lambda self, scores, batch: scores.logp * factor)
    assert "training step" in check(tiny(), tmp_path)[1]


@SLOW
def test_running_out_of_memory_on_the_worst_batch_fails(tiny, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    worst = cost.worst_step
    monkeypatch.setattr(cost, "worst_step", lambda *a: monkeypatch.setattr(Quatro, "loss", exhausted) or worst(*a))
    assert check(tiny(), tmp_path)[1] == {"peak memory"}


@pytest.mark.parametrize(("precision", "maximize"), [("fp32", False), ("fp32", True), ("bf16", True)])
def test_a_step_must_go_downhill_and_the_weights_come_back(tiny, precision, maximize):
    learner, _ = parts.learner_and_sampler(tiny(), "optim.lr=1e-6", f"hardware.precision={precision}")
    for group in learner.stepper.optimizers[0].param_groups:
        group["maximize"] = maximize
    before = [parameter.clone() for parameter in learner.stepper.parameters]
    completions = parts.random_completions(support=3)
    assert check_descent(learner, completions[0]).status == ("fail" if maximize else "pass")
    parity.check_moved(learner, completions, lambda: completions)
    assert all(map(torch.equal, before, learner.stepper.parameters)) and not learner.stepper.optimizers[0].state


def test_every_stage_is_checked_and_long_prompts_only_warn(tiny, tmp_path, monkeypatch):
    seen, learn = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda self, m, r: seen.append(m[0]) or learn(self, m, r))
    stages = "[{steps:3,max_prompt_tokens:62},{steps:5,max_new_tokens:20,prompts:2}]"
    checks, failed = check(tiny(), tmp_path, f"curriculum.stages={stages}", "train.steps=null")
    assert not failed
    assert [checks[f"prompts too long, stage {n}"]["status"] for n in (1, 2)] == ["warn", "pass"]
    assert checks["completions cut off, stage 1"]["status"] == "warn"
    first, second = (checks[f"training step, stage {n}"]["figures"]["seconds"] for n in (1, 2))
    assert checks["projected time"]["figures"]["seconds"] == pytest.approx(3 * first + 5 * second)
    config = parts.configure(tiny(), tmp_path)
    longest = max(len(task.prompt) for task in load_training_data(plan_runtime(config)).stages[0].tasks)
    assert {len(c.ids) for c in seen[-1]} == {20} and len(seen[-1][0].prompt) == longest


@pytest.mark.parametrize(
    ("overrides", "failures"),
    [
        ([], set()),
        (["adapter=lora", "adapter.dropout=0.1", "sft.batch_size=4", "hardware.precision=fp16"], set()),
        (["optim.lr=0"], {"optimiser step"}),
    ],
)
def test_supervised_tuning(tiny, tmp_path, overrides, failures):
    turns = [[("user", f"Count to {n}."), ("assistant", " ".join(map(str, range(n))))] for n in range(2, 12)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    data = write(tmp_path / "chats.jsonl", rows)
    checks, failed = check(tiny(), tmp_path, f"data.path={data}", "prompt=chat", *overrides)
    assert failed == failures and checks["fast against plain"]["status"] == "pass"
    assert checks["projected time"]["figures"]["evaluations"] == 2


def test_several_ranks_are_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="command=preflight runs in one process"):
        parts.run(tiny(), tmp_path, *SHORT)


def test_completions_without_answers_are_checked_as_supervised_tuning(tiny, tmp_path):
    path = write(tmp_path / "pairs.jsonl", [{"prompt": f"Say {n}", "completion": "Fine"} for n in range(4)])
    rows, failed = check(tiny(), tmp_path / "out", f"data.path={path}", "prompt=chat")
    assert "examples cut" in rows and not failed
