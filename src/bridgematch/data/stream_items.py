"""Convert the items of a torch data set into samples and conditions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridgematch.data.condition_arrays import (
    convert_to_array,
    join_covariates,
    read_covariate_array,
)
from bridgematch.data.condition_values import ConditionValues, join_class_columns
from bridgematch.errors import InputError

# A tensor for each side that a stream yields, followed by their conditions if they have any.
type Chunk = list[Any]


@dataclass(frozen=True)
class ItemFormat:
    """Where an item holds its samples and conditions.

    A mapping holds them under their names. A tuple holds its samples, then its classes, and then
    its covariates.

    Attributes:
        side_count: 1 if an item is a sample, and 2 if it is a pair.
        key: the entry that holds the sample, in a mapping.
        class_names: the entries that hold classes.
        covariate_names: the entries that hold covariates.
    """

    side_count: int = 1
    key: str | None = None
    class_names: Sequence[str] = ()
    covariate_names: Sequence[str] = ()

    def collate_items(self, items: Sequence[Any]) -> Chunk:
        """Return the chunk of a list of items."""
        chunk = concatenate_chunks([self._read_samples(item, 0) for item in items], torch.stack)
        if not (self.class_names or self.covariate_names):
            return chunk
        entries = zip(*map(self._read_condition_entries, items), strict=True)
        columns = [[convert_to_array(value) for value in column] for column in entries]
        return [*chunk, self._build_conditions(columns)]

    def convert_batch(self, collate: Callable[[Any], Any], items: Sequence[Any]) -> Chunk:
        """Return the chunk of the batch that a loader's own `collate` makes of `items`."""
        batch = collate(items)
        chunk, columns = self._read_samples(batch, 1), self._read_condition_entries(batch, 1)
        return [*chunk, self._build_conditions(columns)] if columns else chunk

    def find_conditions(self, item: Any, batch_ndim: int = 0) -> dict[str, Any]:
        """Return the classes and covariates that `item` has, by name."""
        names = [*self.class_names, *self.covariate_names]
        if isinstance(item, Mapping):
            return {name: item[name] for name in names if name in item}
        if not isinstance(item, tuple | list):
            return {}
        if self.side_count == 2 and len(item) == 2:  # Two zipped data sets: the target has them.
            return replace(self, side_count=1).find_conditions(item[1], batch_ndim)
        if self.side_count == 1 and _stack_scalars(item, batch_ndim) is not None:
            return {}
        entries = item[self.side_count :]
        if entries and isinstance(entries[0], Mapping):
            return self.find_conditions(entries[0])
        return dict(zip(names, entries, strict=False))

    def _read_condition_entries(self, item: Any, batch_ndim: int = 0) -> list[Any]:
        names = [*self.class_names, *self.covariate_names]
        entries = self.find_conditions(item, batch_ndim) if names else {}
        for name in names:
            if name not in entries:
                raise InputError(f"yields an item without the entry {name!r}: {item!r:.60}.")
        return [entries[name] for name in names]

    def _build_conditions(self, columns: Sequence[Any]) -> ConditionValues:
        class_count = len(self.class_names)
        classes = [convert_to_array(column) for column in columns[:class_count]]
        for name, values in zip(self.class_names, classes, strict=True):
            if values.ndim != 1:
                raise InputError(
                    f"its entry {name!r} has shape {values.shape[1:]}, so it is not a class. "
                    f"Give covariates={name!r} instead of condition={name!r}."
                )
        covariates: list[Any] = [
            read_covariate_array(column, f"its entry {name!r}")
            for name, column in zip(self.covariate_names, columns[class_count:], strict=True)
        ]
        return join_covariates(join_class_columns(classes) if classes else None, covariates)

    def _read_samples(self, item: Any, batch_ndim: int) -> Chunk:
        if self.side_count == 1:
            return [self._read_sample(item, batch_ndim)]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError("must yield pairs (x_0, x_1), or come with a target.")
        return [self._read_sample(item[0], batch_ndim), self._read_sample(item[1], batch_ndim)]

    def _read_sample(self, item: Any, batch_ndim: int) -> Tensor:
        """A sequence of scalars is one vector. Any other sequence starts with its sample."""
        if isinstance(item, Tensor):
            return item
        head = item[0] if isinstance(item, tuple | list) and item else None
        if isinstance(head, Tensor | np.ndarray) or (head is not None and isinstance(item, tuple)):
            vector = _stack_scalars(item, batch_ndim)
            return self._read_sample(head, batch_ndim) if vector is None else vector
        if isinstance(item, Mapping):
            if self.key not in item:
                raise InputError(f"yields mappings. Choose a `key` from {list(item)}.")
            return self._read_sample(item[self.key], batch_ndim)
        try:
            return torch.from_numpy(np.array(item))
        except (TypeError, ValueError) as error:
            raise InputError(f"must yield tensors or arrays, not {item!r:.60}.") from error


def concatenate_chunks(chunks: Sequence[Chunk], join: Callable[[Any], Tensor] = torch.cat) -> Chunk:
    """Join `chunks` along the sample axis. `join` is applied to their tensors."""
    try:
        return [
            join(parts).detach() if isinstance(parts[0], Tensor) else np.concatenate(parts)
            for parts in zip(*chunks, strict=True)
        ]
    except (RuntimeError, TypeError) as error:
        raise InputError(f"its samples must have one shape ({error}).") from error


def select_from_chunk(chunk: Chunk, indices: Tensor | slice) -> Chunk:
    """Return the samples of `chunk` at `indices`."""
    array_indices = indices.numpy() if isinstance(indices, Tensor) else indices
    return [x[indices if isinstance(x, Tensor) else array_indices] for x in chunk]


def _stack_scalars(item: Sequence[Any], batch_ndim: int) -> Tensor | None:
    """Return the vector of an item's scalars, or None if its first entry is the whole sample."""

    def is_scalar(value: Any) -> bool:
        is_numeric = isinstance(value, int | float | np.number | np.ndarray | Tensor)
        return is_numeric and np.ndim(value) == batch_ndim

    scalars = [
        value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        for value in takewhile(is_scalar, item)
    ]
    is_float = [value.is_floating_point() for value in scalars]
    if len(scalars) < 2 or is_float == [True, False]:  # The latter is a value and its class index.
        return None
    if len(set(is_float)) > 1:
        raise InputError(
            f"yields items such as {item!r:.60}, whose integers could be coordinates or labels. "
            "Yield each sample as one tensor or array, optionally in a tuple (sample, label)."
        )
    return torch.stack(scalars, -1)
