"""Choosing and checking a back end, and the triton one under the sampler, the update and the whole loop."""

import functools
import importlib
import re
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import yaml
from transformers import Qwen2Config

from rewards.errors import UserError
from tests.core import graphs
from tests.core.test_policy import assert_matches_transformers
from tests.core.test_sampler import ids_of, requests, sample
from tests.oracle import drawn_logp
from tests.parts import (
    assert_same_run,
    configure,
    gradients,
    learner_and_sampler,
    metrics,
    random_completions,
    results,
    run,
    weights,
)
from trainer.config import HardwareConfig
from trainer.kernels import choice
from trainer.kernels.choice import backend_name, choose_kernels
from trainer.kernels.torch import attention
from trainer.kernels.triton import probe
from trainer.kernels.triton.cache import PagedCache
from trainer.kernels.verify import Trial
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampling
from trainer.sampler.step import Stepper
from trainer.system.hardware import Hardware

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="these run Triton's interpreter; tests/gpu runs the GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, about lanes that a mask hides
]
TRITON, slow = "hardware.kernels=triton", pytest.mark.slow
CPU, SHAPE = (
    torch.device("cpu"),
    Qwen2Config(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2),
)


@pytest.fixture
def unchecked(monkeypatch):
    """The check at the start is slow in the interpreter, and would hide a faulty kernel by replacing it."""
    monkeypatch.setattr(choice, "failing_kernels", lambda *_: {})


def test_nothing_outside_the_folder_asks_for_a_back_end():
    root, asking = Path(choice.__file__).parents[1], r"(decoder|hardware)\.(native|triton)\b|kernels\.(cpu|triton)\b"
    allowed = "checks.py", "unread.py", "config", "kernels"  # The keys have rules of their own.
    files = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in allowed]
    assert files and not [path for path in files if re.search(asking, path.read_text())]


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ([], "cpu"),
        (["hardware.native=false"], "torch"),
        (["hardware.precision=fp16"], "torch"),
        (["model.fast=false"], "torch"),
        (["hardware.kernels=triton", "hardware.native=false"], "triton"),
    ],
)
def test_the_choice_on_a_cpu(tiny, unchecked, caplog, overrides, chosen):
    config = configure(tiny(), "unused", "hardware.kernels=auto", *overrides)
    caplog.clear()  # of the warning that hardware.kernels leaves hardware.native unread
    assert plan_runtime(config).describe()["kernels"]["backend"] == chosen and not caplog.records


@pytest.mark.parametrize(
    ("generation", "compile", "installed", "chosen", "warns"),
    [
        (9, False, True, "triton", False),
        (8, False, False, "torch", True),
        (7, False, True, "torch", False),
        (9, True, True, "torch", False),
    ],
)
def test_the_choice_on_a_gpu(monkeypatch, caplog, generation, compile, installed, chosen, warns):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    monkeypatch.setattr(choice, "_verified", lambda hardware, _: hardware)
    monkeypatch.setattr(probe, "launch_a_kernel", lambda _: None)
    monkeypatch.delenv("TRITON_INTERPRET")
    if not installed:
        monkeypatch.setitem(sys.modules, "triton", None)
    hardware = Hardware(torch.device("cuda"), "fp16", compile=compile)
    assert backend_name(choose_kernels(HardwareConfig(native=False), hardware, SHAPE)) == chosen
    assert ("pip install triton" in caplog.text) == warns
    if chosen == "torch":
        with pytest.raises(UserError, match="hardware.kernels=triton cannot run"):
            choose_kernels(HardwareConfig(kernels="triton"), hardware, SHAPE)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([TRITON], "needs a GPU, or TRITON_INTERPRET=1"),
        (["hardware.kernels=cpu", "hardware.precision=fp16"], "in fp32 or bf16"),
        (["hardware.kernels=cpu", "hardware.compile=true"], "hardware.compile=true"),
        (["hardware.kernels=cpu", "hardware.native=false"], "leave one of them out"),
        (["hardware.kernels=cuda"], "choose from auto, torch, cpu, triton"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused_before_weights_load(tiny, monkeypatch, overrides, said):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UserError, match=said):
        plan_runtime(configure(tiny(), "unused", *overrides))


