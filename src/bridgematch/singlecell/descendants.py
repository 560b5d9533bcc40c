"""Monte Carlo estimates of each sample's descendants: their number, location and fate.

A sample x_i is transported several times. Each draw X is weighted by the growth G along its path,
and is assigned equally to its k nearest neighbours N(X) among the observed samples y:

    plan[i, j] = E[G · 1(j ∈ N(X)) / k | x_i] / E[G | x_i].

This works for every method, and between any two times.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.neighbours import NeighbourIndex
from bridgematch.runtime.randomness import derive_seed
from bridgematch.singlecell.dynamics import ObservedSamples, PopulationDynamics

# By default, the samples share TOTAL_DRAW_COUNT draws, within these limits for each.
MIN_DRAW_COUNT, MAX_DRAW_COUNT, TOTAL_DRAW_COUNT = 8, 256, 2**17
MAX_NEIGHBOUR_COUNT = 5
ELEMENTS_PER_BLOCK = 2**21


def compute_expected_descendants(
    dynamics: PopulationDynamics, samples: ObservedSamples, t: float, seed: int | None
) -> Tensor:
    """Estimate E[G | x], the expected number of descendants of each sample.

    Args:
        dynamics: A fitted bridge with a growth model.
        samples: The n samples.
        t: The time at which descendants are counted. No sample may be later.
        seed: The seed of the draws, or None for fresh ones.

    Returns:
        A tensor of shape (n,).
    """
    if not dynamics.has_growth:
        raise UnsupportedError("This bridge has no growth. Fit with unbalanced=True.")
    interval_counts = dynamics.get_position(t) - samples.time_indices
    if (interval_counts < 0).any():
        raise InputError(f"Some samples start after t={t:g}. Set `start`, or a later t.")
    # Within one interval, the growth depends only on the starting point.
    draw_count = 1 if (interval_counts <= 1).all() else None
    expected_counts = samples.x.new_empty(len(samples.x))
    for indices, _, growth in _sample_descendants(dynamics, samples, t, seed, draw_count):
        expected_counts[indices] = growth.mean(1).to(expected_counts)
    return expected_counts


def compute_growth_rates(dynamics: PopulationDynamics, samples: ObservedSamples) -> Tensor:
    """Compute the log-growth per unit time over the interval that follows each sample's time.

    Args:
        dynamics: A fitted bridge with a growth model.
        samples: The n samples.

    Returns:
        A float64 tensor of shape (n,), with NaN for the samples at the last time.
    """
    rates = torch.full((len(samples.x),), torch.nan, dtype=torch.float64, device="cpu")
    for indices, group, i in dynamics.group_samples(samples):
        if i < len(dynamics.times) - 1:
            duration = dynamics.times[i + 1] - dynamics.times[i]
            rates[indices] = dynamics.compute_log_growth(samples[indices], group, i) / duration
    return rates


def compute_velocity(dynamics: PopulationDynamics, samples: ObservedSamples) -> Tensor:
    """Compute the velocity of each sample at its own time.

    This is the forward drift, except at the last time. There the forward drift mostly cancels the
    noise, so the negated reverse drift is used if the method has one.

    Args:
        dynamics: A fitted bridge.
        samples: The n samples.

    Returns:
        A tensor of shape (n, ...), in the data's units per unit time.
    """
    velocity = dynamics.compute_drift(samples, None, False)
    if (is_last := samples.time_indices == len(dynamics.times) - 1).any():
        with suppress(UnsupportedError):
            velocity[is_last] = -dynamics.compute_drift(samples[is_last], None, True)
    return velocity


def compute_plan(
    dynamics: PopulationDynamics,
    samples: ObservedSamples,
    y: Tensor,
    t: float,
    seed: int | None,
    draw_count: int | None,
) -> Any:
    """Estimate the transition probabilities from samples to other observed samples.

    Args:
        dynamics: A fitted bridge.
        samples: The n initial samples.
        y: The m samples observed at time `t`, of shape (m, ...).
        t: The time of `y`. If it is earlier than the samples' time, the plan gives ancestors.
        seed: The seed of the draws, or None for fresh ones.
        draw_count: The number of draws for each sample. By default it decreases with n.

    Returns:
        A SciPy sparse array of shape (n, m), whose rows sum to 1.
    """
    from scipy import sparse

    reference = dynamics.encode(y).flatten(1).double()
    std = reference.std(0, correction=0)
    scale = std.where((std > 0) & dynamics.has_quantile_transform, 1)
    neighbour_count = min(MAX_NEIGHBOUR_COUNT, max(1, len(y) // 100))
    neighbour_index = NeighbourIndex(reference / scale, neighbour_count)
    blocks, block_indices = [], []
    for indices, draws, growth in _sample_descendants(dynamics, samples, t, seed, draw_count):
        queries = dynamics.encode(draws).flatten(1) / scale.to(draws.device)
        columns = neighbour_index(queries).numpy().ravel()
        weights = growth / growth.sum(1, keepdim=True) / neighbour_count
        rows = np.arange(len(indices)).repeat(growth.shape[1] * neighbour_count)
        entries = weights.numpy().repeat(neighbour_count), (rows, columns)
        blocks.append(sparse.csr_array(entries, (len(indices), len(y))))
        block_indices.append(indices)
    if not blocks:
        return sparse.csr_array((0, len(y)))
    return sparse.vstack(blocks, "csr")[torch.cat(block_indices).argsort().numpy()]


def compute_fates(
    dynamics: PopulationDynamics,
    samples: ObservedSamples,
    y: Tensor,
    labels: NDArray[Any],
    t: float,
    seed: int | None,
    draw_count: int | None,
) -> Any:
    """Sum the columns of `compute_plan` by label.

    Args:
        dynamics: A fitted bridge.
        samples: The n initial samples.
        y: The m samples observed at time `t`, of shape (m, ...).
        labels: The label of each of those, of shape (m,).
        t: The time of `y`.
        seed: The seed of the draws, or None for fresh ones.
        draw_count: The number of draws for each sample. By default it decreases with n.

    Returns:
        A data frame of probabilities, with n rows and a column for each label, in sorted order.
    """
    import pandas as pd
    from scipy import sparse

    codes, names = pd.factorize(labels, sort=True)
    one_hot_labels = sparse.eye_array(len(names), format="csr")[codes]
    probabilities = compute_plan(dynamics, samples, y, t, seed, draw_count) @ one_hot_labels
    return pd.DataFrame(probabilities.toarray(), columns=names)


def _sample_descendants(
    dynamics: PopulationDynamics,
    samples: ObservedSamples,
    t: float,
    seed: int | None,
    draw_count: int | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield blocks of sample indices (b,), draws at `t` (b · draws, ...) and growths (b, draws)."""
    default_count = TOTAL_DRAW_COUNT // max(len(samples.x), 1)
    draw_count = draw_count or min(max(default_count, MIN_DRAW_COUNT), MAX_DRAW_COUNT)
    elements_per_sample = draw_count * samples.x.shape[1:].numel() * len(dynamics.times)
    position = dynamics.get_position(t)
    for indices, group, time_index in dynamics.group_samples(samples):
        intervals = range(time_index, math.ceil(position)) if dynamics.has_growth else range(0)
        times = [*(dynamics.times[i] for i in intervals), t]
        for block in indices.split(max(1, ELEMENTS_PER_BLOCK // elements_per_sample)):
            starts = samples[block.repeat_interleave(draw_count)]
            block_seed = None if seed is None else derive_seed(seed, "descendants", int(block[0]))
            path = dynamics.sample_paths(
                starts, times, time_index, position < time_index, block_seed
            )
            log_growth = torch.zeros(len(starts.x), dtype=torch.float64, device="cpu")
            for i, x in zip(intervals, path, strict=False):
                interval_log_growth = dynamics.compute_log_growth(replace(starts, x=x), group, i)
                log_growth += min(position - i, 1) * interval_log_growth
            yield block, path[-1], log_growth.exp().view(-1, draw_count)
