"""A run's figures are drawn from held-out samples only."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bridgematch.data.snapshot_loading import ColumnSelection, build_marginals
from bridgematch.data.splits import split_marginals
from bridgematch.runs.figure_data import select_figure_data

X = np.random.default_rng(0).normal(size=(100, 2))


def split_samples(source_count, fraction):
    samples = [("source", X[:source_count]), ("target", X + 5)]
    return split_marginals(build_marginals(samples, (0.0, 1.0), ColumnSelection()), fraction, 0)


@pytest.mark.parametrize("fraction", [0.1, 0.5])
def test_figure_data_has_no_training_sample(fraction):
    split = split_samples(100, fraction)
    selected = select_figure_data(split, False)
    plotted = [*selected.train.snapshots, *selected.test.snapshots, *selected.baselines]
    training = torch.cat([snapshot.x for snapshot in split.train.snapshots])
    assert torch.cdist(torch.cat([snapshot.x for snapshot in plotted]), training).min() > 1e-3


@pytest.mark.parametrize("source_count, fraction", [(100, 0), (10, 0.1)])
def test_marginal_without_held_out_samples_gives_no_figure_data(source_count, fraction):
    split = split_samples(source_count, fraction)
    assert select_figure_data(split, False) is None
    assert select_figure_data(split, True) is split


def test_run_without_held_out_samples_names_the_setting(cli):
    np.save("x.npy", X)
    arguments = ["data=files", "data.source=x.npy", "data.target=x.npy", "data.holdout=0"]
    arguments += ["method=icfm", "method.steps=4", "check=false", "output=run"]
    assert "plot_training_data=true" in cli("train", *arguments).out
    assert not list(Path("run").rglob("*.png"))
