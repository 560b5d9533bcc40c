"""Detect a stream that is sorted or grouped, and read a sequential loader at random."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

MAX_PERMUTATION_LENGTH = 2**24  # A longer data set is sampled with replacement.
QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
CRITICAL_Z_SCORE = 6  # A random order exceeds it with probability 2e-9 per comparison.
_RANDOMISED_SAMPLERS = SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler


def shuffle_sequential_loader(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a shallow copy of `loader`, which reads at random if `loader` reads in index order."""
    loader, batches = copy(loader), loader.batch_sampler
    if type(sampler := _get_sampler(loader)) is SequentialSampler and len(sampler):
        shuffled = copy(batches)
        vars(shuffled)["sampler"] = RandomSampler(sampler, len(sampler) > MAX_PERMUTATION_LENGTH)
        # DataLoader.__setattr__ rejects this, and a new DataLoader would lose a subclass.
        vars(loader)["batch_sampler"] = shuffled
    return loader


def controls_own_order(data: object) -> bool:
    """Return whether `data` yields its samples in an order that may not be random."""
    if isinstance(data, DataLoader):
        return type(_get_sampler(data)) not in _RANDOMISED_SAMPLERS
    return isinstance(data, IterableDataset)


def differ_in_distribution(x: Tensor, y: Tensor) -> bool:
    """Compare the CDFs of samples `x` and `y` at the pooled `QUANTILES` of each coordinate."""
    pooled = torch.cat([x, y]).reshape(len(x) + len(y), -1).float()
    for quantile in QUANTILES:
        below = pooled <= pooled.kthvalue(1 + int(quantile * len(pooled)), 0).values
        counts = below[: len(x)].sum(0), below[len(x) :].sum(0)
        fraction = (counts[0] + counts[1]) / len(pooled)
        variance = fraction * (1 - fraction) * (1 / len(x) + 1 / len(y))
        difference = counts[0] / len(x) - counts[1] / len(y)
        if (difference.square() > CRITICAL_Z_SCORE**2 * variance).any():
            return True
    return False


def _get_sampler(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return batches.sampler if type(batches) is BatchSampler else None
