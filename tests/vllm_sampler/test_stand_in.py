"""The vLLM sampler around a stand-in for the engine, so that none of this needs vLLM."""

import copy
import logging
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import yaml

from evaluation.files.runs import Run
from evaluation.stats.arms import group_seeds
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, configure, learner_and_sampler, metrics, results, run
from tests.vllm_sampler.support import (
    VLLM,
    assert_matches_transformers,
    assert_same_tokens,
    builtin,
    move,
    requests,
    sample,
    started,
    wide,
)
from trainer.collect.groups import Reader
from trainer.config import HardwareConfig
from trainer.errors import StepFailed
from trainer.learn.update import Learner
from trainer.preflight.cost import worst_step
from trainer.runs.beginning import plan_runtime
from trainer.sampler import FastSampler, Sampling, vllm
from trainer.sampler.build import choose_sampler
from trainer.sampler.vllm import limits
from trainer.sampler.vllm.engine import engine_arguments
from trainer.sampler.vllm.weights import replace_weights
from trainer.system.hardware import Hardware

SHORT = (*VLLM, "prompt.max_tokens=80", "rollout.prompts=2", "rollout.group_size=2", "rollout.max_new_tokens=4")
GPU = torch.device("cuda")
REAL_CHECK = limits._in_installation


class StandIn:
    """`Engine` on a copy of the transformers model. It says that it is on a GPU, and must be awake to work."""

    device, events = GPU, []

    def __init__(self, policy, *_):
        self.model, self.rows, self.asleep = copy.deepcopy(policy.base).requires_grad_(False), {}, False
        self.model.load_weights = lambda weights: [self.model.get_parameter(n).copy_(w) for n, w in weights]
        self.model.lm_head.quant_method = SimpleNamespace(apply=lambda layer, x: layer(x))
        self.events.append("start")

    def sleep(self):
        assert not self.asleep and not self.rows
        self.asleep = True
        self.events.append("sleep")
        return 50

    def wake(self):
        assert self.asleep
        self.asleep = False
        self.events.append("wake")

    def load(self, weights, factors):
        assert not self.asleep and not self.rows
        self.events.append("load")
        return replace_weights(self.model, weights)

    def add(self, name, request, draws, seat):
        self.draws, self.rows[name] = draws, (request, seat, [])

    def step(self):
        assert not self.asleep
        rows, outputs = self.rows.values(), []
        logits = torch.stack([self.model(torch.tensor([[*r.prompt, *ids]])).logits[0, -1] for r, _, ids in rows])
        seats, counts = np.array([(seat, len(ids)) for _, seat, ids in rows]).T
        tokens = self.draws.choose(logits, seats, counts).argmax(1).tolist()
        for (name, (request, _, ids)), token in zip(list(self.rows.items()), tokens, strict=True):
            ids.append(token)
            if finished := token in self.draws.sampling.stop_ids or len(ids) == request.max_new_tokens:
                del self.rows[name]
            outputs.append((name, ids, finished))
        return outputs

    def abort(self, names):
        for name in names:
            del self.rows[name]

    def settle(self):
        pass

    def close(self):
        self.events.append("close")


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("trainer.runs.run.write_report", lambda _: None)


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(vllm, "Engine", StandIn)
    monkeypatch.setattr(StandIn, "events", [])
    monkeypatch.setattr(limits, "_in_installation", lambda _: None)


def uninstall(monkeypatch):
    monkeypatch.setattr(limits, "_in_installation", REAL_CHECK)
    monkeypatch.setitem(sys.modules, "vllm", None)


def record(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("asked", "on_gpu", "kept", "obstacle", "chosen"),
    [
        ("auto", True, None, None, "vllm"),
        ("auto", True, None, "no kernel", "builtin"),
        ("auto", False, None, None, "builtin"),
        ("auto", True, "builtin", None, "builtin"),
        ("auto", False, "vllm", None, "vllm"),
        ("builtin", True, None, None, "builtin"),
        ("vllm", False, None, None, "vllm"),
    ],
)
def test_choice(caplog, asked, on_gpu, kept, obstacle, chosen):
    caplog.set_level(logging.INFO, "trainer")
    config = configure("a/model", "unused", f"rollout.sampler={asked}")
    assert choose_sampler(config, on_gpu, kept, lambda: obstacle) == chosen
    assert ("no kernel" in caplog.text) == bool(obstacle)


