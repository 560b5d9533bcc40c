"""A martingale relative to a forward curve F: the discounted process X_t F_0 / F_t has no drift."""

import math
from typing import NamedTuple

from torch import Tensor


class ForwardGrowth(NamedTuple):
    """Within one interval the forward grows at a constant rate, F_t = F_0 exp(rate t).

    Attributes:
        rate: log(F_1 / F_0).
        origin: The normalised coordinates (d,) of the point 0 of the data's units.
    """

    rate: float
    origin: Tensor

    def apply_growth(self, x: Tensor, t: float) -> Tensor:
        """Multiply normalised points `x` (n, d) by F_t / F_0. A negative `t` discounts them."""
        return self.origin.to(x).lerp(x, math.exp(self.rate * t))

    def compute_velocity(self, x: Tensor) -> Tensor:
        """Return the drift (n, d) that the growth causes at the normalised points `x`, (n, d)."""
        return self.rate * (x - self.origin.to(x))
