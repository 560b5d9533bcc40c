"""A stream of training images, decoded one buffer at a time with new random crops and flips."""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import cast

import numpy as np
import torch
from torch import Tensor

from bridgematch.data.condition_values import ConditionValues, build_control_values
from bridgematch.data.images.image_set import ImageSet
from bridgematch.data.images.pixels import crop_image
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.stream_items import Chunk
from bridgematch.data.streams import DEFAULT_BUFFER_SIZE, PairStream, StreamBuffer
from bridgematch.errors import InputError
from bridgematch.runtime.randomness import derive_seed

MAX_BUFFER_NUMEL, MIN_BUFFER_SIZE = 3 * 2**23, 64  # for each endpoint
MAX_IN_MEMORY_NUMEL = 2**27  # Larger image sets are streamed.
MAX_IN_MEMORY_CENTRE_NUMEL = 2**30  # Stored runs with framing="centre" resume with this limit.
MAX_DECODED_NUMEL, MIN_FILE_COUNT = 2**30, 16  # for one buffer
# Cropping discards most of a large file, so its buffer is reused to amortise the decoding.
MAX_DECODED_PER_USED = 16
MAX_READER_THREADS = 4


@dataclass(frozen=True)
class ImageStream:
    """Streams one image set, or two paired sets that get the same crops and flips."""

    image_sets: Sequence[ImageSet]
    seed: int
    conditions: ConditionValues | None = None  # of each file, if the images have classes

    @property
    def ends(self) -> int:
        """The number of endpoints that a buffer holds."""
        return len(self.image_sets)

    def buffers(self, first: int, rank: int) -> Iterator[Chunk]:
        """Yield one process's buffers without end, starting from a given buffer index."""
        decoded_per_used = self._file_count * self._crops_per_file / self._buffer_size
        reuse_count = math.ceil(decoded_per_used / MAX_DECODED_PER_USED)
        for index in count(first):
            if index == first or index % reuse_count == 0:
                buffer = self.read_buffer(rank, index // reuse_count)[0]
            yield buffer

    def read_buffer(self, *seed_keys: object) -> tuple[Chunk, bool]:
        """Decode a random selection of files.

        Args:
            seed_keys: Values that are combined with `seed` to determine the selection.

        Returns:
            A tensor `(buffer_size, *shape)` for each image set, followed by any conditions; and
            whether those hold every training sample, so that no further buffer is needed.
        """
        images, buffer_rng = self.image_sets[0], random.Random(derive_seed(self.seed, *seed_keys))
        file_indices = buffer_rng.sample(range(len(images)), self._file_count)
        buffers = [torch.empty(self._buffer_size, *images.shape) for _ in self.image_sets]

        def fill_from_file(position: int, seed: int) -> bool:
            """Write one file's crops into the buffers, and return whether it needed no crop."""
            file_rng, decoded = random.Random(seed), self._read_files(file_indices[position])
            for index in range(position, self._buffer_size, len(file_indices)):
                crop_position = file_rng.random(), file_rng.random()
                flip = images.flip and file_rng.random() < 0.5
                for buffer, x in zip(buffers, decoded, strict=True):
                    x = crop_image(x, images.shape[1:], crop_position)
                    buffer[index] = x.flip(-1) if flip else x
            return decoded[0].shape == images.shape

        seeds = [buffer_rng.getrandbits(56) for _ in file_indices]
        thread_count = min(torch.get_num_threads(), MAX_READER_THREADS)
        # The readers' `catch_warnings` blocks are not thread-safe, so restore the filters here.
        with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as readers:
            are_uncropped = list(readers.map(fill_from_file, count(), seeds))
        is_complete = all(are_uncropped) and len(file_indices) == len(images) and not images.flip
        if self.conditions is None:
            return buffers, is_complete
        return [*buffers, self.conditions[np.resize(file_indices, self._buffer_size)]], is_complete

    def _read_files(self, index: int) -> list[Tensor]:
        """Decode the image at `index` of each set."""
        if self.image_sets[0].framing != "crops":
            return [images[torch.tensor([index])].load()[0] for images in self.image_sets]
        decoded = [images.read(images.items[index]) for images in self.image_sets]
        require_equal_size(self.image_sets[0].names[index], decoded[0], decoded[-1])
        return decoded

    @cached_property
    def _crops_per_file(self) -> float:
        """The ratio of a file's area to a crop's, estimated from three files."""
        images = self.image_sets[0]
        indices = range(0, len(images), math.ceil(len(images) / 3))
        return max(1, *(self._read_files(i)[0].numel() / math.prod(images.shape) for i in indices))

    @cached_property
    def _buffer_size(self) -> int:
        images = self.image_sets[0]
        max_size = max(MIN_BUFFER_SIZE, MAX_BUFFER_NUMEL // math.prod(images.shape))
        repeat_count = 8 if self._crops_per_file > 1 or images.flip else 1
        sample_count = math.ceil(len(images) * self._crops_per_file) * repeat_count
        return min(DEFAULT_BUFFER_SIZE, max_size, sample_count)

    @cached_property
    def _file_count(self) -> int:
        """The number of files that are decoded for one buffer."""
        images = self.image_sets[0]
        max_count = int(MAX_DECODED_NUMEL / self._crops_per_file / math.prod(images.shape))
        return min(len(images), self._buffer_size, max(MIN_FILE_COUNT, max_count))


def require_equal_size(name: str, x: Tensor, paired_image: Tensor) -> None:
    """Raise `InputError` unless the image `x`, called `name`, has the size of `paired_image`."""
    if x.shape[-2:] != paired_image.shape[-2:]:
        size, other_size = (f"{image.shape[-1]} × {image.shape[-2]}" for image in (x, paired_image))
        raise InputError(
            f"{name} is {size}, but its paired image is {other_size}. Resize one of them, or "
            "scale all images with data.size."
        )


def attach_image_stream(marginals: Marginals, has_codec: bool, seed: int) -> Marginals:
    """Stream the training images if they are cropped, flipped, or too many to hold in memory.

    Args:
        marginals: The training data.
        has_codec: Whether the images will be encoded, so that only their latents are held.
        seed: The seed of the file order, the crops and the flips.

    Returns:
        `marginals` with the first buffers as its snapshots and a stream of further buffers; or
        `marginals` unchanged if it needs no stream.
    """
    endpoints = [
        snapshot.samples for snapshot in marginals.snapshots[marginals.first_observed_index :]
    ]
    if not isinstance(endpoints[0], ImageSet):
        return marginals
    framing, image_sets = marginals.layout.framing, cast(list[ImageSet], endpoints)
    max_numel = MAX_IN_MEMORY_CENTRE_NUMEL if framing == "centre" else MAX_IN_MEMORY_NUMEL
    numel = sum(map(len, image_sets)) * math.prod(marginals.layout.shape)
    if not ((numel > max_numel and not has_codec) or framing == "crops" or image_sets[0].flip):
        return marginals
    groups = [image_sets] if marginals.paired else [[images] for images in image_sets]
    conditions = [snapshot.condition for snapshot in marginals.snapshots[-len(groups) :]]
    streams = [
        ImageStream(group, derive_seed(seed, "images", i), conditions[i])
        for i, group in enumerate(groups)
    ]
    chunks, are_complete = zip(*(stream.read_buffer("first") for stream in streams), strict=True)
    buffer = StreamBuffer.from_chunks(chunks, streams[0].ends)
    source_conditions = buffer.source_conditions
    if marginals.noise_source and buffer.target_conditions is not None:
        source_conditions = build_control_values(buffer.target_conditions, len(buffer.x_0))
    snapshots = [
        Snapshot(buffer.x_0, source_conditions),
        Snapshot(buffer.x_1, buffer.target_conditions),
    ]
    stream = None if all(are_complete) else PairStream(streams)
    return replace(marginals, snapshots=snapshots, stream=stream)
