"""Uniform access to the containers that users pass: arrays, tensors, data frames and AnnData."""

import sys
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from bridgematch.errors import InputError
from bridgematch.io.tables.column_names import find_column_indices, normalise_name

Data = Any  # An array, a tensor, a data frame, a series, an AnnData or nested lists
NamedData = Sequence[tuple[str, Data]]  # Each container with its name in error messages

TIME_KEY = "bridgematch_time"  # In the `uns` of a transported AnnData


def is_instance_of(data: Data, class_path: str) -> bool:
    """Test for a class such as "pandas.DataFrame", without importing its library."""
    library, class_name = class_path.split(".")
    return library in sys.modules and isinstance(data, getattr(sys.modules[library], class_name))


def has_column(data: Data, name: str) -> bool:
    """Return whether `data` is a data frame, or an AnnData, with the (`obs`) column `name`."""
    table = _get_annotation_table(data)
    return table is not None and normalise_name(name) in map(normalise_name, table.columns)


def get_column_values(data: Data, name: str, allow_missing: bool = False) -> NDArray[Any]:
    """Read one column of a data frame, or of an AnnData's `obs`.

    Args:
        data: A container of n samples.
        name: The column's name, in any letter case.
        allow_missing: Whether missing values are returned instead of raising `InputError`.

    Returns:
        The values, of shape (n,).
    """
    if (table := _get_annotation_table(data)) is None:
        raise InputError(f"has no named columns, so no column {name!r}.")
    column = table.iloc[:, find_column_indices(list(table.columns), [name])[0]]
    if not allow_missing and column.isna().any():
        raise InputError(f"row {column.isna().argmax() + 1}, column {name!r} is missing.")
    return np.asarray(column)


def get_sample_times(data: Data, time_column: str) -> NDArray[Any] | None:
    """Return the time (n,) of each sample in `data`, or None if `data` does not record it."""
    if is_instance_of(data, "anndata.AnnData") and TIME_KEY in data.uns:
        return np.full(len(data), data.uns[TIME_KEY])
    return get_column_values(data, time_column) if has_column(data, time_column) else None


def set_sample_time(data: Data, time_column: str, time: float) -> Data:
    """Record in place the time to which samples have been transported.

    Args:
        data: The transported samples. An AnnData keeps its `obs`, and gets the time in `uns`.
        time_column: The column to overwrite, if `data` is a data frame that has it.
        time: The new time.

    Returns:
        `data`.
    """
    if is_instance_of(data, "anndata.AnnData"):
        data.uns[TIME_KEY] = float(time)
    elif has_column(data, time_column):
        data.isetitem(find_column_indices(list(data.columns), [time_column])[0], time)
    return data


def convert_to_tensor(data: Data) -> Tensor:
    """Convert an array-like of finite real numbers, sharing its memory where possible.

    Args:
        data: A tensor, an array or nested lists, of shape (n, ...) or (n,).

    Returns:
        A floating-point tensor of shape (n, ...), or (n, 1) for one-dimensional `data`.
    """
    x = data if isinstance(data, Tensor) else torch.from_numpy(_convert_to_array(data))
    if x.ndim == 0 or x.is_complex():
        raise InputError("must be rows of real numbers.")
    if 0 in x.shape[1:]:
        raise InputError("has no columns.")
    x = x if x.is_floating_point() else x.double()
    x = x[:, None] if x.ndim == 1 else x
    # The extrema show any NaN or inf without a mask as large as the data.
    if len(x) and not (x.detach().amin().isfinite() and x.detach().amax().isfinite()):
        row, column = (~x.reshape(len(x), -1).isfinite()).nonzero()[0].tolist()
        value = x[row].flatten()[column].item()
        raise InputError(
            f"row {row + 1}, column {column + 1} is {value}: NaN and inf cannot be used."
        )
    return x


def _convert_to_array(data: Data) -> NDArray[np.floating]:
    """Return `data` as a float32 or float64 array that `torch.from_numpy` accepts."""
    if isinstance(data, str | PathLike):
        raise InputError(
            "is a name, not data. Read the file first, or use `bridgematch train data=files`."
        )
    if isinstance(data, Dataset | DataLoader):
        raise InputError("is a torch data set, which only `fit` streams. Pass an array instead.")
    # A dense view of an AnnData is an array that has `toarray` too.
    if hasattr(data, "toarray") and not isinstance(data, np.ndarray):
        raise InputError("is a sparse matrix. Call .toarray(), or wrap it in an AnnData.")
    if np.ma.is_masked(data):
        raise InputError("has masked values. Fill or remove them.")
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "fiubO":
            raise TypeError(f"got {array.dtype}")
        dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
        array = np.require(array, dtype, "W")
    except (TypeError, ValueError) as error:
        raise InputError(f"must be rows of real numbers, all of one length ({error}).") from error
    return array if min(array.strides, default=0) >= 0 else array.copy()


def _get_annotation_table(data: Data) -> Data | None:
    """Return the data frame with a row for each sample of `data`, or None if there is none."""
    table = data.obs if is_instance_of(data, "anndata.AnnData") else data
    return table if is_instance_of(table, "pandas.DataFrame") else None
