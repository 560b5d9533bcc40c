"""One image of a set, from a file or from an array, and how its bands map to a model's channels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bridgematch.data.images.intensity import IntensityRange, Pixels
from bridgematch.errors import InputError
from bridgematch.io.images import files as image_file
from bridgematch.io.images.raster import ImageHeader, Raster

Item = Path | Pixels
PREVIEW_SIZE = 128  # JPEGs are reduced to about this size to test whether they are grey.


def get_name(item: Item) -> str:
    """Return the item's name for error messages."""
    return str(item) if isinstance(item, Path) else "The array `images`"


def read_header(item: Item, assume_alpha: bool = False) -> ImageHeader:
    """Return the item's header. With `assume_alpha`, an array's last of 2 or 4 bands is alpha."""
    if isinstance(item, Path):
        return image_file.read_header(item)
    height, width, band_count = np.atleast_3d(item).shape
    has_alpha = assume_alpha and band_count in (2, 4)
    return ImageHeader(item.dtype.name, band_count, has_alpha, (height, width))


def read_raster(item: Item, assume_alpha: bool = False, min_size: int | None = None) -> Raster:
    """Return the item's finite pixels. See `read_header` and `image_file.read_raster`."""
    if isinstance(item, Path):
        raster = image_file.read_raster(item, min_size)
    else:
        raster = Raster(np.atleast_3d(item), read_header(item, assume_alpha).has_alpha)
    if raster.pixels.dtype.kind == "f" and not np.isfinite(raster.pixels).all():
        raise InputError(f"{get_name(item)}: has pixels that are NaN or infinite. Fill them first.")
    return raster


def split_alpha(raster: Raster, channels: int) -> tuple[Pixels, Pixels | None]:
    """Return the bands that a model of `channels` reads, and the alpha band if it is not one."""
    if raster.has_alpha and raster.pixels.shape[2] != channels:
        return raster.pixels[..., :-1], raster.pixels[..., -1:]
    return raster.pixels, None


def is_opaque(alpha: Pixels) -> bool:
    """Return whether an alpha band is at its maximum everywhere."""
    return bool((alpha == IntensityRange.from_dtype(alpha.dtype).white).all())


def is_grey(item: Item, header: ImageHeader) -> bool:
    """Return whether a grey or RGB item shows no colour."""
    if header.band_count - header.has_alpha == 1:
        return True
    pixels = read_raster(item, min_size=PREVIEW_SIZE).pixels
    is_neutral = (pixels[..., :3] == pixels[..., :1]).all(2)
    return bool((is_neutral | (pixels[..., -1] == 0) if header.has_alpha else is_neutral).all())


def select_channel_count(items: Sequence[Item], headers: Sequence[ImageHeader]) -> int:
    """Return the number of bands that carry information.

    An alpha band that is opaque in every item does not count. Colour bands count as one if they
    are equal in every item.
    """
    if len({header.band_count for header in headers}) == 1 and headers[0].band_count not in (1, 3):
        all_have_alpha = all(header.has_alpha for header in headers)
        if not (all_have_alpha and all(is_opaque(read_raster(i).pixels[..., -1]) for i in items)):
            return headers[0].band_count
    return select_colour_count(items, headers)


def select_colour_count(items: Sequence[Item], headers: Sequence[ImageHeader]) -> int:
    """Return 1 if every item is grey, and otherwise 3."""
    for item, header in zip(items, headers, strict=True):
        if header.band_count - header.has_alpha not in (1, 3):
            counts = {h.band_count: get_name(i) for i, h in zip(items, headers, strict=True)}
            band_counts = ", and ".join(f"{name} has {n} band(s)" for n, name in counts.items())
            raise InputError(
                f"{band_counts}. {get_name(item)} is neither grey nor RGB, so every image needs "
                f"its {header.band_count} bands, with data.keep_bands=true."
            )
    return 1 if all(map(is_grey, items, headers)) else 3


def require_channels(item: Item, header: ImageHeader, channels: int, converts_bands: bool) -> None:
    """Raise `InputError` if a model of `channels` cannot read the item without losing a band."""
    if header.band_count == channels:
        return
    if channels not in (1, 3) or header.band_count - header.has_alpha not in (1, 3):
        raise InputError(
            f"{get_name(item)}: has {header.band_count} band(s), but the model has {channels} "
            "channel(s). Convert it, or train on images like it, with data.channels=null."
        )
    if channels == 1 and not converts_bands and not is_grey(item, header):
        raise InputError(
            f"{get_name(item)}: is in colour, but the model was fitted on greyscale images. "
            "Convert it, or train with data.channels=3, or with data.channels=1 to discard colour."
        )
