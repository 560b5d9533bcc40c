"""Write images, in a format that holds their type and bands."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from bridgematch.data.images.intensity import UINT8_RANGE, IntensityRange, Pixels
from bridgematch.errors import InputError, add_error_context
from bridgematch.io.atomic import replace_atomically
from bridgematch.io.images.files import SUFFIXES, list_suffixes, write_raster
from bridgematch.io.images.raster import ImageHeader, Raster


def create_preview(x: Tensor) -> Image.Image:
    """Return a preview of `(channels, height, width)` in [0, 1]: its first 3 bands, or 1."""
    pixels = _denormalise_pixels(x[:3], UINT8_RANGE)
    return Image.fromarray(pixels if len(x) >= 3 else pixels[..., 0])


def write_image(
    path: Path,
    x: Tensor,
    intensity_range: IntensityRange = UINT8_RANGE,
    input_header: ImageHeader | None = None,
    opacity: Tensor | None = None,
) -> None:
    """Write one output of a model.

    Args:
        path: Its suffix names the format.
        x: `(channels, height, width)`, with black at 0 and white at 1.
        intensity_range: The dtype and units to write.
        input_header: The input's header. The output gets the same bands.
        opacity: `(1, height, width)`, if the model saw the input composited over white. The output
            gets this alpha band, unless its format has none.
    """
    has_alpha = (
        input_header is not None and input_header.has_alpha and input_header.band_count == len(x)
    )
    if input_header and len(x) == 1 and input_header.band_count - input_header.has_alpha == 3:
        x = x.expand(3, -1, -1)
    alpha = []
    if opacity is not None and path.suffix.lower() in list_suffixes(
        intensity_range.dtype, len(x) + 1
    ):
        x, has_alpha = ((x.cpu() - 1) / opacity.where(opacity > 0, 1)).add_(1), True
        alpha = [
            _denormalise_pixels(opacity, IntensityRange.from_dtype(np.dtype(intensity_range.dtype)))
        ]
    pixels = _denormalise_pixels(x, intensity_range)
    with replace_atomically(path, flush_new_file=False) as temporary_path:
        write_raster(temporary_path, Raster(np.dstack([pixels, *alpha]), has_alpha))


def select_output_paths(
    output: Path, names: Sequence[str], intensity_range: IntensityRange, channels: int = 3
) -> list[Path]:
    """Choose a file for each output image, in a format that can hold its pixels.

    Args:
        output: A directory, or an image file if there is one image.
        names: The inputs' relative paths.
        intensity_range: The dtype and units of the outputs.
        channels: The outputs' band count.

    Returns:
        One path for each name. A suffix is replaced if its format cannot hold the pixels.
    """
    suffixes = list_suffixes(intensity_range.dtype, channels)
    with add_error_context(output):
        if output.suffix.lower() not in SUFFIXES:
            paths = [output / name for name in names]
            paths = [
                p if p.suffix.lower() in suffixes else p.with_suffix(suffixes[0]) for p in paths
            ]
            if duplicates := [path for path, count in Counter(paths).items() if count > 1]:
                raise InputError(f"two inputs would both become {duplicates[0].name}. Rename one.")
            return paths
        if len(names) > 1:
            raise InputError(f"there are {len(names)} images, so the output must be a directory.")
        if output.suffix.lower() not in suffixes:
            pixels = (
                intensity_range.dtype
                if channels in (1, 3)
                else f"{channels} bands of {intensity_range.dtype}"
            )
            raise InputError(f"this format cannot hold {pixels}. Use {' or '.join(suffixes)}.")
        return [output]


def _denormalise_pixels(x: Tensor, intensity_range: IntensityRange) -> Pixels:
    if intensity_range == UINT8_RANGE:  # In float32, which halves the memory for a photograph
        return x.clamp(0, 1).mul_(255).round_().byte().permute(1, 2, 0).cpu().numpy()
    return intensity_range.restore(x.permute(1, 2, 0).cpu().numpy())
