"""Find axes along which two samples both split into independent blocks of a few coordinates.

An isotropic Gaussian window is a product in any axes, so the windowed covariance of a product
distribution is diagonal in that product's axes. The axes that diagonalise many such covariances are
then refined by maximum likelihood, which a gap or an edge in the density makes far more accurate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.csgraph import connected_components
from torch import Generator, Tensor

from bridgematch.potentials.joint_diagonalisation import apply_cayley_rotation, diagonalise_jointly
from bridgematch.runtime.randomness import sample_balanced_indices, subsample

WINDOW_COUNT, MAX_WINDOW_SAMPLE_COUNT = 48, 20_000
WINDOW_VARIANCE = 0.25  # as a fraction of the median squared distance
NEWTON_ITERATIONS, HISTOGRAM_BIN_COUNT = 10, 1024
MIN_BANDWIDTH = 0.06  # in standard deviations
RANK_CLASS_COUNT = 6  # for each coordinate, in the contingency tables
MAX_CONTINGENCY = 0.005  # A smaller mean square contingency counts as independence.
NEIGHBOUR_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Factorisation:
    """A rotation, and a partition of the rotated coordinates into independent blocks.

    Attributes:
        axes: The rotation, (d, d).
        sizes: The number of consecutive axes in each block.
    """

    axes: Tensor
    sizes: list[int]

    @classmethod
    def create_single_block(cls, dim: int) -> Self:
        """Return the trivial factorisation of `dim` coordinates."""
        return cls(torch.eye(dim, dtype=torch.float64), [dim])

    @classmethod
    def fit(
        cls, x_0: Tensor, x_1: Tensor, distinct_counts: Sequence[int], generator: Generator
    ) -> Self:
        """Find the factorisation that two samples share.

        Args:
            x_0: Centred and shuffled source samples on the CPU, (n, d).
            x_1: Target samples of the same form, (m, d).
            distinct_counts: The number of distinct samples in each.
            generator: The source of the windows' centres and of the shuffles.

        Returns:
            The factorisation, which has one block if the samples are not products.
        """
        samples, dim = [x_0, x_1], x_0.shape[1]
        covariances = torch.cat(
            [_compute_local_covariances(x[:MAX_WINDOW_SAMPLE_COUNT], generator) for x in samples]
        )
        axes = diagonalise_jointly(
            covariances, covariances.new_ones(len(covariances)), 4 * dim + 20
        )
        for _ in range(NEWTON_ITERATIONS):
            axes = apply_cayley_rotation(axes, _compute_newton_angles([x @ axes for x in samples]))
        # Any rotation makes a constant or discrete column depend on the others, so try none too.
        candidates = [
            cls._partition_axes(rotation, samples, distinct_counts, generator)
            for rotation in (axes, cls.create_single_block(dim).axes)
        ]
        return min(candidates, key=lambda candidate: max(candidate.sizes))

    @classmethod
    def _partition_axes(
        cls, axes: Tensor, samples: list[Tensor], counts: Sequence[int], generator: Generator
    ) -> Self:
        samples = [x @ axes for x in samples]
        is_dependent = torch.stack(list(map(_find_dependent_pairs, samples, counts))).any(0)
        labels = connected_components(is_dependent.numpy(), directed=False)[1]
        blocks = torch.from_numpy(labels).long()
        if not blocks.any() or any(_has_joint_dependence(x, blocks, generator) for x in samples):
            return cls.create_single_block(len(axes))
        return cls(axes[:, blocks.argsort(stable=True)], blocks.bincount().tolist())


def _compute_local_covariances(x: Tensor, generator: Generator) -> Tensor:
    """Return positive definite covariances (WINDOW_COUNT, d, d), each around a random sample."""
    centres = x[sample_balanced_indices(x, WINDOW_COUNT, generator)]
    squares = torch.cdist(centres, x).square()
    variances = WINDOW_VARIANCE * squares.median(1, keepdim=True).values + 1e-12
    windows = (-squares / variances / 2).softmax(1)
    covariances = torch.stack([torch.cov(x.T, correction=0, aweights=w) for w in windows])
    return covariances + 1e-6 * torch.eye(x.shape[1], dtype=x.dtype)


def _compute_newton_angles(samples: list[Tensor]) -> Tensor:
    """Return the Newton step (d, d) in each plane, on the likelihood of independent coordinates."""
    gradient, curvature = (samples[0].new_zeros(2 * samples[0].shape[1:]) for _ in range(2))
    for x in samples:
        scores = torch.stack([_estimate_negative_score(column) for column in x.T], 1)
        moments = x.T @ scores
        # The Fisher information of a rotation from axis j toward axis i is the scores' variance.
        information = x.square().T @ scores.square()
        cross_terms = (x * scores).T @ (x * scores)
        gradient += moments.T - moments
        curvature += information + information.T - 2 * cross_terms + 0.01 * len(x)
    return gradient / curvature


def _estimate_negative_score(x: Tensor) -> Tensor:
    """Return −(log p)′ at each of `x` (n,), from a smoothed histogram. It is 0 in sparse tails."""
    low, high = np.quantile(values := x.numpy(), [0.001, 0.999])
    if high - low < 1e-9:
        return torch.zeros_like(x)
    margin = (high - low) / 4
    counts, edges = np.histogram(values, HISTOGRAM_BIN_COUNT, (low - margin, high + margin))
    bin_width, centres = edges[1] - edges[0], (edges[1:] + edges[:-1]) / 2
    sigma = values.clip(low, high).std() * max(MIN_BANDWIDTH, 2 * len(x) ** (-1 / 3)) / bin_width
    density, slope = (gaussian_filter1d(counts * 1.0, sigma, order=order) for order in (0, 1))
    return torch.from_numpy(np.interp(values, centres, -slope / bin_width / (density + 3 / sigma)))


def _find_dependent_pairs(x: Tensor, distinct_count: int) -> Tensor:
    """Return which pairs (d, d) of coordinates fail Pearson's χ² test of independence."""
    columns = x.T.contiguous()
    ranks = torch.arange(1, RANK_CLASS_COUNT) * len(x) // RANK_CLASS_COUNT
    classes = torch.searchsorted(columns.sort().values[:, ranks] + 1e-6, columns).T
    indicators = torch.nn.functional.one_hot(classes, RANK_CLASS_COUNT).flatten(1).float()
    frequencies = indicators.mean(0)
    expected = frequencies.outer(frequencies)
    terms = (indicators.T @ indicators / len(x) - expected).square() / expected.clamp_min(1e-12)
    contingency = terms.view(x.shape[1], RANK_CLASS_COUNT, -1, RANK_CLASS_COUNT).sum((1, 3))
    degrees = (RANK_CLASS_COUNT - 1) ** 2
    noise = (degrees + 6 * math.sqrt(2 * degrees)) / min(distinct_count, len(x))
    return contingency > MAX_CONTINGENCY + noise


def _has_joint_dependence(x: Tensor, blocks: Tensor, generator: Generator) -> bool:
    """Return whether a nearest-neighbour test detects that the blocks were shuffled separately.

    Three blocks may be dependent although every two of them are independent.
    """
    x = subsample(x.unique(dim=0), 2 * NEIGHBOUR_SAMPLE_COUNT, generator)
    if not (count := len(x) // 2):
        return False
    real, shuffled = x[:count], x[count : 2 * count].clone()
    for is_member in blocks == blocks.unique()[:, None]:
        shuffled[:, is_member] = subsample(shuffled[:, is_member], count, generator)
    pooled = (torch.cat([real, shuffled]) / (x.std(0) + 1e-6)).float()
    nearest = torch.cdist(pooled, pooled).fill_diagonal_(math.inf).argmin(1)
    is_correct = (nearest < count) == (torch.arange(2 * count) < count)
    return float(is_correct.double().mean()) > 0.51 + 2 / math.sqrt(count)
