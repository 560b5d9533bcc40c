"""Read and write one image file. tifffile and imagecodecs are imported only where needed."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

from bridgematch.errors import InputError, add_error_context
from bridgematch.io.images import pillow_images
from bridgematch.io.images.raster import MAX_PIXELS, ImageHeader, Raster

TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (".png", *TIFF_SUFFIXES, ".jpg", ".jpeg", ".webp", ".bmp", ".ppm", ".pgm")
FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (0,), 7: (0, 1), 8: (1,)}  # by EXIF orientation
DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, TypeError, LookupError, RuntimeError),
    *(ArithmeticError, struct.error),
)


def read_header(path: Path) -> ImageHeader:
    """Return the type, bands and size of an image file, without decoding it."""
    with _open_image(path) as image:
        if image is not None:
            return pillow_images.get_header(image)
        from bridgematch.io.images import tiff_images

        return tiff_images.read_header(path)


def read_raster(path: Path, min_size: int | None = None) -> Raster:
    """Decode an image file.

    Args:
        path: A file of one image. Its content decides its format, and its suffix does not.
        min_size: If given, a JPEG may be reduced while it is decoded, to sides of at least this.

    Returns:
        All of its bands, upright, and in sRGB if it has a colour profile.
    """
    with _open_image(path) as image:
        if image is not None:
            raster = pillow_images.decode_image(image, path, min_size)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        else:
            from bridgematch.io.images import tiff_images

            raster, orientation = tiff_images.read_raster(path)
    if orientation not in range(2, 9):
        return raster
    pixels = np.flip(raster.pixels, FLIPPED_AXES.get(orientation, ()))
    return raster._replace(pixels=pixels.swapaxes(0, 1) if orientation > 4 else pixels)


def write_raster(path: Path, raster: Raster) -> None:
    """Write an image. The suffix of `path` must be one of `list_suffixes` for it."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        from bridgematch.io.images import tiff_images

        tiff_images.write_raster(path, raster)
    else:
        pillow_images.write_raster(path, raster)


def list_suffixes(dtype: str, band_count: int) -> tuple[str, ...]:
    """Return the suffixes of the formats that hold such pixels. The first is lossless."""
    if dtype not in ("uint8", "uint16") or band_count > 4:
        return TIFF_SUFFIXES
    if dtype == "uint16" or band_count == 2:
        return ".png", *TIFF_SUFFIXES
    return (".png", *TIFF_SUFFIXES, ".webp") if band_count == 4 else SUFFIXES


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile | None]:
    """Yield Pillow's image, or None for a TIFF. Errors in the block name the file."""
    ignore_size = warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)
    with add_error_context(path), ignore_size:
        try:
            with path.open("rb") as file:
                is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
                yield None if is_tiff else Image.open(file)
        except InputError:
            raise
        except Image.DecompressionBombError as error:
            raise InputError(
                f"exceeds the limit of {MAX_PIXELS:,} pixels. Downscale it."
            ) from error
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"cannot be read: {error.strerror}.") from error
        except DECODING_ERRORS as error:
            raise InputError(f"is corrupt, or not a supported image ({error}).") from error
