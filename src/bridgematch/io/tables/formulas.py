"""Prevent CSV injection: text that a spreadsheet would run as a formula gets an apostrophe."""

import pandas as pd

from bridgematch.io.tables.number_formats import NUMBER_PATTERN


def escape_formulas(text: pd.Series) -> pd.Series:
    """Return the column `text` with an apostrophe before each cell that is a formula."""
    return text.mask(_is_formula(text), "'" + text)


def unescape_formulas(text: pd.Series) -> pd.Series:
    """Invert `escape_formulas`."""
    if not (has_apostrophe := text.str.startswith("'", na=False)).any():
        return text
    return text.mask(has_apostrophe & _is_formula(text.str[1:]), text.str[1:])


def _is_formula(text: pd.Series) -> pd.Series:
    """Return the mask of the cells that need escaping. Negative numbers do not."""
    is_negative_number = text.str.fullmatch(f"-(?:{NUMBER_PATTERN})", na=False)
    is_negative_number &= ~text.str.match("-[+-]", na=False)
    # Leading apostrophes are skipped, so that the cell '=1 is escaped too and reads back intact.
    return text.str.match(r"'*(?:[\t\r]|\s*[=+@-])", na=False) & ~is_negative_number
