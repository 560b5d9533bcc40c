"""Read delimited text, as spreadsheets and instruments export it.

Every row is either returned or reported in a `RowWarning`.
"""

import codecs
import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from bridgematch.errors import InputError, lookup_option, warn_dropped_rows
from bridgematch.io.tables import number_formats
from bridgematch.io.tables.column_names import is_identifier_name, normalise_name
from bridgematch.io.tables.columns import is_missing_cell, is_numeric_text
from bridgematch.io.tables.formulas import unescape_formulas
from bridgematch.io.tables.options import ReadOptions
from bridgematch.io.tables.summary_rows import (
    SUMMARY_REASON,
    RowMask,
    get_label_patterns,
    select_summary_rows,
)
from bridgematch.io.tables.summary_statistics import match_statistics
from bridgematch.io.tables.tokeniser import detect_separator, tokenise_table

type NumericColumns = dict[int, pd.Series]  # By column index; NaN where a cell is not a number

DECIMAL_MARKS = {"point": ".", "comma": ","}


def read_csv(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Read a delimited text file in UTF-8.

    Args:
        path: The file.
        options: How to resolve ambiguities.

    Returns:
        The table. Feature columns are numeric, and all others are text, exactly as written.
    """
    decimal_mark = options.decimal and lookup_option("decimal mark", options.decimal, DECIMAL_MARKS)
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    feature_names = set(map(normalise_name, options.features or ()))
    try:
        separator = detect_separator(content, decimal_mark)
        header, cells, notes = tokenise_table(content, separator, options.header, feature_names)
    except (UnicodeError, pa.ArrowInvalid) as error:
        raise InputError("is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise InputError(f"is not a table ({error}).") from error

    def warn_dropped_lines(mask: RowMask, reason: str) -> None:
        lines = {cells.index[i]: separator.join(cells.iloc[i].dropna()) for i in mask.nonzero()[0]}
        warn_dropped_rows(path, "line", lines, reason)

    warn_dropped_rows(path, "line", notes, "outside the table")
    if header and (is_header := _find_repeated_headers(cells, header)).any():
        warn_dropped_lines(is_header, "a repeated header")
        cells = cells[~is_header]
    # A separator at the end of every line creates a column with no name and no values.
    indices = [i for i in cells if (header and header[i].strip()) or cells[i].count()]
    names = unescape_formulas(pd.Series(header))[indices] if header else range(len(indices))
    cells = cells[indices].set_axis(names, axis=1)

    numbers, mark_error = _parse_numeric_columns(cells, feature_names, decimal_mark, separator)
    is_note, is_summary = _find_notes_and_summaries(cells, numbers, options.keep_summaries)
    if (is_note | is_summary).any():
        warn_dropped_lines(is_note, "notes or units, with no numeric value")
        warn_dropped_lines(is_summary, SUMMARY_REASON)
        cells = cells[~(is_note | is_summary)]
        numbers, mark_error = _parse_numeric_columns(cells, feature_names, decimal_mark, separator)
    if mark_error and not decimal_mark:
        raise mark_error
    return _build_dataframe(cells, numbers, options.exact)


def _build_dataframe(cells: pd.DataFrame, numbers: NumericColumns, exact: bool) -> pd.DataFrame:
    """Return `cells` with each column that parsed completely replaced by its numbers."""
    columns = {}
    for i, (_, text) in enumerate(cells.items()):
        if i not in numbers or numbers[i].count() < text.count():
            # An invalid cell is reported later, if its column is read as a feature.
            columns[i] = unescape_formulas(text)
        elif exact or numbers[i].dtype.kind == "i":
            columns[i] = numbers[i]
        else:
            legacy_values = text.combine(numbers[i], number_formats.parse_with_legacy_rounding)
            columns[i] = legacy_values.astype(float)
    return pd.DataFrame(columns, copy=False).set_axis(cells.columns, axis=1).reset_index(drop=True)


def _find_repeated_headers(cells: pd.DataFrame, header: Sequence[str]) -> RowMask:
    """Return the mask of the rows that equal the header, as in concatenated files."""
    is_numeric = all(re.fullmatch(number_formats.NUMBER_PATTERN, name) for name in header)
    mask = np.full(len(cells), not is_numeric)
    for i, name in enumerate(header):
        if mask.any():
            mask &= (cells[i].fillna("").str.strip("\ufeff #") == name.strip(" #")).to_numpy()
    return mask


def _parse_numeric_columns(
    cells: pd.DataFrame, feature_names: set[str], decimal_mark: str | None, separator: str
) -> tuple[NumericColumns, InputError | None]:
    """Parse the named features, or else every numeric column.

    The second result is the error to raise if a column's decimal mark is ambiguous.
    """
    feature_names = feature_names & set(map(normalise_name, cells))
    numbers, formatted_columns, fractional_columns = {}, {}, []
    for i, (name, text) in enumerate(cells.items()):
        if feature_names and normalise_name(name) not in feature_names:
            continue
        values = number_formats.parse_plain_numbers(text)
        if values is None or is_identifier_name(name):
            text = text.str.strip()
            if not (feature_names or is_numeric_text(text)):
                continue
            if (values := number_formats.parse_plain_numbers(text)) is None:
                text = number_formats.remove_unit(text) if feature_names else text
                formatted_columns[i] = text
        numbers[i] = values
        if values is None or values.dtype.kind == "f":
            fractional_columns.append(text)
    if not formatted_columns:
        return numbers, None

    # A column whose own cells determine no decimal mark takes the one that the others agree on.
    marks = {decimal_mark or number_formats.detect_decimal_mark(c) for c in fractional_columns}
    file_marks = [mark for mark in marks if mark]
    is_mark_certain = len(file_marks) == 1
    mark = file_marks[0] if is_mark_certain else "," if separator == ";" else "."
    numbers |= {i: number_formats.parse_numbers(c, mark) for i, c in formatted_columns.items()}
    errors = (
        number_formats.find_ambiguous_mark(text, mark, is_mark_certain)
        for text in formatted_columns.values()
    )
    return numbers, next(filter(None, errors), None)


def _find_notes_and_summaries(
    cells: pd.DataFrame, numbers: NumericColumns, keep_summaries: bool | None
) -> tuple[RowMask, RowMask]:
    """Return the masks of the notes above and below the samples, and of the summary rows."""
    is_note, is_summary = np.zeros((2, len(cells)), bool)
    values = pd.DataFrame(numbers, cells.index, copy=False)
    if not (has_number := values.notna().to_numpy().any(axis=1)).any():
        return is_note, is_summary
    text_columns = [column for i, (_, column) in enumerate(cells.items()) if i not in numbers]
    patterns = get_label_patterns(text_columns[0] if text_columns else pd.Series("", cells.index))
    if not keep_summaries:
        # In a table without a label column, "Total" is written in the first numeric column.
        first_index = min(numbers)
        inline_labels = cells.iloc[:, first_index].where(numbers[first_index].isna()).fillna("")
        row_indices = has_number.nonzero()[0]

        def describe_row(index: int) -> str:
            row = cells.iloc[row_indices[index]]
            return f"line {row.name} ({', '.join(row.dropna())[:30]!r})"

        is_summary[has_number] = select_summary_rows(
            match_statistics(values, patterns + inline_labels, has_number),
            pd.concat([*text_columns, inline_labels], axis=1)[has_number],
            keep_summaries,
            describe_row,
        )

    sample_patterns = set(patterns[has_number].unique()) - {""}

    def is_sample(index: int) -> bool:
        # A row without numbers is a sample if it is labelled like one, or has only "n/a" markers.
        if has_number[index] or patterns.iloc[index] in sample_patterns:
            return True
        numeric_cells = cells.iloc[index, list(numbers)].dropna()
        return len(numeric_cells) > 0 and all(map(is_missing_cell, numeric_cells))

    for indices in (range(len(cells)), reversed(range(len(cells)))):
        for index in indices:
            if not is_summary[index] and is_sample(index):
                break
            is_note[index] = not is_summary[index]
    return is_note, is_summary
