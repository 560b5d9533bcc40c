"""A split trains on every class and heavy sample, and validation tables keep their weights."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import bridgematch as bm
from bridgematch.data.snapshot_loading import ColumnSelection, build_marginals
from bridgematch.data.snapshots import Snapshot
from bridgematch.data.splits import split_snapshot, split_validation

X = np.random.default_rng(0).normal(size=(600, 2))
TABLE = pd.DataFrame(X, columns=["u", "v"]).assign(w=X[:, 0] > 0, g=0.5)


@pytest.fixture
def weighted_marginals():
    selection = ColumnSelection(weights="w", growth="g")
    return build_marginals([("source", TABLE), ("target", TABLE)], (0, 1), selection)


def test_split_partitions_the_samples():
    train, test = split_snapshot(Snapshot(torch.arange(100.0)[:, None]), 0.2, seed=0)
    assert (len(test), train.retained_fraction) == (20, 0.8)
    assert torch.cat([train.x, test.x]).flatten().sort().values.tolist() == list(range(100))


def test_heavy_sample_is_never_held_out():
    weight = torch.ones(20).index_fill(0, torch.tensor(7), 19)
    snapshot = Snapshot(torch.arange(20.0)[:, None], weight=weight)
    assert all(7 in split_snapshot(snapshot, 0.3, seed)[0].x for seed in range(20))


def test_every_class_is_trained_on():
    labels = np.array(["common"] * 20 + list("abcdefghijklmnopqrst"))
    train, _ = split_snapshot(Snapshot(torch.zeros(40, 1), labels), 0.3, seed=0)
    assert set(train.condition) == set(labels)


def test_validation_tables_keep_their_weights_and_growth(weighted_marginals):
    _, validation = split_validation(weighted_marginals, (TABLE[:50], TABLE[:70]), seed=0)
    source, target = validation.snapshots
    assert target.weight.tolist() == TABLE.w[:70].tolist()
    assert source.growth.tolist() == [0.5] * 50


def test_validation_table_without_the_weight_column_is_rejected(weighted_marginals):
    with pytest.raises(bm.InputError, match=r"validation.*'w'"):
        split_validation(weighted_marginals, (TABLE, TABLE.drop(columns="w")), seed=0)


@pytest.mark.parametrize("source_type", ["array", "data set", "labelled data set"])
def test_validation_stream_keeps_its_conditions(source_type):
    table = TABLE[["u", "v"]].assign(label=np.arange(600) % 2)
    samples = [("source", table), ("target", table)]
    marginals = build_marginals(samples, (0, 1), ColumnSelection(condition="label"))
    labels = torch.arange(40) % 2
    target = TensorDataset(labels[:, None].repeat(1, 2).float(), labels)
    sources = {
        "array": X[:40],
        "data set": TensorDataset(torch.tensor(X[:40])),
        "labelled data set": target,
    }
    _, validation = split_validation(marginals, (sources[source_type], target), seed=0)
    source_snapshot, target_snapshot = validation.snapshots
    np.testing.assert_array_equal(target_snapshot.condition.astype(float), target_snapshot.x[:, 0])
    is_missing = validation.find_missing_conditions(source_snapshot.condition)
    assert is_missing.mean() == (source_type != "labelled data set")
