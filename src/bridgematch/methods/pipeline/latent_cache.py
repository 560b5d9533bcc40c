"""A disk cache of trained image codecs and encoded images, keyed by their content."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from torch import Tensor
from tqdm import tqdm

from bridgematch import __version__
from bridgematch.data.codecs.base import CustomCodec, StoredCodec
from bridgematch.data.codecs.registry import get_codec_state, restore_codec
from bridgematch.data.images.image_set import ImageSet
from bridgematch.errors import InputError
from bridgematch.io.model_file import compute_checksum, read_model, write_model

MAX_BATCH_NUMEL = 2**21  # of the images that are decoded at once


def get_default_cache_directory() -> Path:
    """Return the platform's cache directory for bridgematch."""
    return platformdirs.user_cache_path("bridgematch", appauthor=False)


@dataclass(frozen=True)
class LatentCache:
    """A missing or corrupt entry is recomputed.

    Attributes:
        directory: The cache's location. None disables the cache.
        progress: Whether encoding shows a progress bar.
    """

    directory: Path | None = None
    progress: bool = False

    def load_or_create_codec(self, key: object, create: Callable[[], StoredCodec]) -> StoredCodec:
        """Return the cached codec for `key`, or call `create` and cache its result.

        Args:
            key: Plain values that determine the codec: its settings, seed and training images.
            create: Trains the codec.
        """
        if self.directory is None:
            return create()
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        path = self.directory / f"codec-{digest}.safetensors"
        with suppress(InputError, OSError):
            return restore_codec(*read_model(path))
        codec = create()
        if not _write_entry(path, *get_codec_state(codec)):
            return codec
        # Reloading gives the memory format, and so the rounding, that a later cache hit has.
        return restore_codec(*read_model(path))

    def encode(self, codec: StoredCodec, images: ImageSet) -> Tensor:
        """Return the latents `(n, ...)` of `images`, encoding only those that are not cached."""
        # A custom codec's code may change without a change in its weights.
        if self.directory is None or isinstance(codec, CustomCodec):
            return self._encode_batches(codec, images)
        header, weights = get_codec_state(codec)
        key = json.dumps([__version__, header])  # Another release may decode a file differently.
        path = self.directory / f"latents-{compute_checksum(key, weights)[:24]}.safetensors"
        latents: dict[bytes, Tensor] = {}
        with suppress(InputError, OSError):
            entry = read_model(path)[1]
            latents = dict(zip(map(bytes, entry["digests"].numpy()), entry["latents"], strict=True))
        digests = images.compute_digests()
        if missing := {digest: i for i, digest in enumerate(digests) if digest not in latents}:
            encoded = self._encode_batches(codec, images[torch.tensor(list(missing.values()))])
            latents |= zip(missing, encoded, strict=True)
            keys = torch.tensor(np.frombuffer(b"".join(latents), np.uint8)).view(len(latents), -1)
            _write_entry(path, {}, {"digests": keys, "latents": torch.stack([*latents.values()])})
        return torch.stack([latents[digest] for digest in digests])

    def _encode_batches(self, codec: StoredCodec, images: ImageSet) -> Tensor:
        latents = []
        batch_size = max(1, MAX_BATCH_NUMEL // math.prod(images.shape))
        with tqdm(
            total=len(images), desc="encoding", unit="image", disable=not self.progress
        ) as progress_bar:
            for batch in images.iterate_subsets(batch_size):
                latents.append(codec.encode(batch.load()))
                progress_bar.update(len(batch))
        return torch.cat(latents)


def _write_entry(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Write a cache file and return True, or warn and return False."""
    try:
        write_model(path, header, tensors)
    except OSError as error:
        warnings.warn(f"Cannot write the cache {path.parent}: {error.strerror}.", stacklevel=1)
        return False
    return True
