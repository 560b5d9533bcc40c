"""Select the samples that a run's figures may show. Figures are shared along with the model."""

from dataclasses import replace

import torch

from bridgematch.data.snapshots import Snapshot
from bridgematch.data.splits import DataSplit


def select_figure_data(split: DataSplit, plot_training_data: bool) -> DataSplit | None:
    """Remove the training samples from the data to plot.

    Args:
        split: The run's training and held-out data.
        plot_training_data: Whether figures may show training samples.

    Returns:
        `split` itself if `plot_training_data`. Otherwise a split that has only held-out samples,
        or None if some marginal has none.
    """
    if plot_training_data:
        return split
    marginals = zip(split.train.snapshots, split.test.snapshots, strict=True)
    if not split.is_held_out or any(_has_same_samples(*pair) for pair in marginals):
        return None
    return replace(split, train=split.test, baselines=split.test.snapshots)


def _has_same_samples(train: Snapshot, test: Snapshot) -> bool:
    """Detect a marginal that was too small to split, so that both parts are permutations of it."""
    if len(train) != len(test) or not torch.equal(train.x.amax(0), test.x.amax(0)):
        return False
    return torch.equal(train.x.sort(0).values, test.x.sort(0).values)
