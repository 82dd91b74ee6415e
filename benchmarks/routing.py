"""How far a sampler's choice of experts is from the trainer's: `python -m benchmarks.routing --model NAME`.

Completions are sampled one at a time, without CUDA graphs, so that each router's choices can be read. The trainer
then scores each completion as usual, once more with the sampler's experts, and once in fp32.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks.synthetic import Size, save_model
from trainer.config import AdapterConfig, Config, HardwareConfig, ModelConfig
from trainer.model.collate import collate
from trainer.model.load import empty_model
from trainer.model.policy import Policy
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampler, Sampling
from trainer.sampler.vllm import VllmSampler
from trainer.system.process import tune_process
from trainer.types import Completion

PROMPT = "Problem: Find the sum of the positive divisors of {}, and explain each step.\nSolution:"
# The random model routes as Qwen3-30B-A3B does, to 8 of 128 experts, but is far narrower and has a sixth of its layers.
RANDOM = {
    **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True, "moe_intermediate_size": 32},
    **{"hidden_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    **{"vocab_size": 512, "initializer_range": 256**-0.5},  # The routers' logits then have a spread of about 1.
}


class RandomMixture(Size):
    @property
    def config(self) -> Any:
        return transformers.Qwen3MoeConfig(**RANDOM, eos_token_id=RANDOM["vocab_size"] - 1)


class Pass(NamedTuple):
    experts: Tensor  # [tokens, layers, experts a token]
    logp: Tensor


class Difference(NamedTuple):
    choices: float  # This share of the routers' choices, one a token and layer, is not the same set of experts.
    experts: float  # This share of the chosen experts is another.
    tokens: float  # This share of the tokens has another expert in some layer.
    mean_gap: float
    largest_gap: float


def routers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]


def in_order(output: tuple[Tensor, ...]) -> list[Tensor]:
    """Return a router's chosen experts, their weights and all the logits. Their order varies among models."""
    return sorted(output, key=lambda part: (part.is_floating_point(), part.shape[1]))


@contextmanager
def recording(routers: list[Any]) -> Iterator[list[list[Tensor]]]:
    """Collect the experts that each router, transformers' or vLLM's, chooses in each call."""
    calls: list[list[Tensor]] = [[] for _ in routers]
    with ExitStack() as stack:
        for router, own in zip(routers, calls, strict=True):
            if hasattr(router, "set_capture_fn"):
                router.set_capture_fn(lambda ids, own=own: own.append(ids.clone()))
                stack.callback(router.set_capture_fn, None)
            else:
                hook = router.register_forward_hook(lambda _, __, out, own=own: own.append(in_order(out)[0]))
                stack.enter_context(hook)
        yield calls


def scored_rows(calls: list[list[Tensor]], completion: Completion, last: bool = False) -> Tensor:
    """Keep the choices at the positions that predict the completion's tokens, counting from the first or `last` row."""
    first = -len(completion.ids) if last else len(completion.prompt) - 1
    return torch.stack([torch.cat(own)[first:][: len(completion.ids)] for own in calls], dim=1).long().cpu()


def impose(experts: Tensor, first: int, router: Any, _: Any, output: tuple[Tensor, ...]) -> None:
    """Make a router choose these experts from position `first` on, with its own weights for them."""
    chosen, scores, logits = in_order(output)
    chosen[first : first + len(experts)] = experts
    weights = logits.float().softmax(-1).gather(1, chosen)
    if getattr(router, "norm_topk_prob", True):
        weights /= weights.sum(1, keepdim=True)
    scores.copy_(weights)


def difference(first: list[Pass], second: list[Pass]) -> Difference:
    (a, a_logp), (b, b_logp) = (map(torch.cat, zip(*passes, strict=True)) for passes in (first, second))
    other, gaps = (a[..., None] != b[..., None, :]).all(-1), (a_logp - b_logp).abs()
    choices, experts, tokens = (flags.float().mean().item() for flags in (other.any(2), other, other.any(2).any(1)))
    return Difference(choices, experts, tokens, gaps.mean().item(), gaps.max().item())


