"""Read torch data sets one buffer at a time, so that memory does not depend on their length.

Each read seeds the global generators of torch, NumPy and Python, and then restores them. An
augmentation that draws from those differs at every read, and is the same when a run is repeated.
"""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, count, islice, zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Generator, Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    TensorDataset,
    default_collate,
)

from bridgematch.data.condition_values import ConditionValues
from bridgematch.data.stream_items import Chunk, ItemFormat, concatenate_chunks, select_from_chunk
from bridgematch.data.stream_order import (
    controls_own_order,
    differ_in_distribution,
    shuffle_sequential_loader,
)
from bridgematch.errors import FitWarning, InputError, add_error_context
from bridgematch.maths.pairs import Pairs, require_equal_lengths
from bridgematch.runtime.randomness import create_generator, derive_seed, fork_global_rng

DEFAULT_BUFFER_SIZE, DEFAULT_BUFFER_NUMEL = 2**14, 2**24  # per side; the smaller limit applies
CHUNK_SIZE = 64  # samples in one read by a worker
MAX_SCANNED_BUFFERS = 16  # read in advance, to test a stream's order or to find its classes
EXHAUSTED_MESSAGE = "has run out. Its __iter__ must start again each time."


def is_stream(data: object) -> bool:
    """Return whether `data` is a torch `Dataset` or `DataLoader`."""
    return isinstance(data, Dataset | DataLoader)


