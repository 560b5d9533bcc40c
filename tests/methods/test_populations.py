"""Sample weights act like repeated samples, and invalid population settings are rejected."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bridgematch as bm
from bridgematch.data.weights import repeat_by_weight

rng = np.random.default_rng(0)
SOURCE, TARGET = rng.normal(size=(600, 2)), rng.normal([1, 0], [1.3, 0.8], (600, 2))


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40).filter(any))
def test_repeat_counts_are_within_one_of_their_expectation(weights):
    weights = torch.tensor(weights, dtype=torch.float64)
    indices = repeat_by_weight(weights, torch.Generator().manual_seed(0))
    counts, relative_weights = indices.bincount(minlength=len(weights)), weights / weights.max()
    expected_counts = relative_weights / relative_weights.sum() * len(indices)
    assert (counts - expected_counts).abs().max() < 1 + 1e-9
    assert not counts[weights == 0].any()


@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
@pytest.mark.parametrize("method", ["light_sb", "neural_ot"])
def test_integer_weights_equal_repeated_samples(method):
    weights = np.arange(600) % 4
    weighted = bm.fit(SOURCE, TARGET, method, weights=(None, weights), steps=20, check=False)
    repeated = bm.fit(SOURCE, TARGET.repeat(weights, 0), method, steps=20, check=False)
    np.testing.assert_allclose(
        weighted.transport(SOURCE, seed=0), repeated.transport(SOURCE, seed=0)
    )


@pytest.mark.parametrize(
    ("method", "settings"),
    [("light_sb", {"components": 2, "backward": False}), ("icfm", {"steps": 300, "width": 32})],
)
def test_exponential_weights_shift_a_gaussian_by_their_rate(method, settings):
    source, target = np.random.default_rng(1).normal(size=(2, 6000, 1))
    weights = None, np.exp(0.7 * target[:, 0])
    bridge = bm.fit(source, target, method, weights=weights, **settings)
    assert bridge.transport(source, seed=0).mean() == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": (-np.ones(600), None)}, "negative, but the source"),
        ({"weights": (None, np.zeros(600))}, "of the target are zero"),
        ({"weights": (np.r_[np.nan, np.ones(599)], None)}, "missing value in row 1"),
        ({"weights": (np.ones(5), None)}, "has 600 rows"),
        ({"weights": np.ones(600)}, "2 entries"),
        ({"growth": (np.full(600, 900.0), None)}, "logarithm"),
        ({"growth": (np.ones(600), None), "unbalanced": True}, "not both"),
        ({"sizes": "rows"}, "requires unbalanced=True"),
        ({"sizes": [1, 2, 3], "unbalanced": True}, "one size for each"),
    ],
)
def test_invalid_weights_growth_or_sizes_are_rejected(settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(SOURCE, TARGET, **settings)
