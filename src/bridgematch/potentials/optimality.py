"""How close a potential's process is to the Schrödinger–Bass bridge between two samples.

Let T be the Moreau envelope. By weak duality, every potential u gives a lower bound on the cost:

    minimum cost ≥ E_μ1 T[u_1] − E_μ0 T[u_0].

The cost of the potential's own process is the same expression with the process's terminal marginal
in place of μ1, and the process is optimal for that marginal. It is therefore the bridge if and only
if its terminal marginal is μ1. A process that misses μ1 can cost less than the bound.
"""

import math
from typing import NamedTuple, Protocol, Self

import torch
from torch import Generator, Tensor

from bridgematch.maths.distances import compute_ks_distances, create_slicing_directions
from bridgematch.runtime.randomness import subsample

DIRECTION_COUNT = 8
BLOCK_SIZE = 4096  # samples
KS_TOLERANCE = 0.002  # for samples of unit scale
STRATIFICATION_FACTOR = 8  # candidates for each sample that is kept


class DualPotential(Protocol):
    """What `Optimality.estimate` needs from a mixture or lattice potential."""

    def compute_envelope(self, t: float, x: Tensor) -> Tensor:
        """Return T[u_t], (n,), at the points `x` (n, d)."""

    def sample_endpoint_with_cost(self, x_0: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return a draw (n, d) of X_1 given `x_0` (n, d), and an unbiased cost estimate (n,)."""


class Optimality(NamedTuple):
    """The optimality diagnostics of one fit. The field names are keys in model files.

    Attributes:
        lower_bound: the dual lower bound on the minimum cost.
        cost: the cost of the fitted process.
        standard_error: the standard error of their difference.
        marginal_error: the largest Kolmogorov–Smirnov distance between the terminal samples and
            the target, over several directions.
        marginal_floor: the `marginal_error` that sampling noise alone would give.
    """

    lower_bound: float
    cost: float
    standard_error: float
    marginal_error: float
    marginal_floor: float

    @classmethod
    @torch.no_grad()
    def estimate(
        cls,
        potential: DualPotential,
        x_0: Tensor,
        x_1: Tensor,
        path_count: int,
        generator: Generator,
    ) -> Self:
        """Estimate the diagnostics by Monte Carlo, in normalised coordinates.

        Args:
            potential: a float64 potential.
            x_0: source samples (n, d).
            x_1: target samples (m, d).
            path_count: the largest number of paths to draw, and of target samples to use.
            generator: the source of randomness.

        Returns:
            The diagnostics.
        """
        x_0, x_1 = (_stratify_by_radius(x, path_count, generator).double() for x in (x_0, x_1))
        x_0 = x_0.repeat(path_count // len(x_0), 1)
        draws = [potential.sample_endpoint_with_cost(x, generator) for x in x_0.split(BLOCK_SIZE)]
        generated, costs = (torch.cat(blocks) for blocks in zip(*draws, strict=True))
        envelopes_0, envelopes_1 = (
            torch.cat([potential.compute_envelope(t, block) for block in x.split(BLOCK_SIZE)])
            for t, x in ((0.0, x_0), (1.0, x_1))
        )
        variance = envelopes_1.var(correction=0) / len(x_1) + (costs + envelopes_0).var() / len(x_0)
        directions = create_slicing_directions(x_1.shape[1], DIRECTION_COUNT).to(x_1).T
        distances = compute_ks_distances(generated @ directions, x_1 @ directions, KS_TOLERANCE)
        # This is the Dvoretzky–Kiefer–Wolfowitz bound, with a union bound over the directions.
        floor = math.sqrt((1 / len(x_0) + 1 / len(x_1)) * math.log(4 * directions.shape[1]) / 2)
        return cls(
            lower_bound=float(envelopes_1.mean() - envelopes_0.mean()),
            cost=float(costs.mean()),
            standard_error=float(variance.sqrt()),
            marginal_error=float(distances.max()),
            marginal_floor=floor,
        )

    def denormalise(self, scale: float, shift_cost: float) -> Self:
        """Convert the diagnostics from normalised coordinates to the data's units.

        Args:
            scale: the scalar by which the data was divided.
            shift_cost: the cost of the constant drift that centring removed, |Δmean|²/2.

        Returns:
            The converted diagnostics.
        """
        return self._replace(
            lower_bound=self.lower_bound * scale**2 + shift_cost,
            cost=self.cost * scale**2 + shift_cost,
            standard_error=self.standard_error * scale**2,
        )

    @staticmethod
    def combine_segments(segments: list["Optimality"]) -> "Optimality":
        """Return the sum of the segments' costs and bounds, with the worst marginal error."""
        worst = max(segments, key=lambda segment: segment.marginal_error)
        return worst._replace(
            lower_bound=sum(segment.lower_bound for segment in segments),
            cost=sum(segment.cost for segment in segments),
            standard_error=math.hypot(*(segment.standard_error for segment in segments)),
        )


def _stratify_by_radius(x: Tensor, max_count: int, generator: Generator) -> Tensor:
    """Select samples at evenly spaced ranks of |x|, on which the cost mostly depends."""
    if len(x) <= max_count:
        return x
    x = subsample(x, STRATIFICATION_FACTOR * max_count, generator)
    ranks = (2 * torch.arange(max_count, device=x.device) + 1) * len(x) // (2 * max_count)
    return x[x.square().sum(1).argsort()[ranks]]