@dataclass(frozen=True)
class DatasetStream:
    """An endless sequence of buffers from one data set or loader.

    Attributes:
        name: what to call the data in an error message. It also keys the random draws.
        data: a `Dataset`, a `DataLoader` or a tensor of samples.
        seed: the seed of the order, and of any augmentation.
        workers: the number of worker processes.
        key: the entry that holds the sample, in items that are mappings.
        ends: 1 if an item is a sample, and 2 if it is a pair.
        class_names: the entries of an item that hold classes.
        covariate_names: the entries of an item that hold covariates.
        conditions: the conditions of a tensor of samples.
        buffer_size: the number of samples in a buffer. `open` sets it.
        is_ordered: whether each buffer must be sampled from a whole pass. `open` sets it.
    """

    name: str
    data: Any
    seed: int
    workers: int = 0
    key: str | None = None
    ends: int = 1
    class_names: Sequence[str] = ()
    covariate_names: Sequence[str] = ()
    conditions: ConditionValues | None = None
    buffer_size: int = 0
    is_ordered: bool = False

    def open(self, buffer_size: int | None) -> tuple["DatasetStream", Chunk]:
        """Read the first buffer, and test whether the stream's order is random.

        Args:
            buffer_size: the number of samples in a buffer, or None to choose it by their size.

        Returns:
            The stream to train on, and its first buffer. That buffer repeats no sample, so it is
            shorter if the data set is.
        """
        with add_error_context(self.name):
            pieces: list[Chunk] = []
            reader = replace(self, buffer_size=buffer_size or DEFAULT_BUFFER_SIZE)
            for chunk in (chunks := reader._read_pass("first")):
                pieces.append(chunk)
                affordable = DEFAULT_BUFFER_NUMEL // max(1, chunk[0][0].numel())
                buffer_size = buffer_size or min(DEFAULT_BUFFER_SIZE, max(CHUNK_SIZE, affordable))
                if sum(len(piece[0]) for piece in pieces) >= buffer_size:
                    break
            if not pieces:
                raise InputError("is empty.")
            joined = concatenate_chunks(pieces)
            first = select_from_chunk(joined, slice(buffer_size))
            stream = replace(self, buffer_size=len(first[0]))
            remainder = chain([select_from_chunk(joined, slice(buffer_size, None))], chunks)
            if controls_own_order(self.data) and stream._scan_order(first, remainder):
                stream = replace(stream, is_ordered=True)
                first = stream._sample_pass("first")
        return stream, first

    def buffers(self, first: int, rank: int) -> Iterator[Chunk]:
        """Iterate over the buffers, without end.

        Args:
            first: the index of the first buffer. An iterable data set is read up to it.
            rank: the process's rank, since each reads different samples.

        Returns:
            An iterator of chunks of at least `buffer_size` samples.
        """
        if self.is_ordered:
            return self._fill_buffers(self._sample_pass(rank, index) for index in count(first))
        if isinstance(self.data, IterableDataset | DataLoader):
            return islice(self._fill_buffers(self._read_passes(rank)), first, None)
        return self._fill_buffers(self._read_indexed(count(first), rank))

    def __getitem__(self, request: tuple[int, Sequence[int]]) -> Chunk:
        """Read one chunk. The request holds its seed, so any worker returns the same result."""
        seed, indices = request
        if isinstance(self.data, Tensor):
            tables = [self.data] if self.conditions is None else [self.data, self.conditions]
            return select_from_chunk(tables, torch.tensor(indices, device="cpu"))
        if _is_tensor_dataset(self.data):  # One indexing operation replaces one for each item.
            return self._item_format.convert_batch(self.data.__getitem__, list(indices))
        with _seed_global_generators(seed):
            return self._item_format.collate_items([self.data[index] for index in indices])

    def peek_conditions(self) -> dict[str, Any]:
        """Return the classes and covariates that the first item has, by name."""
        data: Any = self.data.dataset if isinstance(self.data, DataLoader) else self.data
        with add_error_context(self.name), _seed_global_generators(self.seed, self.name, "names"):
            is_iterable = isinstance(data, IterableDataset)
            item = next(iter(data), None) if is_iterable else data[0] if len(data) else None
            return self._item_format.find_conditions(item)

    @property
    def _item_format(self) -> ItemFormat:
        return ItemFormat(self.ends, self.key, self.class_names, self.covariate_names)

    def _scan_order(self, first: Chunk, remainder: Iterator[Chunk]) -> bool:
        """Return whether the stream is ordered and short enough to sample from whole passes.

        Warn if it is ordered and longer than that.
        """
        generator = create_generator(self.seed, self.name, "scan")
        blocks = _group_chunks(remainder, self.buffer_size)
        scanned = islice(blocks, MAX_SCANNED_BUFFERS - 1)
        later = _sample_reservoir(scanned, self.buffer_size, generator)
        if not later:
            return False
        # Joining no samples of each raises an error if their shapes differ.
        concatenate_chunks([select_from_chunk(chunk, slice(0)) for chunk in (first, later)])
        if not any(map(differ_in_distribution, first[: self.ends], later)):
            return False
        if next(blocks, None) is None:
            return True
        warnings.warn(
            f"{self.name}: the first {self.buffer_size:,} samples differ in distribution from "
            f"later ones, and the stream is longer than {MAX_SCANNED_BUFFERS} buffers, so the fit "
            "will be biased. Shuffle the stream, give a map-style Dataset, or raise `buffer`.",
            FitWarning,
            stacklevel=2,
        )
        return False

    def _sample_pass(self, *purpose: object) -> Chunk:
        blocks = _group_chunks(self._read_pass(*purpose), self.buffer_size)
        generator = create_generator(self.seed, self.name, "reservoir", *purpose)
        if not (buffer := _sample_reservoir(blocks, self.buffer_size, generator)):
            raise InputError(EXHAUSTED_MESSAGE)
        return buffer

    def _fill_buffers(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        with add_error_context(self.name):
            yield from _group_chunks(chunks, self.buffer_size)

    def _read_pass(self, *purpose: object) -> Iterator[Chunk]:
        if isinstance(self.data, IterableDataset | DataLoader):
            return self._read_loader(self._build_loader(*purpose), *purpose)
        return self._read_indexed([0], *purpose)

    def _read_passes(self, rank: int) -> Iterator[Chunk]:
        loader = self._build_loader(rank)
        for pass_index in count():
            chunks = self._read_loader(loader, rank, pass_index)
            if (chunk := next(chunks, None)) is None:
                raise InputError(EXHAUSTED_MESSAGE)
            yield chunk
            yield from chunks

    def _build_loader(self, *purpose: object) -> Iterable[Any]:
        items = self._item_format
        if not isinstance(self.data, DataLoader):
            options = self._get_loader_options(purpose)
            return DataLoader(self.data, CHUNK_SIZE, collate_fn=items.collate_items, **options)
        if self.data.batch_sampler is None:
            raise InputError("is a loader with no batch_size. Give it one, or give its data set.")
        loader, collate = shuffle_sequential_loader(self.data), self.data.collate_fn
        # default_collate would turn a sample that is a list into a list of its coordinates.
        is_default = collate is default_collate
        loader.collate_fn = (
            items.collate_items if is_default else partial(items.convert_batch, collate)
        )
        return loader

    def _read_loader(self, loader: Iterable[Any], *purpose: object) -> Iterator[Chunk]:
        with _seed_global_generators(self.seed, self.name, *purpose):
            chunks = iter(loader)
        for chunk_index in count():
            with _seed_global_generators(self.seed, self.name, *purpose, chunk_index):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def _read_indexed(self, buffer_indices: Iterable[int], *purpose: object) -> Iterator[Chunk]:
        """Each buffer has distinct samples, drawn without a permutation of the whole data set."""
        population = range(len(self.data))

        def generate_requests() -> Iterator[tuple[int, tuple[int, ...]]]:
            for buffer_index in buffer_indices:
                rng = random.Random(derive_seed(self.seed, self.name, *purpose, buffer_index))
                indices = rng.sample(population, min(self.buffer_size, len(population)))
                yield from ((rng.getrandbits(56), part) for part in batched(indices, CHUNK_SIZE))

        chunks: Any = self
        options = self._get_loader_options(purpose)
        yield from DataLoader(chunks, None, sampler=generate_requests(), collate_fn=list, **options)

    def _get_loader_options(self, purpose: object) -> dict[str, Any]:
        return {
            "num_workers": self.workers,
            "persistent_workers": self.workers > 0,
            "generator": create_generator(self.seed, self.name, purpose),
        }


def _is_tensor_dataset(data: Any) -> bool:
    """Return whether `data` consists of plain `TensorDataset`s, which accept a list of indices."""
    if type(data) is StackDataset and isinstance(data.datasets, tuple):
        return all(map(_is_tensor_dataset, data.datasets))
    return type(data) is TensorDataset


def _group_chunks(chunks: Iterable[Chunk], sample_count: int) -> Iterator[Chunk]:
    """Join chunks into blocks of at least `sample_count` samples. The last may be shorter."""
    pending, pending_count = [], 0
    for chunk in chunks:
        pending.append(chunk)
        if (pending_count := pending_count + len(chunk[0])) >= sample_count:
            block, pending, pending_count = concatenate_chunks(pending), [], 0
            yield block
    if pending_count:
        yield concatenate_chunks(pending)


def _sample_reservoir(blocks: Iterable[Chunk], sample_count: int, generator: Generator) -> Chunk:
    """Draw up to `sample_count` samples uniformly without replacement; [] if there are none."""
    reservoir: Chunk = []
    for block in blocks:
        keys = torch.rand(len(block[0]), generator=generator, dtype=torch.float64, device="cpu")
        candidates = [keys, *block]
        candidates = concatenate_chunks([reservoir, candidates]) if reservoir else candidates
        reservoir = select_from_chunk(candidates, candidates[0].argsort()[:sample_count])
    return reservoir[1:]


@contextmanager
def _seed_global_generators(*key: object) -> Iterator[None]:
    python_state, numpy_state, seed = random.getstate(), np.random.get_state(), derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with fork_global_rng(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass(frozen=True)
class _ZippedDataset(IterableDataset[Any]):
    source: Iterable[Any]
    target: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        sentinel = object()
        for pair in zip_longest(self.source, self.target, fillvalue=sentinel):
            if pair[0] is sentinel or pair[1] is sentinel:
                raise InputError("Paired samples need equal lengths, but one stream ended first.")
            yield pair


def zip_datasets(source: Any, target: Any) -> Dataset[Any]:
    """Return one data set whose items are pairs of the items of `source` and `target`."""
    if isinstance(source, DataLoader) or isinstance(target, DataLoader):
        raise InputError(
            "With paired=True, two loaders could shuffle differently. Give one loader of pairs, "
            "or their data sets."
        )
    if isinstance(source, Sized) and isinstance(target, Sized):
        require_equal_lengths(len(source), len(target))
    if isinstance(source, IterableDataset) or isinstance(target, IterableDataset):
        return _ZippedDataset(source, target)
    return StackDataset(source, target)


class BufferedStream(Protocol):
    """What a `PairStream` reads: see `DatasetStream`."""

    @property
    def ends(self) -> int: ...

    def buffers(self, first: int, rank: int) -> Iterator[Chunk]: ...


class StreamBuffer(NamedTuple):
    """One buffer of each side, with the conditions as the data holds them."""

    x_0: Tensor
    x_1: Tensor
    paired: bool
    source_conditions: ConditionValues | None = None
    target_conditions: ConditionValues | None = None

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk], side_count: int) -> "StreamBuffer":
        """Combine a chunk for each side, or one chunk that has `side_count` = 2 sides."""
        source, target = chunks[0], chunks[-1]
        conditions = [c[side_count] if len(c) > side_count else None for c in (source, target)]
        return cls(source[0], target[side_count - 1], side_count == 2, *conditions)


