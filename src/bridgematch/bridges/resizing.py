"""Applying a bridge to samples of another size: images, sequences and sets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.patch_map import PatchModel
from bridgematch.errors import BridgeError, InputError
from bridgematch.runtime.randomness import derive_seed
from bridgematch.transforms.tiling import apply_in_tiles, resize_images

MAX_TILE_SIZE = 384  # in pixels, for a network that takes any size

# Maps a bridge, images (n, ...) of its layout's shape and a seed to their states (T, n, ...).
type ImageSampler = Callable[[BridgeComponents, Tensor, int | None], Tensor]


def is_resizable_image_batch(bridge: BridgeComponents, batch_shape: Sequence[int]) -> bool:
    """Return whether `batch_shape` is images of another size, which `bridge` tiles or resizes."""
    shape, fitted_shape = tuple(batch_shape[1:]), bridge.layout.shape
    is_image = len(shape) == len(fitted_shape) == 3 and shape[0] == fitted_shape[0]
    is_supported = bridge.layout.framing != "centre" or _accepts_any_image_size(bridge)
    return is_image and shape != fitted_shape and is_supported


def sample_resized_images(
    bridge: BridgeComponents, x: Tensor, sample: ImageSampler, seed: int | None
) -> Tensor:
    """Sample paths from images of another size than the training size.

    Args:
        bridge: The bridge, whose layout's `framing` selects resizing or tiling.
        x: Images (n, c, h, w).
        sample: The sampler of fixed-size images. With tiling, it gets a multiple of n tiles.
        seed: The seed, or None for new noise.

    Returns:
        The states at the size of `x`, (T, n, c, h, w).
    """
    size = bridge.layout.shape[1:]
    if bridge.layout.framing == "whole":
        path = sample(bridge, resize_images(x, size), seed)
        return resize_images(path.flatten(0, 1), x.shape[2:]).unflatten(0, path.shape[:2])
    if _accepts_any_image_size(bridge):
        models = (segment.model for segment in bridge.piecewise_model.iterate_segments())
        needs_whole_image = any(
            isinstance(model, PatchModel) and model.has_zoom for model in models
        )
        size = tuple(n if needs_whole_image else min(n, MAX_TILE_SIZE) for n in x.shape[2:])
        bridge = _replace_shape(bridge, (x.shape[1], *size))

    def sample_tiles(tiles: Tensor, index: int) -> Tensor:
        return sample(bridge, tiles, None if seed is None else derive_seed(int(seed), index))

    return apply_in_tiles(sample_tiles, x, size)


def accepts_shape(bridge: BridgeComponents, shape: Sequence[int]) -> bool:
    """Return whether the network may be tried on samples of `shape`, such as longer sequences.

    Named columns, column types and codecs are tied to the training shape.
    """
    is_table = bridge.layout.columns or bridge.column_support or bridge.first_segment.quantiles
    is_tied = is_table or bridge.codecs or bridge.piecewise_model.has_effects
    has_same_axes = len(shape) == len(bridge.layout.shape) and all(shape)
    is_flexible = bridge.traits.has_custom_network or bridge.traits.is_convolutional
    return is_flexible and has_same_axes and not is_tied


@contextmanager
def adapt_to_shape[B: BridgeComponents](bridge: B, shape: Sequence[int]) -> Iterator[B]:
    """Adapt a bridge to samples of another shape, and explain a failure of its network on them.

    Args:
        bridge: The bridge.
        shape: The shape of one sample.

    Yields:
        The adapted bridge, or `bridge` itself if it needs no change or allows none.
    """
    shape, fitted_shape = tuple(shape), bridge.layout.shape
    if shape == fitted_shape or not accepts_shape(bridge, shape):
        yield bridge
        return
    try:
        yield _replace_shape(bridge, shape)
    except (BridgeError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(
            f"The bridge was fitted on samples of shape {fitted_shape}, and its network fails on "
            f"shape {shape}: {error}"
        ) from error


def _accepts_any_image_size(bridge: BridgeComponents) -> bool:
    return bridge.traits.is_convolutional and not bridge.codecs


def _replace_shape[B: BridgeComponents](bridge: B, shape: tuple[int, ...]) -> B:
    """Return `bridge` with its layout and every segment's means adapted to `shape`."""
    piecewise_model = bridge.piecewise_model.map_segments(
        lambda segment: replace(segment, scaling=segment.scaling.broadcast_to(shape))
    )
    layout = replace(bridge.layout, shape=shape)
    return replace(bridge, layout=layout, piecewise_model=piecewise_model, input_ranges=None)