@torch.no_grad()
def compare_routing(
    policy: Policy, sampler: Sampler, requests: list[Request], sampling: Sampling
) -> dict[str, Difference]:
    routers = sampling_routers = routers_of(policy.base)
    if engine := sampler.engine if isinstance(sampler, VllmSampler) else None:
        sampling_routers = [layer.router for layer in engine.model.modules() if hasattr(layer, "router")]

    def score(completion: Completion, exact: bool = False) -> Pass:
        batch = collate([completion], policy.hardware.device)
        with recording(routers) as calls:
            logp = policy.exact_logp([completion], batch.tokens) if exact else policy.score([completion], batch).logp
        return Pass(scored_rows(calls, completion), logp.cpu())

    sampled, trained, imposed, exact = [], [], [], []
    sampler.refresh()
    for request in requests:
        if engine:
            engine.llm.reset_prefix_cache()  # The whole prompt must pass the routers.
        with recording(sampling_routers) as calls:
            ((_, completion),) = sampler.generate([request], sampling)
        assert completion.sampler_logp is not None
        # The built-in sampler runs trials before the prompt, and vLLM may run a step after the last token.
        sampled.append(Pass(scored_rows(calls, completion, last=not engine), completion.sampler_logp))
        trained.append(score(completion))
        exact.append(score(completion, exact=True))
        with ExitStack() as hooks:
            # The prompt keeps the trainer's own experts.
            for router, experts in zip(routers, sampled[-1].experts.unbind(1), strict=True):
                hooks.enter_context(router.register_forward_hook(partial(impose, experts, len(request.prompt) - 1)))
            imposed.append(score(completion))
    print(f"{sum(len(one.logp) for one in sampled)} tokens in {len(requests)} completions, and {len(routers)} routers")
    return {
        "the sampler": difference(sampled, trained),
        "the sampler, when the trainer is given its experts": difference(sampled, imposed),
        "the trainer in fp32": difference(exact, trained),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a mixture of experts; by default a small random one")
    parser.add_argument("--sampler", choices=("vllm", "builtin"), default="vllm")
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), default="bf16")
    parser.add_argument("--lora", action="store_true", help="keep the trainer's weights in that precision too")
    parser.add_argument("--completions", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=384)
    options = parser.parse_args()

    tune_process()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            save_model(RandomMixture({}, 0, 0, 0), Path(folder))
        config = Config(model=ModelConfig(options.model or folder))
        config.adapter = AdapterConfig("lora" if options.lora else "none")
        config.hardware = HardwareConfig(precision=options.precision, sample_rows=1, cache_gb=0.5, cuda_graphs=False)
        config.rollout.sampler, config.rollout.max_new_tokens = options.sampler, options.new_tokens
        config.eval.name = None
        runtime = plan_runtime(config)
        info = runtime.model.info
        if not routers_of(empty_model(info.config)):
            parser.error(f"--model {options.model} has no routers that this benchmark knows; name a mixture of experts")
        policy = runtime.model.load_trainable()
    prompts = (info.tokenizer.encode(PROMPT.format(360 + 12 * n)) for n in range(options.completions))
    requests = [Request(tuple(prompt), seed, options.new_tokens) for seed, prompt in enumerate(prompts)]
    config.prompt.max_tokens = max(len(request.prompt) for request in requests)  # This sizes vLLM's first check.
    sampling = Sampling(len(info.tokenizer), info.stop_ids if options.model else ())
    with runtime.resources:
        found = compare_routing(policy, runtime.sampler.start(policy, runtime.resources), requests, sampling)
    print("| The trainer against | Choices that differ | Experts | Tokens | Mean gap in log p | Largest gap |")
    print("|---|---|---|---|---|---|")
    for name, one in found.items():
        shares = f"{one.choices:.1%} | {one.experts:.2%} | {one.tokens:.1%}"
        print(f"| {name} | {shares} | {one.mean_gap:.2g} | {one.largest_gap:.2g} |")


if __name__ == "__main__":
    main()
