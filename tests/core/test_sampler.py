import random

import pytest
import torch
from scipy.stats import chisquare
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper

from rewards.errors import UserError
from tests.oracle import drawn_logp, plain_logp
from tests.parts import PATHS, configure, learner_and_sampler
from trainer.collect.groups import Reader
from trainer.kernels.torch import cache
from trainer.kernels.torch.draw import draw, nucleus_floor
from trainer.kernels.torch.matmul import PRODUCTS
from trainer.model import describe_model
from trainer.sampler import Request, Sampling
from trainer.sampler.rows import Row
from trainer.sampler.step import Shape, Stepper

STOPS = tuple(range(0, 270, 12))  # so that completions end at uneven lengths


def requests(size=4, prompts=(9, 1, 30, 2, 17), limit=20):
    draws = random.Random(0)
    texts = [(1, 2, 3, *draws.choices(range(256), k=length))[:length] for length in prompts]  # all begin alike
    return [Request(prompt, draws.getrandbits(63), limit) for prompt in texts for _ in range(size)]


def sample(sampler, wanted, **settings):
    sampler.refresh()
    done = dict(sampler.generate(wanted, Sampling(**{"vocabulary": 270, "stop_ids": STOPS, **settings})))
    return [done[index] for index in range(len(wanted))]


def ids_of(completions):
    return [completion.ids for completion in completions]


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize(("kind", "kernels"), PATHS)
def test_reported_figures_equal_plain_transformers(tiny, kind, kernels, adapter):
    learner, sampler = learner_and_sampler(
        tiny(kind), f"adapter={adapter}", f"hardware.kernels={kernels}", "hardware.sample_rows=6"
    )
    completions = sample(sampler, requests(size=3), temperature=0.8, top_p=0.9, support_size=4)
    assert len({len(completion.ids) for completion in completions}) > 3
    for completion in completions:
        with torch.no_grad():
            logp = plain_logp(learner.policy.base, completion, 0.8)
        close = {"atol": 1e-4, "rtol": 0}
        torch.testing.assert_close(completion.sampler_logp, logp[range(len(logp)), completion.ids], **close)
        torch.testing.assert_close(completion.support_logp, logp.topk(4).values, **close)
        torch.testing.assert_close(completion.support_logp, logp.gather(1, completion.support_ids), **close)
        assert completion.sampler_entropy == pytest.approx(-(logp.exp() * logp).sum().item(), abs=1e-3)
        assert completion.truncated == (completion.ids[-1] not in STOPS)
        assert not set(completion.ids[:-1]) & set(STOPS)
        assert len(completion.ids) == 20 or not completion.truncated


@pytest.mark.parametrize("own_products", [True, False])
@pytest.mark.parametrize(("kind", "rank"), [("qwen2", 3), ("qwen3", 200)])
def test_half_precision_stays_close_with_either_products(tiny, kind, rank, own_products):
    adapter = "adapter=lora", f"adapter.rank={rank}", "adapter.targets=[q_proj,v_proj,down_proj]"
    learner, sampler = learner_and_sampler(tiny(kind), *adapter, "hardware.precision=bf16", "hardware.kernels=cpu")
    if not own_products:  # as on a CPU with AMX
        sampler.decoder.products = PRODUCTS
    completions = sample(sampler, requests())
    model = learner.policy.base.float()
    with torch.no_grad():
        gaps = [c.sampler_logp - drawn_logp(model, c) for c in completions]
    assert 0 < torch.cat(gaps).abs().mean() < 0.03


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_greedy_tokens_equal_generate(tiny, kind):
    learner, sampler = learner_and_sampler(tiny(kind), "adapter=lora")
    model = learner.policy.base
    model.generation_config = GenerationConfig()
    for completion in sample(sampler, requests(size=1), temperature=0, stop_ids=(), vocabulary=288):
        expected = model.generate(torch.tensor([completion.prompt]), max_new_tokens=20, do_sample=False)
        assert completion.ids == expected[0, len(completion.prompt) :].tolist()


