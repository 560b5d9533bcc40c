"""Convert samples to the container that a file format holds, and write them."""

from pathlib import Path

import numpy as np

from bridgematch.data.containers import TIME_KEY, Data, is_instance_of, set_sample_time
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError, require_extra
from bridgematch.io.tables.files import ARRAY_SUFFIXES, get_table_suffix, write_table


def write_samples(path: Path, data: Data, layout: Layout, time_column: str | None = None) -> None:
    """Write samples atomically. Array formats hold only the features; the others hold all columns.

    Args:
        path: The file, whose suffix selects the format.
        data: An array, a data frame or an AnnData.
        layout: Where the features are in `data`.
        time_column: The column that receives the time of a transported AnnData in a flat table.
    """
    suffix = get_table_suffix(path)
    if suffix in ARRAY_SUFFIXES:
        table = data if isinstance(data, np.ndarray) else layout.read_features(data).numpy()
    elif len(layout.shape) > 1:
        raise InputError(
            f"{path}: a table cannot hold samples of shape {layout.shape}. Use a .npy file."
        )
    elif suffix == ".h5ad":
        table = _convert_to_anndata(data, layout)
    else:
        table = _convert_to_dataframe(data, layout, time_column)
    write_table(path, table)


def _convert_to_dataframe(data: Data, layout: Layout, time_column: str | None = None) -> Data:
    """Return `data` as a data frame. An AnnData becomes its `obs`, followed by its features."""
    import pandas as pd

    if is_instance_of(data, "pandas.DataFrame"):
        return data
    if not is_instance_of(data, "anndata.AnnData"):
        return pd.DataFrame(data, columns=layout.columns)
    names = layout.feature_names or range(layout.shape[0])
    features = pd.DataFrame(layout.read_features(data).numpy(), data.obs_names, names)
    frame = pd.concat([data.obs, features], axis=1)
    if time_column and TIME_KEY in data.uns:
        set_sample_time(frame, time_column, data.uns[TIME_KEY])
    return frame


def _convert_to_anndata(data: Data, layout: Layout) -> Data:
    """Return `data` as an AnnData, with its features in `X` and its other columns in `obs`."""
    if is_instance_of(data, "anndata.AnnData"):
        return data
    frame = _convert_to_dataframe(data, layout)
    obs = frame.drop(columns=frame.columns[layout.find_feature_indices(frame)])
    obs = obs.set_axis([*map(str, obs)], axis=1).set_axis([*map(str, obs.index)])
    cells = require_extra("anndata", "tables").AnnData(layout.read_features(frame).numpy(), obs=obs)
    cells.var_names = list(layout.columns or cells.var_names)
    if layout.key not in (None, "X"):  # The model reads its features from there.
        (cells.layers if layout.columns else cells.obsm)[layout.key] = cells.X
    return cells
