"""The plain path's packing and sliced head, against transformers on one sequence at a time with whole logits."""

import copy
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rewards.errors import UserError
from tests.oracle import plain_logp
from tests.parts import gradients, learner_and_sampler, random_completions
from trainer.kernels.packing import packed_size
from trainer.model.fast import head
from trainer.model.plain import forward
from trainer.model.policy import Policy
from trainer.types import Completion

PACKED = ["llama", "gpt2", "mistral", "granite", "phi", "gemma2", "gemma3_text", "gemma3n", "gpt_oss", "mixtral"]
PACKED += ["qwen3_moe", "qwen3_5", "qwen3_5_moe_text", "lfm2", "falcon_h1"]
PADDED = ["bloom", "minimax", "llama4_text"]  # ALiBi, linear attention that is no mixer, and queries scaled by place
TEMPERATURE = 0.7


def load(folder, *overrides):
    settings = "model.fast=false", f"rollout.temperature={TEMPERATURE}"
    return learner_and_sampler(folder, *settings, *overrides)[0].policy


def long_completions(lengths=((260, 3, 90), (1, 130))):
    """Two prompts that begin alike. They and the completions pass the windows of 16 and the chunks of 64."""
    draw = random.Random(0)
    opening = draw.choices(range(270), k=20)
    prompts = [(*opening, *draw.choices(range(270), k=more)) for more in (25, 4)]
    return [Completion(p, draw.choices(range(270), k=n)) for p, own in zip(prompts, lengths, strict=True) for n in own]


def scored_ids(completions, support):
    tokens = torch.tensor([token for completion in completions for token in completion.ids])
    others = torch.randint(270, (len(tokens), support), generator=torch.Generator().manual_seed(0))
    return torch.cat([tokens[:, None], others], dim=1)


def oracle(model, completions, ids):
    states = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0][0])):
        logp = torch.cat([plain_logp(model.eval(), completion, TEMPERATURE) for completion in completions])
    hidden = torch.cat([x[len(c.prompt) - 1 : -1] for x, c in zip(states, completions, strict=True)])
    return logp.gather(1, ids), -(logp.exp() * logp).sum(1), hidden


def gradient_of(model, outputs):
    model.zero_grad()
    generator = torch.Generator().manual_seed(1)
    sum((x * torch.randn(x.shape, generator=generator)).mean() for x in outputs).backward()
    return gradients(model)


def distance(ours, theirs):
    ours, theirs = (torch.cat([x[name].flatten() for name in sorted(theirs)]) for x in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def assert_equals_oracle(policy, completions, support=2, outputs=3):
    ids = scored_ids(completions, support)
    ours, theirs = policy(completions, ids, hidden=True), oracle(policy.base, completions, ids)
    torch.testing.assert_close(ours, theirs, atol=5e-4, rtol=0)
    ours, theirs = (gradient_of(policy.base, one[:outputs]) for one in (ours, theirs))
    assert ours.keys() == theirs.keys() and distance(ours, theirs) < 1e-4
    for name, gradient in theirs.items():  # a small tensor, such as the head's bias, hides in the whole
        assert (ours[name] - gradient).norm() <= 2e-3 * gradient.norm() + 1e-6, name


@pytest.fixture(autouse=True)
def three_slices(monkeypatch):
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 1)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "overrides", [[], ["adapter=lora", "hardware.gradient_checkpointing=true"]], ids=["all", "lora"]
)
@pytest.mark.parametrize("kind", PACKED + PADDED)
def test_scores_states_and_gradients_equal_transformers(tiny, kind, overrides, caplog):
    targets = ["adapter.targets=[q_proj,v_proj]"] if overrides and kind == "falcon_h1" else []  # peft refuses others
    policy = load(tiny(kind), *overrides, *targets)
    assert policy.plain_forward.head and policy.plain_forward.packed == (kind in PACKED)
    assert ("pads the completions" in caplog.text) == (kind in PADDED)
    assert_equals_oracle(policy, long_completions())
    if overrides:  # This takes the head for frozen weights, where there is no cap or bias.
        assert_equals_oracle(policy, random_completions(size=2), support=0, outputs=1)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "gemma3n", "qwen3_5", "qwen3_moe", "phi", "gpt_oss", "lfm2"])
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(tiny, kind, adapter):
    policy, completions = load(tiny(kind), "hardware.precision=bf16", f"adapter={adapter}"), long_completions()
    assert policy.plain_forward.packed
    wide, ids = copy.deepcopy(policy.base).float(), scored_ids(completions, 0)
    true, ours = oracle(wide, completions, ids)[:2], policy(completions, ids)
    with policy.hardware.autocast():
        theirs = oracle(policy.base, completions, ids)[:2]
    for mine, other, right in zip(ours, theirs, true, strict=True):
        assert 0 < (mine - right).abs().mean() < 1.25 * (other - right).abs().mean()
    right = gradient_of(wide, true)
    assert distance(gradient_of(policy.base, ours), right) < 1.5 * distance(gradient_of(policy.base, theirs), right)
    whole = Policy(policy.model, policy.hardware, fast=False, temperature=TEMPERATURE, oracle=True)
    torch.testing.assert_close(*(one.exact_logp(completions, ids[:, 0]) for one in (policy, whole)), atol=5e-4, rtol=0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["gemma3n", "qwen3_5", "qwen3_moe"])
