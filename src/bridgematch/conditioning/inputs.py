"""Read the conditions of a fitted bridge's input, from its columns or from keyword arguments."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridgematch.conditioning.base import Conditions
from bridgematch.data.condition_arrays import (
    broadcast_condition,
    convert_to_array,
    join_covariates,
    load_if_path,
    read_covariate_array,
)
from bridgematch.data.condition_columns import (
    has_covariate,
    read_class_columns,
    read_covariate_column,
)
from bridgematch.data.condition_values import ConditionValues, join_class_columns, list_column_names
from bridgematch.data.containers import Data, has_column
from bridgematch.errors import InputError, UnsupportedError, add_error_context, lookup_option


def read_input_conditions(
    conditions: Conditions | None, data: Data, count: int, condition: Any, covariates: Any
) -> ConditionValues | None:
    """Collect one condition per input sample. An argument takes precedence over a column.

    Args:
        conditions: the bridge's conditions, if it has any.
        data: the input, or None.
        count: its number of samples.
        condition: the caller's classes: one for all samples or one for each. With several class
            columns, a list of such entries.
        covariates: the caller's covariates in the same form, or a mapping from their names.

    Returns:
        Conditions (count,), or None if the bridge is unconditional.
    """
    if covariates is not None and not (conditions and conditions.covariate_dims):
        raise UnsupportedError("This bridge was fitted without covariates. Leave out `covariates`.")
    if conditions is None:
        if condition is not None:
            raise UnsupportedError("This bridge was fitted without a condition. Leave it out.")
        return None
    if isinstance(condition, np.ndarray) and condition.dtype.names:  # It is canonical already.
        return broadcast_condition(condition, count)
    labels = None
    if conditions.class_column_count or not conditions.covariate_dims:
        labels = _read_classes(list_column_names(conditions.column), data, count, condition)
    elif condition is not None:
        raise UnsupportedError("This bridge has no classes. Give `covariates`.")
    values = join_covariates(labels, _read_covariates(conditions, data, count, covariates))
    return conditions.canonicalise(values)


def _read_classes(names: list[str], data: Data, count: int, classes: Any) -> ConditionValues:
    if classes is None and not (names and all(has_column(data, name) for name in names)):
        alternative = f", or a column {' and '.join(map(repr, names))}" if names else ""
        raise InputError(f"This bridge is conditional. Give `condition`{alternative}.")
    with add_error_context("The input"):
        if classes is None:
            return read_class_columns(data, names)
        if len(names) > 1 and isinstance(classes, list | tuple):
            if len(classes) != len(names):
                raise InputError(f"its condition needs a value for each of {names}.")
            return join_class_columns([broadcast_condition(values, count) for values in classes])
        return broadcast_condition(load_if_path(classes), count)


def _read_covariates(
    conditions: Conditions, data: Data, count: int, covariates: Any
) -> list[NDArray[Any]]:
    names = conditions.covariates or ["covariates"]
    by_name, parts = _map_to_names(covariates, names), []
    for name, dim in zip(names, conditions.covariate_dims, strict=False):
        if name not in by_name and not has_covariate(data, name):
            alternative = f", or a column {name!r}" if conditions.covariates else ""
            raise InputError(f"This bridge has covariates. Give `covariates`{alternative}.")
        shape = tuple(conditions.covariate_shape or (dim,))
        with add_error_context("The input"):
            if name in by_name:
                part = read_covariate_array(_add_sample_axis(by_name[name], shape), name)
            else:
                part = read_covariate_column(data, name)
            assert part is not None
            if len(conditions.covariate_dims) > 1:  # Several covariates are flattened.
                part = part.reshape(len(part), math.prod(part.shape[1:]))
            # `Conditions.encode` decides whether an array may have another size than in training.
            is_valid = part.shape[1:] == shape or part.ndim - 1 == len(shape) > 1
            if count and not (is_valid and len(part) in (1, count)):
                expected = f"{dim} number(s)" if len(shape) == 1 else f"an array of shape {shape}"
                raise InputError(
                    f"{name!r} needs {expected}, for all {count:,} rows or for each, but has "
                    f"shape {part.shape}."
                )
        parts.append(
            np.broadcast_to(part, (count, *part.shape[1:])) if count else np.empty((0, *shape))
        )
    return parts


def _map_to_names(covariates: Any, names: list[str]) -> Mapping[str, Any]:
    if covariates is None:
        return {}
    if isinstance(covariates, Mapping):
        for name in covariates:
            lookup_option("covariate", name, dict.fromkeys(names))
        return covariates
    if len(names) == 1:
        return {names[0]: covariates}
    if not (isinstance(covariates, list | tuple) and len(covariates) == len(names)):
        raise InputError(f"covariates needs a value for each of {names[:20]}, or their names.")
    return dict(zip(names, covariates, strict=True))


def _add_sample_axis(values: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return `values` with a leading axis, which one value for all samples lacks."""
    array = convert_to_array(load_if_path(values))
    if len(shape) > 1:
        return array[None] if array.ndim <= len(shape) else array
    is_single = not array.ndim or (array.size == shape[0] and array.dtype.kind != "O")
    return array.reshape(1, -1) if is_single else array
