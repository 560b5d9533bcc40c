"""Read classes and covariates from arrays, and combine them into conditions."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.data.condition_values import (
    ConditionValues,
    build_condition_records,
    convert_to_float64,
    format_numeric_label,
    parse_numbers,
    require_finite,
)
from bridgematch.errors import InputError


def convert_to_array(values: Any) -> NDArray[Any]:
    """Return a tensor, a sparse matrix or a sequence as a dense array."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)
    except ValueError as error:
        raise InputError("A condition's vectors must all have one length.") from error


def is_array_path(value: object) -> bool:
    """Return whether `value` is the path of a .npy file, as opposed to a name or a class."""
    return isinstance(value, str | PathLike) and Path(value).suffix == ".npy"


def load_if_path(values: Any) -> Any:
    """Return the array in a .npy file, if `values` is the path of one, and otherwise `values`."""
    if not is_array_path(values):
        return values
    try:
        return np.load(Path(values).expanduser(), allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the conditions in {values}: {error}") from error


def broadcast_condition(values: Any, count: int) -> ConditionValues:
    """Return one class for each of `count` samples, from that many classes or from one."""
    array = convert_to_array(values)
    if array.shape not in ((), (count,)):
        raise InputError(
            f"has {count} rows, but its condition has shape {array.shape}. Give one class for all "
            "rows or one for each, and give vectors and images as `covariates`."
        )
    return np.broadcast_to(array, (count,))


def read_covariate_array(
    values: Any, name: str, allow_missing: bool = False
) -> NDArray[Any] | None:
    """Convert a number, a vector or an array per sample to floating point.

    Args:
        values: n numbers, or n arrays of one shape.
        name: what to call them in an error message.
        allow_missing: whether a sample may lack its value, which then becomes NaN.

    Returns:
        An array (n, k) or (n, ...), or None if every value is missing.
    """
    import pandas as pd

    array = convert_to_array(values)
    if array.ndim == 0:
        raise InputError(f"{name} must have a number, a vector or an image for each row.")
    is_present = np.ones(len(array), bool)
    if allow_missing and len(array):
        is_present = ~pd.isna(array).reshape(len(array), -1).all(1)
        if not is_present.any():
            return None
    present = _parse_covariates(array if is_present.all() else array[is_present], name)
    if is_present.all():
        return present
    result = np.full((len(array), *present.shape[1:]), np.nan, present.dtype)
    result[is_present] = present
    return result


def join_covariates(labels: ConditionValues | None, parts: Sequence[NDArray[Any]]) -> Any:
    """Combine classes and covariates into conditions.

    Args:
        labels: classes (n,), if there are any.
        parts: covariates, each (n, ...). Several are flattened and concatenated.

    Returns:
        Conditions (n,), or None if there are neither classes nor covariates.
    """
    if len(parts) > 1:
        flat = [convert_to_float64(x).reshape(len(x), math.prod(x.shape[1:])) for x in parts]
        parts = [np.concatenate(flat, 1)]
    return build_condition_records(labels, parts[0]) if parts else labels


def combine_snapshot_conditions(
    labels: Sequence[ConditionValues | None],
    covariates: Sequence[Sequence[NDArray[Any] | None]],
    counts: Sequence[int],
    names: Sequence[str] | None,
) -> tuple[list[ConditionValues | None], list[int]]:
    """Give every snapshot the same covariates, with NaN where a control lacks one.

    Args:
        labels: each snapshot's classes, if there are any.
        covariates: for each snapshot, each covariate's values (n, ...), or None.
        counts: each snapshot's number of samples.
        names: the covariates' column names, if they have any.

    Returns:
        Each snapshot's conditions, and the number of elements in each covariate.
    """
    templates: list[NDArray[Any]] = []
    for name, sides in zip(names or ["covariates"], zip(*covariates, strict=True), strict=False):
        arrays = {x.shape[1:]: x for x in sides if x is not None}
        if len(arrays) != 1:
            fault = f"differs in length between the samples: {[*arrays]}"
            raise InputError(f"The covariate {name!r} {fault if arrays else 'has no values'}.")
        templates += arrays.values()
    conditions = []
    for own_labels, parts, count in zip(labels, covariates, counts, strict=True):
        filled = [
            np.full((count, *template.shape[1:]), np.nan, template.dtype) if part is None else part
            for part, template in zip(parts, templates, strict=True)
        ]
        conditions.append(join_covariates(own_labels, filled))
    return conditions, [math.prod(template.shape[1:]) for template in templates]


def _parse_covariates(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.dtype.kind == "O" and array.ndim == 1 and len(array) and np.ndim(array[0]):
        if len({np.shape(vector) for vector in array}) > 1:
            raise InputError(f"{name} must hold vectors of one length.")
        array = np.stack([convert_to_array(vector) for vector in array])
    if array.ndim > 1 and array.dtype.kind in "biuf":
        # Embeddings and images can be large, so they are not widened to float64 needlessly.
        require_finite(array, name)
        is_single = array.ndim > 2 or array.dtype == np.float32
        return array.astype(np.float32 if is_single else np.float64, copy=False)
    if array.dtype.kind in "OUST":
        spellings, indices = np.unique(array.astype(str), return_inverse=True)
        array = np.array([*map(format_numeric_label, spellings)], str)[indices].reshape(array.shape)
    columns = array.reshape(len(array), math.prod(array.shape[1:])).T
    numbers = np.stack([parse_numbers(column, name).numpy() for column in columns], 1)
    return numbers if array.ndim == 1 else numbers.reshape(array.shape)
