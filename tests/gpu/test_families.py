"""The families of the plain path pass its trials on this device, and then sample and learn as transformers would."""

import pytest

from tests.gpu.test_steps import GAP, gap, gradient_gap, mild_model, on_cpu, on_gpu, parts, sample, slowly  # noqa: F401


@pytest.fixture(scope="module")
def model(tmp_path_factory, request):
    return mild_model(tmp_path_factory.mktemp("model"), request.param)


def family(kind, settings, marks):
    return pytest.param(kind, settings.split(), marks=marks, id=f"{kind}-{settings.replace(' ', '-')}")


# Full tuning keeps the weights in fp32, so that transformers' side of the comparison has no rounding of its own.
KINDS = ("gemma3_text", "qwen3_5", "gemma3n", "qwen3_moe")
CASES = [
    family("gemma3_text", "cpu fp32 torch none builtin", on_cpu),
    family("gemma3_text", "cpu bf16 triton lora builtin", slowly),
    *(family(kind, "cpu bf16 torch none builtin", slowly) for kind in KINDS),
    family("gemma3_text", "cuda fp32 torch none builtin", on_gpu),
    *(family(kind, "cuda bf16 triton none builtin", on_gpu) for kind in KINDS),
]


@pytest.mark.parametrize(("model", "settings"), CASES, indirect=["model"])
def test_a_family_is_packed_and_batched_continuously_and_agrees_with_transformers(parts, settings):  # noqa: F811
    (learner, sampler), (_, precision, kernels, *_) = parts, settings
    plain = learner.policy.plain_forward
    assert plain.head and plain.packed and sampler.describe() == "transformers_continuous"
    assert (type(plain.softmax).__name__ == "TritonSoftmax") == (kernels == "triton")
    completions = sample(sampler, 0)
    assert gap(learner, completions) < GAP[precision]
    assert gradient_gap(learner, completions) < 2 * GAP[precision]
