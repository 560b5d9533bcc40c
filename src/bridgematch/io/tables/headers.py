"""Find the header among the first rows of a text table."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from bridgematch.errors import InputError
from bridgematch.io.tables.column_names import normalise_name
from bridgematch.io.tables.columns import is_missing_cell, is_numeric_cell

type Row = list[str]  # A blank line has no cells.

COMMA_DECIMAL = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
MAX_PREAMBLE_ROW_COUNT = 40
MAX_INSPECTED_CELL_COUNT = 200  # Per row


def infer_column_count(rows: Sequence[Row]) -> int:
    """Return the most frequent length of the rows with a digit, or of all rows if none has one."""
    rows = [row for row in rows if re.search(r"\d", "".join(row))] or [row for row in rows if row]
    return Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]


def find_header(
    rows: list[Row], separator: str, has_header: bool | None, feature_names: Collection[str]
) -> tuple[int, Row | None]:
    """Locate the header and the first data row, past any title or preamble.

    Args:
        rows: The first rows of the file.
        separator: The field separator.
        has_header: Whether there is a header, or None to infer that.
        feature_names: Normalised names that the header is expected to contain.

    Returns:
        The index of the first data row, and the column names or None.

    Raises:
        InputError: If the file has no numbers, or is ambiguous.
    """
    column_count = infer_column_count(rows)
    number_counts = _count_numeric_cells(rows, column_count)
    candidates = _find_header_candidates(rows, number_counts)
    start = next(index for index, count in enumerate(number_counts) if count)
    is_titled_pair = separator == "," and column_count == 2 and start and not candidates
    if is_titled_pair and all(COMMA_DECIMAL.fullmatch(",".join(r)) for r in rows[start:] if r):
        raise InputError(
            "could be one column with decimal commas, or two columns under a title. "
            "Set decimal=comma, or name both columns."
        )
    if candidates:
        start = max(candidates, key=lambda index: _rank_header(rows[index], feature_names))
        if has_header is False or (has_header is None and all(map(is_missing_cell, rows[start]))):
            return start + _is_comment(rows[start]), None
    elif not (
        has_header or (has_header is None and _is_numeric_header(*filter(None, rows[start:])))
    ):
        return start, None
    names = [rows[start][0].removeprefix("#").lstrip(), *rows[start][1:column_count]]
    if len(names) < column_count:
        # Either the data lines end in a separator, or the row names have no heading, as in R.
        last_cells = _get_column(rows[start + 1 :], column_count - 1)
        names = ["", *names] if any(cell.strip() for cell in last_cells) else [*names, ""]
    return start + 1, names


def _count_numeric_cells(rows: Sequence[Row], column_count: int) -> list[int]:
    """Return the number of numeric cells in each row. A row of another length counts as 0."""
    counts = [
        sum(map(is_numeric_cell, row[-MAX_INSPECTED_CELL_COUNT:])) * (len(row) == column_count)
        for row in rows
    ]
    if not any(counts):  # Every number may have a unit.
        counts = [sum(bool(re.search(r"(?<!\w)\d", cell)) for cell in row) for row in rows]
    if not any(counts):
        raise InputError("has no rows of numbers.")
    return counts


def _find_header_candidates(rows: Sequence[Row], number_counts: Sequence[int]) -> list[int]:
    """Return the indices of the text rows between the preamble and the first data row."""
    typical_count = Counter(filter(None, reversed(number_counts))).most_common(1)[0][0]
    data_indices = [i for i, count in enumerate(number_counts) if count >= typical_count]
    text_indices = [
        i
        for i, row in enumerate(rows)
        if not number_counts[i] and _can_be_header(row, rows[data_indices[-1]])
    ]
    # A preamble may hold numbers too. It then ends with a blank line, and a new header follows.
    section_starts = (i for i in text_indices if i and not rows[i - 1] and rows[i] not in rows[:i])
    limit = min(data_indices[len(data_indices) // 2] - 1, MAX_PREAMBLE_ROW_COUNT)
    table_start = max((i for i in section_starts if i <= limit), default=0)
    data_start = next(i for i in data_indices if i >= table_start)
    return [i for i in text_indices if table_start <= i < data_start]


def _get_column(rows: Sequence[Row], index: int) -> list[str]:
    """Return the cell at `index` of each row that has one."""
    return [row[index] for row in rows if index < len(row)]


def _is_comment(row: Row) -> bool:
    """Return whether `row` is a comment, Excel's "sep=" line, or a sentence."""
    return row[0].startswith(("#", "sep=")) or (len(row) == 1 and " " in row[0].strip())


