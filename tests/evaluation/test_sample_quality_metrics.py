"""The metrics of sample quality, against SciPy and closed forms."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from bridgematch.evaluation.metrics import sample_quality
from bridgematch.runtime.randomness import create_generator

UNROUNDED, NOISE = torch.randn(2, 300, 5, generator=create_generator(0), dtype=torch.float64)
X = UNROUNDED.round()
Y = X + NOISE * torch.arange(5)


def test_rank_correlation_is_the_median_of_spearman_correlations():
    expected = np.median([spearmanr(a, b).statistic for a, b in zip(X.T, Y.T, strict=True)])
    assert sample_quality.compute_rank_correlation(X, Y) == pytest.approx(expected)


def test_cost_ratio_is_relative_to_all_pairs():
    expected = (Y - X).square().sum(1).mean() / torch.cdist(X, Y).square().mean()
    assert sample_quality.compute_cost_ratio(X, Y) == pytest.approx(expected)


@pytest.mark.parametrize("dim", [2, 20])
def test_novelty_is_the_ratio_of_median_nearest_distances(dim):
    outputs, held_out, training = torch.randn(3, 101, dim, generator=create_generator(0)).double()
    first, second = (torch.cdist(x, training).amin(1).median() for x in (outputs, held_out))
    assert sample_quality.compute_novelty(outputs, held_out, training) == pytest.approx(
        first / second
    )


def test_copies_have_zero_novelty():
    assert sample_quality.compute_novelty(Y[:50], X, Y) == pytest.approx(0, abs=1e-3)


def test_classifier_auc_of_shifted_gaussians_is_near_the_optimum():
    x, y = torch.randn(2, 2000, 1, generator=create_generator(0))
    assert 0.68 < sample_quality.compute_classifier_auc(x, y + 1) < 0.77  # Φ(1/√2) = 0.76
