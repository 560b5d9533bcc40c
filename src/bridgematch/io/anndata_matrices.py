"""Read and replace one matrix of an AnnData, and write an AnnData to an .h5ad file.

Throughout, `key` selects the matrix: None or "X" for `X`, or the name of a layer or `obsm` entry.
`columns` selects variables by name, and None selects all.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.errors import InputError, lookup_option, require_extra
from bridgematch.io.tables.column_names import find_column_indices
from bridgematch.io.tables.columns import convert_to_text

type AnnData = Any  # anndata is an optional dependency.

MAX_DENSE_ELEMENT_COUNT = 500_000_000


def get_variable_names(data: AnnData, key: str | None) -> list[str] | None:
    """Return the column names of the matrix at `key`, or None for an `obsm` entry."""
    _get_matrix_mapping(data, key)  # Rejects an unknown key.
    return None if key in data.obsm and key not in data.layers else list(map(str, data.var_names))


def get_obsm_dataframe(data: AnnData, key: str | None) -> pd.DataFrame | None:
    """Return the matrix at `key` if it is a data frame, and otherwise None."""
    mapping = _get_matrix_mapping(data, key)
    return mapping[key] if mapping is not None and isinstance(mapping[key], pd.DataFrame) else None


def get_plot_embeddings(data: AnnData) -> dict[str, Tensor]:
    """Return the finite `obsm` entries `X_*` of shape (n, 2) or (n, 3), with `X_umap` first."""
    keys = sorted((key for key in data.obsm if key.startswith("X_")), key="X_umap".__ne__)
    arrays = {key: data.obsm[key] for key in keys if data.obsm[key].shape[1:] in ((2,), (3,))}
    return {
        key: torch.tensor(array.astype(np.float32))
        for key, array in arrays.items()
        if isinstance(array, np.ndarray) and array.dtype.kind in "fiu" and np.isfinite(array).all()
    }


def find_variable_indices(
    data: AnnData, key: str | None, columns: Sequence[str] | None
) -> list[int] | slice:
    """Return the indices of `columns` in the matrix at `key`, or a full slice if they are all."""
    names = get_variable_names(data, key)
    if names is None or columns is None or list(columns) == names:
        return slice(None)
    return find_column_indices(names, columns)


def read_matrix(data: AnnData, key: str | None, columns: Sequence[str] | None) -> NDArray[Any]:
    """Return `columns` of the matrix at `key` as a dense array of shape (n, d)."""
    return _densify(_load_matrix(data, key)[:, find_variable_indices(data, key, columns)])


def replace_columns(
    data: AnnData, key: str | None, columns: Sequence[str] | None, values: NDArray[Any]
) -> AnnData:
    """Replace some columns of a matrix, in a copy.

    Args:
        data: The AnnData, which is not modified.
        key: The matrix to change.
        columns: The names of the d columns to replace.
        values: The new values, of shape (n, d).

    Returns:
        A copy of `data`, in which that matrix is dense.
    """
    indices = find_variable_indices(data, key, columns)
    if isinstance(indices, slice):
        return replace_matrix(data, key, values)
    original = _load_matrix(data, key)
    matrix = _densify(original).astype(np.result_type(original.dtype, values))
    matrix[:, indices] = values
    return replace_matrix(data, key, matrix)


def replace_matrix(data: AnnData, key: str | None, matrix: Any) -> AnnData:
    """Return an in-memory copy of `data` that has `matrix` at `key`."""
    copy = data.to_memory(copy=True)
    if (mapping := _get_matrix_mapping(copy, key)) is None:
        copy.X = matrix
    else:
        mapping[key] = matrix
    return copy


def write_h5ad(path: Path, data: AnnData) -> None:
    """Write `data` to `path`, with the column types that the format lacks converted to text."""
    anndata = require_extra("anndata", "tables")
    data = data.to_memory(copy=True)
    for table in (data.obs, data.var, *([] if data.raw is None else [data.raw.var])):
        # The format reserves the name "_index".
        table.columns = table.rename(columns={"_index": "_index_"}).columns
        for name, column in table.items():
            if column.dtype.kind in "OmM" and not isinstance(column.dtype, pd.CategoricalDtype):
                table[name] = convert_to_text(column)
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write_h5ad(path, convert_strings_to_categoricals=False)


def _get_matrix_mapping(data: AnnData, key: str | None) -> Any:
    """Return `data.layers` or `data.obsm`, whichever has `key`, or None for `X`."""
    if key in (None, "X"):
        if data.X is None:
            raise InputError(f"has no X. Choose a `key` from {[*data.obsm, *data.layers]}.")
        return None
    mappings = {name: mapping for mapping in (data.obsm, data.layers) for name in mapping if name}
    return lookup_option("layer or obsm key", key, mappings | {"X": None})


def _load_matrix(data: AnnData, key: str | None) -> Any:
    """Return the matrix at `key` in memory, as an array or a SciPy sparse matrix."""
    mapping = _get_matrix_mapping(data, key)
    matrix = data.X if mapping is None else mapping[key]
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    return matrix if hasattr(matrix, "toarray") else np.asarray(matrix)


def _densify(matrix: Any) -> NDArray[Any]:
    """Return `matrix` as an array, unless it is sparse and too large."""
    if not hasattr(matrix, "toarray"):
        return np.asarray(matrix)
    if matrix.shape[0] * matrix.shape[1] > MAX_DENSE_ELEMENT_COUNT:
        raise InputError(
            f"its sparse matrix of shape {matrix.shape} exceeds the limit of "
            f"{MAX_DENSE_ELEMENT_COUNT:,} entries. Use an embedding, such as key=X_pca."
        )
    return np.asarray(matrix.toarray())
