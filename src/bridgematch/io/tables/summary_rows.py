"""Decide which rows of a table file are summaries of the others, and not samples.

A summary has two independent signs: its values match a statistic of the other rows, and its label
names a statistic. Neither is proof alone (the centre point of a design equals the mean), so a row
with exactly one is an error unless the `keep_summaries` setting decides.
"""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bridgematch.errors import InputError

type RowMask = NDArray[np.bool_]

SUMMARY_REASON = "a statistic of the other rows. If it is a sample, set keep_summaries=true"
MAX_SUMMARY_ROW_COUNT = 12  # At the top of a table, and at the bottom
_AGGREGATES = (
    r"(grand |sub-?|sous-)?(total[es]?|totaal)|sum|summa|somme|somma|suma|soma"
    r"|(zwischen|gesamt)?summe|gesamt(ergebnis)?|insgesamt|razem|итого|всего|сумма"
    r"|mean|average|avg|mittelwert|durchschnitt|moyenne|m[eé]dia|promedio|gemiddelde|среднее"
    r"|m[eé]dian[ae]?|медиана|合[计計]|[总總総][计計]|小[计計]|平均[值値]?|합계|평균"
)
_OTHER_STATISTICS = (
    r"sd|se|sem|cv|std|st\.? ?dev|var|variance|varianz|count|anzahl|minimum|maximum|quartile?|range"
    r"|standard (deviation|error)|standardabweichung|[eé]cart[- ]type|desviación|標準偏差|标准差"
    r"|(25|50|75)%"
)
# These are also personal names: a sorted table may end with a sample called Max.
_AMBIGUOUS_STATISTICS = r"min|max|n"


def select_summary_rows(
    matches: RowMask,
    labels: pd.DataFrame,
    keep_summaries: bool | None,
    describe_row: Callable[[int], str],
) -> RowMask:
    """Combine the evidence of the values and the labels.

    Args:
        matches: The mask of the rows whose values match a statistic of the others, of shape (n,).
        labels: The text columns of the same n rows.
        keep_summaries: None raises `InputError` for an ambiguous row, and False drops it.
        describe_row: Maps a row's index to its line number and content, for the error message.

    Returns:
        The mask of the rows to drop, of shape (n,).
    """
    is_ambiguous = _find_aggregate_labels(labels) & ~matches
    names = f"{_AGGREGATES}|{_OTHER_STATISTICS}"
    if matches.sum() > 1 or (matches.any() and _has_systematic_labels(labels)):
        names += f"|{_AMBIGUOUS_STATISTICS}"
    pattern = re.compile(rf"(?<!\w)({names})(?!\w)", re.IGNORECASE)
    for index, cells in zip(matches.nonzero()[0], labels[matches].to_numpy(object), strict=True):
        is_ambiguous[index] = not any(
            isinstance(cell, str) and pattern.search(cell) for cell in cells
        )
    if keep_summaries is None and is_ambiguous.any():
        indices = is_ambiguous.nonzero()[0].tolist()
        remainder = f" and {len(indices) - 5:,} more" if len(indices) > 5 else ""
        raise InputError(
            f"{', '.join(map(describe_row, indices[:5]))}{remainder} could be a sample, or a "
            "summary (such as the sum or mean) of the other rows. Set keep_summaries=true to use "
            "such rows, or keep_summaries=false to drop them (for train, data.keep_summaries)."
        )
    return matches | is_ambiguous


def get_label_patterns(labels: pd.Series) -> pd.Series:
    """Replace each number by 9, so that labels of one series, such as s1 and s23, are equal."""
    return labels.astype("string").fillna("").str.replace(r"\d+", "9", regex=True)


def _has_systematic_labels(labels: pd.DataFrame) -> bool:
    """Return whether most labels follow a pattern, unlike personal names."""
    return bool(labels.size and get_label_patterns(labels.iloc[:, 0]).duplicated().mean() > 0.5)


def _find_aggregate_labels(labels: pd.DataFrame) -> RowMask:
    """Mask the top and bottom rows labelled like "Total". A label that recurs names a class."""
    mask, indices = np.zeros(len(labels), bool), range(len(labels) if labels.size else 0)
    for index in {*indices[:MAX_SUMMARY_ROW_COUNT], *indices[-MAX_SUMMARY_ROW_COUNT:]}:
        label = labels.iat[index, 0]
        if isinstance(label, str) and re.fullmatch(_AGGREGATES, label.strip(" :"), re.IGNORECASE):
            mask[index] = labels.iloc[:, 0].eq(label).sum() == 1
    return mask
