"""Write a data frame as delimited text. orjson formats numbers ten times faster than pandas."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
from numpy.typing import NDArray

from bridgematch.io.tables.column_names import has_column_names
from bridgematch.io.tables.columns import convert_to_text
from bridgematch.io.tables.formulas import escape_formulas

CELLS_PER_CHUNK = 2**16
MIN_ROWS_PER_CHUNK = 64


def write_csv(path: Path, frame: pd.DataFrame, separator: str) -> None:
    """Write a table whose numbers read back exactly.

    Args:
        path: The file to write, in UTF-8.
        frame: The table. Its index and its column labels are written unless they are the default.
        separator: The field separator.
    """
    tables, names = [frame], list(frame.columns)
    if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
        tables.insert(0, frame.index.to_frame(index=False))
        names = [name or "" for name in frame.index.names] + names
    columns = [_prepare_column(column, separator) for t in tables for _, column in t.items()]
    chunk_size = max(MIN_ROWS_PER_CHUNK, CELLS_PER_CHUNK // len(columns))
    with path.open("w", encoding="utf-8", newline="") as file:
        if has_column_names(frame.columns):
            header = _prepare_column(pd.Series(names, dtype=str), separator)
            file.write(separator.join(header) + "\n")
        for start in range(0, len(frame), chunk_size):
            cells = [_format_cells(column[start : start + chunk_size]) for column in columns]
            file.write("\n".join(map(separator.join, zip(*cells, strict=True))) + "\n")


def _prepare_column(column: pd.Series, separator: str) -> NDArray[Any]:
    """Return a column of finite numbers as it is, and any other as escaped and quoted strings."""
    has_native_dtype = column.dtype in (np.float32, np.float64, np.int64)
    if has_native_dtype and np.isfinite(values := column.to_numpy()).all():
        return values
    text = convert_to_text(column).fillna("")
    text = text if column.dtype.kind in "fiu" else escape_formulas(text)
    needs_quotes = text.str.contains(f'[{separator}"\r\n]').to_numpy(bool)
    cells = text.to_numpy(object, copy=True)
    cells[needs_quotes] = ['"' + cell.replace('"', '""') + '"' for cell in cells[needs_quotes]]
    return cells


def _format_cells(values: NDArray[Any]) -> list[str]:
    """Return a chunk of a prepared column as strings."""
    if values.dtype == object:
        return values.tolist()
    json_array = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)
    return json_array[1:-1].decode().split(",")
