"""Tables of results, as CSV and as Markdown. In both, text is escaped so that it stays text."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from bridgematch.io.atomic import write_bytes_atomically
from bridgematch.io.tables.formulas import escape_formulas
from bridgematch.runs.outputs import RESULTS_CSV_NAME

# An underscore between two alphanumeric characters has no meaning in Markdown.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def write_results(output_directory: Path, results: pd.DataFrame) -> Path:
    """Write results.csv, in which a spreadsheet evaluates no text as a formula.

    Args:
        output_directory: The directory of the file.
        results: One row for each job or case.

    Returns:
        The file's path.
    """
    table = results.apply(_escape_column)
    header = _escape_column(results.columns.to_series()).tolist()
    path = output_directory / RESULTS_CSV_NAME
    write_bytes_atomically(path, table.to_csv(index=False, header=header).encode())
    return path


def format_markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table whose cells show `header` and `rows` literally."""
    lines = (
        " | ".join(map(_escape_markdown, row)) for row in [header, ["---"] * len(header), *rows]
    )
    return "".join(f"| {line} |\n" for line in lines)


def format_mean_and_std(values: pd.Series) -> str:
    """Return "mean ± standard deviation"; or only the mean, or the first text, if that is all."""
    values = values.dropna()
    if values.empty or not pd.api.types.is_numeric_dtype(values):
        return "" if values.empty else str(values.iloc[0])
    mean = f"{values.mean():,.0f}" if abs(values.mean()) >= 1000 else f"{values.mean():.3g}"
    return f"{mean} ± {values.std():.2g}" if values.nunique() > 1 else mean


def format_means_table(results: pd.DataFrame, keys: Sequence[str]) -> str:
    """Aggregate results over seeds.

    Args:
        results: One row for each job or case. A column "seed" is left out of the table.
        keys: The columns that identify a configuration. With none, all rows are aggregated.

    Returns:
        A Markdown table with one row for each configuration, and each other column's mean and
        sample standard deviation.
    """
    columns = [column for column in results if column not in (*keys, "seed")]
    groups = results.groupby(list(keys), sort=False, dropna=False) if keys else [((), results)]
    rows = ([*names, *(format_mean_and_std(group[c]) for c in columns)] for names, group in groups)
    return format_markdown_table([*keys, *columns], rows)


def format_tables_by_metrics(results: pd.DataFrame, keys: Sequence[str]) -> str:
    """Like `format_means_table`, with one table for each set of rows that have the same metrics."""
    groups = results.groupby(results.notna().apply(tuple, axis=1), sort=False)
    return "\n".join(format_means_table(group.dropna(axis=1), keys) for _, group in groups)


def _escape_column(column: pd.Series) -> pd.Series:
    is_text = column.map(lambda value: isinstance(value, str)).astype(bool)
    if not is_text.any():
        return column
    return column.astype(object).mask(is_text, escape_formulas(column[is_text].astype(str)))


def _escape_markdown(value: object) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).splitlines()))
