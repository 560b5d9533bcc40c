"""The post-fit checks pass a good fit and warn about a poor one. A `FitWarning` fails a test."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer

import bridgematch as bm
from bridgematch.evaluation.metrics.sample_quality import compute_classifier_auc, compute_novelty


def sample_curve(count, seed, dim=16):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, (count, 1))
    points = np.sin(angle * (1 + np.arange(dim) % 3) + np.arange(dim) ** 2)
    return torch.tensor(points + rng.normal(0, 0.03, points.shape))


def sample_noise(count, seed, dim=16):
    return torch.tensor(np.random.default_rng(seed).normal(size=(count, dim)))


def split_breast_cancer():
    rows = np.random.default_rng(0).permutation(load_breast_cancer().data)
    return rows[:284], rows[284:] + rows.std(0) / 2


def fit_underfitted_curve(**settings):
    source, target = sample_noise(3000, 0), sample_curve(3000, 1)
    return bm.fit(source, target, "light_sb", covariance="principal", backward=False, **settings)


def test_default_fit_of_a_high_dimensional_curve_passes():
    target, held_out = sample_curve(3000, 1), sample_curve(1000, 2)
    bridge = bm.fit(sample_noise(3000, 0), target, backward=False)
    outputs = bridge.transport(sample_noise(1000, 3), seed=0)
    assert compute_classifier_auc(outputs, held_out) < 0.65
    assert compute_novelty(outputs, held_out, target) > 0.9


def test_classifier_check_warns_about_an_underfitted_curve():
    with pytest.warns(bm.FitWarning, match="classifier distinguishes"):
        fit_underfitted_curve()


@pytest.mark.parametrize("settings", [{"check": False}, {"check_thresholds": {"max_auc": 1}}])
def test_settings_disable_the_classifier_check(settings, recwarn):
    fit_underfitted_curve(steps=60, **settings)
    assert not [record for record in recwarn if record.category is bm.FitWarning]


def test_unknown_threshold_is_rejected():
    with pytest.raises(bm.InputError, match=r"check_thresholds\.max_auc"):
        fit_underfitted_curve(check_thresholds={"max_aux": 1})


def test_smaller_eps_brings_a_mixture_closer_to_the_optimal_map():
    def apply_optimal_map(x):  # the gradient of a convex function
        return 0.3 * x + 1.5 * torch.tanh(3 * x[:, :1]) * torch.eye(8)[0] + 0.1 * x**3

    source, target = sample_noise(4000, 0, 8), apply_optimal_map(sample_noise(4000, 1, 8))
    x = sample_noise(2000, 2, 8)
    outputs = [
        bm.fit(source, target, "light_sb", eps=eps, backward=False, check=False).transport(
            x, seed=0
        )
        for eps in (0.2, 0.01)
    ]
    outputs.append(x @ torch.linalg.lstsq(x, apply_optimal_map(x)).solution)
    errors = [(y - apply_optimal_map(x)).square().mean() for y in outputs]
    large_eps_error, small_eps_error, linear_error = errors
    assert small_eps_error < 0.75 * min(large_eps_error, linear_error)


def test_check_warns_when_noise_dominates_low_variance_columns():
    with pytest.warns(bm.FitWarning, match="independent of their inputs"):
        bm.fit(*split_breast_cancer(), standardise=False, backward=False, components=1, steps=60)


def test_default_standardisation_of_low_variance_columns_passes():
    bridge = bm.fit(*split_breast_cancer(), backward=False)
    assert bridge.settings["standardise"] == "quantiles"


def test_check_warns_about_negative_counts():
    source, target = (np.random.default_rng(i).poisson(1 + i, (1500, 2)) for i in (0, 1))
    with pytest.warns(bm.FitWarning, match="column . is negative in"):
        bm.fit(source, target, standardise=False, kinds="real", components=1)
