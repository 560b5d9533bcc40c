"""Well-separated clusters are found, and connected distributions are not split."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from bridgematch.maths.separated_clusters import count_separated_clusters, find_separated_clusters


@pytest.mark.parametrize(("cluster_count", "dim"), [(2, 1), (3, 30), (8, 6)])
def test_clusters_along_a_line_are_recovered(cluster_count, dim):
    rng = np.random.default_rng(0)
    labels, x = rng.integers(cluster_count, size=2000), rng.normal(size=(2000, dim))
    x[:, 0] += 10 * labels
    assert adjusted_rand_score(labels, find_separated_clusters(torch.tensor(x))) > 0.99


@pytest.mark.parametrize("case", ["normal", "collinear", "binary feature"])
def test_unimodal_continuous_features_give_one_cluster(case):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    samples = {
        "normal": x,
        "collinear": x[:, :1] * [1, 2, 3],
        "binary feature": np.c_[x[:, 1:], 50 * (x[:, 0] > 0)],
    }
    assert count_separated_clusters(torch.tensor(samples[case])) == 1
