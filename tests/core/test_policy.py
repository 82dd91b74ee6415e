from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.oracle import plain_logp
from tests.parts import PATHS, gradients, learner_and_sampler, random_completions
from trainer.kernels.choice import backend_name
from trainer.kernels.packing import pack, packed_size
from trainer.kernels.torch import attention
from trainer.learn.batching import split_micro_batches
from trainer.model.collate import collate
from trainer.model.fast import head
from trainer.types import Completion

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}


def assert_matches_transformers(learner, temperature=0.7, support=3, dtype=torch.float32):
    policy, completions = learner.policy.to(dtype), random_completions(prompts=(7, 1, 9, 12), support=support)
    batch = collate(completions, CPU)
    ids = torch.cat([batch.tokens[:, None], batch.support_ids], dim=1)
    mix = torch.randn(ids.shape, generator=torch.Generator().manual_seed(1)) / len(ids)

    scores = policy.score(completions, batch)
    ours = torch.cat([scores.logp[:, None], scores.support_logp], dim=1)
    (ours * mix).sum().backward()
    our_gradients = gradients(policy)
    policy.zero_grad()

    policy.eval()
    everything = torch.cat([plain_logp(policy.base, completion, temperature) for completion in completions])
    (everything.gather(1, ids) * mix).sum().backward()
    torch.testing.assert_close(ours, everything.gather(1, ids), atol=1e-4, rtol=0)
    torch.testing.assert_close(scores.entropy, -(everything.exp() * everything).sum(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(our_gradients, gradients(policy), atol=1e-5, rtol=1e-4)
    assert max(gradient.abs().max() for gradient in our_gradients.values()) > 1e-2


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize(("kind", "kernels"), PATHS)
def test_scores_and_gradients_equal_plain_transformers(tiny, kind, kernels, adapter, monkeypatch):
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 1)  # three slices, the last one short
    monkeypatch.setattr(attention, "BLOCK", 5)
    learner, _ = learner_and_sampler(
        tiny(kind), f"adapter={adapter}", f"hardware.kernels={kernels}", "rollout.temperature=0.7"
    )
    assert backend_name(learner.policy.hardware) == kernels
    assert learner.policy.fast == (kind in ("llama", "qwen2", "qwen3"))
    assert_matches_transformers(learner)
    learner.policy.zero_grad()
    # With no support, LoRA takes another head. On these inputs, transformers' fp32 Gemma is itself 4e-5 off.
    assert_matches_transformers(learner, support=0, dtype=torch.float64 if kind == "gemma3n" else torch.float32)


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize(
    ("kind", "changes", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}, []),
        ("qwen2", {"rope_parameters": YARN}, []),
        ("qwen3", {}, ["adapter=lora", "adapter.targets=[q_proj,v_proj]"]),
        ("llama", {"attention_dropout": 0.5}, ["adapter=lora", "adapter.dropout=0.5"]),
        ("llama", {}, ["hardware.gradient_checkpointing=true", "adapter=lora"]),
        ("gpt2", {}, ["hardware.gradient_checkpointing=true", "adapter=lora"]),
        ("gemma3n", {}, ["hardware.gradient_checkpointing=true"]),
        ("llama", {}, ["hardware.gradient_checkpointing=true"]),
        ("qwen2", {"intermediate_size": 37}, []),
        ("qwen2", {}, ["model.fast=false"]),
        ("qwen2", {}, ["hardware.attention=sdpa"]),
    ],
)
@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_variants_equal_plain_transformers(tiny, kind, changes, overrides, kernels):
    overrides = [*overrides, f"hardware.kernels={kernels}"]
    learner, _ = learner_and_sampler(tiny(kind, **changes), "rollout.temperature=0.7", *overrides)
    assert_matches_transformers(learner)


@pytest.mark.slow
def test_compiled_kernels_equal_plain_transformers(tiny):
    learner, _ = learner_and_sampler(tiny("qwen3"), "rollout.temperature=0.7", "hardware.compile=true")
    assert_matches_transformers(learner)


