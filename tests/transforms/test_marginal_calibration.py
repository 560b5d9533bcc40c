"""The correction of column marginals that a Gaussian mixture misfits."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

import bridgematch as bm
from bridgematch.maths.pairs import Pairs
from bridgematch.transforms.marginal_calibration import fit_marginal_calibration

QUICK = {"components": 4, "covariance": "full", "steps": 50, "backward": False, "check": False}


def sample_saturated(seed, count=4000, dim=16):
    """Return columns that saturate at ±1."""
    rng = np.random.default_rng(seed)
    return np.tanh(2 * rng.normal(size=(count, dim))) + rng.normal(0, 0.1, (count, dim))


def sample_normal(seed, count=4000, dim=16):
    return np.random.default_rng(seed).normal(size=(count, dim))


def calibrate(source, target):
    return fit_marginal_calibration(Pairs(torch.tensor(source), torch.tensor(target), False))


def test_gaussian_clusters_are_not_calibrated():
    clusters = sample_normal(1) + 4 * sample_normal(2, 5).repeat(800, 0)
    assert calibrate(sample_normal(0), clusters) is None


def test_endpoint_that_fits_is_only_centred():
    source = torch.tensor(sample_normal(0))
    transform = calibrate(source.numpy(), sample_saturated(1))
    torch.testing.assert_close(transform.forward(source, 0.0), source - source.mean(0))


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_calibrated_samples_keep_their_units(unit):
    target = torch.tensor(unit * sample_saturated(1))
    z = calibrate(unit * sample_normal(0), target.numpy()).forward(target, 1.0)
    assert (z - target).std() < 0.4 * target.std()


def test_constant_and_discrete_columns_are_only_centred():
    target = torch.tensor(sample_saturated(1))
    target[:, 0], target[:, 1] = 3.0, target[:, 1].round()
    z = calibrate(sample_normal(0), target.numpy()).forward(target, 1.0)
    torch.testing.assert_close(z[:, :2], (target - target.mean(0))[:, :2])


@pytest.mark.parametrize(
    "settings, is_calibrated",
    [({}, True), ({"eps": 0.4}, False), ({"eps": 0.4, "calibrate_marginals": True}, True)],
)
def test_fit_matches_saturated_marginals_unless_eps_is_given(settings, is_calibrated):
    bridge = bm.fit(sample_normal(0), sample_saturated(1), "light_sb", **QUICK | settings)
    outputs = bridge.transport(sample_normal(2), seed=0)
    distance = np.median(ks_2samp(outputs, sample_saturated(3), method="asymp").statistic)
    assert distance < 0.04 if is_calibrated else distance > 0.08