@pytest.mark.parametrize(("interpreted", "said"), [("0", "Failed to find C compiler"), ("1", "unset TRITON_INTERPRET")])
def test_a_triton_that_is_there_but_cannot_serve_the_gpu(monkeypatch, caplog, interpreted, said):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(probe, "launch_a_kernel", Mock(side_effect=RuntimeError("Failed to find C compiler")))
    monkeypatch.setenv("TRITON_INTERPRET", interpreted)
    hardware = Hardware(torch.device("cuda"), "bf16")
    assert backend_name(choose_kernels(HardwareConfig(), hardware, SHAPE)) == "torch" and said in caplog.text
    with pytest.raises(UserError, match=said):
        choose_kernels(HardwareConfig(kernels="triton"), hardware, SHAPE)


def test_a_kernel_that_breaks_the_device_is_named(monkeypatch):
    def illegal(*_):
        monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("illegal memory access")))
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr("trainer.kernels.triton.decoder.TritonDecoder.add_norm", illegal)
    with pytest.raises(UserError, match="`add_norm` left the GPU unusable.*hardware.kernels=torch"):
        choose_kernels(HardwareConfig(kernels="triton"), Hardware(CPU), SHAPE)


def test_the_plain_path_keeps_triton_and_says_that_it_has_no_cpp_back_end(tiny, caplog):
    def backend(key):
        return backend_name(plan_runtime(configure(tiny("gpt2"), "unused", key)).model.hardware)

    assert backend(TRITON) == "triton" and "has no effect" not in caplog.text
    assert backend("hardware.kernels=cpu") == "torch" and "hardware.kernels=cpu has no effect" in caplog.text


def spoil(monkeypatch, target, change):
    module, _, name = target.rpartition(".")
    owner = importlib.import_module(module)
    *path, name = name.split(":")
    owner = functools.reduce(getattr, path, owner)
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(original(*args)))


FAULTS = {
    "add_norm": ("norm.AddNorm:backward", lambda results: (results[0] * 1.1, *results[1:])),
    "softmax": ("softmax.TritonSoftmax:gradient", lambda result: result * torch.nan),
    "draw": ("decoder.draw", lambda drawn: drawn._replace(token=drawn.token + 1)),
    "cache_type": ("cache.attend", lambda output: 1 / 0),
    "products": ("products._add_fp32", lambda _: 1 / 0),
}


@pytest.mark.parametrize(
    "faulty", [[*FAULTS, "liger"], *(pytest.param([name], marks=slow) for name in [*FAULTS, "liger"])], ids="+".join
)
def test_a_kernel_that_fails_its_check_is_replaced_and_the_rest_are_kept(tiny, monkeypatch, caplog, faulty):
    for name in set(faulty) & set(FAULTS):
        spoil(monkeypatch, f"trainer.kernels.triton.{FAULTS[name][0]}", FAULTS[name][1])
    if "liger" in faulty:
        faulty = [*faulty[:-1], "rotate_pair", "gate"]
        for module in ("rope", "swiglu"):
            monkeypatch.setitem(sys.modules, f"liger_kernel.ops.{module}", None)
    learner, sampler = learner_and_sampler(tiny("qwen2"), TRITON, "rollout.temperature=0.7")
    assert set(choice.describe_kernels(learner.policy.hardware)["replaced"]) == set(faulty)
    assert all(f"`{name}` failed its check" in caplog.text for name in faulty)
    assert_matches_transformers(learner)
    wanted = requests(size=2, prompts=(9, 3), limit=3)
    assert ids_of(sample(sampler, wanted)) == ids_of(sample(learner_and_sampler(tiny("qwen2"))[1], wanted))


@pytest.mark.parametrize("vocabulary", [288, 151936])
def test_on_a_gpu_the_check_draws_from_the_models_vocabulary_or_a_larger_one(vocabulary):
    decoder = Mock(**{"draw.side_effect": lambda logits, seeds, *_: [seeds]})
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=vocabulary), device=torch.device("meta"))
    Trial(decoder, model).draw()
    logits, _, _, sampling = decoder.draw.call_args.args
    assert 0 < sampling.vocabulary < logits.shape[1] and logits.shape[1] >= vocabulary


def test_a_faulty_cpp_kernel_turns_its_back_end_off(tiny, monkeypatch, caplog):
    spoil(monkeypatch, "trainer.kernels.cpu.decoder._gate", lambda result: result * 1.1)
    assert backend_name(plan_runtime(configure(tiny(), "unused", "hardware.kernels=cpu")).model.hardware) == "torch"
    assert "`gate` failed its check" in caplog.text


