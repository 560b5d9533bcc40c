"""Split delimited text into cells.

The separator, the header and the column count are inferred from the first lines. PyArrow then
parses the whole file, and each line with another number of fields is a note or an error.
"""

import csv
import re
from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from bridgematch.errors import InputError
from bridgematch.io.tables.columns import is_numeric_cell
from bridgematch.io.tables.headers import COMMA_DECIMAL, Row, find_header, infer_column_count
from bridgematch.io.tables.number_formats import QUANTITY_PATTERN

HEAD_LINE_COUNT = 200
MAX_FIELD_SIZE = 2**31 - 1  # The largest that the csv module accepts on Windows
# Spaces often occur within a cell and tabs rarely do, so a tab is the strongest evidence.
SEPARATOR_WEIGHTS = {"\t": 6, ";": 2, "|": 2, ",": 2, " ": 1}
ESCAPE_CHARACTER = "\x01"  # Inserted before a quote that does not delimit a cell


class TextTable(NamedTuple):
    """A tokenised file. Line numbers start at 1, and count a multi-line cell as one line.

    Attributes:
        header: The column names, or None if the file has none.
        cells: The data rows as strings, indexed by line number. Empty cells are missing values.
        notes: The lines that are not part of the table, by line number.
    """

    header: Row | None
    cells: pd.DataFrame
    notes: dict[int, str]


def detect_separator(content: bytes, decimal_mark: str | None) -> str:
    """Choose the separator that puts the most characters into numeric cells.

    Args:
        content: The file's content.
        decimal_mark: "." or ",", if the user has set it.

    Returns:
        The separator. For a file of one column, it is one that does not split the numbers.
    """
    head, evidence = b"".join(_get_head_lines(content)), {}
    for separator, weight in SEPARATOR_WEIGHTS.items():
        rows = [row for row in _sniff_rows(head, separator) if row]
        if not rows or infer_column_count(rows) <= 1:
            continue
        if not _is_splitting_numbers(rows, separator, decimal_mark):
            cells = (cell.strip(" ") for row in rows for cell in row[:100])
            matches = filter(None, map(QUANTITY_PATTERN.fullmatch, cells))
            lengths = (len(match["number"]) for match in matches if len(match["prefix"]) < 5)
            evidence[separator] = weight * sum(lengths)
    return max(evidence, key=evidence.__getitem__, default=";" if decimal_mark == "," else ",")


def tokenise_table(
    content: bytes, separator: str, has_header: bool | None, feature_names: Collection[str]
) -> TextTable:
    """Split a file into its header, its cells and the notes around them.

    Args:
        content: The file's content, in UTF-8.
        separator: The field separator.
        has_header: Whether there is a header, or None to infer that.
        feature_names: Normalised names that the header is expected to contain.

    Returns:
        The tokenised file, without its blank lines.
    """
    head_rows = _sniff_rows(b"".join(_get_head_lines(content)), separator)
    if not any(head_rows):
        raise InputError("is empty.")
    column_count = infer_column_count(head_rows)
    content = _normalise_content(content, separator, column_count)
    rows = _parse_head_rows(content, separator)
    start, header = find_header(list(rows.values()), separator, has_header, feature_names)
    if start == len(rows):
        raise InputError("has a header but no rows.")
    preamble = list(rows.items())[: start - (header is not None)]
    notes = {line: separator.join(row) for line, row in preamble if row}

    first_line, default_names = list(rows)[start], list(map(str, range(column_count)))
    table, invalid_rows = _parse_body(content, first_line, separator, default_names)
    lines = pd.RangeIndex(first_line, first_line + len(table) + len(invalid_rows))
    cells = table.to_pandas().set_axis(lines.difference(list(invalid_rows)))
    cells = _drop_blank_rows(cells.set_axis(range(column_count), axis=1))
    for line, row in invalid_rows.items():
        # A line is a malformed sample if it starts with a number, or has one and precedes samples.
        is_number = [is_numeric_cell(cell) for cell in row.text.split(separator)]
        if is_number[0] or (any(is_number) and (cells.index[-1:] > line).any()):
            raise InputError(
                f"line {line} has {row.actual_columns} fields, but others have {column_count}: "
                f"{row.text[:60]!r}."
            )
        if row.text.strip(f"{separator} \t"):
            notes[line] = row.text
    return TextTable(None if header == default_names else header, cells, notes)


