import numpy as np
import pytest
import torch

from trainer.optim.muon import Dimuon

POLYNOMIALS = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]


def polar(z):
    """The matrix iteration is an odd polynomial of each singular value, so an SVD gives it without iterating."""
    u, s, vt = np.linalg.svd(z, full_matrices=False)
    s = s / (1.01 * np.sqrt(np.sum(s**2)))
    for a, b, c in POLYNOMIALS:
        s = np.polyval([c, 0, b, 0, a, 0], s / 1.01)
    return u @ np.diag(s) @ vt


def reference(weight, gradients, lr):
    momentum, rank = np.zeros_like(weight), min(weight.shape)
    for gradient in gradients:
        left, right = (
            np.diag((e / e.max() + 1e-4) ** -0.25) if e.any() else np.eye(len(e))
            for e in ((momentum**2).sum(1), (momentum**2).sum(0))
        )
        momentum = 0.9 * momentum + 0.1 * gradient
        if momentum.any():
            direction = left @ polar(left @ momentum @ right) @ right
            weight = weight - lr * np.sqrt(rank) * (rank / 32) ** 0.175 * direction / np.linalg.norm(direction)
    return weight


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e20])
def test_steps_match_an_svd_derivation_at_any_gradient_scale(dtype, tolerance, scale):
    rng = np.random.default_rng(0)
    shapes = [(4, 20), (4, 20), (20, 4), (6, 6), (1, 9)]
    weights = [rng.normal(size=shape) for shape in shapes]
    gradients = [rng.normal(size=(5, *shape)) * rng.lognormal(size=shape) for shape in shapes]
    gradients[0][0] = 0  # LoRA's A has no gradient at first, because B starts at zero
    factors = [torch.tensor(weight, dtype=dtype, requires_grad=True) for weight in weights]
    optimizer = Dimuon(factors, lr=0.01)
    for step in range(5):
        for factor, series in zip(factors, gradients, strict=True):
            factor.grad = torch.tensor(series[step] * scale, dtype=dtype)
        optimizer.step()
    for factor, weight, series in zip(factors, weights, gradients, strict=True):
        np.testing.assert_allclose(factor.detach(), reference(weight, series, 0.01), rtol=0, atol=tolerance)


def test_the_first_step_is_nearly_orthogonal():
    factor = torch.zeros(32, 128, requires_grad=True)
    factor.grad = torch.randn(32, 128, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 9, 32)[:, None]
    Dimuon([factor], lr=1.0).step()
    assert (torch.linalg.svdvals(factor.detach()) - 1).abs().max() < 0.25


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_zero_gradient_only_decays_and_a_missing_one_does_nothing(decay):
    idle, unused = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3, requires_grad=True)
    idle.grad = torch.zeros(2, 3)
    optimizer = Dimuon([idle, unused], lr=0.5, weight_decay=decay)
    optimizer.step()
    assert (idle == 1 - 0.5 * decay).all() and (unused == 1).all()
    assert unused not in optimizer.state
