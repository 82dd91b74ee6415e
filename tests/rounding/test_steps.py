"""A step in half precision moves the weights as the same step does in fp32. Run with -s to see the cosines."""

import json
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import conf
from tests.rounding.support import as_published, cosine, sample_pairs, weight_change

METHODS = sorted(file.stem for file in Path(conf.__file__).parent.glob("method/*.yaml"))
HALF = ("bf16", "fp16")
SCHEDULES = {"4": (4, 1), "8": (8, 1), "4x2": (4, 2)}  # minibatches and epochs
GOOD = 0.95


def cosines_of(model, pairs, teacher=None):
    @cache
    def cosines(method, rate, schedule):
        overrides = [f"method={method}", *([f"teacher.name={teacher}"] if method == "distill" else [])]
        true, *halves = (
            weight_change(model, pairs, p, rate, *SCHEDULES[schedule], *overrides) for p in ("fp32", *HALF)
        )
        found = {precision: cosine(change, true) for precision, change in zip(HALF, halves, strict=True)}
        print(f"\n{method} at {rate:g}, {schedule} updates:", *(f"{name} {x:.4f}" for name, x in found.items()))
        return found

    return cosines


def assert_follows_fp32(cosines, method, rate, schedule):
    """Where rounding in the gradient keeps even DPPO from a good cosine, a method need only do as well as it does."""
    for precision, found in cosines(method, rate, schedule).items():
        assert found >= GOOD or found >= cosines("dppo", rate, schedule)[precision], precision


@pytest.fixture(scope="module")
def small(published, tmp_path_factory):
    model = published("qwen2", hidden_size=64)
    teacher = as_published(model, tmp_path_factory.mktemp("teacher"), noise=0.005)
    return cosines_of(model, sample_pairs(model, [tuple(range(n, n + 12)) for n in range(4)]), teacher)


@pytest.fixture(scope="module")
def real(real_135m, test_data):
    tokenizer = AutoTokenizer.from_pretrained(real_135m)
    with (test_data / "math_train.jsonl").open() as lines:
        chats = [[{"role": "user", "content": json.loads(line)["problem"]}] for line in islice(lines, 4)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return cosines_of(real_135m, sample_pairs(real_135m, list(map(tuple, prompts))))


def test_quatro_at_the_default_rate(small):
    assert min(small("quatro", 1e-6, "4").values()) >= GOOD


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rate", [1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_method_on_a_small_model(small, method, rate, schedule):
    assert_follows_fp32(small, method, rate, schedule)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["quatro", "gspo"])
@pytest.mark.parametrize(("rate", "schedule"), [(1e-6, "4"), (1e-4, "8")])
def test_the_sequence_methods_on_the_real_model(real, method, rate, schedule):
    assert_follows_fp32(real, method, rate, schedule)
