"""The data that a bridge is fitted to: samples of the marginal distributions at increasing times.

A source and a target are the special case of two snapshots, at the times 0 and 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Generator, Tensor

from bridgematch.data.condition_values import (
    ANY_CLASS,
    ColumnNames,
    ConditionValues,
    build_class_table,
    list_column_names,
    split_condition_values,
)
from bridgematch.data.containers import Data
from bridgematch.data.layout import Layout
from bridgematch.data.weights import read_per_sample_values
from bridgematch.errors import InputError
from bridgematch.maths.pairs import require_equal_lengths
from bridgematch.maths.weighted_sampling import sample_systematic
from bridgematch.runtime.randomness import sample_balanced_indices

if TYPE_CHECKING:
    from bridgematch.data.images.image_set import ImageSet
    from bridgematch.data.streams import PairStream


@dataclass(frozen=True)
class Snapshot:
    """The n samples observed at one time, and the optional values that belong to each.

    Attributes:
        samples: The features, of shape (n, ...), or images that are loaded on demand.
        condition: The classes and covariates, of shape (n,).
        weight: The sample weights, of shape (n,).
        growth: The known log-growth per unit time, of shape (n,).
        retained_fraction: The fraction of the original samples that remain after holding some out.
        plot_label: The labels that name the fates in plots, of shape (n,).
        embedding: The coordinates for plots, such as a UMAP, of shape (n, 2) or (n, 3).
        weight_columns: The names of the columns that `weight` and `growth` were read from.
        copied_categories: A record array (n,) of the categorical columns that are not features.
    """

    samples: "Tensor | ImageSet"
    condition: ConditionValues | None = None
    weight: Tensor | None = None
    growth: Tensor | None = None
    retained_fraction: float = 1.0
    plot_label: NDArray[Any] | None = None
    embedding: Tensor | None = None
    weight_columns: Sequence[str | None] = (None, None)
    copied_categories: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def x(self) -> Tensor:
        """All samples as one tensor of shape (n, ...). This loads images into memory."""
        return self.samples if isinstance(self.samples, Tensor) else self.samples.load()

    def select_samples(self, indices: Tensor) -> "Snapshot":
        """Return the snapshot of the samples at `indices` (m,), with their per-sample values."""

        def select_values(values: Any) -> Any:
            if values is None:
                return None
            return values[indices.numpy() if isinstance(values, np.ndarray) else indices]

        return replace(
            self,
            samples=select_values(self.samples),
            condition=select_values(self.condition),
            weight=select_values(self.weight),
            growth=select_values(self.growth),
            plot_label=select_values(self.plot_label),
            embedding=select_values(self.embedding),
            copied_categories=select_values(self.copied_categories),
        )

    def attach_weights(self, data: Data, weights: Any, growth: Any) -> "Snapshot":
        """Set the sample weights and the known growth, in a copy.

        Args:
            data: The container that the samples were read from.
            weights: None, an array of shape (n,), or the name of a column of `data`.
            growth: The log-growth per unit time, in the same forms.

        Returns:
            The new snapshot.
        """
        return replace(
            self,
            weight=read_per_sample_values("weights", weights, data, len(self)),
            growth=read_per_sample_values("growth", growth, data, len(self)),
            weight_columns=[name if isinstance(name, str) else None for name in (weights, growth)],
        )

    def draw_samples(
        self, count: int, generator: Generator, weight: Tensor | None = None
    ) -> "Snapshot":
        """Resample in proportion to the weights, with as few repeats as possible.

        Args:
            count: The number of samples to draw.
            generator: The source of randomness.
            weight: Weights of shape (n,) to use instead of the snapshot's own.

        Returns:
            A snapshot of equally weighted samples, in random order.
        """
        weight = self.weight if weight is None else weight
        if weight is None or not weight.any():
            return self.select_samples(sample_balanced_indices(self, count, generator))
        indices = sample_systematic(weight, count, generator)
        shuffled_indices = indices[sample_balanced_indices(indices, count, generator)]
        return replace(self.select_samples(shuffled_indices), weight=None)


@dataclass(frozen=True)
class Marginals:
    """A snapshot for each of two or more times.

    Attributes:
        layout: The shape of a sample, and where its features are in the user's containers.
        snapshots: The snapshots, in the order of `times`.
        times: The observed times, in increasing order.
        time_column: The column that the times were read from, if any.
        condition_column: The column or columns that the classes were read from, if any.
        noise_source: Whether the source is N(0, I). The first snapshot is then a placeholder.
        paired: Whether sample i is the same object in every snapshot.
        stream: The stream of training pairs, if any. The snapshots are then its first buffer.
        covariate_columns: The columns that the covariates were read from, if any.
        covariate_dims: The number of values in each covariate.
        embedding_key: The `obsm` key of the snapshots' `embedding`.
    """

    layout: Layout
    snapshots: Sequence[Snapshot]
    times: Sequence[float] = (0.0, 1.0)
    time_column: str | None = None
    condition_column: ColumnNames = None
    noise_source: bool = False
    paired: bool = False
    stream: "PairStream | None" = None
    covariate_columns: list[str] | None = None
    covariate_dims: Sequence[int] = ()
    embedding_key: str | None = None

    def __post_init__(self) -> None:
        if not (self.paired and self.snapshots):
            return
        require_equal_lengths(*map(len, self.snapshots))
        source, *others = self.snapshots
        if source.condition is None:
            return
        if self.find_missing_conditions(source.condition).any():
            # A control has no condition of its own, so it takes that of its paired sample.
            source = replace(source, condition=others[0].condition)
            object.__setattr__(self, "snapshots", [source, *others])
        conditions: list[Any] = [snapshot.condition for snapshot in self.snapshots]
        if not all(np.array_equal(conditions[0], condition) for condition in conditions[1:]):
            raise InputError(
                "With paired=True, each pair must have the same condition on both sides."
            )

    @property
    def first_observed_index(self) -> int:
        """The index of the first snapshot that holds data, and not a noise placeholder."""
        return 1 if self.noise_source else 0

    @property
    def x_0(self) -> Tensor:
        """The samples of the first time, of shape (n, ...)."""
        return self.snapshots[0].x

    @property
    def x_1(self) -> Tensor:
        """The samples of the last time, of shape (m, ...)."""
        return self.snapshots[-1].x

    def select_times(self, times: Sequence[float]) -> "Marginals":
        """Return a copy that has only the snapshots at `times`."""
        indices = [i for i, time in enumerate(self.times) if time in times]
        return replace(
            self,
            snapshots=[self.snapshots[i] for i in indices],
            times=[self.times[i] for i in indices],
        )

    def find_missing_conditions(self, values: ConditionValues) -> NDArray[np.bool_]:
        """Return a mask (n, c) over the class columns, then the covariates, of `values` (n,)."""
        labels, covariates = split_condition_values(values)
        labels = labels if labels.dtype.kind in "OU" else np.full(len(labels), "")
        column_count = len(list_column_names(self.condition_column)) or 1
        class_table, class_indices = build_class_table(labels, column_count)
        return np.concatenate([(class_table == ANY_CLASS)[class_indices], np.isnan(covariates)], 1)


def describe_times(times: Sequence[float], is_pair: bool) -> list[str]:
    """Return what messages call each snapshot: source and target if `is_pair`, else its time."""
    return ["the source", "the target"] if is_pair else [f"time {time:g}" for time in times]
