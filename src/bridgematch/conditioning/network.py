"""Conditions that a network receives as the third argument of `network(x, t, condition)`.

    classes                  one-hot vectors, one after another for several columns
    vector covariates        appended to those
    an image covariate       (channels, height, width), after a constant plane for each class

A custom network gets covariates as they were given. A built-in network gets them standardised. If
there is no class, it also gets a leading 1, so that zeros always mean "no condition".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from bridgematch.conditioning.base import (
    Conditions,
    ConditionState,
    build_unknown_class_error,
    find_outside_range,
    warn_outside_range,
)
from bridgematch.conditioning.levels import (
    compute_anonymous_bounds,
    convert_to_records,
    find_level_indices,
)
from bridgematch.data.condition_values import (
    ColumnNames,
    ConditionValues,
    build_class_table,
    split_condition_values,
)
from bridgematch.data.snapshots import Marginals
from bridgematch.errors import InputError

MIN_RELATIVE_NORM = 0.2  # of the RMS norm. A smaller condition would be confused with zero.


@dataclass(frozen=True)
class NetworkConditions(Conditions):
    """One group, whose network receives the encoded conditions.

    Attributes:
        levels: the classes of each class column, in the order of their one-hot entries.
        moments: for a built-in network, the covariates' mean and standard deviation, (2, ...).
        bounds: the fitted range of each flattened covariate, (2, k). It is infinite for the
            elements of a vector, and None if there is no scalar covariate.
        dropout: the probability with which training replaces a condition by zeros.
    """

    column: ColumnNames
    levels: list[list[str]]
    covariates: list[str] | None = None
    covariate_dims: Sequence[int] = ()
    covariate_shape: Sequence[int] | None = None
    moments: Tensor | None = field(default=None, repr=False)
    bounds: Tensor | None = field(default=None, repr=False)
    dropout: float = 0.0

    @classmethod
    def fit(
        cls, marginals: Marginals, levels: list[list[str]], standardise: bool
    ) -> "NetworkConditions":
        """Fit the encoding of the covariates to every snapshot but the first.

        Args:
            marginals: the training data.
            levels: the classes of each class column.
            standardise: whether the network is a built-in one.

        Returns:
            Conditions without dropout.
        """
        snapshots = marginals.snapshots[1:]
        values = [s.condition for s in snapshots if s.condition is not None]
        records = [convert_to_records(conditions, bool(levels)) for conditions in values]
        covariates = torch.cat([_read_covariates(part) for part in records])
        shape = tuple(covariates.shape[1:])
        conditions = cls(
            marginals.condition_column,
            [sorted(classes, key=_compute_sort_key) for classes in levels],
            marginals.covariate_columns,
            list(marginals.covariate_dims),
            shape if len(shape) > 1 else None,
        )
        if not covariates.numel():
            return conditions
        bounds = _compute_scalar_bounds(covariates, conditions.covariate_dims or [1])
        moments = _compute_moments(covariates) if standardise else None
        return replace(conditions, bounds=bounds, moments=moments)

    @property
    def group_names(self) -> list[str]:
        return ["all conditions"]

    @property
    def class_column_count(self) -> int:
        return len(self.levels)

    @property
    def supports_guidance(self) -> bool:
        return self.dropout > 0

    def assign_groups(
        self, values: ConditionValues, strict: bool = True, generator: Generator | None = None
    ) -> Tensor:
        return -(self._find_class_indices(values, strict) < 0).any(1).long()

    def canonicalise(self, values: ConditionValues, warn: bool = True) -> ConditionValues:
        values = convert_to_records(values, bool(self.levels))
        if warn and self.bounds is not None:
            is_outside = find_outside_range(_read_covariates(values).flatten(1), *self.bounds)
            warn_outside_range(self, is_outside, self.bounds)
        return values

    def encode(self, values: ConditionValues) -> Tensor:
        """Compute the network's conditions.

        Args:
            values: conditions, (n,).

        Returns:
            A float32 tensor, (n, ...).
        """
        values = convert_to_records(values, bool(self.levels))
        indices = self._find_class_indices(values, strict=True)
        parts = [
            (index[:, None] == torch.arange(len(classes))).float()
            for index, classes in zip(indices.T, self.levels, strict=True)
        ]
        if self.levels and not self.covariate_dims:
            return torch.cat(parts, 1)
        covariates = self._encode_covariates(_read_covariates(values))
        if self.moments is not None and not parts:
            parts = [torch.ones(len(values), 1, dtype=torch.float32)]
        if covariates.ndim == 4:
            parts = [part[..., None, None].expand(-1, -1, *covariates.shape[2:]) for part in parts]
        elif covariates.ndim > 2:  # A sequence gets further channels, along its last axis.
            shape = len(values), *[1] * (covariates.ndim - 2)
            parts = [p.view(*shape, p.shape[1]).expand(*covariates.shape[:-1], -1) for p in parts]
        return torch.cat([*parts, covariates], 1 if covariates.ndim == 4 else -1)

    def reserves_zero(self, values: ConditionValues) -> bool:
        """Return whether zeros can mean "no condition", because none of `values` is near zero."""
        if self.levels or self.moments is not None:
            return True
        norms = self.encode(values).flatten(1).norm(dim=1)
        return bool(norms.min() > MIN_RELATIVE_NORM * norms.square().mean().sqrt())

    def get_state(self) -> ConditionState:
        header = {
            "type": "network",
            "column": self.column,
            "levels": self.levels,
            "covariates": self.covariates,
            "widths": list(self.covariate_dims),
            "shape": self.covariate_shape and list(self.covariate_shape),
            "dropout": self.dropout,
        }
        tensors = {"moments": self.moments, "bounds": self.bounds}
        return header, {key: x for key, x in tensors.items() if x is not None}

    @classmethod
    def from_state(cls, header: dict[str, Any], tensors: dict[str, Tensor]) -> "NetworkConditions":
        """Return the conditions whose `get_state` gave `header` and `tensors`."""
        levels = [[str(name) for name in classes] for classes in header["levels"]]
        dims, shape = [int(dim) for dim in header["widths"]], header["shape"]
        moments, bounds = tensors.get("moments"), tensors.get("bounds")
        if bounds is not None and bounds.shape != (2, sum(dims) or 1):
            raise ValueError("its covariate bounds do not match its covariates")
        return cls(
            header["column"],
            levels,
            header["covariates"],
            dims,
            shape and tuple(shape),
            moments,
            bounds,
            float(header["dropout"]),
        )

    def _find_class_indices(self, values: ConditionValues, strict: bool) -> Tensor:
        labels = split_condition_values(values)[0]
        if not self.levels:
            return torch.zeros(len(values), 0, dtype=torch.long)
        indices = find_level_indices(labels, self.levels)
        if strict and (indices < 0).any():
            row, column = np.argwhere(indices < 0)[0]
            name = build_class_table(labels[row : row + 1], len(self.levels))[0][0, column]
            raise build_unknown_class_error(str(name), self.levels[column])
        return torch.from_numpy(indices)

    def _encode_covariates(self, covariates: Tensor) -> Tensor:
        if self.bounds is not None:
            covariates = covariates.double().clamp(*self.bounds).view_as(covariates)
        if self.moments is None:
            return covariates.float()
        if self.covariate_shape and covariates.shape[1:] != tuple(self.covariate_shape):
            raise InputError(
                f"covariates has the shape {tuple(covariates.shape[1:])} for each sample, but the "
                f"built-in network was fitted with {tuple(self.covariate_shape)}. Resize it."
            )
        mean, std = self.moments.to(covariates)
        standardised = ((covariates - mean) / std).float()
        return standardised[:, None] if _is_single_channel_image(standardised) else standardised


def _read_covariates(records: ConditionValues) -> Tensor:
    return torch.from_numpy(records["covariates"].copy())


def _is_single_channel_image(covariates: Tensor) -> bool:
    """A built-in network treats a matrix (height, width), such as a mask, as an image."""
    return covariates.ndim == 3


def _compute_sort_key(label: str) -> tuple[bool, int, str]:
    """Sort integers by value, so that the classes 0 to K − 1 keep their indices."""
    is_integer = label.removeprefix("-").isdecimal()
    return not is_integer, int(label) if is_integer else 0, label


def _compute_moments(covariates: Tensor) -> Tensor:
    """Return the mean and standard deviation of each vector element, or of each image channel."""
    axes = {2: [0], 4: [0, 2, 3]}.get(covariates.ndim, list(range(covariates.ndim)))
    std, mean = torch.std_mean(covariates, axes, correction=0, keepdim=True)
    return torch.cat([mean, std.where(std > 1e-6 * mean.abs(), 1)]).double()


def _compute_scalar_bounds(covariates: Tensor, dims: Sequence[int]) -> Tensor | None:
    if 1 not in dims or covariates.ndim > 2:
        return None
    bounds = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64).repeat(1, sum(dims))
    for dim, end in zip(dims, accumulate(dims), strict=True):
        if dim == 1:
            bounds[:, end - 1] = compute_anonymous_bounds(covariates[:, end - 1].double())
    return bounds
