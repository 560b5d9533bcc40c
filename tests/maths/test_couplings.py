"""Couplings, against POT, SciPy and the Gaussian Schrödinger bridge."""

import numpy as np
import ot
import pytest
import torch
from helpers import compute_paired_covariance, compute_schrodinger_covariance, sample_gaussians
from scipy.spatial.distance import cdist

import bridgematch as bm
from bridgematch.data import samplers
from bridgematch.data.samplers import Pairing
from bridgematch.maths import couplings
from bridgematch.maths.couplings import EntropicCoupling, ExactCoupling, IndependentCoupling
from bridgematch.runtime.randomness import create_generator

X, Y = (torch.tensor(bm.sample_toy(name, 300)) for name in ("normal", "8gaussians"))


def compute_manhattan_costs(x_0, x_1):
    return torch.cdist(x_0, x_1, p=1)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.bfloat16,) * 2])
def test_exact_coupling_is_the_optimal_permutation(dtypes):
    x, y = X.to(dtypes[0]), Y.to(dtypes[1])
    i, j = ExactCoupling()(x, y)
    assert sorted(i.tolist()) == sorted(j.tolist()) == list(range(300))
    costs = cdist(x.double(), y.double(), "sqeuclidean")
    assert costs[i, j].mean() == pytest.approx(ot.emd2([], [], costs), rel=1e-10)


@pytest.mark.parametrize("y", [Y[:5].repeat(10, 1), torch.zeros(50, 2)])
def test_tied_costs_give_a_permutation(y):
    _, j = ExactCoupling()(torch.zeros(50, 2), y)
    assert sorted(j.tolist()) == list(range(50))


@pytest.mark.filterwarnings("ignore:numItermax")
def test_simplex_that_reaches_its_iteration_limit_raises():
    with pytest.raises(bm.NumericalError, match="Exact optimal transport failed"):
        couplings.solve_exact_plan(X, Y[:200], max_iterations=10)


def test_exact_coupling_minimises_a_custom_cost():
    costs = cdist(X, Y, "cityblock")
    i, j = ExactCoupling(compute_manhattan_costs)(X, Y)
    assert costs[i, j].mean() == pytest.approx(ot.emd2([], [], costs), rel=1e-10)


def test_negative_custom_cost_reverses_the_order():
    x = torch.arange(5.0)[:, None]
    i, j = ExactCoupling(lambda x_0, x_1: -(x_0 - x_1.T).square())(x, x)
    assert torch.equal(i, 4 - j)


def test_custom_cost_of_the_wrong_shape_is_rejected():
    with pytest.raises(bm.InputError, match=r"with shape \(300, 300\), not \(300,\)"):
        ExactCoupling(lambda x_0, x_1: (x_0 - x_1).norm(dim=1))(X, Y)


@pytest.mark.parametrize(
    "cost, costs",
    [(None, cdist(X, Y, "sqeuclidean") / 2), (compute_manhattan_costs, cdist(X, Y, "cityblock"))],
    ids=["default", "custom"],
)
def test_entropic_plan_equals_that_of_pot(cost, costs):
    expected = ot.sinkhorn([], [], costs, 0.8, stopThr=1e-12)
    (plan,) = couplings.solve_entropic_plans(X[None], Y[None], 0.8, 1e-9, cost=cost)
    np.testing.assert_allclose(plan, expected, atol=1e-9)


@pytest.mark.parametrize("eps", [0.2, 2.0])
def test_entropic_pairs_have_the_covariance_of_the_gaussian_bridge(eps, device):
    x, y = (
        torch.tensor(z, dtype=torch.float32, device=device) for z in sample_gaussians(1, 2, 1500)
    )
    i, j = EntropicCoupling(eps, 50)(x, y, torch.Generator(device).manual_seed(0))
    assert compute_paired_covariance(x[i], y[j]) == pytest.approx(
        compute_schrodinger_covariance(1, 2, eps), rel=0.015
    )


def test_entropic_plan_tends_to_the_exact_one_at_small_eps():
    plan = couplings.solve_entropic_plan(X.float() + 1000, Y.float(), 1e-3)
    assert (plan.sum(0) - 1 / 300).abs().sum() / 2 < 1e-3
    assert (plan.sum(1) - 1 / 300).abs().sum() / 2 < 1e-6
    costs = torch.cdist(X, Y).square()
    expected = float(costs[ExactCoupling()(X, Y)].mean())
    assert float((plan * costs).sum()) == pytest.approx(expected, rel=0.003)


def test_unconverged_entropic_plan_raises():
    with pytest.raises(bm.NumericalError, match="did not converge"):
        couplings.solve_entropic_plan(X, Y, 1e-3, max_rounds=3)


def test_batched_plans_equal_separate_plans():
    x_0, x_1 = torch.randn(2, 4, 16, 2, generator=create_generator(0), dtype=torch.float64)
    blocks = zip(x_0, x_1[:, :12], strict=True)
    expected = torch.stack([couplings.solve_entropic_plan(*block, 0.5, 1e-9) for block in blocks])
    plans = couplings.solve_entropic_plans(x_0, x_1[:, :12], 0.5, 1e-9)
    torch.testing.assert_close(plans, expected, atol=1e-8, rtol=0)


def test_batched_pairing_limits_the_size_of_each_solve(monkeypatch):
    solve, batch_sizes = couplings.solve_entropic_plans, []

    def record_batch_size(x_0, *arguments, **keywords):
        batch_sizes.append(len(x_0))
        return solve(x_0, *arguments, **keywords)

    monkeypatch.setattr(samplers, "CPU_SINKHORN_NUMEL", 3 * 8 * (8 + 1))
    monkeypatch.setattr(couplings, "solve_entropic_plans", record_batch_size)
    x = torch.arange(8.0)[:, None]
    i, j = Pairing(EntropicCoupling(0.02, 2), 8, 7).indices(x, x.flip(0), create_generator(0))
    assert batch_sizes == [3, 3, 1]
    assert torch.equal(i, 7 - j) and i.bincount().tolist() == [14] * 8


@pytest.mark.parametrize(
    "coupling", [IndependentCoupling(), ExactCoupling(), EntropicCoupling(1.0)]
)
def test_pairs_stay_within_their_label(coupling):
    labels_0, labels_1 = (X[:, 0] > 0).long(), (Y[:, 0] < 0.5).long()
    i, j = couplings.pair_within(coupling, X, Y, labels_0, labels_1, create_generator(0))
    assert torch.equal(labels_0[i], labels_1[j]) and len(i) >= 300


def test_pairing_uses_every_sample_equally_often():
    i, j = Pairing(ExactCoupling(), block=100, blocks=6).indices(X, Y[:200], create_generator(0))
    assert set(i.bincount().tolist()) == {2} and set(j.bincount().tolist()) == {3}