@pytest.mark.parametrize(
    ("kind", "overrides", "said"),
    [
        ("qwen2", [], "vLLM is not installed; pip install"),
        ("gpt2", ["adapter=qlora", "command=evaluate", *SMALL_EVAL], "adapter=qlora .* gpt2"),
        ("qwen2", ["adapter=lora", "adapter.rank=513"], "adapter.rank=513"),
        ("gpt2", ["adapter=lora"], "adapter=lora .* gpt2"),
        ("qwen3_5", [], "hardware.precision=fp32 .* use bf16"),
        ("qwen3_5_moe_text", [], "hardware.precision=fp32 .* use bf16"),
        ("narrow", [], "heads of size 8"),
    ],
)
def test_what_vllm_cannot_serve_is_refused_before_any_weights_load(tiny, monkeypatch, kind, overrides, said):
    uninstall(monkeypatch)
    model = tiny() if kind == "narrow" else wide(tiny, kind)
    with pytest.raises(UserError, match=f"rollout.sampler=vllm .*{said}.* rollout.sampler=builtin"):
        plan_runtime(configure(model, "unused", *VLLM, *overrides))


def test_what_only_a_gpu_refuses(monkeypatch):
    model, config = SimpleNamespace(model_type="llama", head_dim=64), configure("a/model", "unused", "adapter=lora")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    assert "LoRA kernels" in limits.find_obstacle(config, model, Hardware(GPU, "fp32"))
    assert "this GPU has 7.0" in limits.find_obstacle(config, model, Hardware(GPU, "fp16"))
    assert "type olmo" in limits.find_obstacle(config, SimpleNamespace(model_type="olmo"), Hardware(GPU))


@pytest.mark.parametrize(("version", "said"), [("0.31.0", "0.31.0 is installed"), ("0.32.0", "hardware.device=cpu")])
def test_the_wrong_vllm_is_refused(monkeypatch, version, said):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version, __spec__=True))
    platforms = SimpleNamespace(current_platform=SimpleNamespace(device_type="cuda"))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    assert said in limits._in_installation(torch.device("cpu"))


def test_a_gpu_engine_follows_the_hardware_keys_and_leaves_room_for_the_optimiser(tiny, installed, monkeypatch):
    with started(wide(tiny), "hardware.cache_gb=null", "hardware.sample_rows=7") as (runtime, learner, _):
        policy, config = learner.policy, runtime.config.hardware
    policy.hardware = Hardware(GPU, "bf16")
    arguments = engine_arguments(policy, config, 2, 100, 5)
    expected = {"dtype": "bfloat16", "max_num_seqs": 7, "enable_sleep_mode": True, "enforce_eager": False}
    assert expected.items() <= arguments.items()
    assert engine_arguments(policy, replace(config, cuda_graphs=False), 2, 100, 5)["enforce_eager"]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3 * 2**30, None))
    training = limits.cache_bytes(config, policy)
    frozen = limits.cache_bytes(config, policy.requires_grad_(False))
    assert frozen - training == pytest.approx(0.8 * 8 * sum(p.numel() for p in policy.parameters()), abs=1)
    assert limits.cache_bytes(replace(config, cache_gb=0.5), policy) == 2**29
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, None))
    with pytest.raises(UserError, match="before any cache"):
        limits.cache_bytes(config, policy)