@dataclass(frozen=True)
class PairStream:
    """An endless sequence of `Pairs`.

    Attributes:
        streams: a stream for each side, or one stream of pairs.
        transforms: functions that are applied to each `Pairs`, in order.
        validate: checks or filters each buffer, as it was read.
        build_pairs: converts a buffer with conditions into `Pairs`. Its second argument is
            (rank, buffer index), which keys any random draws.
    """

    streams: Sequence[BufferedStream]
    transforms: Sequence[Callable[[Pairs], Pairs]] = ()
    validate: Callable[[StreamBuffer], StreamBuffer] | None = None
    build_pairs: Callable[[StreamBuffer, tuple[int, int]], Pairs] | None = None

    def map(self, transform: Callable[[Pairs], Pairs]) -> "PairStream":
        """Return a stream that also applies `transform` to each buffer."""
        return replace(self, transforms=(*self.transforms, transform))

    def read_buffers(self, first: int, rank: int) -> Iterator[StreamBuffer]:
        """Iterate over the validated buffers of one `rank`, from index `first` on."""
        for chunks in zip(*(stream.buffers(first, rank) for stream in self.streams), strict=True):
            buffer = StreamBuffer.from_chunks(chunks, self.streams[0].ends)
            yield self.validate(buffer) if self.validate else buffer

    def buffers(self, first: int, rank: int) -> Iterator[Pairs]:
        """Like `read_buffers`, converted to `Pairs` and transformed."""
        for index, buffer in enumerate(self.read_buffers(first, rank), first):
            if self.build_pairs:
                pairs = self.build_pairs(buffer, (rank, index))
            else:
                pairs = Pairs(buffer.x_0, buffer.x_1, buffer.paired)
            for transform in self.transforms:
                pairs = transform(pairs)
            yield pairs
