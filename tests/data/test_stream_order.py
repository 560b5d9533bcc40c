"""Every buffer of a stream represents all of it, even if its samples are grouped by class."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, TensorDataset

import bridgematch as bm
from bridgematch.data.streams import DatasetStream

NOISE = torch.randn(3000, 2, generator=torch.Generator().manual_seed(0))
GROUPED = NOISE + 10 * (torch.arange(3000) >= 1500)[:, None]


class IterableSamples(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(TensorDataset(GROUPED), 100),
        DataLoader(GROUPED, 100, collate_fn=torch.stack, drop_last=True),
        DataLoader(GROUPED, 100, sampler=range(3000)),
        DataLoader(GROUPED, 3000, sampler=range(3000)),
        DataLoader(IterableSamples(GROUPED), 100),
        IterableSamples(GROUPED),
    ],
)
def test_each_buffer_holds_both_classes(data):
    stream, first = DatasetStream("data", data, 0).open(500)
    for (samples,) in [first, *islice(stream.buffers(0, 0), 2)]:
        assert (samples[:, 0] > 5).float().mean() == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("data", [DataLoader(GROUPED, 100), IterableSamples(GROUPED)])
def test_buffers_repeat_when_resumed(data):
    stream = DatasetStream("data", data, 0).open(500)[0]
    first, second = islice(stream.buffers(0, 0), 2)
    assert torch.equal(next(stream.buffers(1, 0))[0], second[0])
    assert not torch.equal(first[0], second[0])


def test_users_loader_stays_sequential():
    DatasetStream("data", loader := DataLoader(GROUPED, 100), 0).open(500)
    assert isinstance(loader.batch_sampler.sampler, SequentialSampler)


def test_unordered_iterable_is_read_in_its_own_order():
    stream, (first,) = DatasetStream("data", IterableSamples(NOISE), 0).open(500)
    assert not stream.is_ordered and torch.equal(first, NOISE[:500])


def test_ordered_iterable_beyond_the_scan_warns():
    with pytest.warns(bm.FitWarning, match="Shuffle the stream"):
        DatasetStream("data", IterableSamples(GROUPED), 0).open(128)


def test_fit_gives_each_class_of_an_unshuffled_loader_its_mass():
    bridge = bm.fit(
        NOISE, DataLoader(GROUPED, 100), buffer=1000, steps=200, backward=False, check=False
    )
    fraction = (bridge.transport(NOISE, seed=0)[:, 0] > 5).float().mean()
    assert fraction == pytest.approx(0.5, abs=0.05)
