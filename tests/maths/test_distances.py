"""Distances between samples, against SciPy, POT and closed forms."""

import numpy as np
import ot
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import bridgematch as bm
from bridgematch.maths import distances
from bridgematch.runtime.randomness import create_generator


def sample_toy(name, count, seed=0):
    return torch.tensor(bm.sample_toy(name, count, seed))


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_w2_equals_that_of_pot(repeat_count):
    x, y = sample_toy("normal", 200), sample_toy("moons", 200) + 1e4
    expected = ot.emd2([], [], cdist(x, y, "sqeuclidean")) ** 0.5
    actual = distances.compute_wasserstein2(x, y.repeat(repeat_count, 1))
    assert actual == pytest.approx(expected, rel=1e-12)


def test_w2_rejects_too_many_samples():
    with pytest.raises(bm.InputError, match="energy distance"):
        distances.compute_wasserstein2(torch.zeros(50_000, 2), torch.zeros(50_000, 2))


@pytest.mark.parametrize("dim", [1, 2, 50])
def test_sliced_w2_of_a_shift_is_its_size(dim):
    x = torch.randn(500, dim, generator=create_generator(0), dtype=torch.float64)
    assert distances.compute_sliced_wasserstein2(x + 0.3, x) == pytest.approx(0.3)


def test_mean_distance_within_a_sample_equals_that_of_scipy():
    x = sample_toy("moons", 1500)  # It spans several blocks.
    assert distances.compute_mean_distance(x) == pytest.approx(pdist(x).mean(), rel=1e-5)


def test_energy_distance_equals_that_of_scipy_despite_an_offset():
    x, y = sample_toy("normal", 3000)[:, :1], sample_toy("moons", 2000)[:, :1]
    expected = stats.energy_distance(x[:, 0], y[:, 0]) ** 2
    assert distances.compute_energy_distance(x + 1e6, y + 1e6) == pytest.approx(expected, abs=0.003)


def test_energy_distance_is_unbiased():
    samples = sample_toy("moons", 12_000).view(300, 2, 20, 2)
    estimates = [distances.compute_energy_distance(x, y) for x, y in samples]
    assert abs(np.mean(estimates)) < 3 * stats.sem(estimates)


def test_ks_distances_equal_those_of_scipy():
    x, noise = torch.randn(2, 300, 5, generator=create_generator(0), dtype=torch.float64)
    x, y = x.round(), (x.round() + noise * torch.arange(5))[:200]
    expected = [stats.ks_2samp(a, b).statistic for a, b in zip(x.T, y.T, strict=True)]
    np.testing.assert_allclose(distances.compute_ks_distances(x, y), expected, atol=1e-6)


def test_grid_tv_of_shifted_gaussians_has_its_closed_form():
    x, y = sample_toy("normal", 500_000), sample_toy("normal", 500_000, 1) + torch.tensor([1.0, 0])
    assert distances.compute_grid_tv(x, y) == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.005)


def test_grid_tv_clips_samples_into_the_border_bins():
    x = sample_toy("normal", 100)
    assert distances.compute_grid_tv(x + 100, x + 200) == 0


@pytest.mark.parametrize("name, baseline", [("moons", 0.019), ("8gaussians", 0.041)])
def test_toy_distributions_have_their_published_grid_tv_baselines(name, baseline):
    actual = distances.compute_grid_tv(sample_toy(name, 200_000), sample_toy(name, 200_000, 1))
    assert actual == pytest.approx(baseline, abs=0.002)


def test_runner_wide_moons_are_standardised_by_one_scalar():
    x = sample_toy("runner_wide_moons", 500_000)
    assert (float(x.mean()), float(x.std())) == pytest.approx((0, 7), abs=0.02)