def test_a_prompt_runs_once_and_the_logits_never_exist(tiny, kind, monkeypatch):
    class Widths(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            self.largest = max([self.largest, *(x.numel() for x in tree_leaves(output) if torch.is_tensor(x))])
            return output

    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 2**16)
    policy, completions, shapes = load(tiny(kind, vocab_size=8192)), long_completions(((90, 3, 90), (99, 70))), []
    policy.layers[0].mlp.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape[:2]))
    ids = scored_ids(completions, 0)
    with Widths() as seen:
        sum(output.sum() for output in policy(completions, ids)).backward()
    assert shapes == [(1, packed_size(completions))] and seen.largest < len(ids) * 8192 / 8
    assert policy.packs() == (kind != "qwen3_5")  # Its mixers run on padded rows, which a micro-batch must count.


@pytest.mark.parametrize("checkpointing", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_trained_experts_multiply_in_half_precision_except_in_exact_passes(tiny, checkpointing, caplog):
    class Grouped(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "grouped_mm" in str(func):
                seen.add(args[1].dtype)
            return func(*args, **(kwargs or {}))

    folder, completions, seen = tiny("qwen3_moe", output_router_logits=True), random_completions(size=1), set()
    policy = load(folder, "hardware.precision=bf16", f"hardware.gradient_checkpointing={checkpointing}")
    assert "no loss that balances experts" in caplog.text
    ids, experts = scored_ids(completions, 0), policy.layers[0].mlp.experts
    with Grouped():
        policy(completions, ids)[0].sum().backward()
        assert seen == {torch.bfloat16} and experts.down_proj.grad.any() and experts.down_proj.dtype == torch.float32
        seen.clear()
        policy.exact_logp(completions, ids[:, 0])
        assert seen == {torch.float32}


def test_the_trial_finds_a_state_that_leaks(tiny, monkeypatch, caplog):
    monkeypatch.setattr(forward, "find_mixers", lambda model: [])
    policy = load(tiny("lfm2"))
    assert not policy.plain_forward.packed and "a trial changed its outputs" in caplog.text


@pytest.mark.parametrize(("kind", "changes"), [("bert", {}), ("gemma3_text", {"use_bidirectional_attention": True})])
def test_a_model_that_sees_later_tokens_is_refused(tiny, kind, changes):
    with pytest.raises(UserError, match="choose a causal model"):
        load(tiny(kind, **changes))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3_text"])
def test_qlora_says_that_fused_experts_stay_unquantised(tiny, kind, caplog):
    load(tiny(kind), "adapter=qlora")
    assert ("cannot quantise the fused experts" in caplog.text) == (kind == "qwen3_moe")


def test_each_checkpoint_recomputes_with_its_own_layout(tiny):
    policy = load(tiny("lfm2"), "hardware.gradient_checkpointing=true")
    parts = [random_completions(seed, size=1) for seed in (0, 1)]
    ours = [policy(part, scored_ids(part, 0))[0] for part in parts]
    theirs = [oracle(policy.base, part, scored_ids(part, 0))[0] for part in parts]
    assert distance(gradient_of(policy.base, ours), gradient_of(policy.base, theirs)) < 1e-4


@pytest.mark.parametrize("change", ["bent", "narrowed"])
def test_what_a_model_does_to_its_logits_is_kept(tiny, change, caplog):
    def after(_, __, output):
        output.logits = output.logits.sin() if change == "bent" else 2 * (output.logits[..., :280] / 3).tanh()

    first = load(tiny("phi"))
    first.model.register_forward_hook(after)
    policy = Policy(first.model, first.hardware, fast=False, temperature=TEMPERATURE)
    assert (policy.plain_forward.head is None) == (change == "bent") == ("keeps whole logits" in caplog.text)
    assert_equals_oracle(policy, random_completions(size=1))
