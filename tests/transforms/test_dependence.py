"""The same numbers fit equally well as an array and as a data frame."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bridgematch as bm

FORWARD_ONLY = {"method": "light_sb", "check": False, "backward": False}


def create_frame(x):
    return pd.DataFrame(x).add_prefix("c")


def compute_tail_dependence(x):
    is_extreme = (x < np.quantile(x, 0.01, 0)).astype(float)
    joint = is_extreme.T @ is_extreme / is_extreme.sum(0)
    return joint[np.triu_indices(x.shape[1], 1)].mean()


def sample_student_t(seed, count=5000):
    rng = np.random.default_rng(seed)
    normal = np.sqrt(0.5) * (rng.normal(size=(count, 1)) + rng.normal(size=(count, 10)))
    return normal / np.sqrt(rng.chisquare(3, (count, 1)) / 3)


@pytest.mark.parametrize("convert", [np.asarray, create_frame])
def test_student_tails_and_tail_dependence(convert):
    x = sample_student_t(0)
    output = np.asarray(bm.fit("noise", convert(x), **FORWARD_ONLY).generate(50_000, seed=0))
    assert np.quantile(output, 0.001) == pytest.approx(np.quantile(x, 0.001), rel=0.1)
    assert compute_tail_dependence(output) == pytest.approx(compute_tail_dependence(x), abs=0.05)


def test_tail_dependence_with_skewed_marginals():
    x = np.exp(stats.norm.ppf(stats.t.cdf(sample_student_t(1), 3)))
    output = (
        bm.fit("noise", create_frame(x), **FORWARD_ONLY | {"method": None})
        .generate(50_000, seed=0)
        .to_numpy()
    )
    assert stats.ks_2samp(output[:, 0], x[:, 0]).statistic < 0.03
    expected = compute_tail_dependence(sample_student_t(2, 200_000))  # the population value
    assert compute_tail_dependence(output) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "convert", [np.asarray, create_frame, lambda x: create_frame(x * [1e3, 1])]
)
def test_rows_stay_in_their_clusters(convert):
    rng = np.random.default_rng(0)
    centres = np.c_[20.0 * (np.arange(2000) % 5), np.zeros(2000)]
    source, target = (convert(centres + shift + rng.normal(size=(2000, 2))) for shift in (0, 1))
    output = np.asarray(bm.fit(source, target, **FORWARD_ONLY).transport(source, seed=0))
    position = output[:, 0] / np.asarray(convert(np.ones((1, 2))))[0, 0] - 1
    nearest_centre = 20 * (position / 20).round()
    assert (nearest_centre != centres[:, 0]).mean() < 0.02
    assert abs(position - nearest_centre).max() < 6


def test_independent_bimodal_columns_keep_their_gaps():
    rng = np.random.default_rng(0)
    x = create_frame(rng.choice([-10, 10], (2000, 8)) + rng.normal(size=(2000, 8)))
    output = bm.fit("noise", x, steps=60, **FORWARD_ONLY).generate(2000, seed=0)
    assert (output.abs() < 5).to_numpy().mean() < 0.02