def test_draws_do_not_depend_on_the_batch_or_the_path(tiny):
    wanted = requests(size=5, prompts=(9, 1, 30, 2, 17, 5, 6, 7))
    wanted += [Request(request.prompt, request.seed + 1, 3) for request in wanted[:2]]  # a prompt that returns
    _, sampler = learner_and_sampler(tiny())
    expected = ids_of(sample(sampler, wanted))
    assert ids_of(sample(sampler, wanted[::-1]))[::-1] == expected
    for overrides in (
        "hardware.sample_rows=1",
        "hardware.sample_rows=4",
        "hardware.cache_gb=3e-4",
        "model.fast=false",
        "hardware.kernels=cpu",
    ):
        assert ids_of(sample(learner_and_sampler(tiny(), overrides)[1], wanted)) == expected


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("rows", [3, 11, 64])
def test_the_gpu_schedule_of_bursts_and_buckets_gives_the_same_samples(tiny, rows, monkeypatch):
    wanted = requests(size=9, limit=23)
    _, sampler = learner_and_sampler(tiny("qwen3"), f"hardware.sample_rows={rows}")
    expected = ids_of(sample(sampler, wanted))
    sampler.burst, sampler.bucketed = 8, True
    monkeypatch.setattr(cache, "_attend", cache._attend_by_products)
    assert ids_of(sample(sampler, wanted)) == expected


def test_each_prompt_is_prefilled_once_and_finished_rows_cost_nothing(tiny, monkeypatch):
    prefilled, shapes = [], []
    prefill, step = Stepper.prefill, Stepper.step
    monkeypatch.setattr(Stepper, "prefill", lambda self, new: prefilled.extend(new.values()) or prefill(self, new))
    monkeypatch.setattr(Stepper, "step", lambda self, shape: shapes.append(shape) or step(self, shape))
    _, sampler = learner_and_sampler(tiny(), "hardware.sample_rows=6")
    completions = sample(sampler, requests())
    assert len(prefilled) == 5
    assert sum(shape.rows for shape in shapes) == sum(len(completion.ids) for completion in completions)
    assert all(shape.rows == 6 for shape in shapes[: len(shapes) // 2])


def test_the_decode_step_is_static_and_never_reads_the_device(tiny, monkeypatch):
    monkeypatch.setattr(cache, "_attend", cache._attend_by_products)  # as on a GPU

    class Trace(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) or (
                func is torch.ops.aten.index.Tensor and all(i is None or i.dtype == torch.long for i in args[1])
            ), func
            assert func is not torch.ops.aten.lift_fresh.default  # a tensor made from host data
            leaves = tree_leaves((args, kwargs))
            self.calls.append((func, [x.shape if isinstance(x, torch.Tensor) else x for x in leaves]))
            return func(*args, **(kwargs or {}))

    _, sampler = learner_and_sampler(tiny("qwen3"))
    sampler.refresh()
    sampling = Sampling(270, temperature=0.7, top_p=0.9, top_k=50, support_size=3)
    shape = Shape(rows=4, tokens=8, slots=2)
    stepper = Stepper(sampler.decoder, sampler.weights, sampling, shape, 2, 16)
    traces = []
    for wanted in (requests(2, (9, 3)), requests(1, (4,))):
        stepper.prefill(dict(enumerate(dict.fromkeys(request.prompt for request in wanted))))
        stepper.load([Row(i, request, slot=i // 2, lane=i % 2) for i, request in enumerate(wanted)])
        for _ in range(2):
            with Trace() as trace:
                stepper.step(shape)
            traces.append(trace.calls)
    assert len(traces[0]) > 100 and all(calls == traces[0] for calls in traces)


def test_the_gpus_decode_attention_equals_the_cpus():
    generator = torch.Generator().manual_seed(0)
    queries, keys_values = (torch.randn(size, generator=generator) for size in ((3, 2, 4, 8), (2, 3, 2, 6, 8)))
    mask = cache.bias(torch.tensor([1, 4, 6]), 6)
    outputs = [attend(queries, keys_values, mask) for attend in (cache._attend_by_products, cache._attend_fused)]
    torch.testing.assert_close(*outputs)


def test_half_precision_gpu_products_have_valid_signatures():
    from trainer.kernels.torch.cache import _batched

    with FakeTensorMode():
        a, b = (torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in ((2, 3, 4, 8), (2, 3, 8, 5)))
        x, w = (torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in ((4, 8), (6, 8)))
        outputs = _batched(a, b), PRODUCTS.product_fp32(x, w), PRODUCTS.weight_gradient(x, x)
    assert [(tuple(y.shape), y.dtype) for y in outputs] == [(s, torch.float32) for s in ((2, 3, 4, 5), (4, 6), (8, 8))]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1, 1, 0), (0.6, 1, 0), (1, 0.8, 0), (1.3, 0.9, 40)])
@pytest.mark.parametrize("varying", ["seeds", "counts"])
def test_frequencies_match_the_softmax(temperature, top_p, top_k, varying):
    n, logits = 20_000, torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) * 1.5
    expected = logits[:, :590] / temperature
    if top_k:
        expected = TopKLogitsWarper(top_k)(None, expected)
    expected = TopPLogitsWarper(top_p)(None, expected).double().softmax(1)[0] * n
    seeds, counts = (torch.arange(n), torch.zeros(n, dtype=torch.long))[:: 1 if varying == "seeds" else -1]
    drawn = draw(logits.expand(n, -1), seeds, counts, Sampling(590, temperature=temperature, top_p=top_p, top_k=top_k))
    seen = drawn.token.bincount(minlength=590).double()
    assert len(seen) == 590 and seen[expected == 0].sum() == 0
    common = expected >= 5
    cells = [torch.cat([x[common], x[~common].sum()[None] + 1e-9]) for x in (seen, expected)]
    assert chisquare(*cells).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.95, 0.999])
