"""Monte Carlo estimates of E[X_t | X_0 = x], for models without a closed form."""

from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor

from bridgematch.errors import InputError

DEFAULT_DRAW_COUNT, MAX_DRAW_COUNT = 64, 100_000
BLOCK_ELEMENT_COUNT = 2**22


def resolve_draw_count(mean: object, has_exact_mean: bool) -> int:
    """Convert the option `mean` to the number of draws that are averaged for each input.

    Args:
        mean: False, True, or a number of draws.
        has_exact_mean: Whether the model computes the mean in one call.

    Returns:
        0 for a sample instead of a mean, 1 for an exact mean, or else the number of draws.
    """
    if not isinstance(mean, Integral) or not 0 <= int(mean) <= MAX_DRAW_COUNT:
        raise InputError(
            f"mean must be True, False, or at most {MAX_DRAW_COUNT:,} draws, not {mean!r}."
        )
    if not mean:
        return 0
    if has_exact_mean:
        return 1
    return DEFAULT_DRAW_COUNT if mean == 1 else int(mean)


def average_draws(sample_paths: Callable[[Tensor], Tensor], x: Tensor, draw_count: int) -> Tensor:
    """Average several paths from each input, one block of inputs at a time.

    Args:
        sample_paths: Maps indices (m,) into `x` to one path for each index, (T, m, ...).
        x: The inputs, (n, ...).
        draw_count: The number of paths for each input.

    Returns:
        The mean paths, (T, n, ...).
    """
    block_size = max(1, BLOCK_ELEMENT_COUNT // draw_count // x.shape[1:].numel())
    means = []
    for indices in torch.arange(len(x), device="cpu").split(block_size):
        paths = sample_paths(indices.repeat_interleave(draw_count))
        means.append(paths.unflatten(1, (len(indices), draw_count)).mean(2))
    return torch.cat(means, 1)


def centre_draws(path: Tensor, mean: Tensor, draw_count: int) -> Tensor:
    """Shift the draws of each input so that their average is exact, which reduces the variance.

    Args:
        path: Paths (T, n, d), in which each input has `draw_count` consecutive draws.
        mean: The exact conditional mean of each path, (T, n, d).
        draw_count: The number of draws for each input.

    Returns:
        The shifted paths, (T, n, d).
    """
    error = (path - mean).unflatten(1, (-1, draw_count)).mean(2)
    return path - error.repeat_interleave(draw_count, 1)
