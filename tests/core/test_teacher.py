"""Distillation through the commands, on tiny models."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from evaluation.__main__ import main as evaluation
from rewards.errors import UserError
from tests import parts
from tests.oracle import plain_logp
from tests.tiny import VOCABULARY
from trainer import train
from trainer.cli.compose import compose_jobs
from trainer.collect.build import build_evaluator, build_group_sampler
from trainer.collect.evaluator import Evaluator
from trainer.collect.teacher_kl import HeldOutKL
from trainer.config import check_files, input_paths
from trainer.data.prompts import Prompter
from trainer.learn.build import load_teacher
from trainer.learn.teacher import Teacher
from trainer.model import load
from trainer.runs.beginning import plan_runtime


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(scope="module")
def teacher(tiny):
    return tiny(hidden_size=48, num_hidden_layers=3)


def distil(teacher):
    return "method=distill", f"teacher.name={teacher}"


@pytest.fixture(scope="module")
def finished(tiny, teacher, tmp_path_factory):
    options = *distil(teacher), *parts.SMALL_EVAL, "rollout.group_size=1", "train.steps=8", "optim.lr=1e-2"
    options += "eval.limit=64", "eval.samples=1", "rollout.prompts=16"
    return parts.run(tiny(), tmp_path_factory.mktemp("distilled"), *options), options


@pytest.mark.parametrize("more", ["adapter=none", *slow("model.fast=false", "adapter=lora")])
def test_the_update_is_the_gradient_of_the_exact_kl_by_transformers(tiny, teacher, more):
    learner, _ = parts.learner_and_sampler(tiny(), *distil(teacher), "rollout.temperature=0.7", more)
    assert learner.teacher.policy.fast == (more != "model.fast=false")
    completions = parts.random_completions()
    for completion in completions:
        completion.advantage, size = 0.0, len(completion.ids)
        completion.trained = [index != 1 for index in range(size)]
        completion.support_ids = torch.arange(VOCABULARY).expand(size, -1)
        completion.support_logp = torch.zeros(size, VOCABULARY)
    learner.teacher.score(completions, 0.7)
    outcome, ours = learner.gradient(completions), parts.gradients(learner.policy)

    learner.policy.zero_grad()
    models = learner.policy.model, AutoModelForCausalLM.from_pretrained(teacher)
    p, t = (torch.cat([plain_logp(model, c, 0.7)[c.trained] for c in completions]) for model in models)
    exact = (p.exp() * (p - t)).sum(1).mean()
    exact.backward()
    assert outcome.loss == pytest.approx(exact.item(), rel=1e-5)
    torch.testing.assert_close(ours, parts.gradients(learner.policy), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_the_held_out_kl_is_near_the_exact_one_of_its_samples(tiny, teacher, monkeypatch):
    config = parts.configure(tiny(), "unused", "command=evaluate", f"teacher.name={teacher}", *parts.SMALL_EVAL)
    runtime = plan_runtime(config)
    prompter, student, scorer = (
        Prompter(config.prompt, runtime.model.info.tokenizer),
        runtime.model.load_frozen(),
        load_teacher(runtime),
    )
    with runtime.resources:
        groups = build_group_sampler(runtime, runtime.sampler.start(student, runtime.resources), prompter)
        measure = HeldOutKL(scorer, groups, build_evaluator(runtime, prompter).tasks, 40, seed=0)
        estimate, completions = measure.measure(), measure._sample()
        monkeypatch.setattr("trainer.collect.teacher_kl.SUPPORT", VOCABULARY)
        whole = measure.measure()
    p, t = (torch.cat([plain_logp(one.model, c) for c in completions]) for one in (student, scorer.policy))
    exact = (p.exp() * (p - t)).sum(1).mean().item()
    assert whole["teacher_kl"] == pytest.approx(exact, rel=1e-4)
    assert estimate["teacher_kl"] == pytest.approx(exact, rel=0.1)


def test_the_kl_falls_and_the_reports_show_it(finished, tmp_path):
    folder, _ = finished
    results = parts.results(folder)
    assert results["teacher_kl_interval"][1] < results["baseline"]["teacher_kl_interval"][0]
    assert all(row["teacher_kl"] == pytest.approx(row["loss"], rel=0.2) for row in parts.metrics(folder))
    assert yaml.safe_load((folder / "config.yaml").read_text())["run"]["teacher"]["path"] == "fast"
    assert evaluation(["compare", str(folder), "--out", str(tmp_path / "page.html")]) == 0
    for page in (folder / "report.html", tmp_path / "page.html"):
        assert f"{results['teacher_kl']:.4f}" in page.read_text() and "KL to the teacher, nats" in page.read_text()


@pytest.mark.slow
def test_a_resume_ends_the_same_and_keeps_its_teacher(tiny, teacher, finished, tmp_path, monkeypatch):
    whole, options = finished
    folder, evaluate = tmp_path / "run", Evaluator.__call__

    def killed(*arguments, **keys):
        evaluate(*arguments, **keys)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluator, "__call__", killed)
        parts.run(tiny(), folder, *options, "train.steps=3")
    parts.run(tiny(), folder, *options, "train.steps=3")
    with pytest.raises(UserError, match=r"the weights of teacher\.name"):
        parts.run(tiny(), folder, *options, f"teacher.name={tiny()}")
    parts.run(tiny(), folder, *options, f"teacher.name={shutil.copytree(teacher, tmp_path / 'moved')}")
    parts.assert_same_run(folder, whole)
    assert parts.results(folder) == parts.results(whole)


@pytest.mark.parametrize("width", [272, *slow(320)])
def test_a_reward_a_kl_penalty_lora_and_another_padding_all_at_once(tiny, tmp_path, width):
    mixed = "method.reward_weight=1", "method.support_size=288", "kl.beta=0.1", "adapter=lora"
    last = parts.metrics(parts.run(tiny(), tmp_path, *distil(tiny(vocab_size=width)), *mixed))[-1]
    assert last["updates"] == 2 and last["kl"] > 0 and last["teacher_kl"] > 0


@dataclass(frozen=True)
class Follower:
    average: str = "token"
    support_size: int = 0

    def advantages(self, rewards):
        return rewards * 0

    def loss(self, scores, batch):
        return (scores.logp - batch.teacher_logp).square()


@pytest.mark.slow
def test_a_users_method_gets_the_teacher_too(tiny, teacher, tmp_path):
    config = parts.configure(tiny(), tmp_path, f"teacher.name={teacher}")
    assert parts.metrics(train(config, method=Follower()).folder)[0]["updates"] == 2


def test_a_teacher_that_does_not_fit_is_refused_before_any_weights_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "read_weights", pytest.fail)
    (tmp_path / "empty").mkdir()
    for name, message in {
        tiny("qwen2"): r"another vocabulary .*270 tokens against 270; '<\|begin_of_text\|>' has no id against 256",
        tiny(vocab_size=264): "scores only 264 of the 270",
        tiny(max_position_embeddings=64): "has 64 positions",
        tmp_path / "empty": "holds no config.json",
    }.items():
        with pytest.raises(UserError, match=rf"^teacher\.name=.*{message}"):
            parts.run(tiny(), tmp_path / "run", *distil(name))
    assert not (tmp_path / "run").exists()


def test_the_config_is_checked(tiny, caplog):
    with pytest.raises(UserError, match=r"set teacher\.name"):
        compose_jobs(["method=distill"])
    with pytest.raises(UserError, match=r"rollout\.group_size=1"):
        compose_jobs([*distil("a/b"), "method.reward_weight=1", "rollout.group_size=1"])
    with pytest.raises(UserError, match=r"teacher\.name: there is no folder"):
        check_files(*compose_jobs([*distil("./absent")]))
    assert input_paths(*compose_jobs([*distil(tiny())])) == {"teacher.name": tiny()}  # which a launch ships
    assert not input_paths(*compose_jobs([*distil("a/b")])) and not caplog.messages
    compose_jobs(["-m", "method=distill,grpo", "teacher.name=a/b"])
    assert caplog.messages[0].startswith("teacher.name has no effect in 1 of 2 jobs")


@pytest.mark.slow
def test_diagnose_replays_under_a_teacher(tiny, teacher, tmp_path):
    folder = parts.run(tiny(), tmp_path, *distil(teacher), "command=diagnose", "method.support_size=3")
    assert parts.results(folder)["finished"] and parts.results(folder)["updates"] == 2


@pytest.mark.slow
def test_preflight_counts_the_teacher_and_needs_no_reward_signal(tiny, teacher, tmp_path, monkeypatch):
    sizes, score = [], Teacher.score
    monkeypatch.setattr(Teacher, "score", lambda *a, **k: sizes.append(len(set(a[1]))) or score(*a, **k))
    constant = "reward.functions=[tests.parts.constant]", "rollout.group_size=1", "rollout.max_new_tokens=8"
    parts.run(tiny(), tmp_path, *distil(teacher), "command=preflight", *constant, *parts.SMALL_EVAL)
    checks = {row["name"]: row["status"] for row in json.loads((tmp_path / "preflight.json").read_text())["checks"]}
    assert (checks["teacher"], checks["reward signal"], checks["peak memory"]) == ("pass", "skip", "pass")
    assert sizes == [4, 4, 5]  # in the timed step, in the step at peak memory, and in the timed evaluation