def test_a_flash_attention_that_aligns_its_mask_wrongly_is_replaced(monkeypatch, caplog):
    def start_aligned(q, k, v, layout):
        stretches = zip(k.split(layout.key_sizes), v.split(layout.key_sizes), layout.query_sizes, strict=True)
        k, v = map(torch.cat, zip(*((keys[:n], values[:n]) for keys, values, n in stretches), strict=True))
        return attention.KERNELS["sdpa"](q, k, v, replace(layout, key_sizes=layout.query_sizes))

    monkeypatch.setitem(attention.KERNELS, "flash_attention_3", start_aligned)
    hardware = choose_kernels(HardwareConfig(kernels="torch"), Hardware(CPU, "bf16", "flash_attention_3"), SHAPE)
    assert hardware.attention == "sdpa" and "`attend` failed its check" in caplog.text


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen2", []),
        ("qwen3", ["adapter=lora"]),
        pytest.param("llama", ["hardware.gradient_checkpointing=true"], marks=slow),
        pytest.param("qwen2", ["adapter=lora", "hardware.gradient_checkpointing=true"], marks=slow),
        pytest.param("qwen3", ["hardware.strategy=fsdp2"], marks=slow),
    ],
)
def test_the_update_over_several_passes_has_torchs_gradient(tiny, unchecked, kind, overrides):
    found = []
    for kernels in ("triton", "torch"):
        common = *overrides, f"hardware.kernels={kernels}", "train.micro_batch_tokens=25"
        learner, _ = learner_and_sampler(tiny(kind), *common)
        learner.gradient(random_completions(size=2))
        found.append(gradients(learner.policy))
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.06), pytest.param("fp16", 0.01, marks=slow)])
def test_half_precision_stays_close(tiny, unchecked, precision, limit):
    learner, sampler = learner_and_sampler(tiny("qwen2"), TRITON, f"hardware.precision={precision}")
    completions = sample(sampler, requests(size=2, prompts=(9, 3), limit=5))
    with torch.no_grad():
        exact = torch.cat([drawn_logp(learner.policy.base, completion) for completion in completions])
    for logp in ([c.sampler_logp for c in completions], list(learner.log_probabilities(completions).values())):
        assert 0 < (torch.cat(logp) - exact).abs().mean() < limit


def test_rows_that_run_out_of_pages_wait_and_keep_their_tokens(tiny, unchecked, monkeypatch):
    monkeypatch.setattr("trainer.kernels.triton.cache.PAGE", 4)  # the interpreter takes any size
    monkeypatch.setattr("trainer.sampler.seating.HEADROOM", 0)
    monkeypatch.setattr("trainer.sampler.rows.RowBudget.cache_bytes", lambda *_: 0)  # room for one whole row
    restored, restore = [], Stepper.restore
    monkeypatch.setattr(
        Stepper, "restore", lambda self, rows: restored.extend(len(r.ids) for r in rows.values()) or restore(self, rows)
    )
    model, wanted = tiny(num_hidden_layers=1), requests(size=2, prompts=(9, 1), limit=10)
    ours, expected = (
        sample(learner_and_sampler(model, *overrides)[1], wanted, stop_ids=()) for overrides in ([TRITON], [])
    )
    assert restored and min(restored) >= 4 and ids_of(ours) == ids_of(expected)
    torch.testing.assert_close([c.sampler_logp for c in ours], [c.sampler_logp for c in expected], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides", [[], pytest.param(["adapter=lora", "adapter.targets=[q_proj,up_proj]"], marks=slow)]
)
def test_graphs_are_captured_once_and_follow_the_weights_and_the_pages(tiny, unchecked, monkeypatch, overrides):
    graphs.install(monkeypatch)
    pools, opened = [], PagedCache.open
    monkeypatch.setattr(PagedCache, "open", lambda self, *room: opened(self, *room) or pools.append(self.pool))
    model = tiny("qwen2", num_hidden_layers=1)
    learner, sampler = learner_and_sampler(model, TRITON, "hardware.sample_rows=3", *overrides)
    sampler.graphed = sampler.bucketed = sampler.keeps_graphs = True
    sampler.burst = 2
    for prompts in ((9, 2), (4, 30)):
        completions = sample(sampler, requests(size=2, prompts=prompts, limit=3), temperature=1.0, support_size=2)
        sampler.release()
        pools[-1].fill_(torch.nan)  # kept, so that the next pool is elsewhere
        with torch.no_grad():
            for completion in completions:
                exact = drawn_logp(learner.policy.base, completion)
                torch.testing.assert_close(completion.sampler_logp, exact, atol=1e-4, rtol=0)
            for parameter in learner.stepper.parameters:
                parameter.add_(torch.randn_like(parameter) / 10)
        assert graphs.Graph.captured == 1


