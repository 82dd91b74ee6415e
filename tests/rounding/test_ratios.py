"""In half precision, a method's log ratios are those that plain transformers gives in fp32, at 500 tokens."""

import json
import random
import sys

import pytest
import torch

from tests.core.test_ranks import TORCHRUN, launch
from tests.oracle import drawn_logp
from tests.rounding.support import TOKENS, load
from tests.tiny import KINDS
from trainer.model import exact
from trainer.preflight.update import check_rounding
from trainer.system.shards import whole
from trainer.types import Completion


class Witness:
    """A user's method that knows nothing of rounding. It notes each completion's log ratios to `old` and `ref`."""

    average, support_size = "token", 0

    def __init__(self):
        self.seen = {}

    def loss(self, scores, batch):
        ratios = torch.stack([batch.total(scores.logp - earlier) for earlier in (batch.old_logp, batch.ref_logp)], 1)
        for tokens, ratio in zip(batch.tokens.split(batch.lengths.tolist()), ratios.detach(), strict=True):
            self.seen[tuple(tokens.tolist())] = ratio
        return -batch.spread(batch.advantages) * (scores.logp - batch.old_logp).exp()


def long_completions(seed, tokens=TOKENS):
    draw = random.Random(seed)
    prompts = [tuple(draw.choices(range(256), k=length)) for length in (9, 20)]
    made = [Completion(prompts[n // 3], draw.choices(range(256), k=tokens + n), advantage=(-1) ** n) for n in range(6)]
    for completion in made:
        completion.sampler_logp = torch.zeros(len(completion.ids))
    return made


def assert_true_ratios(model, precision, rate, *overrides, tokens=TOKENS, steps=2, epochs=2):
    """Make steps of two minibatches, and check the ratios of every update after the weights have moved."""
    learner, _ = load(model, precision, "kl.beta=0.01", *overrides)
    adapter = [line for line in overrides if line.startswith("adapter")]
    oracle, _ = load(model, "fp32", "model.fast=false", *adapter)
    learner.method = witness = Witness()

    @torch.no_grad()
    def totals(completions):
        for ours, theirs in zip(learner.stepper.parameters, oracle.stepper.parameters, strict=True):
            theirs.copy_(whole(ours))
        return torch.stack([drawn_logp(oracle.policy.base, completion).double().sum() for completion in completions])

    rollouts = [long_completions(seed, tokens) for seed in range(steps)]
    seen, true = [], []
    for completions, reference in [(completions, totals(completions)) for completions in rollouts]:
        old = now = totals(completions)
        for outcome in learner.learn([completions[:3], completions[3:]] * epochs, [rate] * 2 * epochs):
            assert outcome.stepped
            for completion, *logps in zip(completions, now, old, reference, strict=True):
                if (ratio := witness.seen.pop(tuple(completion.ids), None)) is not None:
                    seen.append(ratio)
                    true.append(logps[0] - torch.stack(logps[1:]))
            now = totals(completions)
    error, size = (rows.square().mean(0).sqrt() for rows in (torch.stack(seen) - torch.stack(true), torch.stack(true)))
    # Two bf16 passes are off by 0.3 or more here. fp32 itself is good to about 2e-4.
    assert (error < 0.03 * size + 1e-3).all(), (error, size)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("rate", [1e-8, 1e-6, 1e-4])
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize(("precision", "kernels"), [("bf16", "cpu"), ("bf16", "torch"), ("fp16", "torch")])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_on_the_fast_path(published, kind, precision, kernels, adapter, rate):
    assert_true_ratios(published(kind), precision, rate, f"hardware.kernels={kernels}", f"adapter={adapter}")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize(
    "kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gemma3_text", "qwen3_moe"))]
)
def test_on_the_plain_path(tiny, published, kind, adapter):
    # Full tuning starts from fp32 weights here, which a reference in bf16 would not match.
    model = tiny(kind) if adapter == "none" else published(kind)
    assert_true_ratios(model, "bf16", 1e-6, "model.fast=false", f"adapter={adapter}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "overrides"),
    [
        ("bf16", ["hardware.gradient_checkpointing=true"]),
        ("bf16", ["adapter=lora", "adapter.targets=[v_proj,up_proj]"]),
        ("bf16", ["train.micro_batch_tokens=600"]),
        ("bf16", ["adapter=qlora"]),
        ("bf16", ["adapter=qlora", "model.fast=false"]),
        ("fp16", ["model.fast=false", "hardware.gradient_checkpointing=true"]),
        ("fp16", ["model.fast=false", "adapter=lora"]),
    ],
    ids=str,
)
def test_with_other_settings(published, precision, overrides):
    assert_true_ratios(published("qwen2", hidden_size=64), precision, 1e-6, *overrides)


