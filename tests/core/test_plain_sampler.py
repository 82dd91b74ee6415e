"""Continuous batching on the plain path, against transformers on one sequence at a time without a cache."""

import copy
import random
from dataclasses import replace

import pytest
import torch

from tests.core.test_sampler import ids_of, requests, sample
from tests.oracle import drawn_logp, plain_logp
from tests.parts import learner_and_sampler
from trainer.config import HardwareConfig
from trainer.kernels.torch.draw import draw
from trainer.sampler import PlainSampler, Request, Sampling, row_cache
from trainer.sampler.continuous import ContinuousDecoder
from trainer.sampler.protocol import Meter
from trainer.types import Completion

CONTINUOUS = ["llama", "gpt2", "bloom", "mistral", "gemma2", "gemma3_text", "gemma3n", "gpt_oss", "llama4_text"]
CONTINUOUS += ["mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_moe_text", "lfm2", "falcon_h1", "mamba"]
FIXED = ["minimax", "rwkv"]  # Each has a cache of its own kind.


def load(folder, *overrides):
    learner, sampler = learner_and_sampler(folder, "model.fast=false", "hardware.sample_rows=3", *overrides)
    return learner.policy.base, sampler


def uneven(longest):
    """Rows end and join at different times, some with more ids than any seated row has, and some with one token."""
    draws = random.Random(0)
    shapes = [
        (30, 0, longest),
        (30, 0, 1),
        (30, 0, 9),
        (1, 0, longest // 4),
        (5, 90, 12),
        (5, 2, longest // 2),
        (2, 0, 5),
    ]
    prompts = {length: tuple(draws.choices(range(256), k=length)) for length, _, _ in shapes}
    return [
        Request(prompts[length], draws.getrandbits(63), start + more, tuple(draws.choices(range(256), k=start)))
        for length, start, more in shapes
    ]


def whole(request, completion):
    return Completion(request.prompt + request.start, completion.ids)


@torch.no_grad()
def assert_drawn_as_alone(model, wanted, completions):
    for request, completion in zip(wanted, completions, strict=True):
        logp, counts = plain_logp(model, whole(request, completion)), torch.arange(len(request.start), request.end)
        alone = draw(logp, torch.full_like(counts, request.seed), counts, Sampling(270))
        assert completion.ids == alone.token.tolist()
        torch.testing.assert_close(completion.sampler_logp, alone.logp, atol=5e-4, rtol=0)
        torch.testing.assert_close(completion.token_entropies, alone.entropy, atol=5e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONTINUOUS + FIXED)
def test_long_completions_are_those_of_each_row_alone(tiny, kind, caplog):
    (model, sampler), wanted = load(tiny(kind)), uneven(240)
    completions = sample(sampler, wanted, stop_ids=())
    assert ("fixed batches" in caplog.text) == (kind in FIXED)
    assert_drawn_as_alone(model, wanted, completions)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_short_completions_are_too_and_no_seat_is_idle(tiny, kind, monkeypatch):
    monkeypatch.setattr(row_cache, "SPARE_COLUMNS", 3)
    (model, sampler), wanted, meter = load(tiny(kind), "adapter=lora"), uneven(24), Meter()
    assert_drawn_as_alone(model, wanted, sample(sampler, wanted, stop_ids=(), meter=meter))
    # In order, the three seats draw 24, then 1 + 6 + 12 + 5, and then 9 + 12 tokens.
    assert meter == Meter(steps=24, tokens=69, slots=3)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("kind", ["gemma3_text", "gemma3n", "qwen3_5", "qwen3_moe"])
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(tiny, kind, adapter, caplog):
    (model, sampler), wanted = load(tiny(kind), "hardware.precision=bf16", f"adapter={adapter}"), uneven(240)
    state = copy.deepcopy(model.state_dict())
    completions = sample(sampler, wanted, stop_ids=())
    assert "fixed batches" not in caplog.text
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    wholes, wide = list(map(whole, wanted, completions)), copy.deepcopy(model).float()
    with torch.no_grad():
        true = torch.cat([drawn_logp(wide, one) for one in wholes])
        with sampler.hardware.autocast():
            theirs = torch.cat([drawn_logp(model, one) for one in wholes])
    ours = torch.cat([completion.sampler_logp for completion in completions])
    assert 0 < (ours - true).abs().mean() < 1.5 * (theirs - true).abs().mean()


def test_each_prompt_is_prefilled_once_and_less_memory_changes_nothing(tiny, monkeypatch):
    _, sampler = load(tiny("qwen3_moe", output_router_logits=True), "hardware.sample_rows=6")
    wanted, prefill, step, seen = requests(size=3, limit=6), ContinuousDecoder._prefill, ContinuousDecoder._step, []
    expected = ids_of(sample(sampler, wanted))
    monkeypatch.setattr(ContinuousDecoder, "_prefill", lambda self, new: seen.extend(new) or prefill(self, new))
    assert ids_of(sample(sampler, wanted)) == expected
    assert sorted(seen[1:]) == sorted({request.prompt for request in wanted})  # The first only shows the cache's form.

    def cramped(self, rows, cache):
        if len(rows) > 3 and len(rows[0].ids) > 2:
            raise torch.OutOfMemoryError
        return step(self, rows, cache)

    monkeypatch.setattr(ContinuousDecoder, "_step", cramped)
    assert ids_of(sample(sampler, wanted)) == expected and sampler.budget.limit == 3


def test_the_trial_finds_a_model_that_reads_the_padding_of_a_prefill(tiny):
    def unmask(_, args, kwargs):
        if args[0].shape[1] > 1 and "attention_mask" in kwargs:
            return args, kwargs | {"attention_mask": torch.ones_like(kwargs["attention_mask"])}

    policy = learner_and_sampler(tiny(), "model.fast=false")[0].policy
    policy.base.register_forward_pre_hook(unmask, with_kwargs=True)
    sampler = PlainSampler(policy, HardwareConfig())
    assert sampler.describe() == "transformers_generate" and "changed its outputs" in sampler.fault


def test_turns_that_overtake_the_queue_do_not_fill_memory_with_prefilled_prompts(tiny, monkeypatch):
    (_, sampler), held, passes, turns = load(tiny()), [], ContinuousDecoder._passes, []
    wanted = [Request((n, n), n, 1 + n % 3) for n in range(12)]
    monkeypatch.setattr(
        ContinuousDecoder, "_passes", lambda *args, most: held.append(len(args[2])) or passes(*args, most)
    )
    for index, completion in sampler.generate(wanted, Sampling(270, more=lambda _: [turns.pop()] if turns else [])):
        if len(start := (*wanted[index].start, *completion.ids)) < 5:
            wanted[index] = replace(wanted[index], start=start, max_new_tokens=len(start) + 1)
            turns.append((index, wanted[index]))
    assert len(held) > 12 and max(held) <= 2


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("minimax", marks=pytest.mark.slow)])
def test_a_completion_that_pauses_goes_on_as_if_it_had_not(tiny, kind):
    (_, sampler), wanted, meter = load(tiny(kind)), requests(size=1, limit=9), Meter()
    assert not sample(sampler, [])
    unbroken = ids_of(sample(sampler, wanted, stop_ids=()))
    first = sample(sampler, [replace(one, pause_at=4) for one in wanted], stop_ids=(), meter=meter)
    assert [one.ids for one in first] == [ids[:4] for ids in unbroken] and meter.tokens == 4 * len(wanted)
    # The first row's stop string begins before the pause and ends after it.
    later = [replace(one, start=tuple(ids[:4]), begun=4) for one, ids in zip(wanted, unbroken, strict=True)]
    rest = sample(sampler, later, stop_ids=(), ends=lambda ids: ids[-3:] == unbroken[0][3:6])
    assert [one.ids for one in rest] == [unbroken[0][4:6], *(ids[4:] for ids in unbroken[1:])]


