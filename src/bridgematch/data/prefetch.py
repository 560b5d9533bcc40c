"""Load a stream's buffers onto the training device, reading one ahead when that is a GPU."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bridgematch.data.streams import BufferedStream, DatasetStream, PairStream
from bridgematch.maths.pairs import Pairs


def load_buffers(
    stream: PairStream, first: int, rank: int, device: torch.device
) -> Iterator[Pairs]:
    """Iterate over a stream's buffers on a device. Prefetching changes none of their values.

    Args:
        stream: the stream of buffers.
        first: the index of the first buffer.
        rank: the process's rank, since each reads different samples.
        device: where the buffers are used.

    Returns:
        An endless iterator of buffers on `device`.
    """
    buffers = stream.buffers(first, rank)
    if device.type == "cuda":
        buffers = (pairs.map_tensors(partial(_pin_memory, device=device)) for pairs in buffers)
        if not any(map(uses_global_generators, stream.streams)):
            buffers = prefetch_items(buffers)
    return (pairs.map_tensors(lambda x: x.to(device, non_blocking=x.is_cpu)) for pairs in buffers)


def uses_global_generators(stream: BufferedStream) -> bool:
    """Return whether reading `stream` seeds this process's global random generators.

    All threads share those, so a background read would race with the training step and callbacks.
    """
    if not isinstance(stream, DatasetStream) or isinstance(stream.data, Tensor):
        return False
    return not stream.workers or isinstance(stream.data, IterableDataset | DataLoader)


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, none of which is None, while a background thread reads the next one.

    The first is read in the caller's thread, so that worker processes start from there. An
    exception is raised when its item is due.
    """
    with ThreadPoolExecutor(1, "bridgematch-prefetch") as reader:
        item = next(items, None)
        while item is not None:
            pending = reader.submit(next, items, None)
            yield item
            item = pending.result()


def _pin_memory(x: Tensor, device: torch.device) -> Tensor:
    if not x.is_cpu:
        return x
    # A new thread's current device is GPU 0, where pinning would create a context for every rank.
    with torch.cuda.device(device):
        return x.pin_memory()
