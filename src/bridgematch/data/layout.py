"""Convert between the user's containers and tensors of features.

The modules that need pandas are imported on use, so that a model of arrays loads without it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.data.containers import (
    Data,
    NamedData,
    convert_to_tensor,
    is_instance_of,
)
from bridgematch.data.images.intensity import IntensityRange, parse_intensity_ranges
from bridgematch.errors import InputError, add_error_context
from bridgematch.io.tables.column_names import find_column_indices, has_column_names, normalise_name

# How an image of another size is passed to a model. "centre" resizes it and crops its centre.
# "whole" resizes it, and resizes the output back. "crops" keeps its scale and processes tiles.
Framing = Literal["centre", "whole", "crops"]


@dataclass(frozen=True)
class Layout:
    """The shape of one sample, and where its features are in the user's containers.

    Attributes:
        shape: The shape of one sample's features.
        columns: The name of each feature of a table. A categorical column has one for each level.
        key: The layer or `obsm` entry that holds an AnnData's features.
        is_image: Whether samples are images of shape (channels, height, width), in [0, 1].
        depths: The intensity ranges of the source and target image files.
        framing: How an image of another size is passed to the model.
        converts_bands: Whether input images are converted to grey or RGB.
        categories: The levels of each categorical feature, which is one-hot encoded.
        is_dataframe: Whether the target was a data frame.
    """

    shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    key: str | None = None
    is_image: bool = False
    depths: tuple[IntensityRange, ...] = ()
    framing: Framing = "centre"
    converts_bands: bool = False
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    is_dataframe: bool = field(default=False, compare=False)

    @classmethod
    def infer(
        cls,
        samples: NamedData,
        features: Sequence[str] | None = None,
        key: str | None = None,
        excluded: Sequence[str | None] = (),
    ) -> "Layout":
        """Infer the layout that several containers share. `read_features` then enforces it.

        Args:
            samples: The containers, each with its name.
            features: The names of the feature columns. By default, every numeric column is one.
            key: The layer or `obsm` entry to use in an AnnData.
            excluded: The columns that have another role, such as the time.

        Returns:
            The layout.
        """
        has_anndata = any(is_instance_of(data, "anndata.AnnData") for _, data in samples)
        is_dataframe = [is_instance_of(data, "pandas.DataFrame") for _, data in samples]
        layout = cls((), key=key if has_anndata else None, is_dataframe=is_dataframe[-1])
        names = _select_feature_names(samples, features, layout.key, [*filter(None, excluded)])
        if names is None:
            with add_error_context(samples[0][0]):
                return replace(layout, shape=tuple(layout._read_tensor(samples[0][1]).shape[1:]))
        if features is not None and all(is_dataframe):
            from bridgematch.data.categories import find_categories

            layout = replace(layout, categories=find_categories(samples, names))
        columns = tuple(column for name in names for column in layout._expand_name(name))
        return replace(layout, shape=(len(columns),), columns=columns)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Layout":
        """Invert `get_header`. A key that an older model file lacks takes its default."""
        columns = header.get("columns")
        return cls(
            shape=tuple(header["shape"]),
            columns=None if columns is None else tuple(columns),
            key=header.get("key"),
            is_image=header.get("images", False),
            depths=parse_intensity_ranges(header.get("depths", ())),
            framing=header.get("framing", "centre"),
            converts_bands=header.get("converts_bands", False),
            categories=header.get("categories", {}),
            is_dataframe=header.get("is_frame", False),
        )

    def get_header(self) -> dict[str, Any]:
        """Return the layout under its keys in a model file."""
        return {
            "shape": self.shape,
            "columns": self.columns,
            "key": self.key,
            "images": self.is_image,
            "depths": self.depths,
            "framing": self.framing,
            "converts_bands": self.converts_bands,
            "categories": self.categories,
            "is_frame": self.is_dataframe,
        }

    @property
    def feature_names(self) -> Sequence[str] | None:
        """The features' column names in a table. Those of an embedding are `{key}_1`, and so on."""
        if self.columns is None and self.key and self.shape:
            return [f"{self.key}_{i + 1}" for i in range(self.shape[0])]
        if not (self.columns and self.categories):
            return self.columns
        names = {column: name for name in self.categories for column in self._expand_name(name)}
        return list(dict.fromkeys(names.get(column, column) for column in self.columns))

    @property
    def category_groups(self) -> list[list[int]]:
        """The indices of each categorical feature's one-hot columns."""
        columns = self.columns or ()
        return [[*map(columns.index, self._expand_name(name))] for name in self.categories]

    def read_features(self, data: Data) -> Tensor:
        """Extract and validate the features of a container.

        Args:
            data: A container of n samples.

        Returns:
            A finite tensor of shape (n, *shape), which shares memory with `data` where possible.
        """
        x = self._read_tensor(data)
        if x.shape[1:] != self.shape:
            advice = " Give a single point as one row." if x.shape == (self.shape[0], 1) else ""
            raise InputError(
                f"has {_describe_shape(x.shape[1:])}, but {_describe_shape(self.shape)} are "
                f"expected.{advice}"
            )
        return x

    def write_features(self, values: Tensor, like: Data) -> Data:
        """Replace the features of a container, in a copy.

        Args:
            values: The new features, of shape (n, *shape).
            like: A container of n samples, which is not modified.

        Returns:
            A container of the same type as `like`, with its other columns unchanged.
        """
        if is_instance_of(like, "anndata.AnnData"):
            from bridgematch.io.anndata_matrices import replace_columns, replace_matrix

            if (frame := _unwrap_obsm_dataframe(like, self.key)) is not like:
                return replace_matrix(like, self.key, self._write_dataframe(values, frame))
            return replace_columns(like, self.key, self.columns, values.numpy())
        if is_instance_of(like, "pandas.Series"):
            return self._write_dataframe(values, like.to_frame(0)).iloc[:, 0].rename(like.name)
        if is_instance_of(like, "pandas.DataFrame"):
            return self._write_dataframe(values, like)
        return self.convert_array(values, like).reshape(np.shape(like))

    def convert_array(self, values: Tensor, like: Data) -> Data:
        """Return `values`, of any shape, as a tensor if `like` is one, and else as an array."""
        return values if isinstance(like, Tensor) else values.numpy()

    def build_dataframe(self, values: Tensor, is_integer: Sequence[bool]) -> Data:
        """Build a data frame that holds only the features.

        Args:
            values: The features, of shape (n, d).
            is_integer: For each of the d columns, whether it should have the dtype int64.

        Returns:
            A data frame with a column for each of `feature_names`.
        """
        import pandas as pd

        names = self.feature_names or range(self.shape[0])
        is_integer_by_name = dict(zip(self.columns or names, is_integer, strict=True))
        columns = zip(names, self._decode_columns(values.detach().cpu()), strict=True)
        return pd.DataFrame(
            {name: _cast_to_int64(x) if is_integer_by_name.get(name) else x for name, x in columns}
        )

    def find_feature_indices(self, frame: Data) -> list[int]:
        """Return the indices of the features in a data frame, by name if both have names."""
        from bridgematch.io.tables.columns import find_candidate_features

        names, labels = self.feature_names, list(frame.columns)
        if names and (
            (self.columns and has_column_names(labels))
            or {*map(normalise_name, names)} <= {*map(normalise_name, labels)}
        ):
            return find_column_indices(labels, names)
        if self.shape == (len(labels),) and set(labels) == set(range(len(labels))):
            return [frame.columns.get_loc(label) for label in range(len(labels))]
        candidates = find_candidate_features(frame)
        if (len(candidates),) == self.shape:
            return list(candidates)
        indices = [index for index, ambiguity in candidates.items() if not ambiguity]
        return _require_numeric_columns(frame, indices)

    def _expand_name(self, name: str) -> list[str]:
        """Return the names of a categorical feature's one-hot columns, or else `[name]`."""
        return [f"{name}={level}" for level in self.categories.get(name, ())] or [name]

    def _read_tensor(self, data: Data) -> Tensor:
        """Return the features of `data`, without checking their shape."""
        data = _unwrap_obsm_dataframe(data, self.key)
        if is_instance_of(data, "pandas.Series"):
            data = data.to_frame(0)
        if is_instance_of(data, "pandas.DataFrame") and self.categories:
            from bridgematch.data.categories import encode_features

            levels = [self.categories.get(name) for name in self.feature_names or ()]
            data = encode_features(data, self.find_feature_indices(data), levels)
        elif is_instance_of(data, "pandas.DataFrame"):
            from bridgematch.io.tables.columns import read_numeric_columns

            data = read_numeric_columns(data, self.find_feature_indices(data))
        elif is_instance_of(data, "anndata.AnnData"):
            from bridgematch.io.anndata_matrices import read_matrix

            data = read_matrix(data, self.key, self.columns)
        return convert_to_tensor(data)

    def _write_dataframe(self, values: Tensor, like: Data) -> Data:
        """Return a copy of `like` with these features, in its dtypes where they fit."""
        from bridgematch.data.categories import cast_labels

        frame, dtypes = like.copy(deep=False), like.dtypes.to_numpy()
        indices = self.find_feature_indices(like)
        for index, column in zip(indices, self._decode_columns(values), strict=True):
            if column.dtype == object:
                column = cast_labels(column, like.iloc[:, index])
            elif dtypes[index].kind == "b" and np.isin(column, (0, 1)).all():
                column = column.astype(bool)
            elif dtypes[index].kind in "iu":
                column = _cast_to_int64(column)
            frame.isetitem(index, column)
        return frame

    def _decode_columns(self, values: Tensor) -> list[NDArray[Any]]:
        """Return each feature's values (n,): numbers, or a categorical feature's argmax labels."""
        encoded_columns = iter(values.T.numpy())
        if not self.categories:
            return list(encoded_columns)
        columns = []
        for name in self.feature_names or ():
            if levels := self.categories.get(name):
                codes = np.argmax([next(encoded_columns) for _ in levels], 0)
                columns.append(np.array(levels, object)[codes])
            else:
                columns.append(next(encoded_columns))
        return columns


