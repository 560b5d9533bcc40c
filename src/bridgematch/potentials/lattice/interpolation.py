"""Linear interpolation on a uniform grid, which needs no search for each point's interval."""

import numpy as np
import torch
from torch import Tensor

CELL_COUNT = 2**15


class UniformInterpolant:
    """A piecewise linear function, resampled on `CELL_COUNT` equal cells.

    Beyond its range, it extrapolates the outermost cells.

    Args:
        x: The non-decreasing abscissae of the function's knots, (K,).
        y: Its values there, (K,).

    Attributes:
        low: The first of `x`.
        high: The last of `x`.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.low, self.high = float(x[0]), float(x[-1])
        grid = np.linspace(self.low, self.high, CELL_COUNT + 1)
        values = np.interp(grid, x.cpu().numpy(), y.cpu().numpy())
        self._cells_per_unit = CELL_COUNT / max(self.high - self.low, 1e-300)
        slopes = np.diff(values)
        intercepts = values[:-1] - slopes * np.arange(CELL_COUNT)
        self._slopes, self._intercepts = (torch.from_numpy(a).to(x) for a in (slopes, intercepts))

    def __call__(self, x: Tensor) -> Tensor:
        """Evaluate the function at the float64 points `x`, (n, 1)."""
        positions = (x[:, 0] - self.low).mul_(self._cells_per_unit)
        cells = positions.int().clamp_(0, CELL_COUNT - 1)
        values = self._intercepts.index_select(0, cells)
        return values.addcmul_(self._slopes.index_select(0, cells), positions)[:, None]
