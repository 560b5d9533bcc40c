"""Build `Marginals` from the user's containers: one for each time, or one table that is split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bridgematch.data.condition_columns import get_column_names, read_conditions
from bridgematch.data.condition_values import (
    ColumnNames,
    ConditionValues,
    find_unique_labels,
    format_label,
    list_column_names,
    parse_numbers,
)
from bridgematch.data.containers import (
    Data,
    NamedData,
    get_column_values,
    has_column,
    is_instance_of,
)
from bridgematch.data.layout import Layout, read_named_features
from bridgematch.data.snapshots import Marginals, Snapshot, describe_times
from bridgematch.data.weights import (
    PerSampleValues,
    get_named_columns,
    split_by_snapshot,
    validate_weights,
)
from bridgematch.errors import InputError, add_error_context, lookup_option

MAX_TIME_COUNT = 100
ConditionSpec = str | Sequence[Any] | None  # Column names, or one array for each snapshot


@dataclass(frozen=True)
class ColumnSelection:
    """The role of each column. Except for `labels`, these are the keywords of `fit`.

    Attributes:
        features: The feature columns. By default, every numeric column without another role.
        key: The layer or `obsm` entry of an AnnData that holds the features.
        condition: The class columns, or an array of classes for each snapshot.
        weights: The column of sample weights, or a column or an array for each snapshot.
        growth: The known log-growth per unit time, in the same forms.
        covariates: The covariate columns, or an array of covariates for each snapshot.
        labels: The column that names the fates in plots.
    """

    features: Sequence[str] | None = None
    key: str | None = None
    condition: ConditionSpec = None
    weights: PerSampleValues = None
    growth: PerSampleValues = None
    covariates: ConditionSpec = None
    labels: str | None = None

    @property
    def condition_column(self) -> ColumnNames:
        """The name of the class column, a list of several, or None if arrays were given."""
        names = get_column_names(self.condition)
        return names[0] if names and len(names) == 1 else names

    @property
    def covariate_columns(self) -> list[str] | None:
        """The names of the covariate columns, or None if arrays were given."""
        return get_column_names(self.covariates)


def build_marginals(
    samples: NamedData, times: Sequence[float], selection: ColumnSelection
) -> Marginals:
    """Read one container for each time.

    Args:
        samples: The containers, each with its name.
        times: The time of each container, in any order.
        selection: The role of each column.

    Returns:
        The snapshots, sorted by time.
    """
    if len(samples) != len(times):
        raise InputError(f"There are {len(samples)} snapshots, but {len(times)} times.")
    if len(times) > MAX_TIME_COUNT:
        raise InputError(
            f"There are {len(times)} times; the limit is {MAX_TIME_COUNT}. Bin them first."
        )
    first_index = int(parse_numbers(np.asarray(times), "times").argmin()) if len(times) else 0
    marginals = _read_snapshots(samples, selection, None, first_index)
    return _sort_by_time(marginals, marginals.snapshots, times, None)


def split_table_by_time(
    name: str, data: Data, column: str, times: Sequence[float] | None, selection: ColumnSelection
) -> Marginals:
    """Split one table into snapshots by a numeric column of times.

    Args:
        name: The table's name in error messages.
        data: A data frame or an AnnData.
        column: The name of the time column.
        times: The times to use, or None for all that occur.
        selection: The role of the other columns.

    Returns:
        The snapshots, sorted by time.
    """
    marginals = _read_snapshots([(name, data)], selection, column)
    (table,), embedding_key = marginals.snapshots, None
    # Only one file's embedding is used: those of several files need not share their axes.
    if is_instance_of(data, "anndata.AnnData"):
        from bridgematch.io.anndata_matrices import get_plot_embeddings

        embedding_key, embedding = next(iter(get_plot_embeddings(data).items()), (None, None))
        table = replace(table, embedding=embedding)
    with add_error_context(name):
        sample_times = parse_numbers(get_column_values(data, column), f"column {column!r}")
        observed_times = sample_times.unique().tolist()
        if len(observed_times) > MAX_TIME_COUNT and times is None:
            raise InputError(
                f"column {column!r} has over {MAX_TIME_COUNT} distinct times. Bin them first."
            )
        options = {format_label(time): time for time in observed_times}
        times = [lookup_option("time", format_label(t), options) for t in times or observed_times]
    snapshots = [table.select_samples((sample_times == time).nonzero()[:, 0]) for time in times]
    return _sort_by_time(replace(marginals, embedding_key=embedding_key), snapshots, times, column)


def split_table_by_value(
    name: str, data: Data, column: str, values: Sequence[object], selection: ColumnSelection
) -> Marginals:
    """Split one table into a source and a target by the values of a column.

    Args:
        name: The table's name in error messages.
        data: A data frame or an AnnData.
        column: The name of the column to split by.
        values: Its value in the source rows, and in the target rows.
        selection: The role of the other columns.

    Returns:
        The two snapshots, at the times 0 and 1.
    """
    marginals = _read_snapshots([(name, data)], selection, column)
    with add_error_context(name):
        labels, label_indices = find_unique_labels(get_column_values(data, column))
        options = {label: index for index, label in enumerate(labels)}
        indices = [lookup_option(f"value of {column}", format_label(v), options) for v in values]
    snapshots = [
        marginals.snapshots[0].select_samples(torch.from_numpy(np.flatnonzero(label_indices == i)))
        for i in indices
    ]
    return replace(_sort_by_time(marginals, snapshots, (0.0, 1.0), None), times=(0.0, 1.0))


def _read_snapshots(
    samples: NamedData, selection: ColumnSelection, split_column: str | None, control_index: int = 0
) -> Marginals:
    """Return one snapshot for each container. The caller then assigns the times."""
    reserved_columns = [
        split_column,
        selection.labels,
        *list_column_names(selection.condition_column),
        *list_column_names(selection.covariate_columns),
        *get_named_columns(selection.weights),
        *get_named_columns(selection.growth),
    ]
    layout = Layout.infer(samples, selection.features, selection.key, reserved_columns)
    weights = split_by_snapshot("weights", selection.weights, len(samples))
    growth = split_by_snapshot("growth", selection.growth, len(samples))
    if len(samples) > 1 and isinstance(growth[-1], str):
        # No interval starts at the last snapshot, so it may lack the growth column.
        growth[-1] = growth[-1] if has_column(samples[-1][1], growth[-1]) else None
    features = read_named_features(layout, samples)
    conditions, covariate_dims = read_conditions(
        samples, [*map(len, features)], selection.condition, selection.covariates, control_index
    )
    snapshots = []
    for i, ((name, data), x) in enumerate(zip(samples, features, strict=True)):
        with add_error_context(name):
            snapshot = Snapshot(x.detach().cpu(), conditions[i])
            if selection.labels:
                snapshot = replace(snapshot, plot_label=_read_plot_labels(data, selection.labels))
            if is_instance_of(data, "pandas.DataFrame"):
                from bridgematch.data.categories import read_copied_categories

                used_names = [*filter(None, reserved_columns), *(layout.feature_names or ())]
                categories = read_copied_categories(data, used_names)
                snapshot = replace(snapshot, copied_categories=categories)
            snapshots.append(snapshot.attach_weights(data, weights[i], growth[i]))
    return Marginals(
        layout,
        snapshots,
        condition_column=selection.condition_column,
        covariate_columns=selection.covariate_columns,
        covariate_dims=covariate_dims,
    )


def _read_plot_labels(data: Data, column: str) -> NDArray[Any]:
    """Return `column` as strings (n,), with "unlabelled" for a missing value."""
    import pandas as pd

    values = get_column_values(data, column, allow_missing=True)
    labels, label_indices = find_unique_labels(values)
    return np.where(pd.isna(values), "unlabelled", np.array(labels)[label_indices])


def _sort_by_time(
    marginals: Marginals,
    snapshots: Sequence[Snapshot],
    times: Sequence[float],
    time_column: str | None,
) -> Marginals:
    """Validate `snapshots`, and return `marginals` with them in the order of their `times`."""
    sorted_tensor, order = parse_numbers(np.asarray(times), "times").sort()
    sorted_times, snapshots = sorted_tensor.tolist(), [snapshots[i] for i in order]
    if len(sorted_times) < 2 or any(a == b for a, b in pairwise(sorted_times)):
        raise InputError(f"A time course needs two or more distinct times, not {sorted_times}.")
    names = describe_times(sorted_times, is_pair=sorted_times == [0, 1] and time_column is None)
    for i, (name, snapshot) in enumerate(zip(names, snapshots, strict=True)):
        validate_weights(snapshot.weight, name)
        if snapshot.condition is not None:
            _validate_conditions(marginals, snapshot.condition, name, is_control=i == 0)
    return replace(marginals, snapshots=snapshots, times=sorted_times, time_column=time_column)


def _validate_conditions(
    marginals: Marginals, values: ConditionValues, snapshot_name: str, is_control: bool
) -> None:
    """Reject missing conditions, except for a column that a control lacks in every row."""
    is_missing = marginals.find_missing_conditions(values)
    names = [*list_column_names(marginals.condition_column)] or ["condition"]
    covariate_names = marginals.covariate_columns or ["covariates"]
    for name, dim in zip(covariate_names, marginals.covariate_dims, strict=False):
        names += [name] * dim
    is_invalid = is_missing.any(0) & ~(is_missing.all(0) & is_control)
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(
            f"In {snapshot_name}, {names[index]!r} is missing in {is_missing[:, index].sum():,} of "
            f"{len(is_missing):,} rows. Only a control at the first time may lack it, and then in "
            "every row."
        )