def read_named_features(layout: Layout, samples: NamedData) -> list[Tensor]:
    """Read the features of several containers, and name the container in any error.

    Args:
        layout: Their common layout.
        samples: The containers, each with its name. An empty one is an error.

    Returns:
        A tensor of shape (n_i, *layout.shape) for each container.
    """
    tensors = []
    for name, data in samples:
        with add_error_context(name):
            tensors.append(layout.read_features(data))
            if len(tensors[-1]) == 0:
                raise InputError("is empty.")
    return tensors


def _select_feature_names(
    samples: NamedData, features: Sequence[str] | None, key: str | None, excluded: list[str]
) -> list[str] | None:
    """Return `features`, or else the union of the numeric columns; None if no column is named."""
    names: list[str] = []
    has_names = False
    for sample_name, data in samples:
        with add_error_context(sample_name):
            candidates = _list_column_names(data, key, excluded, infer=features is None)
            if features is not None and candidates is None:
                raise InputError("has no column names for `features` to select.")
        has_names |= bool(candidates)
        known_names = set(map(normalise_name, names + excluded))
        names += [name for name in candidates or () if normalise_name(name) not in known_names]
    if features is not None:
        names = [features] if isinstance(features, str) else list(map(str, features))
    elif not has_names:
        return None
    if not names:
        raise InputError("The features must be one or more distinct columns, not [].")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            "The features must be distinct columns, but more than one is named "
            f"{', '.join(map(repr, duplicates[:5]))}. Make the names unique (in an AnnData, with "
            "var_names_make_unique()), or select others with `features`."
        )
    return names