def test_a_gpu_engine_keeps_the_experts_in_their_layout_and_without_an_adapter(tiny):
    learner, _ = learner_and_sampler(tiny("qwen3_moe"), "adapter=lora")
    learner.policy.hardware = Hardware(GPU, "bf16")
    arguments = engine_arguments(learner.policy, HardwareConfig(), 1, 100, 5)
    assert arguments["moe_backend"] == "triton"
    assert arguments["lora_target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]


def test_the_engine_is_long_enough_for_every_stage_and_the_evaluation():
    config = configure("a/model", "unused", "prompt.max_tokens=10", "eval=arithmetic", "eval.max_new_tokens=30")
    assert (limits.longest_sequence(config, None), limits.longest_sequence(config, 25)) == (40, 25)
    config.curriculum.stages = [limits.StageConfig(max_prompt_tokens=50), limits.StageConfig(max_new_tokens=70)]
    assert limits.longest_sequence(config, None) == 80


def test_draws_stops_and_entropy_are_the_builtin_samplers(tiny, installed):
    with started(wide(tiny), "hardware.sample_rows=4") as (runtime, learner, sampler):
        sampling = Reader(runtime.model.info, [*"aeiou0123456789"]).sampling(temperature=1.5, top_p=0.9, support_size=3)
        sampler.refresh()
        next(sampler.generate(requests((2,)), sampling))  # a reader that stops early leaves nothing behind
        completions = sample(sampler, wanted := requests((1, 9), 4), sampling)
        assert {completion.truncated for completion in completions} == {True, False}
        assert_same_tokens(completions, sample(builtin(runtime, learner), wanted, sampling))
        assert_matches_transformers(learner.policy, completions, sampling)
        assert not list(sampler.generate(wanted, Sampling(270, interrupted=lambda: True)))


def test_the_engine_sleeps_through_every_update(tiny, tmp_path, installed, monkeypatch):
    update = Learner.update
    monkeypatch.setattr(Learner, "update", lambda *a: StandIn.events.append("update") or update(*a))
    run(wide(tiny), tmp_path, *SHORT, "train.minibatches=1")
    assert StandIn.events == ["start", "sleep", *["wake", "load", "sleep", "update"] * 2, "close"]
    assert (record(tmp_path)["run"]["sampler"], record(tmp_path)["run"]["kernels"]["decode"]) == ("vllm", "vllm")


def test_preflight_does_not_count_the_memory_of_a_sleeping_engine(tiny, installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", Mock(side_effect=[70, 130]))  # sampling, then the update
    phase = SimpleNamespace(tasks=[SimpleNamespace(prompt=(1, 2))], prompts=1, group_size=2, max_new_tokens=2)
    with started(wide(tiny)) as (_, learner, sampler):
        collector = SimpleNamespace(groups=SimpleNamespace(sampler=sampler), sampling=Sampling(270))
        assert worst_step(learner, collector, phase, sample_rows=2) == 130 - 50


def test_sft_starts_no_engine(tiny, tmp_path, installed):
    run(wide(tiny), tmp_path, *VLLM, "command=sft", "sft.batch_size=2", "train.steps=1")
    assert not StandIn.events and record(tmp_path)["run"]["sampler"] == "builtin"


def test_a_layer_left_behind_stops_the_run_with_a_checkpoint(tiny, tmp_path, installed, monkeypatch):
    load = StandIn.load

    def forgetful(engine, weights, factors):
        late = "load" in engine.events
        return load(engine, ((n, w) for n, w in weights if not (late and "1.mlp.up_proj" in n)), factors)

    monkeypatch.setattr(StandIn, "load", forgetful)
    with pytest.raises(StepFailed, match="layers.1.mlp.up_proj.weight was not loaded whole"):
        run(wide(tiny), tmp_path, *SHORT)
    assert len(metrics(tmp_path)) == 1 and (tmp_path / "checkpoints" / "step-1").is_dir()
    assert StandIn.events[-2:] == ["sleep", "close"]


def test_a_stale_head_a_wrong_result_and_weights_that_are_not_finite_are_told_apart(tiny, installed):
    with started(wide(tiny)) as (_, learner, sampler):
        model = sampler.engine.model
        with model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * 1.05):
            pytest.raises(StepFailed, sampler.refresh).match("log-probabilities are .* off")
        sampler.refresh()
        head = model.lm_head.weight.clone()
        model.lm_head.forward = lambda x: x @ head.T
        move(learner, 1e-7)
        pytest.raises(StepFailed, sampler.refresh).match("lm_head computes with a copy")
        learner.stepper.parameters[3].data.fill_(torch.nan)
        pytest.raises(UserError, sampler.refresh).match("non-finite")


def test_one_token_at_other_experts_does_not_stop_a_mixture_but_a_fault_in_all_does(tiny, installed):
    with started(wide(tiny, "qwen3_moe"), "prompt.max_tokens=30") as (_, _, sampler):
        norm = sampler.engine.model.model.norm
        with norm.register_forward_hook(lambda _, __, hidden: hidden * (2 if hidden.shape[1] == 12 else 1)):
            sampler.refresh()
        assert sampler.gap < 1e-4
        with norm.register_forward_hook(lambda _, __, hidden: hidden * 1.05):
            pytest.raises(StepFailed, sampler.refresh).match("log-probabilities are .* off")


def test_a_resumed_run_keeps_vllm(tiny, tmp_path, installed, monkeypatch):
    model = wide(tiny)
    run(model, tmp_path, *SHORT, "train.steps=1")
    run(model, tmp_path, *SHORT, "rollout.sampler=auto")
    assert StandIn.events.count("start") == 2 and record(tmp_path)["run"]["sampler"] == "vllm"
    with pytest.raises(UserError, match=r"rollout.sampler \(vllm, now builtin"):
        run(model, tmp_path, *SHORT, "rollout.sampler=builtin", "train.steps=3")
    uninstall(monkeypatch)
    run(model, tmp_path, *SHORT)  # finished, so nothing is missed
    with pytest.raises(UserError, match="began with rollout.sampler=vllm.* not installed"):
        run(model, tmp_path, *SHORT, "rollout.sampler=auto", "train.steps=3")
    assert results(tmp_path)["step"] == 2


@pytest.fixture
def auto_takes_vllm(monkeypatch):
    monkeypatch.setattr(
        "trainer.sampler.build.choose_sampler", lambda config, _, *rest: choose_sampler(config, True, *rest)
    )


def test_only_a_new_run_under_auto_goes_on_without_vllm(
    tiny, tmp_path, installed, auto_takes_vllm, monkeypatch, caplog
):
    model, begun, new = wide(tiny), tmp_path / "begun", tmp_path / "new"
    run(model, begun, *SHORT, "rollout.sampler=auto", "train.steps=1")
    with monkeypatch.context() as broken:
        broken.setattr(StandIn, "sleep", Mock(side_effect=UserError("no nvcc")))
        for folder, asked in ((begun, "auto"), (tmp_path / "asked", "vllm")):
            with pytest.raises(UserError, match="no nvcc"):
                run(model, folder, *SHORT, f"rollout.sampler={asked}")
        run(model, new, *SHORT, "rollout.sampler=auto", "train.steps=1")
    assert "goes on with the built-in sampler and not vLLM: no nvcc" in caplog.text
    assert StandIn.events.count("start") == StandIn.events.count("close") == 4
    ran = record(new)["run"]
    assert (ran["sampler"], ran["kernels"]["decode"]) == ("builtin", "shared_prompt") and "vllm" not in ran["versions"]

    run(model, new, *SHORT, "rollout.sampler=auto")  # vLLM works again, but the run keeps its sampler.
    assert StandIn.events.count("start") == 4 and results(new)["step"] == 2
    assert (record(new)["run"]["sampler"], record(begun)["run"]["sampler"]) == ("builtin", "vllm")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["evaluate", "diagnose", "preflight"])
