"""The conditions of n samples, as one NumPy array of length n.

Classes are one label per sample, such as "a | f" for two class columns. With covariates, the array
holds records with the fields `label` and `covariates`. A control is a source that lacks a column:
it has the class `ANY_CLASS`, or NaN covariates, and serves every value of that column.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.errors import InputError

SEPARATOR, ANY_CLASS = " | ", "(any)"
MAX_CLASSES = 64  # that can each have their own bridge
MAX_NUMERIC_CLASSES = 20  # A numeric `condition` with more distinct values is a covariate.

ConditionValues = NDArray[Any]
ColumnNames = str | list[str] | None


def format_label(value: object) -> str:
    """Return one spelling for 2, 2.0 and "2", since files and data frames disagree on types."""
    text = str(value).strip()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def format_numeric_label(text: str) -> str:
    """Return one spelling for "1.5", "1.50" and "1,5". Other text is returned unchanged."""
    is_decimal = re.fullmatch(r"-?\d+[.,]\d+", text)
    return format_label(float(text.replace(",", "."))) if is_decimal else text


def find_unique_labels(values: ConditionValues) -> tuple[list[str], NDArray[np.intp]]:
    """Return the sorted distinct labels of `values` (n,), and each sample's index among them."""
    spellings, spelling_indices = np.unique(values.astype(str), return_inverse=True)
    labels, indices = np.unique([format_label(text) for text in spellings], return_inverse=True)
    return labels.tolist(), indices[spelling_indices]


def find_label_indices(labels: Sequence[str], known_labels: Sequence[str]) -> list[int]:
    """Look up labels, exactly or else by the values of their numbers.

    A different spelling matches only if it is unambiguous: 3.1 and 3.10 may be two clusters.

    Args:
        labels: the labels to look up.
        known_labels: the labels to search.

    Returns:
        The index of each label in `known_labels`, or −1.
    """

    def parse_label(label: str) -> tuple[str, ...]:
        return tuple(map(format_numeric_label, label.split(SEPARATOR)))

    exact, requested = {label: i for i, label in enumerate(known_labels)}, set(labels)
    by_value: dict[tuple[str, ...], int] = {}
    for label, index in exact.items():
        is_ambiguous = parse_label(label) in by_value or label in requested
        by_value[parse_label(label)] = -1 if is_ambiguous else index
    return [exact.get(label, by_value.get(parse_label(label), -1)) for label in labels]


def merge_labels(*label_sets: Sequence[str]) -> list[str]:
    """Return the union of `label_sets`, each label spelled as in the first set that has it."""
    merged: list[str] = []
    for labels in (sorted({*map(str, label_set)}) for label_set in label_sets):
        indices = find_label_indices(labels, merged)
        merged += [label for label, index in zip(labels, indices, strict=True) if index < 0]
    return merged


def join_class_columns(columns: Sequence[ConditionValues]) -> ConditionValues:
    """Return one label per sample, from class columns (n,). One column is returned unchanged."""
    if len(columns) == 1:
        return columns[0]
    parts = [np.array(labels)[indices] for labels, indices in map(find_unique_labels, columns)]
    return np.array([SEPARATOR.join(row) for row in zip(*parts, strict=True)], str)


