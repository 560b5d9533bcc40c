"""A test of convex order, which is the condition for a martingale to join two distributions.

μ0 precedes μ1 in convex order only if their means are equal, and if along every direction the price
of a call, E (X − K)₊, is at least as high under μ1 at every strike K.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bridgematch.errors import InputError
from bridgematch.maths.distances import create_slicing_directions

MAX_STANDARD_ERRORS = 4.5
STRIKE_COUNT, DIRECTION_COUNT, MAX_SAMPLE_COUNT = 41, 16, 50_000
NEGLIGIBLE_VIOLATION = 1e-3  # in standard deviations of the target
SMALL_SAMPLE_COUNT = 20  # With so few samples, the variance itself is uncertain.


def check_convex_order(x_0: Tensor, x_1: Tensor, distinct_counts: Sequence[int]) -> None:
    """Raise `InputError` if two samples violate convex order by more than their sampling noise.

    Args:
        x_0: Shuffled samples of the earlier distribution, (n, d).
        x_1: Shuffled samples of the later distribution, (m, d).
        distinct_counts: The number of distinct samples in each.
    """
    # A subsample would add noise to a quantile grid, and one column is cheap to test in full.
    dim = x_0.shape[1]
    samples = [x[: MAX_SAMPLE_COUNT if dim > 1 else None].double() for x in (x_0, x_1)]
    counts = [min(count, len(x)) for count, x in zip(distinct_counts, samples, strict=True)]
    rounding_error = 1e-9 * float(samples[1].abs().max())
    directions = torch.eye(dim).to(samples[0])
    if dim > 1:
        extra_directions = create_slicing_directions(dim, DIRECTION_COUNT)
        directions = torch.cat([directions, extra_directions.to(directions)])
    for index, direction in enumerate(directions):
        projections = [sort_values(x @ direction) for x in samples]
        means = [float(x.mean()) for x in projections]
        projections = [x - mean for x, mean in zip(projections, means, strict=True)]
        stride = 1 + sum(map(len, projections)) // 4096
        pooled = torch.cat([x[stride // 2 :: stride] for x in projections])
        strikes = pooled.quantile(torch.linspace(0.01, 0.99, STRIKE_COUNT).to(pooled))
        (prices_0, variances_0), (prices_1, variances_1) = (
            _estimate_prices(x, strikes, count)
            for x, count in zip(projections, counts, strict=True)
        )
        min_error = NEGLIGIBLE_VIOLATION / MAX_STANDARD_ERRORS * projections[1].std(correction=0)
        errors = (variances_0 + variances_1).sqrt().maximum(min_error + rounding_error)
        if index < dim and abs(means[1] - means[0]) > MAX_STANDARD_ERRORS * errors[0]:
            reason = f"the mean of column {index + 1} moves from {means[0]:.5g} to {means[1]:.5g}"
            raise _build_error(reason, "`forward` if the mean follows a forward curve, or ")
        if (violations := (prices_0 - prices_1) / errors[1:]).max() > MAX_STANDARD_ERRORS:
            strike = float(strikes[violations.argmax()]) + means[0]
            coordinates = ", ".join(f"{weight:.2g}" for weight in direction.tolist())
            reason = f"the later one has a lower call price at the strike {strike:.4g}"
            raise _build_error(reason + f", along the direction ({coordinates})" * (dim > 1))


def sort_values(x: Tensor) -> Tensor:
    """Sort `x` along its first axis. NumPy's vectorised sort is much faster than torch's."""
    return torch.from_numpy(np.sort(x.cpu().numpy(), 0)).to(x.device)


def estimate_irregularity(ordered: Tensor) -> float:
    """Return about 1 for sorted i.i.d. samples `ordered` (n,), and about 0 for a smooth grid.

    For adjacent spacings a and b of an i.i.d. sample, |a − b| / (a + b) is uniform on [0, 1].
    """
    spacings = ordered.diff()
    contrasts = (spacings.diff().abs() / (spacings[1:] + spacings[:-1])).nan_to_num(0.5)
    return min(1.0, 3 * float(contrasts.square().mean()))


def _estimate_prices(ordered: Tensor, strikes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Price the out-of-the-money option at each strike, on sorted and centred samples (n,).

    Returns:
        The prices (k,); and the error variances (k + 1,) of the sample's mean and of each price.
        A grid of quantiles has no sampling error, but its tails are truncated.
    """
    powers = torch.stack([torch.ones_like(ordered), ordered, ordered.square()])
    sums = torch.nn.functional.pad(powers.cumsum(1), (1, 0)) / len(ordered)
    below = sums[:, torch.searchsorted(ordered, strikes)]
    mass, first, second = below.where(strikes < 0, sums[:, -1:] - below)
    prices = (first - strikes * mass).abs()
    variances = second - 2 * strikes * first + strikes.square() * mass - prices.square()
    variances = torch.cat([sums[2, -1:], variances.clamp_min(0)]) / count
    variances *= 1 + SMALL_SAMPLE_COUNT / count
    if len(ordered) < 2 * SMALL_SAMPLE_COUNT:
        return prices, variances
    truncation_error = (ordered[1] - ordered[0] + ordered[-1] - ordered[-2]) / len(ordered)
    return prices, estimate_irregularity(ordered) * variances + truncation_error**2


def _build_error(reason: str, alternative: str = "") -> InputError:
    return InputError(
        f"beta=0 requests a martingale, but the marginals are not in convex order: {reason}. "
        f"Give {alternative}beta above 0, which allows a drift."
    )
