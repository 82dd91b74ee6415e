import json
import os
import random
from collections import defaultdict
from pathlib import Path

import pytest
import torch

os.environ.setdefault("WANDB_MODE", "disabled")  # No test may reach the account of whoever runs it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, when it is first imported


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """`quick_cases(n)` keeps a fixed draw of n cases in the default tier, and moves the others to the slow one."""
    tests = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("slow"):
            tests[item.function, *mark.args].append(item)
    for (_, count), cases in tests.items():
        for item in random.Random(0).sample(cases, len(cases))[count:]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("TETHER_TEST_DATA")
    if not folder:
        pytest.skip("set TETHER_TEST_DATA to the folder of public test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind, **config)` is the folder of a tiny random model, made once."""
    from tests.tiny import make_model

    made = {}

    def folder(kind="llama", **changes):
        key = json.dumps([kind, changes])
        if key not in made:
            made[key] = make_model(tmp_path_factory.mktemp(kind), kind, **changes)
        return made[key]

    return folder


def _save_from_hub(name, folder):
    """transformers asks for each file by name, so it also works behind a mirror that cannot list a commit. Tether then
    finds the model in `folder`, or by name in the cache."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for loader in (AutoTokenizer, AutoModelForCausalLM):
        loader.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def real_135m(tmp_path_factory):
    return _save_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("135m"))


@pytest.fixture(scope="session")
def real_360m(tmp_path_factory):
    return _save_from_hub("HuggingFaceTB/SmolLM2-360M-Instruct", tmp_path_factory.mktemp("360m"))
