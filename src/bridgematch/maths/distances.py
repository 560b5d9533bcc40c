"""Distances between the distributions of two samples, x (n, d) and y (m, d).

    Wasserstein-p      (min over couplings of E|X − Y|^p)^(1/p)
    energy distance    2 E|X − Y| − E|X − X′| − E|Y − Y′|
    Kolmogorov–Smirnov the largest difference between two distribution functions
    grid TV            half the L1 distance between two histograms

Two finite samples of one distribution are at a positive distance, so report that sampling-noise
baseline beside any value. Every function here takes x and y in these shapes.
"""

import math

import numpy as np
import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError
from bridgematch.maths.couplings import compute_squared_distances, solve_exact_plan
from bridgematch.maths.gaussian import compute_moments, compute_squared_bures_distance
from bridgematch.runtime.randomness import create_generator, subsample

MAX_BLOCK_NUMEL = 2**18  # A block of pairwise distances of this size stays in the cache.


def compute_wasserstein2(x: Tensor, y: Tensor) -> float:
    """Return the exact 2-Wasserstein distance, not squared."""
    if x.shape[1] == 1 and len(x) == len(y):
        return compute_sliced_wasserstein2(x, y)
    source_indices, target_indices, mass = solve_exact_plan(x, y)
    return math.sqrt(float(mass @ (x[source_indices].double() - y[target_indices]).square().sum(1)))


def compute_wasserstein1(x: Tensor, y: Tensor, mass: Tensor | None = None) -> float:
    """Compute the exact 1-Wasserstein distance under the Euclidean cost.

    Args:
        x: samples, (n, d).
        y: samples, (m, d).
        mass: the unnormalised weights of `x`, (n,); by default, equal.

    Returns:
        The distance.
    """
    import ot  # Imported late, since it is slow to import.

    x, y = x.detach().cpu().double(), y.detach().cpu().double()
    costs = compute_squared_distances(x - y.mean(0), y - y.mean(0)).sqrt_().numpy()
    mass = x.new_ones(len(x)) if mass is None else mass.to(x)
    return float(ot.emd2((mass / mass.sum()).numpy(), [], costs, numItermax=10**9))


def compute_sliced_wasserstein2(x: Tensor, y: Tensor, slice_count: int = 64) -> float:
    """Compute the root mean square of the 1-D 2-Wasserstein distances along fixed directions.

    Args:
        x: samples, (n, d).
        y: samples, (m, d). The first min(n, m) of each are used.
        slice_count: the largest number of directions.

    Returns:
        The distance. A shift of e in every coordinate gives e.
    """
    count, directions = min(len(x), len(y)), create_slicing_directions(x.shape[1], slice_count)
    sorted_x, sorted_y = (_sort_rows(directions.to(x) @ z[:count].to(x).T) for z in (x, y))
    return float((sorted_x - sorted_y).square().mean().sqrt())


def _sort_rows(x: Tensor) -> Tensor:
    """Return `x` (k, n) with each row sorted. On the CPU, NumPy's sort is several times faster."""
    if x.is_cpu and x.dtype in (torch.float32, torch.float64):
        return torch.from_numpy(np.sort(x.detach().numpy()))
    return x.sort().values


def create_slicing_directions(dim: int, slice_count: int) -> Tensor:
    """Return at most `slice_count` unit vectors (k, `dim`), which are the same in every call."""
    generator = create_generator(0)
    if dim > slice_count:
        draws = torch.randn(slice_count, dim, generator=generator, device="cpu")
        return torch.nn.functional.normalize(draws)
    # Complete orthonormal bases weigh every direction equally.
    basis_count = slice_count // dim if dim > 1 else 1
    draws = torch.randn(basis_count, dim, dim, generator=generator, device="cpu")
    return torch.linalg.qr(draws.double())[0].flatten(0, 1)


def compute_ks_distances(x: Tensor, y: Tensor, tolerance: float = 0.0) -> Tensor:
    """Compute the Kolmogorov–Smirnov distance of each column.

    Args:
        x: samples, (n, d).
        y: samples, (m, d).
        tolerance: values this close count as equal, so that an output just beside a point mass is
            not an error.

    Returns:
        The distances, (d,).
    """
    sorted_x, sorted_y = (_sort_rows(z.double().T.contiguous()) for z in (x, y))

    def compute_one_sided_distance(first: Tensor, second: Tensor) -> Tensor:
        first_cdf = torch.arange(1, first.shape[1] + 1, device=first.device) / first.shape[1]
        second_cdf = torch.searchsorted(second, first + tolerance, right=True) / second.shape[1]
        return (first_cdf - second_cdf).amax(1)

    return torch.maximum(
        compute_one_sided_distance(sorted_x, sorted_y),
        compute_one_sided_distance(sorted_y, sorted_x),
    )


