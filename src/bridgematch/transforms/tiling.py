"""Applying a function of fixed-size images to images of another size, by tiling or resizing.

Tiles overlap. The outer margin of each tile is discarded, because it lacks context, and the next
margin is blended linearly with the neighbouring tile. Activation memory then depends on the tile
size and not on the image size.
"""

import math
from collections.abc import Callable, Sequence
from itertools import batched, product

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

MAX_MARGIN = 24  # in pixels
MAX_BATCH_ELEMENT_COUNT = 2**21
MIN_WEIGHT = 1e-8  # The border of the image lies in only one tile, so no weight may be 0.


def apply_in_tiles(
    function: Callable[[Tensor, int], Tensor], x: Tensor, tile_size: Sequence[int]
) -> Tensor:
    """Apply a function to overlapping tiles, and blend the results.

    Args:
        function: Maps tiles (k · n, c, *tile_size) and the index of the call to results
            (T, k · n, c, *tile_size). It gets one tile of all n images, then the next tile.
        x: Images (n, c, h, w). An image that is smaller than a tile is padded by replication.
        tile_size: The height and width of a tile.

    Returns:
        The blended results (T, n, c, h, w).
    """
    (height, width), (tile_height, tile_width) = x.shape[2:], tile_size
    if height < tile_height or width < tile_width:
        x = pad(x, (0, max(0, tile_width - width), 0, max(0, tile_height - height)), "replicate")
    tiles = product(_split_axis(x, 2, tile_height), _split_axis(x, 3, tile_width))
    tile_element_count = len(x) * x.shape[1] * tile_height * tile_width
    tiles_per_call = max(1, MAX_BATCH_ELEMENT_COUNT // max(1, tile_element_count))
    result = None
    for index, batch in enumerate(batched(tiles, tiles_per_call)):
        inputs = torch.cat([x[..., rows, columns] for (rows, _), (columns, _) in batch])
        outputs = function(inputs, index)
        result = x.new_zeros(len(outputs), *x.shape) if result is None else result
        for tile, output in zip(batch, outputs.tensor_split(len(batch), 1), strict=True):
            (rows, row_weights), (columns, column_weights) = tile
            result[..., rows, columns] += output * row_weights[:, None] * column_weights
    assert result is not None
    return result[..., :height, :width]


def resize_images(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize images bicubically, and clamp the overshoot to their original range.

    Args:
        x: Images (n, c, h, w).
        size: The new height and width.

    Returns:
        The resized images (n, c, *size).
    """
    resized: Tensor = interpolate(x, tuple(size), mode="bicubic", antialias=True)
    return resized.clamp_(*x.detach().aminmax()) if len(x) else resized


def _split_axis(x: Tensor, axis: int, tile_length: int) -> list[tuple[slice, Tensor]]:
    """Return each tile's slice of `axis` and its blending weights, which sum to 1 at each pixel."""
    length, margin = x.shape[axis], max(1, min(MAX_MARGIN, tile_length // 8))
    stride_count = math.ceil((length - tile_length) / max(1, tile_length - 3 * margin))
    starts = [i * (length - tile_length) // max(stride_count, 1) for i in range(stride_count + 1)]
    centres = torch.arange(tile_length, device=x.device) + 0.5
    weights = (centres.minimum(tile_length - centres) / margin - 1).clamp(MIN_WEIGHT, 1)
    slices = [slice(start, start + tile_length) for start in starts]
    total = weights.new_zeros(length)
    for pixels in slices:
        total[pixels] += weights
    return [(pixels, (weights / total[pixels]).to(x.dtype)) for pixels in slices]
