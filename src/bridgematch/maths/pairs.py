"""`Pairs`: the one record of source and target samples, for data sets and for batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils._pytree import register_pytree_node

from bridgematch.errors import InputError
from bridgematch.maths.weighted_sampling import sample_by_weight

_TENSOR_FIELDS = ("x_0", "x_1", "path", "labels", "condition", "weight_0", "weight_1", "t")


@dataclass(frozen=True)
class Pairs:
    """Source and target samples, with optional conditions and weights.

    It unpacks as `x_0, x_1 = pairs`. With `labels` or a `condition`, both sides have one length,
    and entry i describes both `x_0[i]` and `x_1[i]`.

    Attributes:
        x_0: source samples, (n, ...).
        x_1: target samples, (m, ...).
        paired: whether `x_0[i]` is coupled to `x_1[i]`. Otherwise a sampler chooses the coupling.
        path: simulated states between the two, (step_count + 1, n, ...), in time order.
        labels: integer groups, (n,). Samples are coupled only within a group.
        condition: the network's condition, (n, ...). A row of zeros means no condition.
        weight_0: sampling weights of `x_0`, (n,).
        weight_1: sampling weights of `x_1`, (m,).
        t: times, (n,), in a batch drawn from `path`. `x_0` and `x_1` then both hold the states.
    """

    x_0: Tensor
    x_1: Tensor
    paired: bool = True
    path: Tensor | None = None
    labels: Tensor | None = None
    condition: Tensor | None = None
    weight_0: Tensor | None = None
    weight_1: Tensor | None = None
    t: Tensor | None = None

    def __post_init__(self) -> None:
        if self.paired:
            require_equal_lengths(len(self.x_0), len(self.x_1))
        if self.condition is not None and not len(self.x_0) == len(self.x_1) == len(self.condition):
            raise InputError(
                f"x_0, x_1 and condition have {len(self.x_0):,}, {len(self.x_1):,} and "
                f"{len(self.condition):,} samples. Give one condition for each index of both sides."
            )

    def __getitem__(self, index: int) -> Tensor:
        return (self.x_0, self.x_1)[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.x_0, self.x_1))

    @property
    def is_aligned(self) -> bool:
        """Whether an index refers to one partner, label or condition on both sides."""
        return self.paired or self.labels is not None or self.condition is not None

    def origin(self, reverse: bool) -> Tensor:
        """Return the samples that a direction starts from: `x_1` if `reverse`, else `x_0`."""
        return self.x_1 if reverse else self.x_0

    def get_destination(self, reverse: bool) -> Tensor:
        """Return the samples that a direction ends at: `x_0` if `reverse`, else `x_1`."""
        return self.origin(not reverse)

    def get_condition(self, indices: Tensor) -> Tensor | None:
        """Return the conditions at `indices`, or None if the samples have none."""
        return _index(self.condition, indices)

    def get_weight(self, reverse: bool) -> Tensor | None:
        """Return the weights of `origin(reverse)`. Aligned sides share them, `weight_0` first."""
        if self.is_aligned:
            return self.weight_1 if self.weight_0 is None else self.weight_0
        return self.weight_1 if reverse else self.weight_0

    def sample_indices(self, reverse: bool, count: int, generator: Generator | None) -> Tensor:
        """Draw indices into `origin(reverse)`, in proportion to its weights.

        Args:
            reverse: whether to index `x_1` instead of `x_0`.
            count: the number of indices.
            generator: the source of randomness.

        Returns:
            Indices (count,) in random order, with as few repeats as the weights allow.
        """
        return sample_by_weight(self.origin(reverse), self.get_weight(reverse), count, generator)

    def with_samples(self, x_0: Tensor, x_1: Tensor) -> "Pairs":
        """Return a record with transformed samples, and the same labels, conditions and weights."""
        return replace(self, x_0=x_0, x_1=x_1)

    def with_destination(self, reverse: bool, x: Tensor) -> "Pairs":
        """Return a record in which `x` replaces `get_destination(reverse)`."""
        return replace(self, x_0=x) if reverse else replace(self, x_1=x)

    def labelling(self, rows: "Pairs") -> "Pairs":
        """Copy this record's labels, conditions and weights to `rows`.

        Args:
            rows: the same samples in the same order, after a transformation.

        Returns:
            `rows` with those fields, on the device of its samples.
        """
        names = "labels", "condition", "weight_0", "weight_1"
        tensors = self._get_tensors().items()
        copied: dict[str, Any] = {k: x.to(rows.x_0.device) for k, x in tensors if k in names}
        return replace(rows, **copied)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        """Return a record with `function` applied to `x_0`, `x_1` and `path`."""
        path = None if self.path is None else function(self.path)
        x_0, x_1 = function(self.x_0), function(self.x_1)
        return replace(self, x_0=x_0, x_1=x_1, path=path).to(x_0.device)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        """Return a record with `function` applied to every tensor, including the conditions."""
        tensors: dict[str, Any] = {name: function(x) for name, x in self._get_tensors().items()}
        return replace(self, **tensors)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Pairs":
        """Return a record with every tensor on `device`."""
        return self.map_tensors(lambda x: x.to(device, non_blocking=non_blocking))

    def select(self, source_indices: Tensor, target_indices: Tensor | None = None) -> "Pairs":
        """Select samples, with their labels, conditions and weights.

        Args:
            source_indices: indices into `x_0`.
            target_indices: indices into `x_1`, which also select the labels and conditions. The
                default is `source_indices`.

        Returns:
            The selected samples.
        """
        i, j = source_indices, source_indices if target_indices is None else target_indices
        return Pairs(
            self.x_0[i],
            self.x_1[j],
            self.paired,
            None if self.path is None else self.path[:, i],
            _index(self.labels, j),
            _index(self.condition, j),
            _index(self.weight_0, i),
            _index(self.weight_1, j),
            _index(self.t, i),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Pairs"]) -> "Pairs":
        """Join records along the sample axis. All must have the optional fields of the first."""
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts], int(name == "path"))
            for name in parts[0]._get_tensors()
        }
        return cls(paired=parts[0].paired, **tensors)

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: x for name in _TENSOR_FIELDS if (x := getattr(self, name)) is not None}


def require_equal_lengths(*lengths: int) -> None:
    """Raise an `InputError` unless the sides of a paired data set have one length."""
    if len(set(lengths)) > 1:
        counts = " and ".join(f"{length:,}" for length in lengths)
        raise InputError(f"Paired samples need equal lengths, but these have {counts} rows.")


def _index(x: Tensor | None, indices: Tensor) -> Tensor | None:
    return None if x is None else x[indices]


def _flatten_pairs(pairs: Pairs) -> tuple[list[Tensor], tuple[tuple[str, ...], bool]]:
    tensors = pairs._get_tensors()
    return list(tensors.values()), (tuple(tensors), pairs.paired)


def _unflatten_pairs(leaves: Any, context: tuple[tuple[str, ...], bool]) -> Pairs:
    names, paired = context
    return Pairs(paired=paired, **dict(zip(names, leaves, strict=True)))


# A CUDA graph copies each batch into static buffers, leaf by leaf.
register_pytree_node(Pairs, _flatten_pairs, _unflatten_pairs)
