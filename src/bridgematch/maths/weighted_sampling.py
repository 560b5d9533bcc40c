"""Systematic sampling: n equally spaced points, with one random offset, on the weights' CDF.

Index i is drawn either ⌊n w_i⌋ or ⌈n w_i⌉ times, for normalised weights w.
"""

from collections.abc import Sized

import torch
from torch import Generator, Tensor

from bridgematch.runtime.randomness import sample_balanced_indices


def sample_systematic(weight: Tensor, count: int, generator: Generator | None = None) -> Tensor:
    """Draw indices in proportion to `weight`.

    The weights are sorted first, so that each group of similar weights gets its expected count.

    Args:
        weight: non-negative weights, (n,).
        count: the number of indices.
        generator: the source of the offset.

    Returns:
        Indices (count,), in order of increasing weight.
    """
    sorted_weight, order = (weight / weight.max()).sort(stable=True)
    cumulative = sorted_weight.cumsum(0)
    offset = torch.rand((), generator=generator, dtype=cumulative.dtype, device=weight.device)
    points = (torch.arange(count, device=weight.device) + offset) * (cumulative[-1] / count)
    return order[torch.searchsorted(cumulative, points, right=True).clamp_max(len(order) - 1)]


def sample_by_weight(
    samples: Sized, weight: Tensor | None, count: int, generator: Generator | None
) -> Tensor:
    """Draw indices in random order, with as few repeats as the weights allow.

    Args:
        samples: the collection to index.
        weight: non-negative weights (len(samples),), or None for equal weights.
        count: the number of indices.
        generator: the source of randomness.

    Returns:
        Indices (count,).
    """
    if weight is None:
        return sample_balanced_indices(samples, count, generator)
    indices = sample_systematic(weight, count, generator)
    return indices[sample_balanced_indices(indices, count, generator)]