def _rank_header(row: Row, feature_names: Collection[str]) -> tuple[int, bool, int]:
    """Return a sort key. Rows of titles, groups or units have fewer names than the header."""
    names = {normalise_name(cell) for cell in row if cell.strip(" #")[:1].isalpha()}
    return len(names & {*feature_names}), not _is_comment(row), len(names)


def _is_mostly_numeric(cells: Sequence[str]) -> bool:
    """Return whether at least half of the cells that are not missing are numeric."""
    return 2 * sum(map(is_numeric_cell, cells)) >= len(cells) - sum(map(is_missing_cell, cells)) > 0


def _can_be_header(row: Row, data_row: Row) -> bool:
    """Return whether `row` has about as many cells as `data_row`, and is not a title."""
    name_count, value_count = (
        sum(bool(cell.strip()) for cell in cells) for cells in (row, data_row)
    )
    is_title = value_count > 1 and name_count == 1 and bool(row[0].strip())
    return not is_title and 0 < name_count <= len(data_row) and len(row) >= len(data_row) - 1


def _is_numeric_header(first_row: Row, *other_rows: Row) -> bool:
    """Return whether a first row that contains numbers is a header. Raise if it is ambiguous."""
    if not other_rows:
        return False
    indices = [i for i in range(len(first_row)) if _is_mostly_numeric(_get_column(other_rows, i))]
    cells = [first_row[i].strip() for i in indices]
    if any(not is_numeric_cell(cell) and not is_missing_cell(cell) for cell in cells):
        if any(is_numeric_cell(cell) and not cell.isdigit() for cell in cells):
            raise InputError(
                f"its first row, {first_row[:8]}, mixes words and numbers. If it is a header, "
                "set header=true; otherwise fix the word."
            )
        return True
    has_unnamed_index = not first_row[0].strip() and all(row[0].strip() for row in other_rows)
    if has_unnamed_index and all(map(str.isdigit, first_row[1:])):
        return True  # This is pandas' default: an unnamed index, then 0, 1, 2, ….

    def is_integer_row(row: Row) -> bool:
        return all(row[i].strip().isdigit() for i in indices if i < len(row))

    def is_increasing(row: Row) -> bool:
        try:
            return all(float(row[i]) < float(row[j]) for i, j in pairwise(indices))
        except (ValueError, IndexError):
            return False

    is_only_integer_row = is_integer_row(first_row) and not any(map(is_integer_row, other_rows))
    no_other_increases = not any(map(is_increasing, other_rows))
    counts_from_zero = cells == [str(i) for i in range(len(cells))]
    if counts_from_zero and (is_only_integer_row or (len(cells) > 2 and no_other_increases)):
        return True
    # A header of years, doses or wavelengths increases from left to right.
    has_labels = len(indices) < len(first_row)
    counts_from_one = cells == [str(i + 1) for i in range(len(cells))]
    is_atypical = (
        is_only_integer_row
        or (no_other_increases and (has_labels or len(cells) > 3))
        or (has_labels and counts_from_one)
    )
    if len(cells) > 1 and is_increasing(first_row) and is_atypical:
        raise InputError(
            f"its first row, {first_row[:8]}, could be a header or data. Set header=true or false."
        )
    return False
