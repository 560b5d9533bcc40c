"""No sample is dropped by default for being rare or distant, and a dominant outlier is reported."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bridgematch as bm
from bridgematch.data.layout import Layout
from bridgematch.data.outliers import apply_outlier_policy, find_outliers
from bridgematch.data.snapshots import Marginals, Snapshot

QUICK_FIT = {"check": False, "backward": False, "steps": 60}
OUTLIERS = [(0, 1e8), (1, -999.0), (1, 1e300)]  # The endpoint's index, and the value


def sample_normal(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 2))


def build_frame(x):
    return pd.DataFrame(x, columns=["u", "v"])


def sample_with_outlier(endpoint_index, value):
    samples = [sample_normal(2000, 0), 2 * sample_normal(2000, 1)]
    samples[endpoint_index][5, 1] = value
    return samples


@pytest.mark.parametrize("convert", [np.asarray, build_frame])
@pytest.mark.parametrize(("endpoint_index", "value"), OUTLIERS)
def test_dominant_outlier_raises_with_row_value_and_setting(convert, endpoint_index, value):
    message = re.escape(f"row 6. Its value {value:g} in column") + ".*keep_wild_rows=true"
    with pytest.raises(bm.InputError, match=message):
        bm.fit(*map(convert, sample_with_outlier(endpoint_index, value)))


@pytest.mark.parametrize(
    ("settings", "endpoint_index", "value"),
    [
        ({"steps": 60, "components": 2}, *OUTLIERS[0]),
        ({"method": "icfm", "steps": 60, "width": 16, "standardise": True}, *OUTLIERS[1]),
        (
            {"method": "sf2m", "steps": 60, "width": 16, "blocks": 1, "block": 256, "pca": 2},
            *OUTLIERS[2],
        ),
    ],
)
def test_fit_without_the_outlier_equals_fit_to_the_other_samples(settings, endpoint_index, value):
    samples, x = sample_with_outlier(endpoint_index, value), sample_normal(100, 2)
    with pytest.warns(bm.RowWarning):
        bridge = bm.fit(*samples, keep_wild_rows=False, check=False, **settings)
    samples[endpoint_index] = np.delete(samples[endpoint_index], 5, 0)
    expected = bm.fit(*samples, check=False, **settings).transport(x, seed=0)
    np.testing.assert_array_equal(bridge.transport(x, seed=0), expected)


@pytest.mark.parametrize(("endpoint_index", "value"), OUTLIERS)
def test_policy_removes_exactly_the_outlier(endpoint_index, value):
    samples = sample_with_outlier(endpoint_index, value)
    marginals = Marginals(Layout((2,)), [Snapshot(torch.tensor(x)) for x in samples])
    with pytest.warns(bm.RowWarning, match=re.escape(f"row 6. Its value {value:g} in column 2")):
        result = apply_outlier_policy(marginals, keep_wild_rows=False)
    samples[endpoint_index] = np.delete(samples[endpoint_index], 5, 0)
    for snapshot, expected in zip(result.snapshots, samples, strict=True):
        np.testing.assert_array_equal(snapshot.x, expected)


@pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
def test_keep_wild_rows_trains_on_outlier():
    source, target = sample_normal(500, 0), sample_normal(500, 1)
    target[5, 1] = 500
    bridge = bm.fit(source, target, keep_wild_rows=True, components=1, **QUICK_FIT)
    assert bridge.transport(source, mean=True)[:, 1].mean() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("settings", "options"), [({"backward": False}, {}), ({"method": "icfm"}, {"solver": "dopri5"})]
)
def test_outlier_input_changes_no_other_output(settings, options):
    source = sample_normal(2000, 0)
    bridge = bm.fit(source, 2 * sample_normal(2000, 1), steps=100, check=False, **settings)
    with_outlier = source.copy()
    with_outlier[5] = 1e8
    result, expected = (bridge.transport(x, seed=0, **options) for x in (with_outlier, source))
    np.testing.assert_allclose(np.delete(result, 5, 0), np.delete(expected, 5, 0), atol=0.01)


@given(
    seed=st.integers(0, 1000), count=st.sampled_from([50, 2000]), dim=st.sampled_from([1, 3, 40])
)
def test_skew_sparse_counts_and_a_rare_cluster_have_no_outliers(seed, count, dim):
    rng = np.random.default_rng(seed)
    is_distant = np.arange(count) < max(2, count // 100)
    clusters = rng.normal(size=(count, dim)) + 500 * is_distant[:, None]
    for x in (rng.gamma(2, size=(count, dim)), rng.poisson(0.02, (count, dim)), clusters):
        with warnings.catch_warnings(action="error"):
            assert not find_outliers(torch.tensor(x).double(), max(1, count // 500))


@pytest.mark.parametrize("convert", [np.asarray, build_frame])
def test_rare_large_values_keep_their_total(convert):
    rng = np.random.default_rng(0)
    source, target = (np.c_[rng.normal(45, 10, 20_000), np.zeros(20_000)] for _ in range(2))
    source[:30, 1], target[:30, 1] = rng.normal(3000, 300, (2, 30))
    bridge = bm.fit(convert(source), convert(target), **QUICK_FIT)
    output = np.asarray(bridge.transport(convert(np.tile(source, (5, 1))), seed=0))
    assert output[:, 1].sum() / 5 == pytest.approx(target[:, 1].sum(), rel=0.2)


@pytest.mark.parametrize(
    ("convert", "method"),
    [pytest.param(np.asarray, "light_sbb", marks=pytest.mark.slow), (build_frame, "light_sb")],
)
def test_distant_cluster_keeps_its_mass(convert, method):
    source, target = sample_normal(20_000, 0), sample_normal(20_000, 1)
    target[:20] += 200
    settings = QUICK_FIT | {"components": 4, "steps": 80}
    bridge = bm.fit(convert(source), convert(target), method, **settings)
    output = np.asarray(bridge.transport(convert(np.tile(source, (10, 1))), seed=0))
    is_distant, is_central = (abs(output - centre).max(1) < 7 for centre in (200, 0))
    assert is_distant.sum() == pytest.approx(200, rel=0.3)
    assert (is_distant | is_central).mean() > 0.9999


@pytest.mark.parametrize("class_size", [3, 15])
@pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
def test_distant_class_is_kept(class_size):
    labels = np.where(np.arange(8000) < class_size, "rare", "common")
    offsets = 500 * (labels == "rare")[:, None]
    source, target = (sample_normal(8000, seed) + offsets for seed in (0, 1))
    bridge = bm.fit(source, target + 5, condition=(labels, labels), components=1, **QUICK_FIT)
    output = bridge.transport(source, condition=labels, seed=0)
    assert output[:class_size].mean() == pytest.approx(505, abs=1.5)


def test_distant_sample_with_half_the_weight_keeps_its_mass():
    source, target, weights = sample_normal(1000, 0), sample_normal(1000, 1), np.ones(1000)
    target[0], weights[0] = 100, 999
    bridge = bm.fit(source, target, weights=(None, weights), components=4, **QUICK_FIT)
    output = bridge.transport(sample_normal(10_000, 2), seed=0)
    assert (abs(output - 100).max(1) < 5).mean() == pytest.approx(0.5, abs=0.04)
