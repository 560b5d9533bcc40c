"""The CPU kernels for many dimensions, against autograd and the plain formulas."""

import pytest
import torch

from bridgematch.potentials.mixture import sparse_quadratics
from bridgematch.potentials.mixture.quadratics import Quadratics
from bridgematch.potentials.mixture.sparse_quadratics import SparseQuadratics


@pytest.fixture(
    params=[(8, 0.01), (9, 0.01), (8, 100.0), (9, 100.0)],
    ids=["even-sparse", "odd-sparse", "even-dense", "odd-dense"],
)
def case(request, monkeypatch):
    """Return both implementations and points. At small eps, one component dominates a point."""
    monkeypatch.setattr(sparse_quadratics, "SPARSE_COMPONENT_OVERHEAD", 0)
    (dim, eps), generator = request.param, torch.Generator().manual_seed(0)
    centre, slope, curvature, y, matrices = (
        torch.randn(*shape, generator=generator, dtype=torch.float64)
        for shape in [(40, dim), (40, dim), (40, dim), (dim, 50), (40, dim, dim)]
    )
    arguments = centre, centre[:, 0], slope, curvature, torch.linalg.qr(matrices)[0], eps
    return SparseQuadratics(*arguments), Quadratics(*arguments), y


def test_value_equals_plain_formula(case):
    sparse, plain, y = case
    torch.testing.assert_close(sparse(y), plain(y))


def test_gradient_equals_autograd(case):
    sparse, plain, y = case
    (expected,) = torch.autograd.grad(plain(y.requires_grad_()).sum(), y)
    torch.testing.assert_close(sparse.compute_gradient(y.detach()), expected)


def test_hessian_equals_plain_formula(case):
    sparse, plain, y = case
    expected = plain.compute_hessians(y)
    torch.testing.assert_close(sparse.compute_hessians(y), expected, atol=1e-4, rtol=1e-6)


def test_selected_product_equals_mixing_with_one_hot_weights(case):
    sparse, plain, y = case
    indices = torch.randint(40, (50,), generator=torch.Generator().manual_seed(1))
    expected = plain.build_mixed_operator(plain.hessians, torch.eye(40).double()[:, indices])(y).T
    for quadratics in (sparse, plain):
        actual = quadratics.multiply_selected(plain.hessians, indices, y.T)
        torch.testing.assert_close(actual, expected)
