"""The support of a table's rows, and the quantisation between it and continuous values.

    quantise(x) = the valid row nearest to x,     dequantise(x) ~ Uniform{y : quantise(y) = x}

Dequantising the inputs gives counts, binary columns and point masses a density, so that a bridge
can split the rows that share one value. Quantising the outputs makes them valid rows again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Generator, Tensor

from bridgematch.transforms.base import Time, Transform
from bridgematch.transforms.column_types import ColumnType
from bridgematch.transforms.relations import Relations
from bridgematch.transforms.rounding import round_to_step

MAX_FLOAT = torch.finfo(torch.float64).max  # stands for infinity, which a model file does not hold


@dataclass(frozen=True)
class ColumnSupport:
    """The types of all d columns as tensors, and the relations between the columns.

    Attributes:
        bounds: The lower and upper bounds, (2, d).
        step: The decimal step of each column, or 0, (d,).
        cells: Each recurring value and the edges of its cell, padded with `MAX_FLOAT`, (3, d, k).
        resolution: The dequantisation width of the other values, (d,).
        overhang: The dequantisation width beyond each bound, (2, d). It is None if the model was
            fitted without dequantisation.
        relations: The one-hot groups and orderings that every row satisfies.
    """

    bounds: Tensor
    step: Tensor
    cells: Tensor
    resolution: Tensor
    overhang: Tensor | None = None
    relations: Relations = field(default_factory=Relations)

    @classmethod
    def from_column_types(
        cls, columns: Sequence[ColumnType], dequantises: bool, relations: Relations
    ) -> Self:
        """Build the support of a table.

        Args:
            columns: The type of each column.
            dequantises: Whether inputs are dequantised. Outputs are quantised in either case.
            relations: The relations between the columns.

        Returns:
            The support.
        """
        size = 1 + max(len(column.levels) for column in columns)
        cells = torch.full((3, len(columns), size), MAX_FLOAT, dtype=torch.float64)
        for index, column in enumerate(columns):
            cells[:, index, : len(column.levels)] = cells.new_tensor(column.levels).view(-1, 3).T
        bounds = cells.new_tensor([[c.low for c in columns], [c.high for c in columns]])
        step = cells.new_tensor([column.step for column in columns])
        resolution = cells.new_tensor([column.resolution for column in columns])
        overhang = None
        if dequantises and any(c.levels or c.resolution or any(c.overhang) for c in columns):
            overhang = cells.new_tensor([column.overhang for column in columns]).T.contiguous()
        bounds = bounds.clamp(-MAX_FLOAT, MAX_FLOAT)
        return cls(bounds, step, cells, resolution, overhang, relations)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        tensors = {
            "bounds": self.bounds,
            "step": self.step,
            "cells": self.cells,
            "resolution": self.resolution,
        }
        return tensors if self.overhang is None else tensors | {"overhang": self.overhang}

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], shape: Sequence[int], relations: Relations
    ) -> Self:
        """Rebuild a stored support from its `tensors` and `relations`, for samples of `shape`."""
        if tensors["bounds"].shape != (2, *shape):
            raise ValueError("its kinds do not match its columns")
        required = (tensors[key] for key in ("bounds", "step", "cells", "resolution"))
        bounds, step, cells, resolution = required
        return cls(bounds, step, cells, resolution, tensors.get("overhang"), relations)

    def dequantise(self, x: Tensor, generator: Generator | None = None) -> Tensor:
        """Replace each discrete value by a uniform sample from its cell.

        Args:
            x: Rows (..., d).
            generator: A CPU generator. By default, torch's global generator is used.

        Returns:
            Continuous rows (..., d).
        """
        if self.overhang is None:
            return x
        (low, high), (below, above) = self.bounds.to(x), self.overhang.to(x)
        _, lower_edge, upper_edge = self._find_cells(x)
        radius = self.resolution.to(x) / 2 * (lower_edge == upper_edge)
        lower_edge = lower_edge - radius - below * (x == low)
        upper_edge = upper_edge + radius + above * (x == high)
        uniform = torch.rand(x.shape, generator=generator) if generator else torch.rand_like(x)
        return lower_edge.lerp(upper_edge, uniform.to(x))

    def quantise(self, x: Tensor, slack: Tensor | None = None) -> Tensor:
        """Project rows onto the support.

        Args:
            x: Rows (..., d).
            slack: How far each value may exceed its column's bounds, (..., d). By default, 0.

        Returns:
            The nearest valid rows (..., d).
        """
        low, high = self.bounds.to(x)
        if slack is not None:
            slack = round_to_step(slack, self.step)
            low = round_to_step(low - slack, self.step).where(slack > 0, low)
            high = round_to_step(high + slack, self.step).where(slack > 0, high)

        def project_columns(rows: Tensor) -> Tensor:
            return round_to_step(self._find_cells(rows)[0], self.step).clamp(low, high)

        x = project_columns(self.relations.select_categories(x) if self.relations else x)
        if not self.relations.orderings:
            return x
        x = project_columns(self.relations.swap_inversions(x))
        return self.relations.enforce_orderings(x, self.step)

    def compute_excess(self, x: Tensor) -> Tensor:
        """Return how far each value of `x` (..., d) lies outside its column's bounds."""
        return (x - x.clamp(*self.bounds.to(x))).abs()

    def _find_cells(self, x: Tensor) -> Tensor:
        """Return each value's level and cell edges (3, ..., d); outside every cell, the value."""
        if self.cells.shape[2] == 1:  # No column has recurring values.
            return x.expand(3, *x.shape)
        cells, columns = self.cells.to(x), x.flatten(0, -2).T.contiguous()
        nearest = cells.gather(2, torch.searchsorted(cells[2], columns).expand(3, -1, -1))
        nearest = nearest + (columns - columns.detach())  # a straight-through gradient
        return nearest.where(nearest[1] <= columns, columns).mT.reshape(3, *x.shape)


@dataclass(frozen=True)
class Dequantisation(Transform):
    """A column support as a transform: `forward` dequantises, and `inverse` quantises.

    Densities and drifts describe the dequantised rows, so the Jacobian is the identity.

    Attributes:
        support: The column support.
        generator: The source of the dequantisation noise. By default, torch's global generator.
    """

    support: ColumnSupport
    generator: Generator | None = None

    def forward(self, x: Tensor, t: Time) -> Tensor:
        return self.support.dequantise(x, self.generator)

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        return self.support.quantise(z)

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        return z.new_zeros(len(z))

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        return vector
