"""Both heads against a whole softmax in float64."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.kernels.cpu.decoder import NativeSoftmax
from trainer.kernels.cpu.library import load_library
from trainer.kernels.cpu.products import NativeProducts
from trainer.kernels.torch import matmul
from trainer.kernels.torch.matmul import PRODUCTS
from trainer.kernels.torch.softmax import SOFTMAX
from trainer.model.fast import head


@pytest.fixture(autouse=True)
def narrow_slices(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 1)


def score(hidden, weight, ids, temperature=1.0, native=False):
    softmax, products = SOFTMAX, PRODUCTS
    if native:
        library = load_library(hidden.dtype, 9, 3, 64)
        softmax, products = (
            NativeSoftmax(library),
            NativeProducts(library) if library.functions.has_products() else products,
        )
    return head.choose_head(hidden, weight, ids).apply(hidden, weight, ids, temperature, softmax, products)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("temperature", [1.0, 0.05])
def test_scores_and_slopes_wherever_the_peak_and_the_id_lie(trained, native, temperature):
    weight = torch.randn(300, 16).requires_grad_(trained)
    places = torch.tensor([0, 127, 128, 255, 256, 299])  # the ends of the three slices
    peaks, ids = torch.cartesian_prod(places, places).T
    hidden = (weight.detach()[peaks] * torch.rand(len(ids), 1)).requires_grad_()
    exact_hidden, upstream = hidden.detach().double().requires_grad_(), torch.randn(len(ids), 1)
    exact = (exact_hidden @ weight.detach().double().T / temperature).log_softmax(1)
    logp, entropy = score(hidden, weight, ids[:, None], temperature, native)
    logp.backward(upstream)
    exact.gather(1, ids[:, None]).backward(upstream.double())
    torch.testing.assert_close(
        (logp, entropy, hidden.grad * temperature),
        (exact.gather(1, ids[:, None]), -(exact.exp() * exact).sum(1), exact_hidden.grad * temperature),
        check_dtype=False,
        atol=2e-5 / temperature,
        rtol=0,
    )


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("native", [True, False])
def test_a_nearly_certain_token_keeps_its_small_slope_in_bf16(trained, native):
    weight = torch.eye(300)[:, :16].mul(14).requires_grad_(trained)  # whole numbers, so the logits are exact
    hidden = torch.eye(16, dtype=torch.bfloat16).requires_grad_()
    ids = torch.arange(16)[:, None]
    score(hidden, weight, ids, native=native)[0].sum().backward()
    others = 299 / (299 + torch.tensor(14.0).double().exp())
    torch.testing.assert_close(hidden.grad.diag().double(), (14 * others).expand(16), atol=0, rtol=0.02)


def test_fp16_keeps_a_long_thin_tail_under_a_loss_scale():
    weight = torch.tensor([[18.0, 0]] + [[0, 1]] * 20000)  # each other id has a probability of 1.5e-8
    hidden = torch.tensor([[1.0, 0]], dtype=torch.float16, requires_grad=True)
    (score(hidden, weight, torch.tensor([[0]]))[0] * 2**14).sum().backward()
    assert hidden.grad[0, 1].item() / 2**14 == pytest.approx(-20000 / (20000 + math.exp(18)), rel=0.01)


@pytest.mark.parametrize(("learns", "trained", "products"), [(False, False, 1), (True, False, 2), (True, True, 4)])
def test_a_head_makes_no_more_products_than_it_needs(learns, trained, products, monkeypatch):
    monkeypatch.setattr(matmul, "uses_onednn", lambda x: False)  # which the counter cannot see
    hidden, weight = torch.randn(5, 16, requires_grad=learns), torch.randn(300, 16, requires_grad=trained)
    with FlopCounterMode(display=False) as counter:
        logp, _ = score(hidden, weight, torch.arange(5)[:, None])
        if learns:
            logp.sum().backward()
    assert counter.get_total_flops() == products * 2 * 5 * 16 * 300