def _list_column_names(
    data: Data, key: str | None, excluded: list[str], infer: bool
) -> list[str] | None:
    """Return the names of the numeric columns, or None for an unnamed container.

    Unless `infer` is true, a data frame's columns are not inspected, and the list is empty.
    """
    if is_instance_of(data := _unwrap_obsm_dataframe(data, key), "anndata.AnnData"):
        from bridgematch.io.anndata_matrices import get_variable_names

        return get_variable_names(data, key)
    if not is_instance_of(data, "pandas.DataFrame"):
        return None
    if not infer:
        return []
    from bridgematch.io.tables.columns import infer_feature_indices

    indices = infer_feature_indices(data, set(map(normalise_name, excluded)))
    _require_numeric_columns(data, indices)
    return [str(data.columns[i]) for i in indices] if has_column_names(data.columns) else None


def _require_numeric_columns(frame: Data, indices: list[int]) -> list[int]:
    """Return the `indices` of the numeric columns of `frame`, unless there are none."""
    if not indices:
        raise InputError("has no numeric column." if len(frame) else "is empty.")
    return indices


def _unwrap_obsm_dataframe(data: Data, key: str | None) -> Data:
    """Return `data.obsm[key]` if `data` is an AnnData and that is a data frame; else `data`."""
    if not is_instance_of(data, "anndata.AnnData"):
        return data
    from bridgematch.io.anndata_matrices import get_obsm_dataframe

    return data if (frame := get_obsm_dataframe(data, key)) is None else frame


def _cast_to_int64(column: NDArray[Any]) -> NDArray[Any]:
    """Return `column` as int64 if that changes no value, and otherwise as it is."""
    is_exact = (column == column.round()).all() and abs(column).max(initial=0) < 2**53
    return column.astype(np.int64) if is_exact else column


def _describe_shape(shape: Sequence[int]) -> str:
    """Return the phrase for a sample shape in an error message."""
    if len(shape) == 1:
        return f"{shape[0]} feature column(s)"
    return f"samples of shape {tuple(shape)}"