def test_a_model_outside_the_fast_path_says_so(tiny, caplog):
    model = tiny("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=0)
    learner, _ = learner_and_sampler(model, "rollout.temperature=0.7")
    assert not learner.policy.fast
    assert "plain transformers path" in caplog.text and "sliding-window" in caplog.text
    assert_matches_transformers(learner)


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_freezing_one_of_a_fused_projections_weights_spares_the_others(tiny, adapter, kernels):
    learner, _ = learner_and_sampler(
        tiny(), "rollout.temperature=0.7", f"adapter={adapter}", f"hardware.kernels={kernels}"
    )
    learner.policy.base.model.layers[0].self_attn.q_proj.requires_grad_(False)
    assert_matches_transformers(learner)


def test_lora_dropout_draws_the_masks_that_peft_does(tiny):
    learner, _ = learner_and_sampler(tiny(), "adapter=lora", "adapter.dropout=0.5")
    policy, completion = learner.policy, Completion((1, 2, 3), [4, 5, 6, 7])
    policy.dropout = True
    torch.manual_seed(0)
    ours = policy.score([completion], collate([completion], CPU)).logp
    torch.manual_seed(0)
    logp = policy.base(torch.tensor([[1, 2, 3, 4, 5, 6]])).logits[0, 2:].log_softmax(1)
    torch.testing.assert_close(ours, logp[range(4), completion.ids], atol=1e-4, rtol=0)
    assert (ours - learner.log_probabilities([completion])[completion]).abs().max() > 1e-2


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("precision", "kernels"), [("bf16", "cpu"), ("bf16", "torch"), ("fp16", "torch")])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_half_precision_keeps_fp32_masters_and_stays_close(tiny, precision, kernels, adapter):
    completions = random_completions()
    batch = collate(completions, CPU)
    full, _ = learner_and_sampler(tiny("qwen2"), f"adapter={adapter}")
    half, _ = learner_and_sampler(
        tiny("qwen2"), f"adapter={adapter}", f"hardware.precision={precision}", f"hardware.kernels={kernels}"
    )
    assert {parameter.dtype for parameter in half.stepper.parameters} == {torch.float32}
    scores = [learner.policy.score(completions, batch).logp for learner in (full, half)]
    assert 0 < (scores[0] - scores[1]).abs().mean() < 0.05
    flat = []
    for learner, logp in zip((full, half), scores, strict=True):
        logp.mean().backward()
        flat.append(torch.cat([parameter.grad.flatten() for parameter in learner.stepper.parameters]))
    assert torch.cosine_similarity(*flat, dim=0) > 0.995


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_no_tensor_is_as_large_as_tokens_by_vocabulary(tiny, kernels, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **(kwargs or {}))
            self.size = max([self.size, *(x.numel() for x in tree_leaves(output) if isinstance(x, torch.Tensor))])
            return output

    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 2**16)
    learner, _ = learner_and_sampler(tiny("llama", vocab_size=4096), f"hardware.kernels={kernels}")
    completions = random_completions(size=20)
    with Largest() as largest:
        learner.gradient(completions)
    assert 0 < largest.size < sum(len(completion.ids) for completion in completions) * 4096 / 8


def test_a_prompt_is_packed_once():
    layout = pack([Completion((1, 2, 3), [4, 5]), Completion((1, 2, 3), [6]), Completion((7,), [8, 9])], CPU)
    assert layout.ids.tolist() == [1, 2, 3, 4, 3, 7, 8]
    assert layout.positions.tolist() == [0, 1, 2, 3, 2, 0, 1]
    assert layout.keys.tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6]
    assert layout.cu_seqlens_q.tolist() == [0, 4, 5, 7]
    assert layout.cu_seqlens_k.tolist() == [0, 4, 7, 9]


def test_prompts_share_what_they_begin_with():
    completions = [Completion((1, 2, 3, 4), [5]), Completion((1, 2, 6, 7), [8, 9]), Completion((1, 2), [3])]
    layout = pack(completions, CPU)
    assert layout.ids.tolist() == [1, 2, 3, 4, 6, 7, 8, 2] and packed_size(completions) == 8
    assert layout.positions.tolist() == [0, 1, 2, 3, 2, 3, 4, 1]
    assert layout.keys.tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6, 0, 7]


@pytest.mark.parametrize("budget", [1, 10, 25, 60, 1000])
def test_passes_keep_every_completion_whole_and_within_budget(budget):
    completions = random_completions(size=5)
    passes = split_micro_batches(completions, budget, packed=True)
    assert [completion for part in passes for completion in part] == completions
    assert all(len(part) == 1 or len(pack(part, CPU).ids) <= budget for part in passes)
    assert all(packed_size(part + later) > budget for part, later in pairwise(passes))