def test_every_command_records_the_sampler_that_ran(tiny, tmp_path, installed, auto_takes_vllm, monkeypatch, command):
    monkeypatch.setattr(vllm, "Engine", Mock(side_effect=UserError("no nvcc")))
    with suppress(UserError) if command == "preflight" else nullcontext():  # A random model may fail its checks.
        run(wide(tiny), tmp_path, *SHORT, *SMALL_EVAL, "rollout.sampler=auto", f"command={command}")
    stored = tmp_path / ("preflight.json" if command == "preflight" else "config.yaml")
    assert vllm.Engine.called and yaml.safe_load(stored.read_text())["run"]["sampler"] == "builtin"


@pytest.mark.parametrize(
    ("fault", "calls"),
    [
        (None, ["sleep", "wake_up", "engine_core.shutdown"]),
        ("wake_up", ["sleep", "wake_up"]),
        ("sleep", ["sleep", "model_executor.driver_worker.wake_up", "engine_core.shutdown"]),
    ],
)
def test_an_engine_is_never_shut_down_asleep(monkeypatch, fault, calls):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    engine, llm = vllm.Engine.__new__(vllm.Engine), Mock()
    vars(engine).update(llm=llm, core=None, runner=None, model=None, device=GPU, shares_group=False, asleep=False)
    llm.wake_up.side_effect = RuntimeError("out of memory") if fault == "wake_up" else None
    llm.sleep.side_effect = AssertionError("Memory usage increased") if fault == "sleep" else None
    with pytest.raises(UserError, match="a GPU of its own") if fault == "sleep" else nullcontext():
        engine.sleep()
    engine.close()
    assert [name for name, *_ in llm.mock_calls] == calls


def test_a_folder_of_the_first_release_is_a_builtin_run(tiny, tmp_path, installed, auto_takes_vllm):
    model = wide(tiny)
    new = record(run(model, tmp_path, *SHORT, "rollout.sampler=builtin", "train.steps=1"))
    old = copy.deepcopy(new)
    del old["rollout"]["sampler"], old["run"]["sampler"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(old))
    with pytest.raises(UserError, match=r"rollout.sampler \(builtin, now vllm"):
        run(model, tmp_path, *SHORT)
    run(model, tmp_path, *SHORT, "rollout.sampler=auto")
    assert not StandIn.events and results(tmp_path)["step"] == 2

    runs = [Run(tmp_path, config | {"seed": seed}, {"finished": True}) for seed, config in enumerate((old, new))]
    assert len(group_seeds(runs)) == 1


def test_a_sampler_without_entropy_logs_null(tiny, tmp_path, monkeypatch):
    generate = FastSampler.generate

    def without(*arguments):
        return ((index, replace(done, sampler_entropy=None)) for index, done in generate(*arguments))

    monkeypatch.setattr(FastSampler, "generate", without)
    assert [row["entropy"] for row in metrics(run(tiny(), tmp_path, "train.steps=1"))] == [None]
