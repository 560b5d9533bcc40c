"""Parse numbers that have either decimal mark, thousands separators or a unit.

Every `text` argument is a column of stripped strings, and a `mark` is "." or ",".
"""

import math
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bridgematch.errors import InputError

HEAD_CELL_COUNT = 20  # The first cells of a column, which are inspected before the rest
_GROUP_SEPARATORS = " '’\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER_PATTERNS = {
    mark: rf"[+\-−]?(?:(?:[1-9]\d{{0,2}}(?:,\d\d)*(?:[{other}{_GROUP_SEPARATORS}]\d{{3}})+|\d+)"
    rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    for mark, other in _OTHER_MARK.items()
}
NUMBER_PATTERN = "|".join(_NUMBER_PATTERNS.values())
# A number with an optional unit on either side, such as "-$5" or "9.8 m/s2"
QUANTITY_PATTERN = re.compile(
    r"(?P<sign>[+\-−]?)(?P<prefix>[^\d+\-−(.,;<>~≤≥]+(?:\. )?|)"
    rf"(?P<number>{NUMBER_PATTERN})(?P<suffix>\s?[^\d\s.,;:_)-][^\d,;\t|]*(?:[^\W\d]\d)?|)"
)


def detect_decimal_mark(text: pd.Series) -> str | None:
    """Return the mark with which more cells are numbers, or None for a tie, as with "1.234"."""
    # If the first cells mislead, later cells fail to parse and are reported.
    head = _get_head_cells(text)
    point_count, comma_count = (
        sum(bool(re.fullmatch(pattern, cell)) for cell in head)
        for pattern in _NUMBER_PATTERNS.values()
    )
    if point_count == comma_count:
        point_count, comma_count = (
            text.str.fullmatch(pattern).sum() for pattern in _NUMBER_PATTERNS.values()
        )
    return None if point_count == comma_count else "." if point_count > comma_count else ","


def parse_plain_numbers(text: pd.Series) -> pd.Series | None:
    """Parse a column by one PyArrow cast. This is the fast path for the common case.

    Args:
        text: The column.

    Returns:
        Its int64 or float64 values, or None if a cell has a word, a unit, a thousands separator
        or a leading zero.
    """
    cells, values = pa.array(text.array), None
    with suppress(pa.ArrowInvalid):
        if all(cell.removeprefix("-").isdigit() for cell in _get_head_cells(text)):
            values = cells.cast(pa.int64())
            is_zero_padded = pc.and_(pc.starts_with(cells, "0"), values.cast(pa.bool_()))
            if pc.any(is_zero_padded).as_py() is not False:
                return None
    with suppress(pa.ArrowInvalid):
        if values is None and (mark := detect_decimal_mark(text)):
            if mark == "," and not pc.any(pc.match_substring(cells, ".")).as_py():
                cells = pc.replace_substring(cells, ",", ".")
            values = cells.cast(pa.float64())
    return None if values is None else pd.Series(np.asarray(values), text.index, copy=False)


def parse_numbers(text: pd.Series, default_mark: str) -> pd.Series:
    """Parse a column with correct rounding.

    Args:
        text: The column.
        default_mark: The decimal mark to use if the column's cells do not determine one.

    Returns:
        Its float64 values, with NaN for each cell that is not a number.
    """
    mark = detect_decimal_mark(text) or default_mark
    digits = text.where(text.str.fullmatch(_NUMBER_PATTERNS[mark], na=False))
    digits = digits.str.replace(f"[{_OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", "", regex=True)
    return pd.to_numeric(digits.str.replace(",", ".").str.replace("−", "-")).astype(float)


