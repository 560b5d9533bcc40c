"""Read a Parquet file, preserving the values and types of the columns that are not features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from bridgematch.errors import warn_dropped_rows
from bridgematch.io.tables.summary_rows import SUMMARY_REASON, select_summary_rows
from bridgematch.io.tables.summary_statistics import match_statistics


def read_parquet(path: Path, keep_summaries: bool | None) -> pd.DataFrame:
    """Read a Parquet file.

    Args:
        path: The file.
        keep_summaries: True keeps summary rows. Otherwise, see `select_summary_rows`.

    Returns:
        The table.
    """
    table = parquet.read_table(path)
    frame = table.to_pandas(integer_object_nulls=True)
    for name, column in zip(table.column_names, table.columns, strict=True):
        # A nullable dtype keeps integers with missing values from becoming floats.
        if pa.types.is_integer(column.type) and column.null_count and name in frame:
            dtype = str(column.type).replace("uint", "UInt").replace("int", "Int")
            frame[name] = pd.array(pd.arrays.ArrowExtensionArray(column), dtype)
        elif pa.types.is_decimal(column.type) and name in frame:
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    return frame if keep_summaries else _drop_summary_rows(path, frame, keep_summaries)


def _drop_summary_rows(
    path: Path, frame: pd.DataFrame, keep_summaries: bool | None
) -> pd.DataFrame:
    """Return `frame` without its summary rows, and warn about those."""
    numbers = frame.select_dtypes("number", exclude="timedelta")
    if numbers.empty:
        return frame
    text = frame.reset_index(allow_duplicates=True).select_dtypes(["string", "category"])
    labels = text.iloc[:, 0] if text.size else pd.Series("", range(len(frame)))
    matches = match_statistics(numbers, labels, np.ones(len(frame), bool))
    is_summary = select_summary_rows(matches, text, keep_summaries, lambda i: f"row {i + 1}")
    if not is_summary.any():
        return frame
    dropped_rows = {index + 1: str(label) for index, label in labels[is_summary].items()}
    warn_dropped_rows(path, "row", dropped_rows, SUMMARY_REASON)
    samples = frame[~is_summary]
    return samples.reset_index(drop=True) if isinstance(frame.index, pd.RangeIndex) else samples
