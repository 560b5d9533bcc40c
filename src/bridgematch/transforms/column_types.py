"""The type of a table's column: its bounds, its decimal grid, and the values that recur in it.

No decision that dequantisation depends on changes with a column's unit, and no stored value belongs
to fewer than `MIN_GROUP_SIZE` rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from bridgematch.errors import InputError, lookup_option
from bridgematch.maths.anonymity import MIN_GROUP_SIZE, compute_lower_bound
from bridgematch.transforms.moments import sort_columns
from bridgematch.transforms.rounding import find_decimal_step

type KindName = Literal["real", "positive", "count", "flag"]
type DeclaredKinds = KindName | Mapping[str, KindName | tuple[float, float]] | None
type Level = tuple[float, float, float]  # a recurring value, and the edges of its quantisation cell

MAX_LEVEL_COUNT = 1000
BOUNDARY_FRACTION, MIN_BOUNDARY_SIZE = 0.05, 20  # of the rows that the test for a bound examines
# The ratio in `_has_hard_lower_bound` is 0.5 for a uniform column, and about 2 for a normal one.
MAX_BOUNDARY_SPAN_RATIO = 0.79
CATEGORY_JITTER = 0.1  # around 0 and 1 in a one-hot column, so that the categories stay separated


@dataclass(frozen=True)
class ColumnType:
    """The values that one column can take. The default is an unbounded real column.

    Attributes:
        low: The lower bound.
        high: The upper bound.
        step: The power of ten of which every value is a multiple, or 0.
        levels: The recurring values, each with its quantisation cell.
        overhang: How far beyond `low` and `high` dequantisation moves values that equal the bound.
        is_binary: Whether the column takes exactly two values.
        resolution: The width over which a value that is not in `levels` is dequantised.
        has_point_mass: Whether one value holds a large fraction of the rows.
    """

    low: float = -math.inf
    high: float = math.inf
    step: float = 0.0
    levels: tuple[Level, ...] = ()
    overhang: tuple[float, float] = (0.0, 0.0)
    is_binary: bool = False
    resolution: float = 0.0
    has_point_mass: bool = False

    @classmethod
    def infer(cls, samples: Sequence[Tensor]) -> Self:
        """Infer a column's type from its training values.

        Args:
            samples: The column's values (n,) in each snapshot.

        Returns:
            The most restrictive type that the values support.
        """
        columns = [sort_columns(x[:, None])[0] for x in samples]
        minimum, maximum = min(float(x[0]) for x in columns), max(float(x[-1]) for x in columns)
        std = min((float(x.std()) for x in columns if x[0] < x[-1]), default=0.0)
        if not std:
            return cls(minimum, maximum)
        step = find_decimal_step(torch.cat(columns))
        levels, resolution = _find_levels(columns)
        is_two_valued = all(((x == minimum) | (x == maximum)).all() for x in columns)
        is_binary = is_two_valued and ((minimum, maximum) == (0, 1) or len(levels) == 2)

        # The upper bound is analysed as the lower bound of the negated column.
        lower_tails = [x for x in columns if x[0] == minimum]
        upper_tails = [-x.flip(0) for x in columns if x[-1] == maximum]
        low, high = _find_conventional_bounds(minimum, maximum, std, is_integer=step >= 1)
        if is_binary or any(map(_has_hard_lower_bound, lower_tails)):
            bound = minimum if is_binary else max(map(compute_lower_bound, lower_tails))
            low = max(low, _round_directed(bound, -step))
        if is_binary or any(map(_has_hard_lower_bound, upper_tails)):
            bound = maximum if is_binary else -max(map(compute_lower_bound, upper_tails))
            high = min(high, _round_directed(bound, step))
        overhang = (
            std * (low == minimum and _has_tied_minimum(lower_tails)),
            std * (high == maximum and _has_tied_minimum(upper_tails)),
        )
        if 0 < step < 1:  # A conventional bound may lie between two multiples of the step.
            low, high = _round_directed(low, step), _round_directed(high, -step)
        has_point_mass = any(map(_has_point_mass, columns))
        return cls(low, high, step, levels, overhang, is_binary, resolution, has_point_mass)

    @property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return self.step >= 1

    def apply_declaration(self, kind: KindName | tuple[float, float]) -> "ColumnType":
        """Override this inferred type with the caller's entry in `kinds`.

        Args:
            kind: The name of a kind, or the bounds (low, high).

        Returns:
            The declared type, which keeps the inferred properties that `kind` does not decide.
        """
        match kind:
            case "real":
                return ColumnType()
            case "positive":
                continuous = replace(self, step=0, levels=(), is_binary=False, resolution=0)
                return continuous._replace_bounds(0, math.inf)
            case "count":
                return replace(self, step=1, is_binary=False)._replace_bounds(0, math.inf)
            case "flag":
                levels = (0, -0.5, 0.5), (1, 0.5, 1.5)
                return ColumnType(0, 1, 1, levels, is_binary=True, has_point_mass=True)
            case _:
                return self._replace_bounds(*kind)

    def _replace_bounds(self, low: float, high: float) -> Self:
        """Return this type with other bounds. A bound that moves loses its overhang."""
        overhang = self.overhang[0] * (low == self.low), self.overhang[1] * (high == self.high)
        return replace(self, low=low, high=high, overhang=overhang)

    def __str__(self) -> str:
        if self.is_binary:
            return "flag"
        text = "whole" if self.is_integer else "discrete" if len(self.levels) > 2 else "real"
        if self.high < math.inf or -math.inf < self.low < 0:
            text = f"{text} from {self.low:.3g} to {self.high:.3g}"
        elif self.low >= 0:
            text = "count" if self.is_integer else "positive"
        return text if self.step in (0, 1) else f"{text} in steps of {self.step:g}"


ONE_HOT_TYPE = ColumnType(
    0, 1, 1, tuple((x, x - CATEGORY_JITTER, x + CATEGORY_JITTER) for x in (0, 1)), is_binary=True
)


def infer_column_types(
    samples: Sequence[Tensor],
    names: Sequence[str],
    declared: Mapping[str, KindName | tuple[float, float]],
) -> list[ColumnType]:
    """Infer the type of every column, and apply the caller's declarations.

    Args:
        samples: The rows (n, d) of each snapshot.
        names: The names of the d columns.
        declared: The caller's `kinds`, by column name.

    Returns:
        The type of each column.

    Raises:
        InputError: If a declaration names an unknown column, or contradicts a training value.
    """
    column_types = [ColumnType.infer([x[:, i] for x in samples]) for i in range(len(names))]
    indices = {name: index for index, name in enumerate(names)}
    for name, kind in declared.items():
        index = lookup_option("column in kinds", name, indices)
        column = column_types[index] = column_types[index].apply_declaration(kind)
        x = torch.cat([x[:, index] for x in samples])
        is_invalid = (x < column.low) | (x > column.high) | (x != x.round()) & column.is_integer
        if is_invalid.any():
            raise InputError(
                f"kinds declares column {name!r} as {column}, but it contains "
                f"{x[is_invalid][0]:g}. Correct that value, or change kinds."
            )
    return column_types


def _find_conventional_bounds(
    minimum: float, maximum: float, std: float, is_integer: bool
) -> tuple[float, float]:
    """Return the bounds of an amount, a fraction or a percentage, if the values look like one.

    A continuous column that never reaches 0 or 1 gets bounds strictly inside them.
    """

    def compute_clearance(distance: float) -> float:
        """Return the largest `std` / 2^k below `distance`, which reveals only its magnitude."""
        return distance and std / 2 ** (1 + math.ceil(max(math.log2(std / distance), 0)))

    if minimum < 0:
        return -math.inf, math.inf
    low = 0.0 if is_integer else compute_clearance(minimum)
    if maximum <= 1:
        return low, 1 - compute_clearance(1 - maximum)
    is_percentage = minimum < 50 and 90 < maximum <= 100 and not is_integer
    return low, 100.0 if is_percentage else math.inf


def _round_directed(value: float, step: float) -> float:
    """Round `value` up to a multiple of a positive `step`, or down for a negative one."""
    if not step or math.isinf(value):
        return value
    count = value / step
    multiple = step * math.ceil(count - 2**-23 * abs(count) * (abs(step) < 1))
    return round(multiple, 1 - math.floor(math.log10(abs(step)))) + 0.0


def _find_levels(sorted_columns: Sequence[Tensor]) -> tuple[tuple[Level, ...], float]:
    """Return the recurring values, and the smallest spacing if most values recur (or else 0)."""
    runs = [x.unique_consecutive(return_counts=True) for x in sorted_columns]
    if all(counts.max() == 1 for _, counts in runs):
        return (), 0.0
    interior_counts = torch.cat([counts[1:-1] for _, counts in runs])
    is_discrete = bool(2 * (interior_counts == 1).sum() <= interior_counts.sum())
    values, inverse = torch.cat([values for values, _ in runs]).unique(return_inverse=True)
    resolution = float(values.diff().min()) * is_discrete
    # Values are counted within one snapshot, since the same subjects may appear in several.
    counts = torch.cat([counts for _, counts in runs])
    counts = counts.new_zeros(len(values)).scatter_reduce(0, inverse, counts, "amax")
    indices = counts.topk(min(MAX_LEVEL_COUNT, len(counts))).indices.sort().values
    indices = indices[counts[indices] >= MIN_GROUP_SIZE]
    if not len(indices):
        return (), resolution
    # A cell ends halfway to the next level, or sooner if that level is unusually distant. Next to a
    # rare value the cell has a fixed width, because its edge would otherwise reveal that value.
    levels, gaps = values[indices], values.diff()
    mean_gap = gaps.mean(0, keepdim=True)
    widths = gaps.new_full((len(values) + 1,), resolution or float(gaps.median().minimum(mean_gap)))
    widths[[0, -1]] = mean_gap
    widths[indices[1:][indices.diff() == 1]] = mean_gap
    level_gaps = torch.cat([mean_gap, levels.diff(), mean_gap])
    below = widths[indices].minimum(level_gaps[:-1])
    above = widths[indices + 1].minimum(level_gaps[1:])
    cells = torch.stack([levels, levels - below / 2, levels + above / 2], 1)
    return tuple(map(tuple, cells.tolist())), resolution


def _has_hard_lower_bound(sorted_x: Tensor) -> bool:
    """Return whether `sorted_x` (n,) has a point mass at its minimum, or a density that jumps."""
    size = int(BOUNDARY_FRACTION * len(sorted_x))
    if (sorted_x == sorted_x[0]).sum() >= max(size, MIN_GROUP_SIZE):
        return True
    size = max(size, MIN_BOUNDARY_SIZE)
    if len(sorted_x) < 10 * size:
        return False
    outer_span, inner_span = sorted_x[size] - sorted_x[0], sorted_x[3 * size] - sorted_x[size]
    return bool(outer_span < MAX_BOUNDARY_SPAN_RATIO * inner_span)


def _has_tied_minimum(sorted_columns: Sequence[Tensor]) -> bool:
    return any(x[1:2].eq(x[0]).any() for x in sorted_columns)


def _has_point_mass(sorted_x: Tensor) -> bool:
    largest_count = int(sorted_x.unique_consecutive(return_counts=True)[1].max())
    return largest_count >= max(BOUNDARY_FRACTION * len(sorted_x), MIN_GROUP_SIZE)
