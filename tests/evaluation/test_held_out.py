"""The held-out metrics that `train` and `evaluate` report."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import Affine, sample_gaussians
from lightning.pytorch import Callback

import bridgematch as bm
from bridgematch.data.snapshot_loading import ColumnSelection, build_marginals
from bridgematch.data.splits import split_marginals
from bridgematch.evaluation.metrics.likelihood import compute_bits_per_dim
from bridgematch.evaluation.metrics.nfe_curve import compute_nfe_curve
from bridgematch.evaluation.plots.nfe_curve import plot_nfe_curve

SOURCE, TARGET = sample_gaussians(1, 2, 4000, 2)


def split_samples(source, target):
    return split_marginals(
        build_marginals([("source", source), ("target", target)], [0, 1], ColumnSelection()), 0.5, 0
    )


@pytest.fixture(scope="module")
def flow():
    return bm.fit(SOURCE, TARGET, "icfm", network=Affine(), steps=300, check=False)


@pytest.mark.parametrize("estimator", ["exact", "hutchinson"])
def test_bits_per_dim_is_the_gaussian_entropy(flow, estimator):
    actual = compute_bits_per_dim(flow, split_samples(SOURCE, TARGET), 0, {"estimator": estimator})
    assert actual == pytest.approx(math.log2(2 * math.sqrt(2 * math.pi * math.e)), abs=0.04)


def test_bits_per_dim_needs_a_known_source_density(flow):
    with pytest.raises(bm.UnsupportedError, match="source's density"):
        compute_bits_per_dim(flow, split_samples(SOURCE + 1, TARGET), 0)


@pytest.fixture(scope="module")
def curve(flow):
    return compute_nfe_curve(
        flow, split_samples(SOURCE, TARGET), 0, [1, 3, 32], {"solver": "euler"}
    )


def test_nfe_curve_counts_the_network_evaluations(flow, curve):
    assert [point["nfe"] for point in curve] == [1, 3, 32]
    (point,) = compute_nfe_curve(flow, split_samples(SOURCE, TARGET), 0, [3], {"solver": "rk4"})
    assert point["nfe"] == 12


def test_nfe_curve_decreases_to_the_baseline(curve):
    first, second, last = (point["sliced_w2"] for point in curve)
    assert first == pytest.approx(2, abs=0.15)  # One Euler step maps every sample to the mean.
    assert first > second > last and last < 2 * curve[0]["sliced_w2_floor"]


def test_nfe_figure_shows_the_curve(curve):
    line = plot_nfe_curve(curve).axes[1].lines[0]
    np.testing.assert_allclose(line.get_xydata(), [(p["nfe"], p["sliced_w2"]) for p in curve])


def test_commands_report_the_quality_of_a_table_fit(cli):
    for name, seed in (("a", 0), ("b", 1)):
        z = np.random.default_rng(seed).normal(size=(2000, 2))
        table = pd.DataFrame(
            {"mass": np.exp(z[:, 0] + seed), "visits": (4 + z.sum(1)).clip(0) // 1}
        )
        table.to_csv(f"{name}.csv", index=False)
    output = cli("train", "data=files", "data.source=a.csv", "data.target=b.csv", "output=run").out
    assert "classifier's AUC" in output and Path("run/columns.png").exists()
    cli("evaluate", "model=run", "output=metrics.json", "figure=columns.png")
    metrics = json.loads(Path("metrics.json").read_text())
    assert metrics["auc"] < metrics["auc_floor"] + 0.12 and metrics["worst_column"] in table
    assert metrics["kept"] > 0.8 and metrics["novelty"] > 0.5 and Path("columns.png").exists()
    cli("transport", "model=run", "input=a.csv", "output=mean.csv", "mean=true")
    assert (pd.read_csv("mean.csv").visits % 1).any()  # A mean of counts is not rounded.


def test_validation_transports_each_sample_under_its_condition():
    labels = np.arange(2000) % 2
    target = SOURCE[:2000] + 8 * labels[:, None]
    settings = {"steps": 100, "width": 16, "batch_size": 128, "paired": True, "label_dropout": 0.0}
    metrics = []

    class MetricRecorder(Callback):
        def on_validation_end(self, trainer, module):
            metrics.append(float(trainer.callback_metrics["val/squared_error"]))

    settings |= {"validation": 0.1, "callbacks": MetricRecorder(), "condition": (labels, labels)}
    bm.fit(SOURCE[:2000], target, "icfm", trainer={"val_check_interval": 100}, **settings)
    assert metrics[-1] < 0.5  # Without the condition it is at least 16.