@pytest.mark.parametrize("spread", [0.01, 2, 40])
def test_the_nucleus_equals_the_sorted_one(top_p, spread):
    probabilities = (torch.randn(50, 700, generator=torch.Generator().manual_seed(1)) * spread).softmax(1)
    ordered = probabilities.double().sort(descending=True).values
    expected = (ordered.cumsum(1) - ordered < top_p * ordered.sum(1, keepdim=True)).sum(1)
    assert torch.equal(nucleus_floor(probabilities, top_p)[:, 0], ordered[range(50), expected - 1].float())


@pytest.mark.parametrize("fast", ["true", "false"])
def test_the_models_generation_config_and_spare_ids_play_no_part(tiny, fast):
    learner, sampler = learner_and_sampler(tiny(), f"model.fast={fast}")
    before = ids_of(sample(sampler, requests(), vocabulary=100))
    assert max(map(max, before)) < 100
    learner.policy.base.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0, temperature=0.1)
    assert ids_of(sample(sampler, requests(), vocabulary=100)) == before


@pytest.mark.parametrize("overrides", [[], ["adapter=lora", "hardware.precision=bf16"]])
def test_refresh_takes_new_weights_and_never_changes_the_model(tiny, overrides):
    learner, sampler = learner_and_sampler(tiny(), *overrides)
    state = {name: tensor.clone() for name, tensor in learner.policy.state_dict().items()}
    before = ids_of(sample(sampler, requests()))
    torch.testing.assert_close(learner.policy.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        for parameter in learner.stepper.parameters:
            parameter.mul_(1.5)
    assert ids_of(sample(sampler, requests())) != before


def test_a_small_adapter_is_not_rounded_away_in_half_precision(tiny):
    learner, sampler = learner_and_sampler(tiny(), "adapter=lora", "hardware.precision=bf16")
    layer = learner.policy.base.model.layers[0].mlp.down_proj
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    with torch.no_grad():
        b.mul_(1e-3)
        layer.base_layer.weight[:, 1] = layer.base_layer.weight[:, 0]
        x = torch.zeros(1, layer.in_features)
        x[0, :2] = torch.tensor([1.0, -1.0])  # the base gives exactly 0, and only the adapter is left
        sampler.refresh()
        ours, expected = sampler.weights.layers[0].down(x.bfloat16()), 2 * x @ a.T @ b.T
    assert (ours - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_stop_string_ends_the_completion_and_leaves_the_text(tiny, fast):
    info = describe_model(configure(tiny(), "unused").model)
    _, sampler = learner_and_sampler(tiny(), f"model.fast={fast}")
    plain = Reader(info, [])
    wanted = requests(size=1, prompts=(5,), limit=200)
    (whole,) = sample(sampler, wanted, vocabulary=90, stop_ids=())
    text = plain.text(whole.ids)
    reader = Reader(info, [text[30:33]])
    (stopped,) = sample(sampler, wanted, vocabulary=90, stop_ids=(), ends=reader.sampling().ends)
    cut = text.index(text[30:33])
    assert stopped.ids == whole.ids[: cut + 3] and not stopped.truncated
    assert reader.text(stopped.ids) == text[:cut]


def test_out_of_memory_halves_the_rows_and_keeps_the_samples(tiny, monkeypatch, caplog):
    _, sampler = learner_and_sampler(tiny())
    expected, step, calls = ids_of(sample(sampler, requests())), Stepper.step, []

    def cramped(self, shape):
        calls.append(shape)
        if len(calls) > 4 and self.size.rows > 5:  # some rows have finished by then
            raise torch.OutOfMemoryError
        return step(self, shape)

    monkeypatch.setattr(Stepper, "step", cramped)
    assert ids_of(sample(sampler, requests())) == expected
    assert "Out of memory" in caplog.text and sampler.budget.limit <= 5


def test_non_finite_logits_are_an_error(tiny):
    learner, sampler = learner_and_sampler(tiny())
    learner.policy.base.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="non-finite logits"):
        sample(sampler, requests())
