"""Read classes and covariates from a table's columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bridgematch.data.condition_arrays import (
    broadcast_condition,
    combine_snapshot_conditions,
    is_array_path,
    load_if_path,
    read_covariate_array,
)
from bridgematch.data.condition_values import (
    ANY_CLASS,
    ColumnNames,
    ConditionValues,
    join_class_columns,
    list_column_names,
)
from bridgematch.data.containers import (
    Data,
    NamedData,
    get_column_values,
    has_column,
    is_instance_of,
)
from bridgematch.errors import InputError, add_error_context


def get_column_names(setting: Any) -> list[str] | None:
    """Return the names in a `condition` or `covariates` setting, or None if it holds values."""
    names = [setting] if isinstance(setting, str) else setting
    if names is None or len(names) == 0 or not all(isinstance(name, str) for name in names):
        return None
    return None if any(map(is_array_path, names)) else list(map(str, names))


def read_conditions(
    samples: NamedData, counts: Sequence[int], condition: Any, covariates: Any, control: int = 0
) -> tuple[list[ConditionValues | None], list[int]]:
    """Read the conditions of every snapshot.

    Args:
        samples: each snapshot's name and data.
        counts: each snapshot's number of samples.
        condition: the names of class columns; or for each snapshot, an array, the path of a .npy
            file, or None.
        covariates: the same for covariates.
        control: the index of the snapshot that may lack a column.

    Returns:
        Each snapshot's conditions, and the number of elements in each covariate.
    """
    covariates = None if isinstance(covariates, list | tuple) and not covariates else covariates
    class_names, covariate_names = get_column_names(condition), get_column_names(covariates)
    for setting, values in ("condition", condition), ("covariates", covariates):
        if not (values is None or get_column_names(values) or len(values) == len(samples)):
            raise InputError(
                f"{setting} must name columns, or be {len(samples)} array(s) of values."
            )
    labels: list[ConditionValues | None] = [None] * len(samples)
    parts: list[list[NDArray[Any] | None]] = [[] for _ in samples]
    for i, ((name, data), count) in enumerate(zip(samples, counts, strict=True)):
        with add_error_context(name):
            if class_names:
                # A single table holds every snapshot, so it must have every column.
                for column in class_names if len(samples) == 1 else ():
                    get_column_values(data, column, allow_missing=True)
                labels[i] = read_class_columns(data, class_names, i == control)
            elif condition is not None:
                classes = ANY_CLASS if condition[i] is None else load_if_path(condition[i])
                labels[i] = broadcast_condition(classes, count)
            if covariate_names:
                parts[i] = [read_covariate_column(data, c, i == control) for c in covariate_names]
            elif covariates is not None:
                values = load_if_path(covariates[i])
                parts[i] = [
                    None if values is None else read_covariate_array(values, "`covariates`")
                ]
            for part in parts[i]:
                if part is not None and len(part) != count:
                    raise InputError(f"has {count:,} rows, but its covariates have {len(part):,}.")
    return combine_snapshot_conditions(labels, parts, counts, covariate_names)


def read_class_columns(data: Data, names: ColumnNames, control: bool = False) -> ConditionValues:
    """Read one label per sample from a table.

    Args:
        data: a data frame or an AnnData.
        names: the class columns.
        control: whether `data` may lack a column, or leave it empty.

    Returns:
        Labels, (n,).
    """
    columns = [_read_class_column(data, name, control) for name in list_column_names(names)]
    return join_class_columns(columns)


def has_covariate(data: Data, name: str) -> bool:
    """Return whether `data` has a column or an `obsm` entry of that name."""
    return _is_in_obsm(data, name) or has_column(data, name)


def read_covariate_column(data: Data, name: str, control: bool = False) -> NDArray[Any] | None:
    """Read one covariate from a table.

    Args:
        data: a data frame or an AnnData.
        name: a column of numbers or of vectors, or an `obsm` entry.
        control: whether `data` may lack the covariate, or leave it empty.

    Returns:
        Values (n, ...), or None if a control lacks them.
    """
    if _is_in_obsm(data, name):
        return read_covariate_array(data.obsm[name], f"obsm[{name!r}]", control)
    if control and not has_column(data, name):
        return None
    values = get_column_values(data, name, allow_missing=control)
    return read_covariate_array(values, f"column {name!r}", control)


def _is_in_obsm(data: Data, name: str) -> bool:
    return is_instance_of(data, "anndata.AnnData") and name in data.obsm


def _read_class_column(data: Data, name: str, control: bool) -> ConditionValues:
    import pandas as pd

    if control and not has_column(data, name):
        return np.full(len(data), ANY_CLASS)
    values = get_column_values(data, name, allow_missing=control)
    is_missing = pd.isna(values)
    return np.where(is_missing, ANY_CLASS, values.astype(str)) if is_missing.any() else values