@pytest.mark.slow
def test_from_weights_that_are_not_on_the_grid_of_bf16(tiny):
    assert_true_ratios(tiny("qwen2"), "bf16", 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "precision"), [("qwen2", "bf16"), ("qwen3", "fp16")])
def test_in_tritons_interpreter(published, kind, precision):
    pytest.importorskip("triton")
    assert_true_ratios(published(kind), precision, 1e-5, "hardware.kernels=triton", tokens=2, steps=1, epochs=1)


@pytest.mark.slow
def test_on_two_ranks(published):
    cases = [[], ["adapter=lora"], ["model.fast=false"], ["model.fast=false", "adapter=lora"]]
    cases.append(["hardware.precision=fp16"])
    jobs = [[*case, f"hardware.strategy={strategy}"] for case in cases for strategy in ("ddp", "fsdp2")]
    done = launch([*TORCHRUN, "-m", "tests.rounding.test_ratios", str(published("qwen2")), json.dumps(jobs)])
    assert done.returncode == 0, done.stderr[-6000:]


def test_a_step_of_one_update_makes_no_pass_for_its_ratios(published, monkeypatch):
    for fast in ("true", "false"):
        learner, _ = load(published("llama"), "bf16", f"model.fast={fast}")
        for name in ("trainer.learn.earlier.Snapshot", "trainer.model.policy.Policy.exact_logp"):
            monkeypatch.setattr(name, None)
        (outcome,) = learner.learn([long_completions(0, tokens=5)], [1e-6])
        assert outcome.stepped and outcome.metrics["trust/kl"] == (0.0, 6)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 16), (torch.float16, 19)])
def test_split_products_keep_about_twice_the_bits(monkeypatch, dtype, bits):
    def as_on_a_gpu(x, weight):
        assert x.dtype == weight.dtype == dtype
        return x.float() @ weight.float().T

    monkeypatch.setattr(exact.PRODUCTS, "product_fp32", as_on_a_gpu)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 40), torch.randn(2, 7, 256)
    with torch.no_grad(), exact.SplitProducts(dtype):
        ours = layer(x)
    true = layer.double()(x.double())
    assert 0 < (ours - true).norm() / true.norm() < 2**-bits


def test_exact_attention_on_a_gpu_has_no_grouped_heads():
    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is attend:
                heads.append((args[1].shape[1], kwargs["enable_gqa"]))
            return func(*args, **kwargs or {})

    attend, heads = torch.nn.functional.scaled_dot_product_attention, []
    q, k, v = (torch.randn(1, count, 9, 8) for count in (6, 2, 2))
    with Calls(), exact.SplitProducts(torch.bfloat16):
        ours = attend(q, k, v, is_causal=True, enable_gqa=True)
    assert heads == [(6, False)]
    torch.testing.assert_close(ours, attend(q, k, v, is_causal=True, enable_gqa=True))


@pytest.mark.parametrize("method", ["quatro", "gspo"])
def test_preflight_passes_the_true_ratios_and_fails_those_of_two_passes(published, monkeypatch, method):
    learner, _ = load(published("qwen2"), "bf16", f"method={method}", "optim.lr=1e-6")
    before = [weight.clone() for weight in learner.stepper.parameters]
    check = check_rounding(learner, long_completions(0))
    assert check.status == "pass" and check.metrics["tokens"] == TOKENS + 5
    torch.testing.assert_close(learner.stepper.parameters, before, rtol=0, atol=0)

    def two_passes(self, snapshot, completions, tokens):
        first = self(completions, tokens[:, None])[0][:, 0].detach()
        return first - unmoved.policy(completions, tokens[:, None])[0][:, 0].detach()

    unmoved, _ = load(published("qwen2"), "bf16")
    monkeypatch.setattr("trainer.model.policy.Policy.change_since", two_passes)
    assert check_rounding(learner, long_completions(0)).status == "fail"


if __name__ == "__main__":
    for job in json.loads(sys.argv[2]):
        assert_true_ratios(sys.argv[1], "bf16", 1e-6, *job)
