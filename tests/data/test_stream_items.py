"""How a data set's items are split into samples and conditions."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import bridgematch as bm
from bridgematch.data.streams import DatasetStream


def read_first_buffer(data):
    return DatasetStream("data", data, 0).open(None)[1][0]


@pytest.mark.parametrize("number", [int, float, np.float32, np.int64, torch.tensor])
@pytest.mark.parametrize("collate", [None, lambda items: default_collate(items)])
def test_tuple_of_three_numbers_has_three_dimensions(number, collate):
    items = [tuple(map(number, (1, 2, 3)))] * 4
    rows = read_first_buffer(DataLoader(items, 2, collate_fn=collate) if collate else items)
    assert rows.tolist() == [[1, 2, 3]] * 4


def test_text_after_the_numbers_is_a_label():
    assert read_first_buffer([(1.0, 2.0, "cat")] * 2).tolist() == [[1, 2]] * 2


def test_tuple_of_floats_and_integers_is_rejected():
    with pytest.raises(bm.InputError, match=r"\(0.5, 1.5, 2\), whose integers could be"):
        read_first_buffer([(0.5, 1.5, 2)] * 4)


@pytest.mark.parametrize("wrap", [lambda data: data, partial(DataLoader, batch_size=2)])
@pytest.mark.parametrize(
    "item, sample",
    [
        ([1.0, 2.0], [1, 2]),
        ((1.0, 2.0), [1, 2]),
        ((0.5, 7), 0.5),
        (([1.0, 2.0], "cat"), [1, 2]),
        (({"x": np.array([1.0, 2.0])}, 7), [1, 2]),
    ],
)
def test_label_is_not_part_of_the_sample(item, sample, wrap):
    ((rows,),) = DatasetStream("data", wrap([item] * 4), 0, key="x").open(None)[1:]
    assert rows.tolist() == [sample] * 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: items,
        partial(DataLoader, batch_size=2),
        partial(DataLoader, batch_size=2, collate_fn=lambda items: default_collate(items)),
    ],
)
@pytest.mark.parametrize("as_mapping", [False, True])
def test_conditions_stay_with_their_samples(wrap, as_mapping):
    items = [
        (torch.full((2,), float(i)), f"class {i}", torch.full((1, 3, 3), -i)) for i in range(6)
    ]
    if as_mapping:
        items = [dict(zip(["x", "label", "mask"], item, strict=True)) for item in items]
    names = {"class_names": ["label"], "covariate_names": ["mask"]}
    x, conditions = DatasetStream("data", wrap(items), 0, key="x", **names).open(None)[1]
    indices = x[:, 0].long().tolist()
    assert conditions["label"].tolist() == [f"class {i}" for i in indices]
    assert conditions["covariates"].shape == (6, 1, 3, 3)
    assert (-conditions["covariates"][:, 0, 0, 0]).tolist() == indices


@pytest.mark.parametrize(
    "item, message",
    [
        ({"x": torch.ones(2)}, "without the entry 'label'"),
        ({"x": torch.ones(2), "label": torch.ones(3)}, "Give covariates='label'"),
    ],
)
def test_invalid_class_entry_is_rejected(item, message):
    with pytest.raises(bm.InputError, match=message):
        DatasetStream("data", [item] * 4, 0, key="x", class_names=["label"]).open(None)


@pytest.mark.parametrize("shapes", [[(9, 2), (9,)], [(9,), (9,), (9,)], [(9, 1, 2, 2)]])
def test_tensor_dataset_is_read_like_its_items(shapes):
    dataset = TensorDataset(*(torch.arange(float(np.prod(s))).view(s) + 1 for s in shapes))
    assert torch.equal(read_first_buffer(dataset), read_first_buffer(Subset(dataset, range(9))))