def test_a_later_turn_joins_while_the_others_decode(tiny):
    (model, sampler), turns, order = load(tiny("lfm2")), [], []
    wanted = [Request((1, 2, 3), 0, 12), Request((4, 5), 1, 2)]
    sampling = Sampling(270, more=lambda idle: [turns.pop()] if turns else [])
    for index, completion in sampler.generate(wanted, sampling):
        order.append(index)
        assert_drawn_as_alone(model, [wanted[index]], [completion])
        if len(order) == 1:
            wanted[1] = replace(wanted[1], start=(*completion.ids, 7, 8, 9), max_new_tokens=9)
            turns.append((1, wanted[1]))
    assert order == [1, 1, 0] and sampling.meter.steps == 12
    stopped = Sampling(270, interrupted=lambda: stopped.meter.steps == 5)
    assert [index for index, _ in sampler.generate(wanted, stopped)] == [1]


@pytest.mark.slow
def test_rows_that_would_change_each_others_rotations_take_fixed_batches(tiny, caplog):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 64}
    _, sampler = load(tiny(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 64.0, **factors}))
    sample(sampler, requests(size=1, limit=34))
    assert "fixed batches" not in caplog.text and "up to 64 tokens" in sampler.describe()
    sample(sampler, requests(size=1, limit=35))
    assert "beyond 64 tokens" in caplog.text