def find_ambiguous_mark(
    text: pd.Series, default_mark: str, is_mark_certain: bool
) -> InputError | None:
    """Check for a cell such as "1.234", whose mark may separate decimals or thousands.

    Args:
        text: The column.
        default_mark: The decimal mark to use if the column's cells do not determine one.
        is_mark_certain: Whether the file's other columns determine `default_mark`.

    Returns:
        The error to raise, or None if the column is unambiguous.
    """
    column_mark = detect_decimal_mark(text)
    candidates = text[text.str.fullmatch(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}", na=False)]
    thousands_separator = _OTHER_MARK[column_mark or default_mark]
    grouped_cells = candidates[candidates.str.contains(thousands_separator, regex=False)]
    if len(grouped_cells):
        candidates = grouped_cells
        # A cell with two marks shows that the column uses a thousands separator.
        is_clear = text.str.contains("[.,].*[.,]").any() if column_mark else is_mark_certain
    else:  # Next to "888", several cells like "1.489" suggest thousands.
        is_clear = (
            column_mark or len(candidates) < 3 or not text.str.fullmatch(r"-?[1-9]\d\d?").any()
        )
    if is_clear:
        return None
    return InputError(
        f"in column {text.name!r}, the mark in {candidates.iloc[0]!r} could separate decimals or "
        "thousands. Set the file's decimal mark: decimal=point or decimal=comma."
    )


def remove_unit(text: pd.Series) -> pd.Series:
    """Strip the column's most frequent unit. A cell with another unit, or none, becomes NaN."""
    if text.iloc[:HEAD_CELL_COUNT].str.fullmatch(NUMBER_PATTERN).mean() > 0.5:
        return text  # The column has no unit, so a later cell with one is invalid.
    parts = _split_quantities(text)
    units = parts["prefix"].str.strip() + "|" + parts["suffix"].str.strip()
    return (parts["sign"] + parts["number"]).where(units.isin(units.mode()[:1]))


def has_unit(text: pd.Series) -> bool:
    """Return whether cells are like "7.95 EUR", "$5" or "170cm", and not "s12", "E9.5" or "3a"."""
    parts = _split_quantities(text.drop_duplicates())
    unit_counts = parts[["prefix", "suffix"]].value_counts()
    if 2 * unit_counts.iloc[:3].sum() <= len(parts):
        return False
    prefix, suffix = unit_counts.index[0]
    has_fractions = parts["number"].str.contains("[.,]").any()
    if prefix:
        is_currency = re.search("[$¢-¥₠-₿]|^[A-Z]{3} $", prefix)
        return bool(is_currency or (has_fractions and prefix[-1].isspace()))
    # A few integers with a letter, such as "24h" and "48h", are labels.
    return bool(suffix and (has_fractions or not suffix[0].isalpha() or len(parts) > 20))


def parse_with_legacy_rounding(cell: str, exact_value: float) -> float:
    """Parse a number as pandas did before 3.1: from 17 digits, with rounding after each.

    Args:
        cell: The text of the number.
        exact_value: Its correctly rounded value.

    Returns:
        The legacy value, or `exact_value` if `cell` has a unit or a thousands separator.
    """
    match = re.fullmatch(r"[+-]?(\d*)[.,]?(\d*)(?:[eE]([+-]?\d+))?", str(cell).strip())
    if not match or float(cell.replace(",", ".")) != exact_value:
        return exact_value
    integer_digits, fraction_digits, exponent_digits = match.groups()
    digits, mantissa = (integer_digits + fraction_digits)[:17], 0.0
    for digit in digits:
        mantissa = mantissa * 10 + int(digit)
    exponent = int(exponent_digits or 0) + len(integer_digits) - len(digits)
    scale = float(f"1e{abs(exponent)}")
    return math.copysign(mantissa * scale if exponent > 0 else mantissa / scale, exact_value)


def _get_head_cells(text: pd.Series) -> list[str]:
    """Return the first cells of the column, without the missing ones."""
    return text.array[:HEAD_CELL_COUNT].dropna().tolist()


def _split_quantities(text: pd.Series) -> pd.DataFrame:
    """Return the sign, prefix, number and suffix of each cell, or NaN if it is no quantity."""
    return text.str.extract(f"^{QUANTITY_PATTERN.pattern}$")
