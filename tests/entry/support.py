"""What the tests of the entry and the launcher share."""

import functools
from importlib.metadata import version

import pytest

from trainer.cli import files

_remembered = functools.cache(files.merge_files)


@pytest.fixture(autouse=True)
def merge_files_once(monkeypatch):
    """Hydra takes a quarter of a second to merge the same files, which most tests ask for."""
    monkeypatch.setattr(files, "merge_files", _remembered)


def shrunk(model):
    """Overrides that make the quickstart take seconds."""
    sizes = "train.steps=2 rollout.prompts=2 rollout.group_size=2 rollout.max_new_tokens=4 eval.limit=2 eval.samples=2"
    return [f"model.name={model}", "hardware=cpu", "wandb.mode=disabled", "eval.max_new_tokens=4", *sizes.split()]


def torch_pin():
    """The running torch's release, which pip has probably cached; another may be several GB."""
    return f"torch=={version('torch').partition('+')[0]}"
