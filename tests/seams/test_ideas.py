"""Every example and every optional member gives the same run however it is split, and across a resume."""

import json
import sys

import pytest
import torch

from tests.core.test_ranks import TORCHRUN, launch
from tests.parts import assert_same_run, metrics, run, weights
from tests.seams.support import COMMON, IDEAS, levelled


def run_idea(model, folder, name, *keys):
    return run(model, folder, *COMMON, levelled(folder.parent), *IDEAS[name], *keys)


def assert_same_gradients(first, second, start):
    """Compare the samples, the norm of each step's gradient, and the whole change of the weights."""
    for one, other in zip(metrics(first), metrics(second), strict=True):
        assert one["batch_sha256"] == other["batch_sha256"]
        assert one["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-3)
    moves = [
        torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in map(weights, (first, second))
    ]
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm()


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    return weights(run(tiny(), tmp_path_factory.mktemp("start") / "run", "optim.lr=0", "train.steps=1"))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_resumes_bit_for_bit_and_ignores_the_micro_batch_size(tiny, tmp_path, start, name):
    whole = run_idea(tiny(), tmp_path / "whole", name)
    run_idea(tiny(), tmp_path / "resumed", name, "train.stop_after=3")
    assert_same_run(whole, run_idea(tiny(), tmp_path / "resumed", name))
    assert_same_gradients(whole, run_idea(tiny(), tmp_path / "split", name, "train.micro_batch_tokens=12"), start)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_give_the_gradient_of_one_and_resume_exactly(tiny, tmp_path, start, strategy):
    levelled(tmp_path)
    done = launch([*TORCHRUN, "-m", __name__, json.dumps([str(tiny()), str(tmp_path), strategy])])
    assert done.returncode == 0, done.stderr[-6000:]
    for name in IDEAS:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-resumed")
        assert_same_gradients(tmp_path / name, run_idea(tiny(), tmp_path / f"{name}-one", name), start)


if __name__ == "__main__":
    from pathlib import Path

    from trainer.system.ranks import Ranks

    Ranks.close = lambda self: None  # The runs share one process group.
    model, parent, strategy = json.loads(sys.argv[1])
    for name, keys in IDEAS.items():
        for folder, more in ((name, []), (f"{name}-resumed", ["train.stop_after=3"]), (f"{name}-resumed", [])):
            data = f"data.path={parent}/levels.jsonl"
            run(model, Path(parent, folder), *COMMON, data, *keys, *more, f"hardware.strategy={strategy}")
