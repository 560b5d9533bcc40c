"""Conditions with one group for each class, or for each bin of a covariate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Generator, Tensor

from bridgematch.conditioning.base import (
    AffineEffect,
    Conditions,
    ConditionState,
    build_unknown_class_error,
)
from bridgematch.data.condition_values import (
    ColumnNames,
    ConditionValues,
    assign_strata,
    find_label_indices,
    find_unique_labels,
    list_column_names,
    parse_numbers,
)


@dataclass(frozen=True)
class ClassConditions(Conditions):
    """Each class is a group. The groups' segments are separate bridges, or share one network."""

    column: ColumnNames
    classes: list[str] = field()

    def __post_init__(self) -> None:
        if not (isinstance(self.classes, list) and all(isinstance(c, str) for c in self.classes)):
            raise ValueError(f"its classes must be a list of names, not {self.classes!r:.60}")

    @classmethod
    def fit(cls, column: ColumnNames, values: Sequence[ConditionValues]) -> "ClassConditions":
        """Find the classes of the first snapshot; or if that is a control, those that it serves.

        Args:
            column: the class columns.
            values: each snapshot's classes.

        Returns:
            The fitted conditions.
        """
        column_count = len(list_column_names(column)) or 1
        source_strata, target_strata, is_varying = assign_strata(
            values[0], values[-1], column_count
        )
        is_control = not is_varying.all() and np.isin(source_strata, target_strata).all()
        labels = values[-1][np.isin(target_strata, source_strata)] if is_control else values[0]
        return cls(column, find_unique_labels(labels)[0])

    @property
    def group_names(self) -> list[str]:
        return self.classes

    @property
    def supports_guidance(self) -> bool:
        return True

    def assign_groups(
        self, values: ConditionValues, strict: bool = True, generator: Generator | None = None
    ) -> Tensor:
        labels, label_indices = find_unique_labels(values)
        groups = find_label_indices(labels, self.classes)
        if strict and -1 in groups:
            raise build_unknown_class_error(labels[groups.index(-1)], self.classes)
        return torch.tensor(groups, dtype=torch.long)[label_indices]

    def find_group_members(self, values: ConditionValues, time_index: int) -> list[Tensor]:
        """A sample of the first snapshot may be the control of several groups."""
        if time_index:
            return super().find_group_members(values, time_index)
        sample_strata, class_strata, _ = assign_strata(
            values, np.array(self.classes), self.class_column_count
        )
        return [torch.from_numpy(np.flatnonzero(sample_strata == s)) for s in class_strata]

    def get_state(self) -> ConditionState:
        return {"column": self.column, "classes": self.classes}, {}


@dataclass(frozen=True)
class BinnedCovariate(Conditions):
    """A group for each bin of one covariate, with a linear trend in each. It is only loaded.

    Attributes:
        column: the covariate's column.
        edges: the boundaries between bins, (group_count − 1,).
        centres: the covariate's mean in each bin, (group_count,).
        slopes: the trend of the samples, (snapshot_count, group_count, ...).
    """

    column: ColumnNames
    edges: Tensor
    centres: Tensor
    slopes: Tensor

    @property
    def group_names(self) -> list[str]:
        return [f"near {centre:.4g}" for centre in self.centres.tolist()]

    @property
    def class_column_count(self) -> int:
        return 0

    def assign_groups(
        self, values: ConditionValues, strict: bool = True, generator: Generator | None = None
    ) -> Tensor:
        return torch.bucketize(parse_numbers(values, "The covariate"), self.edges)

    def compute_effect(
        self,
        values: ConditionValues,
        group: int,
        time_index: int,
        samples: Tensor,
        inside: bool = False,
    ) -> AffineEffect:
        return AffineEffect(1.0, self.compute_trend(values, group, time_index).to(samples))

    def compute_trend(self, values: ConditionValues, group: int, position: float) -> Tensor:
        """Return the covariate's shift (n, ...) of samples, at a fractional snapshot index."""
        before, after = self.slopes[math.floor(position)], self.slopes[math.ceil(position)]
        slope = torch.lerp(before[group], after[group], position % 1)
        offsets = parse_numbers(values, "The covariate") - self.centres[group]
        return torch.tensordot(offsets, slope, 0)

    def get_state(self) -> ConditionState:
        tensors = {"edges": self.edges, "centres": self.centres, "slopes": self.slopes}
        return {"column": self.column, "classes": None}, tensors
