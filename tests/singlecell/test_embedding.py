"""Velocities are projected by an embedding's Jacobian, from approximate nearest neighbours."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from bridgematch.maths.neighbours import NeighbourIndex
from bridgematch.singlecell.embedding import project_velocity


def test_projection_matches_the_analytic_jacobian():
    x = torch.rand(3000, 2, generator=torch.Generator().manual_seed(0))
    embedding = torch.stack([x[:, 0] ** 2 + x[:, 1], 3 * x[:, 1]], 1)
    result = project_velocity(x, torch.tensor([1.0, -1]).expand(3000, 2), embedding)
    expected = torch.stack([2 * x[:, 0] - 1, torch.full((3000,), -3.0)], 1)
    assert (result - expected).norm() < 0.12 * expected.norm()


@pytest.mark.parametrize(("count", "min_recall"), [(1000, 0.999), (12_000, 0.9)])
def test_neighbour_recall_against_a_kd_tree(count, min_recall):
    reference, queries = np.random.default_rng(0).normal(1e4, 1, (2, count, 3))
    result = NeighbourIndex(torch.tensor(reference), 5)(torch.tensor(queries[:1000])).numpy()
    expected = KDTree(reference).query(queries[:1000], 5)[1]
    assert (result[:, :, None] == expected[:, None]).any(2).mean() > min_recall
