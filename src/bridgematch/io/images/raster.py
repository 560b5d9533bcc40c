"""A decoded image and its header, whatever the file format."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from bridgematch.errors import InputError

MAX_PIXELS = 150_000_000  # in one file; a 108-megapixel photo fits
PIXEL_TYPES = (
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "float16",
    "float32",
    "float64",
)


class Raster(NamedTuple):
    """Pixels `(height, width, bands)` in their stored dtype and units."""

    pixels: NDArray[Any]
    has_alpha: bool = False  # whether the last of 2 or 4 bands is declared as straight alpha


class ImageHeader(NamedTuple):
    """The properties of a file's `Raster` that are known without decoding it."""

    dtype: str
    band_count: int  # including alpha
    has_alpha: bool
    size: tuple[int, int]  # height and width as stored, before any EXIF rotation


def require_single_image(image_count: int, pixel_count: int) -> None:
    """Raise `InputError` for a file of several images, or of more than `MAX_PIXELS`."""
    if image_count > 1:
        raise InputError(f"has {image_count} pages or frames. Save each as a separate file.")
    if pixel_count > MAX_PIXELS:
        raise InputError(f"exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it.")
