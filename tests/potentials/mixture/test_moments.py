"""Weighted group moments, against NumPy."""

import numpy as np
import pytest
import torch

from bridgematch.potentials.mixture.moments import compute_group_moments


@pytest.mark.parametrize(
    "dim, group_count", [(3, 4), (8, 4), (8, 20), (9, 20)], ids=["small", "loop", "even", "odd"]
)
def test_moments_equal_numpy_with_one_pooled_pseudo_sample(dim, group_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, dim)) @ rng.normal(size=(dim, dim))
    weights = rng.uniform(0.1, 1, (group_count, 300))
    sizes = weights.sum(1)[:, None, None]
    scatters = sizes * np.stack([np.cov(x.T, aweights=w, bias=True) for w in weights])
    means, covariances = compute_group_moments(torch.tensor(x), torch.tensor(weights), True)
    np.testing.assert_allclose(means, [np.average(x, 0, w) for w in weights])
    np.testing.assert_allclose(
        covariances, (scatters + scatters.sum(0) / sizes.sum()) / (sizes + 1)
    )


def test_shrinkage_reduces_spurious_correlations_and_keeps_variances():
    x = torch.randn(60, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights = torch.ones(1, 60, dtype=torch.float64)
    raw, shrunk = (compute_group_moments(x, weights, True, value)[1][0] for value in (0.0, 1.0))
    torch.testing.assert_close(shrunk.diag(), raw.diag())
    assert shrunk.triu(1).norm() < 0.3 * raw.triu(1).norm()