def _is_splitting_numbers(rows: list[Row], separator: str, decimal_mark: str | None) -> bool:
    """Return whether the file is one column of numbers such as "1 234" or "1,5"."""
    if separator == decimal_mark:
        return all(len(row) == 1 or COMMA_DECIMAL.fullmatch(",".join(row)) for row in rows)
    has_one_name = len(rows[0]) == 1 and not rows[0][0].startswith("#")
    return separator == " " and has_one_name and any(map(is_numeric_cell, rows[1]))


def _drop_blank_rows(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` without the rows that hold only whitespace."""
    candidates = cells[cells[0].isna() | cells[0].str.isspace()]
    is_blank = [not "".join(row).strip() for row in candidates.to_numpy(object, na_value="")]
    return cells.drop(candidates.index[is_blank]) if any(is_blank) else cells


def _parse_body(
    content: bytes, first_line: int, separator: str, names: list[str], use_threads: bool = True
) -> tuple[pa.Table, dict[int, arrow_csv.InvalidRow]]:
    """Return the rows from `first_line` on as strings, and by line those of another length."""
    invalid_rows: list[arrow_csv.InvalidRow] = []
    block_size = max(2**21, 2**12 * len(names))  # Fits in the CPU cache, yet holds many rows.

    def record_invalid_row(row: arrow_csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip"

    table = arrow_csv.read_csv(
        pa.py_buffer(content)[sum(map(len, _get_head_lines(content)[: first_line - 1])) :],
        arrow_csv.ReadOptions(column_names=names, use_threads=use_threads, block_size=block_size),
        arrow_csv.ParseOptions(
            delimiter=separator,
            escape_char=ESCAPE_CHARACTER if ESCAPE_CHARACTER.encode() in content else False,
            newlines_in_values=b'"' in content,
            ignore_empty_lines=False,
            invalid_row_handler=record_invalid_row,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()),
            null_values=[""],
            strings_can_be_null=True,
            # In a file of one column, "" is a sample with a missing value, not a blank line.
            quoted_strings_can_be_null=len(names) > 1,
        ),
    )
    if invalid_rows and use_threads:  # PyArrow reports line numbers only without threads.
        return _parse_body(content, first_line, separator, names, use_threads=False)
    return table, {first_line + row.number - 1: row for row in invalid_rows}


def _get_head_lines(content: bytes) -> list[bytes]:
    """Return the first `HEAD_LINE_COUNT` lines, with their line endings."""
    lines = re.finditer(rb"(?!\Z)[^\r\n]*\r?\n?", content)
    return [line[0] for line in islice(lines, HEAD_LINE_COUNT)]


def _sniff_rows(head: bytes, separator: str) -> list[Row]:
    """Split the first lines into rows, before the column count is known."""
    normalised_head = _normalise_content(head, separator, column_count=2)
    return list(_parse_head_rows(normalised_head, separator).values())


def _parse_head_rows(content: bytes, separator: str) -> dict[int, Row]:
    """Return the first rows by line number. A blank row has no cells."""
    lines = map(bytes.decode, _get_head_lines(content))
    reader = csv.reader(lines, delimiter=separator, escapechar=ESCAPE_CHARACTER)
    rows, line = {}, 1
    # With a wrong separator a whole line is one field. The limit is global, so it is restored.
    previous_limit = csv.field_size_limit(MAX_FIELD_SIZE)
    try:
        for row in reader:
            rows[line] = row if "".join(row).strip() else []
            line = reader.line_num + 1
    finally:
        csv.field_size_limit(previous_limit)
    return rows


def _normalise_content(content: bytes, separator: str, column_count: int) -> bytes:
    """Collapse the spaces between aligned columns, and escape quotes that delimit no cell."""
    if separator == " ":
        lines = (b" ".join(line.split()) for line in content.splitlines())
        content = b"\n".join(line.replace(b"# ", b"#", 1) for line in lines)
    boundary = re.escape(separator).encode() + rb"\r\n"
    # A quote at the start of a cell, and then the cell's body if a quote closes it at a boundary.
    quoted_cell = rb'"(?<![^%b]")(?:((?:[^"]++|"")*+)"(?= *(?![^%b])))?' % (boundary, boundary)

    def escape_literal_quotes(match: re.Match[bytes]) -> bytes:
        # Two ditto marks form a valid quoted cell that would contain the rows between them.
        is_literal = (body := match[1]) is None or (
            len(body.splitlines()) > 1
            and body.count(separator.encode()) >= max(column_count - 1, 1)
            and re.search(rb"[%b][-+.]?\d" % boundary, body)
        )
        return match[0].replace(b'"', f'{ESCAPE_CHARACTER}"'.encode()) if is_literal else match[0]

    return re.sub(quoted_cell, escape_literal_quotes, content) if b'"' in content else content
