"""Any number of classes and covariates, as regressed effects and a few shared bridges.

Each snapshot has its own `Effects`, so a snapshot that lacks a column is a control for all of that
column's values. A group is a sequence of distribution shapes, one for each snapshot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from bridgematch.conditioning.base import (
    AffineEffect,
    Conditions,
    ConditionState,
    build_unknown_class_error,
    warn_outside_range,
)
from bridgematch.conditioning.effects.kernel import find_unique_rows
from bridgematch.conditioning.effects.model import Effects
from bridgematch.conditioning.levels import (
    convert_to_records,
    count_class_columns,
    find_level_indices,
    find_levels,
)
from bridgematch.data.condition_values import (
    MAX_CLASSES,
    ColumnNames,
    ConditionValues,
    build_class_table,
    convert_to_float64,
    is_covariate,
    split_condition_values,
)
from bridgematch.data.snapshots import Marginals
from bridgematch.errors import UnsupportedError
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed

MAX_GROUP_COUNT = 8  # unless there are so few classes that each can have its own group


@dataclass(frozen=True)
class SharedConditions(Conditions):
    """Groups of conditions whose distributions have one shape, once their effects are removed.

    Attributes:
        levels: the classes of each class column.
        has_embedding: for each class column, whether covariates identify its classes. An unseen
            class is then accepted.
        effects: the regressions of each snapshot.
        group_shapes: each group's shape index in each snapshot, (group_count, snapshot_count).
        paired: whether the training samples were paired.
    """

    column: ColumnNames
    levels: list[list[str]]
    has_embedding: list[bool]
    effects: Sequence[Effects]
    group_shapes: Tensor
    paired: bool = False
    covariates: list[str] | None = None
    covariate_dims: Sequence[int] = ()

    @classmethod
    def fit(
        cls,
        marginals: Marginals,
        latents: Sequence[Tensor],
        distance_scale: Tensor | None,
        start: "SharedConditions | None" = None,
    ) -> "SharedConditions":
        """Fit each snapshot's effects, and group the conditions by shape.

        Args:
            marginals: the training data, with its conditions and weights.
            latents: each snapshot's encoded samples, (n, ...).
            distance_scale: the unit of each column (d,) in distances. With None, conditions only
                shift the samples.
            start: conditions whose groups are kept, when fine-tuning.

        Returns:
            The fitted conditions.
        """
        values = [s.condition for s in marginals.snapshots if s.condition is not None]
        unfitted = cls._create_unfitted(marginals, values)
        points, class_count = [unfitted.compute_points(v) for v in values], len(unfitted.levels)
        max_group_count = MAX_GROUP_COUNT
        if points[-1].shape[1] == class_count:
            combination_count = len(find_unique_rows(points[-1])[0])
            max_group_count = (
                combination_count if combination_count <= MAX_CLASSES else max_group_count
            )
        effects: list[Effects] = []
        partners: list[Tensor] = []
        for index, (x, own_points) in enumerate(zip(latents, points, strict=True)):
            weight, previous = marginals.snapshots[index].weight, effects[-1] if effects else None
            model = Effects.fit(x, own_points, class_count, weight, distance_scale, previous)
            z = model.compute_effect(own_points, 0, x, inside=False).remove(x).flatten(1)
            if start:
                shapes = start.effects[index].assign_shapes(start.compute_points(values[index]))
                bins = model.find_nearest_bins(own_points)[0]
                shapes = torch.zeros_like(model.bin_shapes).scatter(0, bins, shapes)
            else:  # Paired conditions may differ only in their coupling.
                shapes = model.find_shapes(
                    torch.cat([*partners, z], 1), own_points, max_group_count
                )
            partners = [z] * marginals.paired
            effects.append(model.with_shapes(shapes, x, own_points))
        has_embedding = _find_embedded_columns(points[-1], class_count)
        fitted = replace(unfitted, effects=effects, has_embedding=has_embedding)
        if start:
            return replace(fitted, group_shapes=start.group_shapes)
        shapes, counts = fitted._assign_shapes(points[-1]).unique(dim=0, return_counts=True)
        most_frequent = counts.argsort(descending=True, stable=True)[:max_group_count]
        return replace(fitted, group_shapes=shapes[most_frequent])

    @classmethod
    def _create_unfitted(
        cls, marginals: Marginals, values: Sequence[ConditionValues]
    ) -> "SharedConditions":
        column = marginals.condition_column
        column_count = 0 if is_covariate(values[-1]) else count_class_columns(column, values[-1])
        return cls(
            column,
            find_levels(values, column_count),
            [],
            [],
            torch.zeros(1, len(values), dtype=torch.long),
            marginals.paired,
            marginals.covariate_columns,
            marginals.covariate_dims,
        )

    @property
    def group_names(self) -> list[str]:
        return [f"shape {index + 1}" for index in range(len(self.group_shapes))]

    @property
    def class_column_count(self) -> int:
        return len(self.levels)

    @property
    def depends_on_cluster(self) -> bool:
        """Whether a condition's effect differs between clusters of samples."""
        return any(effects.depends_on_cluster for effects in self.effects)

    def compute_points(self, values: ConditionValues) -> Tensor:
        """Return each class's index, or −1, followed by the covariates: (n, column_count)."""
        labels, covariates = split_condition_values(convert_to_records(values, bool(self.levels)))
        columns = [find_level_indices(labels, self.levels), convert_to_float64(covariates)]
        return torch.from_numpy(np.concatenate(columns, 1))

    def assign_groups(
        self, values: ConditionValues, strict: bool = True, generator: Generator | None = None
    ) -> Tensor:
        points, target = self.compute_points(values), self.effects[-1]
        is_unknown = torch.zeros(len(points), dtype=torch.bool)
        for column in (c for c, is_embedded in enumerate(self.has_embedding) if not is_embedded):
            indices, is_varying = points[:, column], target.space.factors[column] >= 0
            seen = target.bin_points[:, column] if is_varying else indices[indices >= 0]
            is_unknown |= (is_new := ~torch.isin(indices, seen))
            if strict and is_new.any():
                labels = split_condition_values(values)[0][is_new.numpy()]
                name = build_class_table(labels, len(self.levels))[0][0, column]
                known = [self.levels[column][int(i)] for i in seen.unique()] or self.levels[column]
                raise build_unknown_class_error(str(name), known)
        mismatches = (self._assign_shapes(points, generator)[:, None] != self.group_shapes).sum(2)
        return mismatches.argmin(1).masked_fill(is_unknown, -1)

    def find_group_members(self, values: ConditionValues, time_index: int) -> list[Tensor]:
        if self.paired:
            return super().find_group_members(values, time_index)
        shapes = self.effects[time_index].assign_shapes(self.compute_points(values))
        return [(shapes == shape).nonzero()[:, 0] for shape in self.group_shapes[:, time_index]]

    def compute_effect(
        self,
        values: ConditionValues,
        group: int,
        time_index: int,
        samples: Tensor,
        inside: bool = False,
    ) -> AffineEffect:
        effects, shape = self.effects[time_index], int(self.group_shapes[group, time_index])
        if samples.shape[1:].numel() != effects.units.shape[1]:
            raise UnsupportedError(
                "With these conditions, images must be of the fitted size. Resize the input."
            )
        return effects.compute_effect(self.compute_points(values), shape, samples, inside)

    def compute_interval_effects(
        self, values: ConditionValues, group: int, interval: int, x: Tensor, fraction: float
    ) -> tuple[AffineEffect, AffineEffect]:
        """A sample's cluster at either end is estimated by moving it with its condition's mean."""
        points = self.compute_points(values)
        start, end = (self.effects[interval + i].compute_centre(points) for i in (0, 1))
        displacement = (end - start).view(x.shape).to(x)
        return (
            self.compute_effect(values, group, interval, x - fraction * displacement),
            self.compute_effect(values, group, interval + 1, x + (1 - fraction) * displacement),
        )

    def compute_fixed_effects(
        self, values: ConditionValues, group: int, interval: int, sample: Tensor
    ) -> tuple[AffineEffect, AffineEffect]:
        """Like `compute_interval_effects` for one condition, if no sample changes them."""
        if self.depends_on_cluster:
            raise UnsupportedError(
                "These conditions move each cluster in its own way, so none is a plain bridge. "
                f"With up to {MAX_CLASSES} classes, fit with one_model=False."
            )
        return self.compute_interval_effects(values, group, interval, sample, 0)

    def canonicalise(self, values: ConditionValues, warn: bool = True) -> ConditionValues:
        values = convert_to_records(values, bool(self.levels))
        if warn:
            space, first = self.effects[-1].space, len(self.levels)
            is_outside = space.find_outside(self.compute_points(values))
            warn_outside_range(self, is_outside[:, first:], space.statistics[:2, first:])
        return values

    def get_state(self) -> ConditionState:
        header = {
            "column": self.column,
            "covariates": self.covariates,
            "widths": self.covariate_dims,
            "levels": self.levels,
            "described": self.has_embedding,
            "paired": self.paired,
        }
        tensors = {"shapes": self.group_shapes}
        for index, effects in enumerate(self.effects):
            tensors |= add_prefix(f"{index}.", effects.get_tensors())
        return header, tensors

    @classmethod
    def from_state(cls, header: dict[str, Any], tensors: dict[str, Tensor]) -> "SharedConditions":
        """Return the conditions whose `get_state` gave `header` and `tensors`."""
        indices, levels = range(tensors["shapes"].shape[1]), header["levels"]
        effects = [
            Effects.from_tensors(extract_prefixed(f"{index}.", tensors)) for index in indices
        ]
        column_count = len(levels) + (sum(header["widths"]) or not levels)
        if any(model.bin_points.shape[1] != column_count for model in effects):
            raise ValueError("its effects do not match its conditions")
        for model in effects:  # Inconsistent tensor shapes fail here, and not at the first use.
            shape = int(model.bin_shapes.max())
            model.compute_effect(model.bin_points[:1], shape, model.units[:1], inside=False)
        return cls(
            header["column"],
            levels,
            header["described"],
            effects,
            tensors["shapes"],
            header["paired"],
            header["covariates"],
            header["widths"],
        )

    def _assign_shapes(self, points: Tensor, generator: Generator | None = None) -> Tensor:
        return torch.stack([model.assign_shapes(points, generator) for model in self.effects], 1)


def _find_embedded_columns(points: Tensor, class_count: int) -> list[bool]:
    """Return, for each class column, whether the covariates tell most of its classes apart."""
    points = find_unique_rows(points)[0]

    def count_values(*columns: int) -> int:
        return len(find_unique_rows(points[:, columns])[0])

    def is_embedded(column: int) -> bool:
        covariates, value_count = range(class_count, points.shape[1]), count_values(column)
        determined = [c for c in covariates if count_values(column, c) == value_count]
        return bool(determined) and count_values(*determined) > max(1, value_count / 2)

    return [is_embedded(column) for column in range(class_count)]
