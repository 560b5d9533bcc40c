"""Column statistics in float64. Moments are accumulated without a float64 copy of the data."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENT_COUNT = 2**19


def iterate_float64_blocks(x: Tensor) -> Iterator[Tensor]:
    """Convert samples to float64, one block at a time.

    Args:
        x: Samples (n, ...).

    Yields:
        Consecutive blocks of `x`, each of about `BLOCK_ELEMENT_COUNT` elements at most.
    """
    for block in x.split(max(1, BLOCK_ELEMENT_COUNT // math.prod(x.shape[1:]))):
        yield block.double()


def compute_column_means(x: Tensor) -> Tensor:
    """Compute the mean sample. The mean of a constant column is exactly that constant.

    Args:
        x: Samples (n, ...).

    Returns:
        The mean in float64, with the shape of one sample.
    """
    first = x[0].double()
    return first + sum((block - first).sum(0) for block in iterate_float64_blocks(x)) / len(x)


def compute_squared_deviations(x: Tensor, mean: Tensor) -> Tensor:
    """Compute each column's sum of squared deviations.

    Args:
        x: Samples (n, ...).
        mean: The centre, with the shape of one sample.

    Returns:
        The sums in float64, with the shape of one sample.
    """
    sums = ((block - mean).square().sum(0) for block in iterate_float64_blocks(x))
    return sum(sums, mean.new_zeros(()))


def compute_covariance(x: Tensor, mean: Tensor) -> Tensor:
    """Compute the covariance matrix of flattened samples, with divisor n.

    Args:
        x: Samples (n, ...), with d elements each.
        mean: Their float64 mean, with the shape of one sample.

    Returns:
        The covariance (d, d), in float64.
    """
    total = mean.new_zeros(mean.numel(), mean.numel())
    for block in iterate_float64_blocks(x):
        centred = (block - mean).flatten(1)
        total.addmm_(centred.T, centred)
    return total / len(x)


def sort_columns(x: Tensor) -> Tensor:
    """Sort each column, with NumPy's vectorised sort, which is several times faster than torch's.

    Args:
        x: Rows (n, d), on the CPU.

    Returns:
        The sorted columns as contiguous float64 rows, (d, n).
    """
    columns = x.detach().T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    columns.numpy().sort()
    return columns
