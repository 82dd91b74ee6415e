"""Triton's softmax in the plain path's head, and the check that decides whether a plain run gets it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.test_triton import DEVICE, make
from trainer.config import HardwareConfig
from trainer.kernels.choice import choose_kernels, logit_kernels
from trainer.kernels.torch.softmax import SOFTMAX
from trainer.model.plain.head import Head
from trainer.system.hardware import Hardware

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def chosen(kernels):
    make()  # This skips the test on a GPU that is too old for Triton.
    return choose_kernels(HardwareConfig(kernels=kernels), Hardware(DEVICE), SimpleNamespace(vocab_size=5000), False)


@pytest.mark.parametrize(("cap", "bias", "trained"), [(None, False, False), (3.0, True, True)])
def test_the_head_has_the_gradient_of_whole_logits(cap, bias, trained):
    torch.manual_seed(0)
    linear = torch.nn.Linear(16, 300, bias, device=DEVICE).requires_grad_(trained)
    hidden, ids = torch.randn(3, 16, device=DEVICE).mul(4).requires_grad_(), torch.tensor([[0], [7], [299]]).to(DEVICE)
    softmax = logit_kernels(Hardware(DEVICE, triton=True)).softmax
    assert type(softmax) is type(make().softmax)
    logp = Head(300, 0.5, cap)(linear, hidden, ids, 0.7, softmax)[0]
    logits = linear(hidden) if cap is None else cap * (linear(hidden) / cap).tanh()
    whole, inputs = (
        (0.5 * logits / 0.7).log_softmax(1).gather(1, ids),
        [hidden, *(linear.parameters() if trained else ())],
    )
    ours, expected = ((one, *torch.autograd.grad(one.sum(), inputs)) for one in (logp, whole))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_kernel_that_fails_its_check_is_replaced_and_the_other_is_kept(monkeypatch, caplog):
    from trainer.kernels.triton.softmax import TritonSoftmax

    sound = chosen("triton")
    assert sound.triton and not sound.replaced
    monkeypatch.setattr(TritonSoftmax, "summary", lambda _, logits, __: SOFTMAX.summary(logits, 1.0))
    broken = chosen("triton")
    assert broken == replace(sound, replaced=("softmax",)) and "`softmax` failed its check" in caplog.text
    assert logit_kernels(broken).softmax is SOFTMAX and type(logit_kernels(broken)) is type(make())


def test_a_back_end_without_such_kernels_is_not_ignored_in_silence(caplog):
    assert chosen("cpu") == Hardware(DEVICE) and "hardware.kernels=cpu has no effect" in caplog.text
