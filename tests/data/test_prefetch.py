"""Stream buffers are read ahead for a GPU, without changing their values."""

import threading
from itertools import count, islice

import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from bridgematch.data import prefetch
from bridgematch.data.prefetch import load_buffers, prefetch_items
from bridgematch.data.streams import DatasetStream, PairStream

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
TIMEOUT = 60


class RandomDataset(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.randn(2)


@pytest.fixture
def transfers(monkeypatch):
    """Replace pinning and copies to CUDA, and record the threads and options that they use."""
    records, copy = {"threads": [], "non_blocking": []}, torch.Tensor.to

    def pin_memory(x, device):
        records["threads"].append(threading.current_thread())
        return x

    def copy_to_device(x, *arguments, **options):
        if arguments and arguments[0] is CUDA:
            records["non_blocking"].append(options["non_blocking"])
            return x
        return copy(x, *arguments, **options)

    monkeypatch.setattr(prefetch, "_pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", copy_to_device)
    return records


def read_targets(data, first, device):
    stream = PairStream([DatasetStream("data", data, seed=0, buffer_size=8)])
    return torch.stack([pairs.x_1 for pairs in islice(load_buffers(stream, first, 0, device), 3)])


def test_next_item_is_read_before_it_is_requested():
    events = [threading.Event() for _ in range(3)]
    items = prefetch_items(events[index].set() or index for index in count())
    assert next(items) == 0
    assert events[1].wait(TIMEOUT) and not events[2].is_set()


def test_read_error_is_raised_when_its_item_is_due():
    items = prefetch_items(1 / divisor for divisor in (2, 1, 0))
    assert [next(items), next(items)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize("first", [0, 2])
def test_prefetched_buffers_are_pinned_and_unchanged(transfers, first):
    data = torch.arange(200.0).view(100, 2)
    assert torch.equal(read_targets(data, first, CUDA), read_targets(data, first, CPU))
    assert transfers["threads"][-1] is not threading.main_thread()
    assert transfers["non_blocking"] == [True] * 6


def test_data_set_that_uses_global_generators_is_read_in_the_training_thread(transfers):
    data = RandomDataset()
    assert torch.equal(read_targets(data, 0, CUDA), read_targets(data, 0, CPU))
    assert set(transfers["threads"]) == {threading.main_thread()}


def test_workers_let_a_data_set_be_prefetched():
    stream = DatasetStream(
        "data", TensorDataset(torch.zeros(9, 2)), seed=0, workers=1, buffer_size=8
    )
    assert not prefetch.uses_global_generators(stream)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs CUDA.")
def test_buffers_are_copied_to_a_gpu():
    data = torch.arange(200.0).view(100, 2)
    buffers = read_targets(data, 0, CUDA)
    assert buffers.is_cuda and torch.equal(buffers.cpu(), read_targets(data, 0, CPU))