def compute_energy_distance(x: Tensor, y: Tensor) -> float:
    """Return the unbiased estimate of the energy distance, which can be slightly negative."""
    return 2 * compute_mean_distance(x, y) - compute_mean_distance(x) - compute_mean_distance(y)


def compute_mean_distance(x: Tensor, y: Tensor | None = None) -> float:
    """Compute a mean Euclidean distance, in memory that is linear in the number of samples.

    Args:
        x: samples, (n, d).
        y: samples, (m, d).

    Returns:
        E|X − Y|; or without `y`, the mean over distinct pairs within `x`.
    """
    centre = (x if y is None else y).double().mean(0)
    x = (x - centre).float()
    if y is not None:
        y = (y - centre).float()
        blocks = x.split(_choose_block_size(y))
        return sum(_sum_distances(block, y) for block in blocks) / max(len(x) * len(y), 1)
    # The distances are symmetric, so each block is compared only with itself and later samples.
    total, size = 0.0, _choose_block_size(x)
    for start in range(0, len(x), size):
        block, later = x[start : start + size], x[start + size :]
        total += _sum_distances(block, block) + 2 * _sum_distances(block, later)
    return total / max(len(x) * (len(x) - 1), 1)


def _choose_block_size(y: Tensor) -> int:
    """Return how many samples to compare with `y` at once; at least d, to amortise reading `y`."""
    return max(MAX_BLOCK_NUMEL // len(y), min(y.shape[1], 256), 1)


def _sum_distances(x: Tensor, y: Tensor) -> float:
    return float(compute_squared_distances(x, y).sqrt_().sum())


def compute_grid_tv(
    x: Tensor, y: Tensor, low: float = -8.0, high: float = 8.0, bin_count: int = 64
) -> float:
    """Compute the total variation between two-dimensional histograms.

    Args:
        x: samples, (n, 2).
        y: samples, (m, 2).
        low: the grid's lower bound on both axes. Samples outside the grid go in its border bins.
        high: the grid's upper bound on both axes.
        bin_count: the number of bins on each axis.

    Returns:
        The distance, in [0, 1].
    """
    if x.shape[1] != 2 or y.shape[1] != 2:
        raise InputError(
            f"Grid TV is defined for two columns, not {x.shape[1]} and {y.shape[1]}. "
            "Use the energy distance."
        )

    def compute_histogram(z: Tensor) -> Tensor:
        bins = ((z - low) * (bin_count / (high - low))).floor().clamp(0, bin_count - 1).long()
        return torch.bincount(bins[:, 0] * bin_count + bins[:, 1], minlength=bin_count**2) / len(z)

    return float((compute_histogram(x) - compute_histogram(y)).abs().sum()) / 2


def compute_transport_cost(x: Tensor, y: Tensor) -> float:
    """Return E|y − x|²/2 over paired samples, both (n, d)."""
    return float((y.double() - x).square().sum(1).mean()) / 2


def compute_frechet_distance(x: Tensor, y: Tensor) -> float:
    """Return W2² between the Gaussians with the samples' means and covariances."""
    return float(compute_squared_bures_distance(*compute_moments(x), *compute_moments(y)))


def compute_kernel_distance(x: Tensor, y: Tensor) -> float:
    """Return the unbiased squared MMD under the kernel (x·y/d + 1)³ (Bińkowski et al. 2018)."""

    def compute_kernel(first: Tensor, second: Tensor) -> Tensor:
        return (first.double() @ second.double().T / first.shape[1] + 1) ** 3

    def compute_off_diagonal_mean(z: Tensor) -> float:
        kernel = compute_kernel(z, z)
        return float(kernel.sum() - kernel.trace()) / max(len(z) * (len(z) - 1), 1)

    cross_mean = float(compute_kernel(x, y).mean())
    return compute_off_diagonal_mean(x) + compute_off_diagonal_mean(y) - 2 * cross_mean


def sample_mixture_baseline(
    before: Tensor, after: Tensor, t: float, generator: Generator
) -> Tensor:
    """Predict an intermediate marginal without a model, by mixing the two observed ones.

    Args:
        before: samples at time 0, (n, d).
        after: samples at time 1, (m, d).
        t: the intermediate time, which is the mixture weight of `after`.
        generator: the source of the selection.

    Returns:
        min(n, m) samples, in random order.
    """
    count = min(len(before), len(after))
    after_count = round(t * count)
    parts = (
        subsample(before, count - after_count, generator),
        subsample(after, after_count, generator),
    )
    return subsample(torch.cat(parts), count, generator)
