"""The terminal potential in one dimension: a convex ψ_1 whose derivative is piecewise linear."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from torch import Tensor
from torch.nn.functional import pad

from bridgematch.potentials.lattice.convex import Derivatives
from bridgematch.potentials.lattice.lattice import Lattice

MIN_KNOT_SPACING = 0.08  # in normal scores
KOLMOGOROV_CRITICAL_VALUE = 1.5
MAX_KNOT_COUNT = 600


@dataclass(frozen=True)
class Knots:
    """ψ_1′ interpolates K knots linearly, and extrapolates the outermost pieces.

    Attributes:
        positions: The knots, in increasing order, (K,).
        slopes: The values of ψ_1′ there, in increasing order, (K,).
    """

    positions: Tensor
    slopes: Tensor

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Invert `tensors`."""
        return cls(tensors["place"], tensors["slope"])

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        return {"place": self.positions, "slope": self.slopes}

    def is_valid(self, dim: int) -> bool:
        """Return whether stored knots define a convex function of `dim` variables."""
        count = len(self.positions)
        if not (dim == 1 < count and self.positions.shape == self.slopes.shape == (count,)):
            return False
        return bool(self.positions.diff().min() > 0 <= self.slopes.diff().min())

    def __call__(self, y: Tensor) -> Derivatives:
        """Evaluate ψ_1 at the points `y`, (n, 1)."""
        widths, count, y = self.positions.diff(), len(self.positions), y[:, 0].contiguous()
        integrals = widths * (self.slopes[1:] + self.slopes[:-1]) / 2
        knot_values = integrals.cumsum(0) - integrals - integrals[: count // 2].sum()
        k = (torch.searchsorted(self.positions, y.detach()) - 1).clamp(0, count - 2)
        offset, curvature = y - self.positions[k], (self.slopes.diff() / widths)[k]
        gradient = self.slopes[k] + curvature * offset
        value = knot_values[k] + offset * (self.slopes[k] + gradient) / 2
        return Derivatives(value, gradient[:, None], curvature[:, None, None])

    def compute_sensitivities(self, y: Tensor) -> Tensor:
        """Return ∂ψ_1(y)/∂positions (n, K) at `y` (n,), up to a constant in each column."""
        fractions = ((y[:, None] - self.positions[:-1]) / self.positions.diff()).clamp(0, 1)
        by_right_knot = self.slopes.diff() * fractions.square() / 2
        by_left_knot = self.slopes.diff() * fractions - by_right_knot
        return -(pad(by_left_knot, (0, 1)) + pad(by_right_knot, (1, 0)))

    def tabulate(self, lattice: Lattice) -> Tensor:
        """Return ψ_1 at every node of `lattice`."""
        return self(lattice.nodes).value


def select_knot_ranks(ordered: NDArray[np.float64]) -> NDArray[np.int64]:
    """Select ranks between which a sample is nearly linear in its normal scores.

    Args:
        ordered: The sorted sample, (n,).

    Returns:
        Increasing ranks. They are evenly spaced in normal scores, with more at gaps and kinks.
    """
    count = len(ordered)
    scores = ndtri((np.arange(count) + 0.5) / count)
    spacing = max(MIN_KNOT_SPACING, 3 / count ** (1 / 3))
    probabilities = ndtr(np.linspace(scores[0], scores[-1], int(2 * scores[-1] / spacing) + 2))
    ranks = set((probabilities * count).astype(int).clip(0, count - 1).tolist())
    intervals = deque(pairwise(sorted(ranks)))
    while intervals and len(ranks) < MAX_KNOT_COUNT:
        first, last = intervals.popleft()
        if offset := _find_kink(ordered[first : last + 1], scores[first : last + 1]):
            ranks.add(first + offset)
            intervals += [(first, first + offset), (first + offset, last)]
    return np.array(sorted(ranks))


def _find_kink(x: NDArray[np.float64], scores: NDArray[np.float64]) -> int:
    """Return the index that deviates most from a straight line, or 0 if noise explains that."""
    if x[-1] == x[0]:
        return 0
    deviations = abs((x - x[0]) / (x[-1] - x[0]) - (scores - scores[0]) / (scores[-1] - scores[0]))
    is_significant = deviations.max() * len(x) ** 0.5 > KOLMOGOROV_CRITICAL_VALUE
    return int(deviations.argmax()) if is_significant else 0
