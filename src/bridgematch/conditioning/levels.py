"""Conditions as numeric points: an index for each class column, followed by the covariates."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.data.condition_values import (
    ANY_CLASS,
    ColumnNames,
    ConditionValues,
    assign_strata,
    build_class_table,
    build_condition_records,
    find_label_indices,
    list_column_names,
    merge_labels,
    parse_numbers,
    split_condition_values,
)
from bridgematch.data.streams import MAX_SCANNED_BUFFERS, PairStream
from bridgematch.errors import InputError
from bridgematch.maths.anonymity import compute_lower_bound


def count_class_columns(column: ColumnNames, values: ConditionValues) -> int:
    """Return the number of class columns, given their names and the target's `values`."""
    has_labels = not (values.dtype.names and (values["label"] == "").all())
    return len(list_column_names(column)) or int(has_labels)


def find_levels(values: Sequence[ConditionValues], column_count: int) -> list[list[str]]:
    """Return each class column's sorted classes, spelled as in the latest of `values`."""
    tables = [build_class_table(split_condition_values(v)[0], column_count)[0] for v in values]
    columns = zip(*(table.T for table in reversed(tables)), strict=True)
    return [sorted({*merge_labels(*labels)} - {ANY_CLASS}) for labels in columns]


def find_level_indices(labels: ConditionValues, levels: list[list[str]]) -> NDArray[np.intp]:
    """Return each sample's index in each column's `levels`, or −1: (n, len(levels))."""
    table, rows = build_class_table(labels, len(levels))
    indices = [find_label_indices(c, known) for c, known in zip(table.T, levels, strict=True)]
    return np.array(indices, int).reshape(len(levels), len(table)).T[rows]


def convert_to_records(values: ConditionValues, has_classes: bool) -> ConditionValues:
    """Return `values` as records. Without classes, plain values are one covariate."""
    if values.dtype.names:
        return values
    if has_classes:
        return build_condition_records(values, np.empty((len(values), 0)))
    numbers = np.full((len(values), 1), np.nan)
    if values.dtype.kind in "fiu" or (values != ANY_CLASS).any():
        numbers[:, 0] = parse_numbers(values, "The covariate")
    return build_condition_records(None, numbers)


def compute_anonymous_bounds(covariate: Tensor) -> Tensor:
    """Return a lower and an upper bound (2,) of `covariate` (n,), which reveal no rare value."""
    ordered = covariate.nan_to_num().sort().values
    low = max(compute_lower_bound(ordered), 0.0 if ordered[0] >= 0 else -math.inf)
    return torch.tensor([low, -compute_lower_bound(-ordered.flip(0))], dtype=torch.float64)


def find_trainable_levels(
    values: Sequence[ConditionValues], column_count: int, stream: PairStream | None
) -> list[list[str]]:
    """Find the classes that have samples at both ends of every interval.

    Args:
        values: each snapshot's conditions. The first may be a control.
        column_count: the number of class columns.
        stream: if given, `values` are its first buffers. More are read while any class has been
            seen only once, since others are then likely to be missing.

    Returns:
        Each column's sorted classes.
    """
    if not column_count:
        return []
    labels = [split_condition_values(snapshot_values)[0] for snapshot_values in values]
    buffers = islice(stream.read_buffers(0, 0), MAX_SCANNED_BUFFERS) if stream else iter(())
    while np.unique(labels[-1], return_counts=True)[1].min() == 1 and (
        buffer := next(buffers, None)
    ):
        for index, more in (0, buffer.source_conditions), (-1, buffer.target_conditions):
            if more is not None:
                labels[index] = np.concatenate([labels[index], split_condition_values(more)[0]])
    trainable = labels[-1]
    for earlier in labels[:-1]:
        strata, target_strata, _ = assign_strata(earlier, trainable, column_count)
        trainable = trainable[np.isin(target_strata, strata)]
        if not len(trainable):
            raise InputError("The snapshots have no class in common. Check `condition`.")
    return find_levels([trainable], column_count)
