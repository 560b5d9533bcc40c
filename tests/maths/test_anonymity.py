"""Every stored summary aggregates at least five samples."""

import numpy as np
import pytest
import torch

from bridgematch.maths.anonymity import compute_lower_bound, merge_small_groups, microaggregate


def test_merged_groups_have_five_distinct_samples():
    x = torch.tensor(np.random.default_rng(0).normal(size=(300, 3))).repeat_interleave(3, 0)
    labels = merge_small_groups(x, torch.arange(300).repeat_interleave(3))
    assert labels.bincount().min() >= 15 and labels.max() > 20


@pytest.fixture(scope="module")
def sorted_values():
    rng = np.random.default_rng(0)
    return torch.tensor(np.sort(np.r_[rng.normal(0, 1, 103), rng.normal(100, 1, 7)]))


def test_microaggregation_keeps_mean_order_and_gap(sorted_values):
    result = microaggregate(sorted_values)
    assert float(result.mean()) == pytest.approx(float(sorted_values.mean()))
    assert (result.diff() >= 0).all() and (result - sorted_values).abs().max() < 1


def test_microaggregation_keeps_no_value(sorted_values):
    assert not torch.isin(microaggregate(sorted_values), sorted_values).any()


def test_bound_is_exact_only_if_five_samples_share_it():
    assert compute_lower_bound(torch.tensor([2.0] * 5 + [3, 4, 5, 6])) == 2
    assert compute_lower_bound(torch.tensor([2.0] * 4 + [3, 4, 5, 6])) < 2
