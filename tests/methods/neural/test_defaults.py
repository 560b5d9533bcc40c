"""The rules that choose null settings from the data."""

import numpy as np
import pytest
import torch
from small_fits import allow_unconverged_fits

import bridgematch as bm
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.neural.defaults import (
    select_ipf_sizes,
    select_subspace_dim,
)
from bridgematch.runtime.randomness import create_generator


def sample_low_rank(rank, seed, count=1500, dim=160):
    generator = create_generator(seed)
    factors = torch.randn(count, rank, generator=generator)
    signal = factors @ torch.randn(rank, dim, generator=generator)
    return signal + 0.3 * torch.randn(count, dim, generator=generator)


def test_ipf_gets_the_iterations_that_sinkhorn_needs():
    """Exact Sinkhorn iterations from the reference process are the independent solver."""
    x, y = (bm.sample_toy(f"runner_wide_{name}", 600) for name in ("moons", "8gaussians"))
    kernel = (-torch.cdist(*(torch.tensor(z - z.mean(0)) for z in (x, y))).square() / 2).exp()
    sizes = select_ipf_sizes(2 / (x.var(0).mean() + y.var(0).mean()), None)
    scaling, marginal_errors = torch.ones(600).double(), []
    for _ in range(sizes["iterations"]):
        column_sums = (kernel @ scaling).reciprocal() @ kernel
        marginal_errors.append((scaling * column_sums - 1).abs().mean() / 2)
        scaling = 1 / column_sums
    assert marginal_errors[-1] < 0.01 < 0.05 < marginal_errors[11]


@pytest.mark.parametrize("rank, count, expected", [(5, 1500, 32), (0, 1500, 0), (5, 300, 0)])
def test_subspace_needs_a_low_rank_signal_and_enough_samples(rank, count, expected):
    pairs = Pairs(sample_low_rank(rank, 0, count), sample_low_rank(rank, 1, count), paired=False)
    assert select_subspace_dim(pairs) == expected


@allow_unconverged_fits
def test_default_subspace_network_starts_as_the_gaussian_flow(tmp_path):
    source, target = sample_low_rank(5, 0), sample_low_rank(5, 1)
    settings = {"steps": 1, "lr": 1e-9, "solver_steps": 24, "check": False}
    bm.fit(source, target, "icfm", **settings).save(tmp_path / "model")
    bridge = bm.load(tmp_path / "model")
    actual, expected = (np.cov(x.T) for x in (bridge.transport(source), target))
    assert bridge.settings["subspace_dim"] == 32
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("method, subspace_dim", [("otcfm", 2), ("icfm", 161)])
def test_invalid_subspace_raises(method, subspace_dim):
    with pytest.raises(bm.InputError, match=f"subspace_dim={subspace_dim}"):
        bm.fit(sample_low_rank(5, 0), sample_low_rank(5, 1), method, subspace_dim=subspace_dim)
