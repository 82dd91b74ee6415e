import pytest
import torch
from transformers import GenerationConfig

from tests.oracle import drawn_logp
from tests.parts import configure
from trainer.data.prompts import Prompter
from trainer.learn.build import load_learner
from trainer.methods.build import build_method
from trainer.model.collate import collate
from trainer.runs.beginning import plan_runtime
from trainer.sampler import Request, Sampling
from trainer.types import Problem


@pytest.fixture(scope="module")
def smollm(real_135m):
    config = configure(real_135m, "unused", "prompt=chat", "hardware.kernels=auto")
    runtime = plan_runtime(config)
    learner, sampler = load_learner(runtime, build_method(config), 1.0)
    prompter = Prompter(config.prompt, runtime.model.info.tokenizer)
    prompts = [tuple(prompter.encode(Problem("", text, ""))) for text in ("What is 12 + 30?", "Say hi.")]
    sampler.refresh()

    def sample(size, temperature):
        requests = [Request(prompt, seed, 16) for prompt in prompts for seed in range(size)]
        done = dict(
            sampler.generate(
                requests,
                Sampling(len(runtime.model.info.tokenizer), runtime.model.info.stop_ids, temperature=temperature),
            )
        )
        return [done[index] for index in range(len(requests))]

    return learner.policy, sample, runtime.model.info


def test_greedy_tokens_equal_generate(smollm):
    policy, sample, info = smollm
    config = GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=list(info.stop_ids))
    for completion in sample(1, 0):
        expected = policy.base.generate(torch.tensor([completion.prompt]), generation_config=config)
        assert completion.ids == expected[0, len(completion.prompt) :].tolist()


def test_log_probabilities_and_gradients_equal_plain_transformers(smollm):
    policy, sample, _ = smollm
    completions = sample(2, 1)
    batch = collate(completions, torch.device("cpu"))
    ours = policy.score(completions, batch).logp
    plain = torch.cat([drawn_logp(policy.base, c) for c in completions])
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(batch.sampler_logp, plain, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logp.mean(), list(policy.parameters())) for logp in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
