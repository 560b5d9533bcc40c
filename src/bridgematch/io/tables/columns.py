"""Classify the cells and columns of a table, and read its feature columns as finite numbers."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bridgematch.errors import InputError
from bridgematch.io.tables import number_formats
from bridgematch.io.tables.column_names import is_identifier_name, normalise_name
from bridgematch.io.tables.identifiers import detect_identifier_type

# This matches more than can be parsed, so that "<5" or "5 ± 1" is reported as an invalid number,
# instead of turning its column into labels.
_NUMBER_LIKE = "['(+\\-−<>\\s]*[.,]?\\d[\\d.,'’\\s\u00a0\u202f]*([eE][+-]?\\d+)?[)\\-\\s]*(±.*)?"
_DATE = r"\d{1,2}\.\d{1,2}\.\d{2,4}[\d.,\s]*"
_MISSING = r"(?i)[+-]?(nan|inf|infinity)|na|n/a|#n/a|null|none|-|"


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` resembles a number, ignoring a percent or currency sign."""
    stripped = cell.strip(" \t%$€£")
    return bool(re.fullmatch(_NUMBER_LIKE, stripped)) and not re.fullmatch(_DATE, stripped)


def is_missing_cell(cell: str) -> bool:
    """Return whether `cell` is empty, or a marker of a missing value such as "n/a"."""
    return re.fullmatch(_MISSING, cell.strip()) is not None


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` with the string dtype. Missing values stay missing."""
    if column.dtype == object:
        column = column.map(str, na_action="ignore")
    return column.astype("string")


def is_numeric_text(text: pd.Series) -> bool:
    """Return whether a text column holds measurements: mostly numbers, and not identifiers."""
    is_identifier = is_identifier_name(text.name)
    # The remaining patterns are slower, so they skip the plain non-negative integers.
    other_cells = text[~text.str.fullmatch(r"0|[1-9]\d*", na=True)]
    is_missing = other_cells.str.fullmatch(_MISSING).to_numpy(bool)
    value_count, other_cells = text.count() - is_missing.sum(), other_cells[~is_missing]
    if other_cells.str.fullmatch(r"0\d+").all():  # Integers with leading zeros are codes.
        return bool(value_count) and not (is_identifier or len(other_cells))
    is_number = other_cells.str.fullmatch(_NUMBER_LIKE) & ~other_cells.str.fullmatch(_DATE)
    words = other_cells[~is_number]
    if is_identifier and len(words):
        return False
    # Among fractions, a single distinct word marks missing values: "ND", "below limit".
    has_fractions = other_cells[is_number].str.contains("[.,]").any()
    return bool(2 * len(words) <= value_count or (has_fractions and words.nunique() == 1))


def find_candidate_features(frame: pd.DataFrame) -> dict[int, str | None]:
    """Find the columns that may be features, skipping those that are clearly labels.

    Args:
        frame: The table.

    Returns:
        By column index: None for a measurement, or what an ambiguous column resembles.
    """
    candidates: dict[int, str | None] = {}
    for index, (name, column) in enumerate(frame.items()):
        if column.dtype.kind in "bmM" or isinstance(column.dtype, pd.CategoricalDtype):
            continue
        is_identifier = is_identifier_name(name)
        if column.dtype.kind == "c":
            candidates[index] = None  # `read_numeric_columns` reports complex numbers.
        elif column.dtype.kind in "fiu" or is_numeric_text(
            text := convert_to_text(column).str.strip()
        ):
            values = pd.to_numeric(column, errors="coerce").dropna().to_numpy(float)
            if not is_identifier or (values % 1).any():
                candidates[index] = detect_identifier_type(values, frame.shape[1])
        elif not is_identifier and number_formats.has_unit(text.dropna()):
            candidates[index] = "numbers with a unit"
    return candidates


def infer_feature_indices(frame: pd.DataFrame, exempt_names: Collection[str] = ()) -> list[int]:
    """Find the columns of measurements, when the user has not named the features.

    Args:
        frame: The table.
        exempt_names: The normalised names of columns that have another role, such as the time.

    Returns:
        The indices of the numeric columns, including the exempt ones.

    Raises:
        InputError: If a column that is not exempt may or may not be a measurement.
    """
    candidates, names = find_candidate_features(frame), frame.columns
    checked_indices = [i for i in candidates if normalise_name(names[i]) not in exempt_names]
    if ambiguous_indices := [i for i in checked_indices if candidates[i]]:
        reasons = [
            f"{names[i]!r} looks like {candidates[i]} ({frame.iat[0, i]}, …)"
            for i in ambiguous_indices[:6]
        ]
        clear_indices = [i for i in checked_indices if not candidates[i]]
        example_names = [str(names[i]) for i in clear_indices or ambiguous_indices][:8]
        example = ",".join(example_names + ["…"] * (len(clear_indices) > 8))
        raise InputError(
            f"column {'; '.join(reasons)}. Name the features, with or without such columns: "
            f"features=[{example}], or data.features=[{example}] on the command line."
        )
    return list(candidates)


def read_numeric_columns(frame: pd.DataFrame, indices: Sequence[int]) -> NDArray[np.floating]:
    """Read columns as finite numbers, parsing those that are text.

    Args:
        frame: A table of n rows.
        indices: The indices of the d columns to read.

    Returns:
        An array of shape (n, d): float32 if every column is, and otherwise float64.

    Raises:
        InputError: If a cell is missing or not a finite number. The message locates it.
    """
    is_float32 = all(dtype == np.float32 for dtype in frame.dtypes.iloc[list(indices)])
    columns = np.empty((len(indices), len(frame)), np.float32 if is_float32 else np.float64)
    for values, index in zip(columns, indices, strict=True):
        column = frame.iloc[:, index]
        values[:] = _parse_column(column).to_numpy(values.dtype, na_value=np.nan)
        if len(invalid_rows := np.flatnonzero(~np.isfinite(values))):
            cell = column.iloc[invalid_rows[0]]
            is_missing = pd.isna(cell) or cell == ""
            problem = "is missing (NaN)" if is_missing else f"is {str(cell)!r}, not a finite number"
            raise InputError(
                f"row {invalid_rows[0] + 1}, column {column.name!r} {problem}. Fix or remove it; "
                "or, if that column is not a feature, name the ones that are with `features`."
            )
    return columns.T


def _parse_column(column: pd.Series) -> pd.Series:
    """Return `column` with a numeric dtype, and NaN for each cell that is not a number."""
    if column.dtype.kind in "fiub":
        return column
    if column.dtype.kind in "cmM":
        raise InputError(f"column {column.name!r} holds {column.dtype}, not real numbers.")
    text = number_formats.remove_unit(convert_to_text(column).str.strip()).rename(column.name)
    if error := number_formats.find_ambiguous_mark(text, ".", is_mark_certain=False):
        raise error
    return number_formats.parse_numbers(text, ".")
