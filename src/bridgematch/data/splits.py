"""Split marginals into training, validation and held-out samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridgematch.data.condition_values import (
    MAX_CLASSES,
    find_unique_labels,
    is_covariate,
    split_condition_values,
)
from bridgematch.data.evaluation_data import load_matching_marginals
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.streams import is_stream
from bridgematch.errors import InputError
from bridgematch.io.tables.options import ReadOptions
from bridgematch.runtime.randomness import create_generator, derive_seed, sample_balanced_indices

MIN_HELD_OUT_COUNT = 2
MAX_HELD_OUT_COUNT = 10_000
MAX_HELD_OUT_IMAGE_COUNT = 1000
MAX_EVALUATION_ELEMENT_COUNT = 2**26  # For the images that a metric holds in memory
MIN_EVALUATION_IMAGE_COUNT = 16


@dataclass(frozen=True)
class DataSplit:
    """The samples that a run trains on and is evaluated on.

    Attributes:
        train: The training samples.
        test: The samples that metrics compare the model's outputs with.
        baselines: For each time, other real samples. Their distance to `test` is the
            sampling-noise baseline, which a perfect model would reach.
        is_held_out: Whether `test` is disjoint from `train`.
        grid_extent: The half-width of the grid for the grid TV metric, if it applies.
        is_training_data: False if the model was fitted elsewhere, so `train` is only a baseline.
    """

    train: Marginals
    test: Marginals
    baselines: Sequence[Snapshot]
    is_held_out: bool = True
    grid_extent: float | None = None
    is_training_data: bool = True

    @property
    def target_baseline(self) -> Tensor:
        """The baseline samples of the last time, of shape (n, ...)."""
        return self.baselines[-1].x


def limit_image_count(count: int, marginals: Marginals) -> int:
    """Return `count`, or fewer if that many images of `marginals` are too large to evaluate."""
    max_count = MAX_EVALUATION_ELEMENT_COUNT // math.prod(marginals.layout.shape)
    return min(count, max(MIN_EVALUATION_IMAGE_COUNT, max_count))


def split_marginals(marginals: Marginals, fraction: float, seed: int) -> DataSplit:
    """Hold out a fraction of each snapshot.

    Args:
        marginals: All samples.
        fraction: The fraction to hold out, up to 10,000 samples or 1,000 images.
        seed: The seed of the split.

    Returns:
        The split.
    """
    is_image = marginals.layout.is_image
    max_count = MAX_HELD_OUT_IMAGE_COUNT if is_image else MAX_HELD_OUT_COUNT
    splits = (split_snapshot(s, fraction, seed, max_count) for s in marginals.snapshots)
    train, test = zip(*splits, strict=True)
    if is_image:
        test = tuple(
            snapshot.select_samples(torch.arange(limit_image_count(len(snapshot), marginals)))
            for snapshot in test
        )
    # A stream may yield its first samples again, so none of them is truly held out.
    is_held_out = len(train[-1]) < len(marginals.snapshots[-1]) and marginals.stream is None
    return build_data_split(
        replace(marginals, snapshots=train), replace(marginals, snapshots=test), seed, is_held_out
    )


def build_data_split(
    train: Marginals, test: Marginals, seed: int, is_held_out: bool = True
) -> DataSplit:
    """Combine training and test samples, and draw the baseline samples from the former.

    Args:
        train: The training samples.
        test: The test samples, at the same times.
        seed: The seed of the draw.
        is_held_out: Whether `test` is disjoint from `train`.

    Returns:
        The split.
    """
    baselines = [
        snapshot.draw_samples(min(len(snapshot), len(other)), create_generator(seed, "floor"))
        for snapshot, other in zip(train.snapshots, test.snapshots, strict=True)
    ]
    return DataSplit(train, test, baselines, is_held_out)


def split_snapshot(
    snapshot: Snapshot, fraction: float, seed: int, max_count: int = MAX_HELD_OUT_COUNT
) -> tuple[Snapshot, Snapshot]:
    """Hold out random samples, but no heavily weighted one and no class's last.

    Unweighted, unconditional snapshots of equal length hold out the same indices, so aligned
    samples stay aligned.

    Args:
        snapshot: All samples of one time.
        fraction: The fraction to hold out.
        seed: The seed of the split.
        max_count: The largest number to hold out.

    Returns:
        The training samples in their original order, and the held-out samples. If fewer than two
        would be held out, both are taken from the whole snapshot.
    """
    generator = create_generator(seed, "holdout", len(snapshot))
    order = sample_balanced_indices(snapshot, len(snapshot), generator)
    count = min(int(fraction * len(snapshot)), max_count)
    if count < MIN_HELD_OUT_COUNT:
        return snapshot, snapshot.select_samples(order[:max_count])
    if snapshot.weight is not None:
        # A sample that outweighs the whole held-out set would remove its mass from the fit.
        is_heavy = snapshot.weight[order] > fraction * snapshot.weight.sum()
        order = _move_to_end(order, is_heavy.nonzero()[:, 0])
    if snapshot.condition is not None:
        class_indices = find_unique_labels(split_condition_values(snapshot.condition)[0])[1]
        representatives = np.unique(class_indices[order], return_index=True)[1]
        if len(representatives) <= MAX_CLASSES or not is_covariate(snapshot.condition):
            order = _move_to_end(order, torch.from_numpy(representatives))
    train = snapshot.select_samples(order[count:].sort().values)
    retained_fraction = snapshot.retained_fraction * (1 - count / len(snapshot))
    return replace(train, retained_fraction=retained_fraction), snapshot.select_samples(
        order[:count]
    )


def split_validation(
    marginals: Marginals, validation: Any, seed: int, options: ReadOptions | None = None
) -> tuple[Marginals, Marginals | None]:
    """Resolve the `validation` setting.

    Args:
        marginals: The samples available for training.
        validation: None; a fraction to hold out; or a container, file or stream for each time.
        seed: The seed of the split.
        options: How to read files.

    Returns:
        The training samples, and the validation samples or None.
    """
    if validation is None:
        return marginals, None
    if marginals.paired and is_stream(validation):
        validation = validation, validation
    if isinstance(validation, tuple | list) and len(validation) == len(marginals.times):
        has_columns = marginals.condition_column or marginals.covariate_columns
        if marginals.snapshots[0].condition is not None and not has_columns:
            raise InputError("With conditions given as arrays, validation must be a fraction.")
        names = [f"validation at time {time:g}" for time in marginals.times]
        names = ["validation's source", "validation's target"] if len(names) == 2 else names
        samples = list(zip(names, validation, strict=True))
        return marginals, load_matching_marginals(marginals, samples, options)
    if not isinstance(validation, Real) or not 0 < float(validation) < 1:
        raise InputError(
            f"validation must be a fraction between 0 and 1, or {len(marginals.times)} samples, "
            f"not {validation!r:.60}."
        )
    if marginals.stream:
        raise InputError("No fraction of a stream can be held out. Give validation=(x_0, x_1).")
    split = split_marginals(marginals, float(validation), derive_seed(seed, "validation"))
    if not split.is_held_out:
        raise InputError(f"validation={validation} holds out too few rows. Give a larger fraction.")
    return split.train, split.test


def _move_to_end(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values` (n,) with those at `indices` last, where they are not held out."""
    is_unmoved = torch.ones_like(values, dtype=torch.bool).index_fill(0, indices, False)
    return torch.cat([values[is_unmoved], values[indices]])
