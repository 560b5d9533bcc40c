"""`Conditions`: how a fitted bridge uses the classes and covariates of its samples.

ClassConditions     a segment for each class, which may all share one network
NetworkConditions   one segment, whose network receives the encoded condition
SharedConditions    a few segments, fitted once the conditions' effects are removed
BinnedCovariate     a segment for each bin of a covariate, only in models of release 0.1.0
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from bridgematch.data.condition_values import (
    ColumnNames,
    ConditionValues,
    list_column_names,
)
from bridgematch.errors import InputError, RangeWarning, build_unknown_name_error

MAX_MESSAGE_LENGTH = 400
RANGE_TOLERANCE = 0.02  # the fraction of a covariate's range by which it may be exceeded silently

type ConditionState = tuple[dict[str, Any], dict[str, Tensor]]


class AffineEffect(NamedTuple):
    """The effect of a condition on samples: x = scale · z + shift."""

    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0

    def remove(self, x: Tensor) -> Tensor:
        """Return z."""
        return (x - self.shift) / self.scale

    def apply(self, z: Tensor) -> Tensor:
        """Return x."""
        return z * self.scale + self.shift

    def interpolate(self, other: "AffineEffect", fraction: float) -> "AffineEffect":
        """Return the effect at `fraction` of the way from this one to `other`."""
        return AffineEffect(*(a + fraction * (b - a) for a, b in zip(self, other, strict=True)))


class Conditions(ABC):
    """Assigns each sample to a group, whose segments transport it.

    Attributes:
        column: the class columns, if the classes came from a table.
        classes: the class of each group, if each group is one class.
        covariates: the covariate columns, if the covariates came from a table.
        covariate_dims: the number of elements in each covariate.
        covariate_shape: the per-sample shape of a covariate that is not a vector.
    """

    column: ColumnNames
    classes: list[str] | None = None
    covariates: list[str] | None = None
    covariate_dims: Sequence[int] = ()
    covariate_shape: Sequence[int] | None = None

    @property
    @abstractmethod
    def group_names(self) -> list[str]:
        """A name for each group."""

    @property
    def class_column_count(self) -> int:
        """The number of class columns."""
        return len(list_column_names(self.column)) or 1

    @property
    def supports_guidance(self) -> bool:
        """Whether the conditions can reach a network that was also trained without them."""
        return False

    @abstractmethod
    def assign_groups(
        self, values: ConditionValues, strict: bool = True, generator: Generator | None = None
    ) -> Tensor:
        """Find each sample's group.

        Args:
            values: conditions, (n,).
            strict: whether an unknown class is an error. Otherwise its group is −1.
            generator: if given, a condition between two groups is assigned to either at random.

        Returns:
            Group indices, (n,).
        """

    def find_group_members(self, values: ConditionValues, time_index: int) -> list[Tensor]:
        """Return, for each group, the indices of the snapshot's samples that it is fitted to."""
        groups = self.assign_groups(values, strict=False)
        return [(groups == group).nonzero()[:, 0] for group in range(len(self.group_names))]

    def compute_effect(
        self,
        values: ConditionValues,
        group: int,
        time_index: int,
        samples: Tensor,
        inside: bool = False,
    ) -> AffineEffect:
        """Compute what the conditions do to samples at an observed time.

        Args:
            values: conditions, (n,).
            group: the samples' group.
            time_index: the index of the observed time.
            samples: the samples, (n, ...).
            inside: whether the effect has already been removed from `samples`.

        Returns:
            An effect that broadcasts against `samples`.
        """
        return AffineEffect()

    def compute_interval_effects(
        self, values: ConditionValues, group: int, interval: int, x: Tensor, fraction: float
    ) -> tuple[AffineEffect, AffineEffect]:
        """Return the effects at both ends of an interval, for x at `fraction` of its length."""
        start, end = (self.compute_effect(values, group, interval + i, x) for i in (0, 1))
        return start, end

    def encode(self, values: ConditionValues) -> Tensor | None:
        """Return the network's conditions (n, ...), or None if the groups account for them."""
        return None

    def canonicalise(self, values: ConditionValues, warn: bool = True) -> ConditionValues:
        """Return `values` in this model's form. If `warn`, report covariates outside its range."""
        return values

    @abstractmethod
    def get_state(self) -> ConditionState:
        """Return the header and the tensors that a model file stores."""


def build_unknown_class_error(name: str, known_classes: Sequence[str]) -> InputError:
    """Return an error that names the class, and lists as many known classes as fit."""
    message = str(build_unknown_name_error("class", name, known_classes))
    if len(message) >= MAX_MESSAGE_LENGTH:
        message = f"{message[:MAX_MESSAGE_LENGTH].rpartition(',')[0]}, …."
    return InputError(message)


def find_outside_range(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return which elements of x (n, k) lie clearly outside the bounds (k,)."""
    tolerance = RANGE_TOLERANCE * (high - low) + 1e-6 * high.abs()
    return (x < low - tolerance) | (x > high + tolerance)


def warn_outside_range(conditions: Conditions, is_outside: Tensor, bounds: Tensor) -> None:
    """Emit a `RangeWarning` if any covariate is outside the fitted range.

    Args:
        conditions: the fitted conditions, which name the covariates.
        is_outside: a mask over the flattened covariates, (n, k).
        bounds: their lower and upper bounds, (2, k).
    """
    if not len(columns := is_outside.any(0).nonzero()[:, 0]):
        return
    index = int((torch.tensor(conditions.covariate_dims).cumsum(0) <= columns[0]).sum())
    names = conditions.covariates or []
    if not (names or conditions.class_column_count):  # A numeric `condition` is the covariate.
        names = list_column_names(conditions.column)
    low, high = bounds[:, columns[0]].tolist()
    fitted_range = f" ({low:.4g} to {high:.4g})" if len(columns) == 1 else ""
    warnings.warn(
        f"{int(is_outside.any(1).sum()):,} of {len(is_outside):,} rows have "
        f"{repr(names[index]) if names else 'a covariate'} beyond the range that was fitted"
        f"{fitted_range}. They get the effect at the edge of that range.",
        RangeWarning,
        stacklevel=6,
    )