def convert_to_float64(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return `values` in float64. float32 goes through its digits, so that 0.7 stays 0.7."""
    if values.dtype != np.float32:
        return values.astype(np.float64)
    unique_values, indices = np.unique(values, return_inverse=True)
    return unique_values.astype(str).astype(np.float64)[indices].reshape(values.shape)


def parse_numbers(values: ConditionValues, name: str) -> Tensor:
    """Convert numbers, or text that spells numbers, to finite values.

    Args:
        values: one value per sample, (n,).
        name: what to call them in an error message.

    Returns:
        A float64 tensor, (n,).
    """
    if values.dtype.kind in "mM":
        raise InputError(f"{name} holds dates. Give numbers, such as days since the start.")
    if values.dtype.kind in "OUST":
        # Python's float() would read "9_5" as 95.
        import pandas as pd

        from bridgematch.io.tables import number_formats

        text = pd.Series(values, dtype="string").str.strip()
        values = number_formats.parse_numbers(text, ".").to_numpy()
        if len(words := text[np.isnan(values) & (text != "nan")].dropna()):
            raise InputError(f"{name} must hold numbers, such as 9.5, not {words.iloc[0]!r}.")
    numbers = convert_to_float64(values)
    require_finite(numbers, name)
    return torch.from_numpy(numbers)


def require_finite(values: NDArray[Any], name: str) -> None:
    """Raise an `InputError` that names the first row of `values` with a NaN or an infinity."""
    if not (is_finite := np.isfinite(values)).all():
        raise InputError(f"{name} has a missing value in row {np.argwhere(~is_finite)[0, 0] + 1}.")


def is_covariate(values: ConditionValues) -> bool:
    """Return whether a `condition` of one column holds a quantity instead of classes."""
    labels = [] if values.dtype.names else find_unique_labels(values)[0]
    if len(labels) <= MAX_NUMERIC_CLASSES:
        return False
    import pandas as pd

    from bridgematch.io.tables.columns import is_numeric_text

    return is_numeric_text(pd.Series(labels, name="values"))


def list_column_names(names: ColumnNames) -> list[str]:
    """Return one name, several names or None as a list."""
    return [names] if isinstance(names, str) else names or []


def build_condition_records(
    labels: ConditionValues | None, covariates: NDArray[Any]
) -> ConditionValues:
    """Return records (n,), from any class `labels` (n,) and floating `covariates` (n, ...)."""
    labels = np.full(len(covariates), "") if labels is None else labels.astype(str)
    fields: Any = [("label", labels.dtype), ("covariates", covariates.dtype, covariates.shape[1:])]
    records = np.empty(len(labels), fields)
    records["label"], records["covariates"] = labels, covariates
    return records


def split_condition_values(values: ConditionValues) -> tuple[ConditionValues, NDArray[Any]]:
    """Return the labels (n,) and the flattened covariates (n, k), where k may be 0."""
    if not values.dtype.names:
        return values, np.empty((len(values), 0))
    covariates = values["covariates"]
    return values["label"], covariates.reshape(len(values), math.prod(covariates.shape[1:]))


def build_control_values(template: ConditionValues, count: int) -> ConditionValues:
    """Return `count` conditions of a control, with the columns of `template`."""
    if not template.dtype.names:
        return np.full(count, SEPARATOR.join([ANY_CLASS] * (str(template[0]).count(SEPARATOR) + 1)))
    labels = template["label"]
    covariates = np.full_like(template["covariates"][:1], np.nan).repeat(count, 0)
    control_labels = build_control_values(labels, count) if (labels != "").any() else None
    return build_condition_records(control_labels, covariates)


def build_class_table(
    labels: ConditionValues, column_count: int
) -> tuple[NDArray[np.str_], NDArray[np.intp]]:
    """Split the distinct labels into their columns.

    Args:
        labels: one label per sample, (n,).
        column_count: the number of class columns.

    Returns:
        The distinct labels (m, column_count), and each sample's index (n,) among them.
    """
    names, indices = find_unique_labels(labels)
    table = [name.split(SEPARATOR, column_count - 1) if column_count else [] for name in names]
    for name, parts in zip(names, table, strict=True):
        if len(parts) != column_count:
            raise InputError(
                f"The condition {name!r} needs a value for each of {column_count} columns."
            )
    return np.array(table, str).reshape(len(names), column_count), indices


def assign_strata(
    source: ConditionValues, target: ConditionValues, column_count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
    """Group samples by the class columns that vary in `source`. It is a control for the others.

    Args:
        source: the source's conditions, (n,).
        target: the target's conditions, (m,).
        column_count: the number of class columns.

    Returns:
        The stratum of each source sample (n,) and each target sample (m,), and which columns vary
        in the source, (column_count,).
    """
    (source_table, i), (target_table, j) = (
        build_class_table(split_condition_values(values)[0], column_count)
        for values in (source, target)
    )
    is_varying = (source_table != source_table[:1]).any(0)
    source_names, target_names = (
        [SEPARATOR.join(row) for row in table[:, is_varying]]
        for table in (source_table, target_table)
    )
    strata = merge_labels(target_names, source_names)
    source_strata, target_strata = (
        np.array(find_label_indices(names, strata), int) for names in (source_names, target_names)
    )
    return source_strata[i], target_strata[j], is_varying
