"""A discrete approximation of a low-dimensional sample, by a few thousand weighted points."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from bridgematch.maths.anonymity import MIN_GROUP_SIZE, merge_small_groups

type Array = NDArray[np.float64]

MAX_SEEDING_SAMPLE_COUNT, LLOYD_ITERATIONS, DENSITY_NEIGHBOUR_COUNT = 30_000, 3, 24


@dataclass(frozen=True)
class Atoms:
    """K points, each of which is the mean of at least `MIN_GROUP_SIZE` samples.

    Attributes:
        points: The means, (K, d).
        mass: The fraction of the samples that each represents, (K,).
        inertia: The mean squared distance of those samples from their point, (K,).
    """

    points: Tensor
    mass: Tensor
    inertia: Tensor

    @classmethod
    def from_clusters(cls, x: Tensor, max_count: int) -> Self:
        """Return at most `max_count` k-means centres of the shuffled samples `x`, (n, d)."""
        samples = x.detach().cpu().double().numpy()
        count = min(max_count, max(1, len(samples) // MIN_GROUP_SIZE))
        points = _select_seeds(samples[:MAX_SEEDING_SAMPLE_COUNT], count)
        for _ in range(LLOYD_ITERATIONS):
            points = _summarise_groups(samples, KDTree(points).query(samples)[1])[0]
        return cls._from_labels(x, KDTree(points).query(samples)[1])

    @classmethod
    def from_intervals(cls, x: Tensor, first_ranks: NDArray[np.int64]) -> Self:
        """Return the means of the runs of sorted samples `x` (n, 1) that begin at `first_ranks`."""
        return cls._from_labels(x, np.searchsorted(first_ranks, np.arange(len(x)), "right"))

    @classmethod
    def _from_labels(cls, x: Tensor, labels: NDArray[np.int64]) -> Self:
        """Summarise each group of samples, after merging those that are too small to store."""
        samples = x.detach().cpu().double()
        merged = merge_small_groups(samples, torch.from_numpy(labels))
        summaries = _summarise_groups(samples.numpy(), merged.numpy())
        return cls(*(torch.from_numpy(array).to(x.device) for array in summaries))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Invert `tensors`."""
        return cls(tensors["points"], tensors["mass"], tensors["spread"])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        return {"points": self.points, "mass": self.mass, "spread": self.inertia}

    @property
    def variance(self) -> Tensor:
        """The variance (d,) of the weighted points."""
        return self.mass @ (self.points - self.mass @ self.points).square()

    def to(self, device: torch.device) -> Self:
        """Return the atoms on `device`."""
        return self.from_tensors({key: x.to(device) for key, x in self.tensors.items()})

    def is_valid(self, dim: int) -> bool:
        """Return whether stored atoms have `dim` dimensions, equal lengths and positive masses."""
        shapes, count = [x.shape for x in self.tensors.values()], len(self.mass)
        return shapes == [(count, dim), (count,), (count,)] and bool(self.mass.min() > 0)


def _summarise_groups(samples: Array, labels: NDArray[np.int64]) -> tuple[Array, Array, Array]:
    """Return the mean, the mass and the inertia of each non-empty group."""
    labels = (np.cumsum(np.bincount(labels) > 0) - 1)[labels]
    sizes = np.bincount(labels)
    means = np.stack([np.bincount(labels, column) / sizes for column in samples.T], 1)
    inertia = np.bincount(labels, ((samples - means[labels]) ** 2).sum(1)) / sizes
    return means, sizes / len(samples), inertia


def _select_seeds(samples: Array, count: int) -> Array:
    """Select initial centres by farthest-point sampling, weighted by the local density.

    The seeds are evenly spaced, and as dense as the square root of the samples' density.
    """
    samples = np.unique(samples, axis=0)
    if len(samples) <= count:
        return samples
    radii = KDTree(samples).query(samples, [min(DENSITY_NEIGHBOUR_COUNT, len(samples))])[0][:, 0]
    columns, weights = samples.T.copy(), 1 / radii.clip(1e-150)
    indices, distances = [int(weights.argmax())], np.full(len(samples), np.inf)
    while len(indices) < count:
        squares = sum((column - column[indices[-1]]) ** 2 for column in columns)
        indices.append(int(np.minimum(distances, squares * weights, out=distances).argmax()))
    return samples[indices]