def test_calls_of_any_size_share_one_stepper_and_stay_within_the_budget(tiny, unchecked, monkeypatch):
    _, sampler = learner_and_sampler(tiny(), TRITON, "hardware.cache_gb=0.01")
    sampler.keeps_graphs, seen = True, []

    def decode(stepper, seating):
        seen.append((stepper, stepper.cache.pool.nbytes, len(seating.arrange())))
        return iter(())

    monkeypatch.setattr(Stepper, "prefill", lambda *_: None)
    monkeypatch.setattr(sampler, "_decode", decode)
    sampler.refresh()
    for count, length in ((1, 256), (33, 250), (5, 3), (200, 100)):
        wanted = [Request((number,) * length, seed, 30) for number in range(count) for seed in range(2)]
        list(sampler.generate(wanted, Sampling(270)))
    steppers, sizes, seated = zip(*seen, strict=True)
    assert len(set(steppers)) == 1 and max(sizes) < 0.01 * 2**30 and seated[:3] == (2, 66, 10)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_cache_goes_back_to_the_driver_before_the_optimiser_takes_memory(tiny, unchecked, monkeypatch, kernels):
    learner, sampler = learner_and_sampler(tiny(), f"hardware.kernels={kernels}")
    blocks, load, emptied = [], Stepper.load, []

    def watched(self, rows):
        blocks.append(weakref.ref(self.cache.pool if self.cache.paged else self.cache.own))
        load(self, rows)

    def empty_cache():
        emptied.append((any(block() is not None for block in blocks), bool(learner.stepper.optimizers[0].state)))

    monkeypatch.setattr(Stepper, "load", watched)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    completions = sample(sampler, requests(size=1, prompts=(3,), limit=2))
    sampler.release()
    assert blocks and emptied == [(False, False)]
    for _ in range(2):
        learner.update([replace(completions[0], advantage=1.0)], 1e-3)
    assert emptied == [(False, False)] * 2  # and once more for the first update's activations


SHORT = ["rollout.prompts=2", "rollout.group_size=2", "rollout.max_new_tokens=6", "train.minibatches=1"]
LONG = [  # with waiting rows, several passes and updates, and evaluations under top-p
    *("rollout.group_size=3", "rollout.max_new_tokens=7", "hardware.sample_rows=7", "train.micro_batch_tokens=30"),
    *("eval.path={problems}", "eval.limit=1", "eval.samples=2", "eval.max_new_tokens=4"),
]


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen2", SHORT),
        pytest.param("qwen2", LONG, marks=slow),
        pytest.param("qwen3", [*LONG, "adapter=lora", "method=score_centering", "kl.beta=0.1"], marks=slow),
    ],
)
def test_two_steps_give_torchs_samples_and_weights(tiny, tmp_path, kind, overrides):
    (problems := tmp_path / "problems.csv").write_text("problem,answer\n1+1?,2\n2+22?,24\n3?,3\n10-6 is?,4\n")
    # With a larger eps, AdamW does not blow the rounding in a gradient of 0 up to a whole step.
    overrides = [
        override.format(problems=problems) for override in [*overrides, "data.path={problems}", "optim.eps=1e-4"]
    ]
    ours, theirs = (run(tiny(kind), tmp_path / k, *overrides, f"hardware.kernels={k}") for k in ("triton", "torch"))
    kernels = yaml.safe_load((ours / "config.yaml").read_text())["run"]["kernels"]
    assert (kernels["backend"], kernels["replaced"]) == ("triton", [])
    assert [row["batch_sha256"] for row in metrics(ours)] == [row["batch_sha256"] for row in metrics(theirs)]
    assert len(metrics(ours)) == 2 and all(row["updates"] for row in metrics(ours)) and results(ours) == results(theirs)
    torch.testing.assert_close(weights(ours), weights(theirs), atol=1e-5, rtol=0)  # a step moves them by 1e-3


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("triton", marks=slow)])
def test_a_resumed_run_is_exact_with_each_back_end(tiny, tmp_path, unchecked, kernels):
    (problems := tmp_path / "problems.csv").write_text("problem,answer\n1+1?,2\n3?,3\n")
    overrides = *SHORT, f"data.path={problems}", f"hardware.kernels={kernels}"
    whole = run(tiny(), tmp_path / "whole", *overrides, "train.steps=3")
    for steps in (1, 3):
        resumed = run(tiny(), tmp_path / "resumed", *overrides, f"train.steps={steps}")
    assert sum(row["updates"] for row in metrics(whole)) > 1
    assert_same_run(whole, resumed)
