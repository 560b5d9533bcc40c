"""Text and categorical columns of a data frame, as one-hot features or as copied labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bridgematch.errors import InputError, add_error_context, build_unknown_name_error
from bridgematch.io.tables.column_names import find_column_indices, normalise_name
from bridgematch.io.tables.columns import convert_to_text, is_numeric_text, read_numeric_columns
from bridgematch.io.tables.number_formats import has_unit
from bridgematch.maths.anonymity import MIN_GROUP_SIZE

MAX_CATEGORY_COUNT = 64


def is_categorical(column: pd.Series) -> bool:
    """Return whether `column` holds labels, and not numbers that are written as text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if column.dtype.kind not in "OSUT":
        return False
    text = convert_to_text(column).str.strip().dropna()
    is_numeric = pd.to_numeric(text, errors="coerce").notna().all()
    return not (is_numeric or is_numeric_text(text) or has_unit(text))


def find_categories(
    frames: Sequence[tuple[str, pd.DataFrame]], features: Sequence[str]
) -> dict[str, list[str]]:
    """Collect the levels of the categorical features.

    Args:
        frames: The data frames, each with its name in error messages.
        features: The names of the feature columns.

    Returns:
        For each categorical feature, the sorted levels that occur in any of the frames.
    """
    tables = []
    for name, frame in frames:
        with add_error_context(name):
            tables.append(frame.iloc[:, find_column_indices(list(frame.columns), features)])
    categories = {}
    for index, feature in enumerate(features):
        columns = [table.iloc[:, index] for table in tables]
        if not any(map(is_categorical, columns)):
            continue
        counts = pd.concat([convert_to_text(column).value_counts() for column in columns], axis=1)
        counts = counts.max(axis=1).drop("", errors="ignore")
        if len(counts) > MAX_CATEGORY_COUNT or counts.min() < MIN_GROUP_SIZE:
            raise InputError(
                f"The feature {feature!r} is not numeric, and has {len(counts):,} categories, of "
                f"which {counts.idxmin()!r} has {counts.min():g} row(s). A categorical feature "
                f"needs at most {MAX_CATEGORY_COUNT}, each with {MIN_GROUP_SIZE} or more rows. "
                "Merge the rare categories, or leave it out of `features`."
            )
        categories[feature] = sorted(counts.index)
    return categories


def encode_features(
    frame: pd.DataFrame, indices: Sequence[int], levels: Sequence[Sequence[str] | None]
) -> NDArray[np.float64]:
    """Read feature columns as numbers, with the categorical ones one-hot encoded.

    Args:
        frame: A table of n rows.
        indices: The indices of the feature columns.
        levels: For each of those columns, its levels, or None if it is numeric.

    Returns:
        An array of shape (n, d), where d counts one column for each level.
    """
    blocks = []
    for index, known_levels in zip(indices, levels, strict=True):
        if known_levels is None:
            blocks.append(read_numeric_columns(frame, [index]))
            continue
        text = convert_to_text(frame.iloc[:, index])
        codes = pd.Index(known_levels).get_indexer(text)
        if len(invalid_rows := np.flatnonzero(codes < 0)):
            cell = text.iloc[invalid_rows[0]]
            location = f"row {invalid_rows[0] + 1}, column {text.name!r}"
            if pd.isna(cell) or not cell:
                raise InputError(f"{location} is missing. Fill or remove it.")
            with add_error_context(location):
                raise build_unknown_name_error("category", cell, known_levels)
        blocks.append(np.eye(len(known_levels))[codes])
    return np.concatenate(blocks, 1, dtype=np.float64)


def cast_labels(labels: NDArray[Any], like: pd.Series) -> Any:
    """Return text `labels` (n,) in the dtype of the column `like`, with any new category added."""
    if not isinstance(like.dtype, pd.CategoricalDtype):
        return pd.array(labels, dtype=like.dtype if like.dtype.kind == "O" else "str")
    categories = like.dtype.categories
    new_levels = sorted(set(labels) - set(map(str, categories)))
    codes = pd.Index([*map(str, categories), *new_levels]).get_indexer(labels)
    if new_levels:
        categories = [*categories, *pd.Index(new_levels).astype(categories.dtype)]
    return pd.Categorical.from_codes(codes, categories, like.dtype.ordered)


def read_copied_categories(frame: pd.DataFrame, used_names: Sequence[str]) -> NDArray[Any] | None:
    """Read the categorical columns that a transport copies from its input, for a diagnostic.

    Args:
        frame: A table of n rows.
        used_names: The columns that the fit uses, as features or otherwise.

    Returns:
        A record array of shape (n,) with a field for each such column, or None if there is none.
    """
    excluded_names = set(map(normalise_name, used_names))
    columns = {
        str(name): convert_to_text(frame.iloc[:, index]).to_numpy(object, na_value="")
        for index, (name, dtype) in enumerate(frame.dtypes.items())
        if dtype.kind in "bOSUT" and str(name) and normalise_name(name) not in excluded_names
    }
    columns = {name: x for name, x in columns.items() if 1 < len(set(x)) <= MAX_CATEGORY_COUNT}
    return np.rec.fromarrays(list(columns.values()), names=list(columns)) if columns else None
