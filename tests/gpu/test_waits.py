"""The host runs ahead of the GPU through an update, and the copies that let it do so arrive whole."""

import warnings

import pytest
import torch

from tests.gpu.test_steps import case, model, on_cpu, on_gpu, parts, sample  # noqa: F401
from trainer.learn.micro_batches import TokenValues
from trainer.system.transfers import to_device
from trainer.types import Completion

DEVICES = [pytest.param("cpu", marks=on_cpu), pytest.param("cuda", marks=on_gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_copies_that_queue_behind_other_work_keep_their_values(device):
    if device == "cuda":
        torch.cuda._sleep(10**9)  # The copies now wait for about half a second, while their sources are freed.
    copies = [to_device([number] * 5000, torch.device(device)) for number in range(100)]
    assert torch.equal(torch.stack(copies).cpu(), torch.arange(100)[:, None].expand(100, 5000))
    assert to_device(torch.zeros(7, 0), torch.device(device)).shape == (7, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_token_values_come_back_in_order_whatever_their_kind_and_size(device, monkeypatch):
    monkeypatch.setattr("trainer.learn.micro_batches.HELD_BYTES", 30)
    given = [*torch.randn(4, 5), torch.arange(5), torch.randn(5, 2), torch.randn(5)]
    values = TokenValues()
    for part in given:
        values.add(part.to(device), [Completion((0,), [0] * length) for length in (2, 3)])
        assert len(values.held) <= 2
    rows = values.by_completion()
    torch.testing.assert_close(rows, [row for part in given for row in part.split([2, 3])], rtol=0, atol=0)
    assert all(row.untyped_storage().nbytes() == row.nbytes for row in rows)


@pytest.mark.parametrize("settings", [case(f"cuda bf16 triton {name} builtin", on_gpu) for name in ("none", "lora")])
def test_more_passes_make_no_more_waits(parts):  # noqa: F811
    learner, sampler = parts
    completions = sample(sampler, 0)
    learner.earlier.keep_old(completions)  # Each pass then has its change pass too.

    def waits(tokens):
        learner.batcher.tokens = tokens
        learner.gradient(completions, on_policy=False)  # This compiles the kernels.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                learner.gradient(completions, on_policy=False)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert 0 < waits(100) == waits(1500)
