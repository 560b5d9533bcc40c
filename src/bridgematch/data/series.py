"""Read time series from arrays and long tables, and return generated ones in the same form."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bridgematch.data.containers import (
    Data,
    convert_to_tensor,
    get_column_values,
    has_column,
    is_instance_of,
)
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError

PATH_INDEX_NAME, STEP_INDEX_NAME = "path", "step"  # the index of a generated data frame


@dataclass(frozen=True)
class SeriesFormat:
    """The caller's container for n series of d channels.

    Attributes:
        layout: The channels, as the features of one row.
        time_column: The column or index level that orders a table's rows, if there is one.
        path_column: The column or index level that identifies each row's series, if there is one.
        is_tensor: Whether the training data was a tensor.
    """

    layout: Layout
    time_column: str | None = None
    path_column: str | None = None
    is_tensor: bool = False

    @classmethod
    def infer(
        cls,
        data: Data,
        time_column: str | None = None,
        path_column: str | None = None,
        features: Sequence[str] | None = None,
    ) -> Self:
        """Infer the format of training data.

        Args:
            data: An array (n, length, d), an array (length, d) or (length,), or a data frame.
            time_column: The column of times. By default it is the first column of dates.
            path_column: The column that identifies each row's series.
            features: The names of the channels. By default, every numeric column is one.

        Returns:
            The format.
        """
        if (table := _convert_to_table(data)) is None:
            if time_column or path_column or features:
                raise InputError("is an array, so it has no columns for time, path or features.")
            shape = (_read_array(data).shape[2],)
            return cls(Layout(shape), is_tensor=isinstance(data, Tensor))
        if {PATH_INDEX_NAME, STEP_INDEX_NAME} <= set(table.columns):
            path_column, time_column = (
                path_column or PATH_INDEX_NAME,
                time_column or STEP_INDEX_NAME,
            )
        time_column = time_column or _find_date_column(table)
        for name in filter(None, [time_column, path_column]):
            get_column_values(table, name)  # It reports a missing column.
        layout = Layout.infer([("data", table)], features, excluded=[time_column, path_column])
        if layout.categories:
            name = next(iter(layout.categories))
            raise InputError(f"has the categorical feature {name!r}. Select numeric features only.")
        return cls(layout, time_column, path_column)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        """Invert `get_header`."""
        layout = Layout.from_header(header["layout"])
        return cls(layout, header["time_column"], header["path_column"], header["is_tensor"])

    def get_header(self) -> dict[str, Any]:
        """Return the format under its keys in a model file."""
        columns = {"time_column": self.time_column, "path_column": self.path_column}
        return columns | {"layout": self.layout.get_header(), "is_tensor": self.is_tensor}

    def read_series(self, data: Data) -> Tensor:
        """Return the series in `data` as float64 (n, length, d). A table is sorted by time."""
        if (table := _convert_to_table(data)) is None:
            series = _read_array(data)
            self.layout.read_features(series[0, :1])
            return series
        x = self.layout.read_features(table).double()
        if not len(x):
            raise InputError("is empty.")
        paths = _read_keys(table, [self.path_column, PATH_INDEX_NAME], is_time=False)
        times = _read_keys(table, [self.time_column, STEP_INDEX_NAME], is_time=True)
        paths = np.zeros(len(x), int) if paths is None else paths
        times = np.arange(len(x)) if times is None else times
        order, lengths = np.lexsort([times, paths]), np.bincount(paths)
        if (is_repeated := (np.diff(times[order]) == 0) & (np.diff(paths[order]) == 0)).any():
            first, second = order[is_repeated.argmax() :][:2] + 1
            raise InputError(
                f"has the same time in rows {first} and {second}. Remove one; or if the table "
                "holds several series, name the column that identifies them with `path`."
            )
        if lengths.min() != lengths.max():
            raise InputError(
                f"has series of {lengths.min():,} to {lengths.max():,} rows. Give each the same "
                "number of rows."
            )
        return x[order].unflatten(0, (len(lengths), -1))

    def write_series(self, values: Tensor, steps: Sequence[float], like: Data = None) -> Data:
        """Return series in the container of `like`, or else in that of the training data.

        Args:
            values: The series, (n, length, d).
            steps: The time of each of the `length` values.
            like: The caller's history, or None.

        Returns:
            A tensor or an array (n, length, d), or a data frame indexed by path and step.
        """
        is_table = self.layout.is_dataframe if like is None else _is_table(like)
        if isinstance(like, Tensor) or (like is None and self.is_tensor):
            return values.float() if like is None else values.to(like.device, _get_dtype(like))
        return self.build_table(values, steps) if is_table else values.numpy()

    def build_table(self, values: Tensor, steps: Sequence[float]) -> Data:
        """Return `values` (n, length, d) as a data frame that is indexed by path and by `steps`."""
        import pandas as pd

        names = [PATH_INDEX_NAME, STEP_INDEX_NAME]
        index = pd.MultiIndex.from_product([range(len(values)), steps], names=names)
        return pd.DataFrame(values.flatten(0, 1).cpu().numpy(), index, self.layout.columns)


def cut_windows(series: Tensor, length: int, stride: int) -> Tensor:
    """Return the windows (m, length, ...) of `series` (n, total, ...). The last ends at its end."""
    offset = (series.shape[1] - length) % stride
    return series[:, offset:].unfold(1, length, stride).movedim(-1, 2).flatten(0, 1)


def _get_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def _is_table(data: Data) -> bool:
    return is_instance_of(data, "pandas.DataFrame") or is_instance_of(data, "pandas.Series")


def _convert_to_table(data: Data) -> Data | None:
    """Return a data frame in which named or dated index levels are columns; None for an array."""
    if not _is_table(data):
        return None
    table = data.to_frame() if is_instance_of(data, "pandas.Series") else data
    if table.index.dtype.kind == "M" and table.index.name is None:
        table = table.rename_axis("date")
    names = [name for name in table.index.names if name is not None and name not in table.columns]
    if not names or table.columns.inferred_type == "integer":  # Unnamed columns must stay so.
        return table.sort_index(kind="stable") if names else table
    return table.reset_index(names)


def _read_array(data: Data) -> Tensor:
    x = convert_to_tensor(data).detach().cpu().double()
    if x.ndim > 3 or not len(x):
        raise InputError(
            f"has shape {tuple(x.shape)}. Give paths (n, length, channels), or one series "
            "(length, channels)."
        )
    return x if x.ndim == 3 else x[None]


def _find_date_column(table: Data) -> str | None:
    """Return the name of the first column that holds dates, as a date type or as text."""
    for name, column in table.items():
        if column.dtype.kind in "MO" and _parse_dates(column.iloc[:100].to_numpy()) is not None:
            return str(name)
    return None


def _parse_dates(values: Any) -> Any:
    """Return `values` as dates, or None if no single format matches them all."""
    import pandas as pd

    if hasattr(values[0], "to_timestamp"):
        return pd.PeriodIndex(values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parsing dates in")
        warnings.filterwarnings("error", "Could not infer format")
        for options in ({"format": "ISO8601"}, {}, {"dayfirst": True}):
            try:
                return pd.to_datetime(values, utc=True, **options)
            except (ValueError, TypeError, UserWarning):
                continue
    return None


def _read_keys(table: Data, names: Sequence[str | None], is_time: bool) -> Any:
    """Return integer codes (n,) for the first of `names` in `table`. Times keep their order."""
    import pandas as pd

    name = next((name for name in names if name and has_column(table, name)), None)
    if name is None:
        return None
    values = get_column_values(table, name)
    if is_time and values.dtype.kind not in "iufmM" and (values := _parse_dates(values)) is None:
        raise InputError(f"column {name!r} must hold numbers, or dates in one format.")
    return pd.factorize(values, sort=is_time)[0]
