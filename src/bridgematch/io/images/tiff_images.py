"""TIFF, through tifffile. Pillow converts 8-bit palette, bilevel, CMYK and YCbCr pages."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from bridgematch.errors import InputError
from bridgematch.io.images import pillow_images
from bridgematch.io.images.colour_profiles import convert_to_srgb
from bridgematch.io.images.raster import PIXEL_TYPES, ImageHeader, Raster, require_single_image

BAND_AXES = "SC"  # samples of a pixel, and the channels of ImageJ and OME


def read_header(path: Path) -> ImageHeader:
    """Return the header of the file's one image."""
    with tifffile.TiffFile(path) as file:
        series = _select_series(file)
        if _stores_intensities(series.keyframe):
            return _get_header(series)
        with Image.open(path) as image:
            image.seek(series.keyframe.index)
            return pillow_images.get_header(image)


def read_raster(path: Path) -> tuple[Raster, int]:
    """Return the file's one image in sRGB, and the EXIF orientation that remains to be applied."""
    with tifffile.TiffFile(path) as file:
        series = _select_series(file)
        page = series.keyframe
        if not _stores_intensities(page):
            with Image.open(path) as image:
                image.seek(page.index)
                return pillow_images.decode_image(image, path), 1
        header = _get_header(series)
        pixels = np.moveaxis(series.asarray(), [series.axes.index(a) for a in "YX"], [0, 1])
        pixels = pixels.reshape(*header.size, header.band_count)
        if header.has_alpha and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA:
            pixels = _unpremultiply(pixels)
        raster = convert_to_srgb(Raster(pixels, header.has_alpha), page.iccprofile)
        return raster, int(page.tags.valueof("Orientation", 1))


def write_raster(path: Path, raster: Raster) -> None:
    """Write one page. The first three of its bands, if it has three, are marked as RGB."""
    band_count = raster.pixels.shape[2]
    colour_count = 3 if band_count >= 3 else 1
    extra = EXTRASAMPLE.UNASSALPHA if raster.has_alpha else EXTRASAMPLE.UNSPECIFIED
    tifffile.imwrite(
        path,
        raster.pixels[..., 0] if band_count == 1 else raster.pixels,
        photometric=PHOTOMETRIC.RGB if colour_count == 3 else PHOTOMETRIC.MINISBLACK,
        planarconfig="contig" if band_count > 1 else None,
        extrasamples=[extra] * (band_count - colour_count) or None,
    )


def _select_series(file: tifffile.TiffFile) -> Any:
    """Return the series of the one image that is neither a thumbnail nor a mask."""
    all_series: list[Any] = list(file.series)
    images = [
        s for s in all_series if not (s.keyframe.is_reduced or s.keyframe.is_mask)
    ] or all_series
    counts = (
        math.prod(
            n for axis, n in zip(s.axes, s.shape, strict=True) if axis not in "YX" + BAND_AXES
        )
        for s in images
    )
    page = images[0].keyframe
    require_single_image(sum(counts), page.imagelength * page.imagewidth)
    return images[0]


def _stores_intensities(page: Any) -> bool:
    """Return whether the stored samples are intensities. If not, Pillow must convert them."""
    is_intensity = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if np.max(page.bitspersample) <= 8:
        return is_intensity and page.bitspersample == 8
    if not is_intensity:
        raise InputError(
            f"has channels other than grey, RGB or bands ({PHOTOMETRIC(page.photometric).name}), "
            "which are supported only up to 8 bits. Save it as one of those."
        )
    return True


def _get_header(series: Any) -> ImageHeader:
    page, size = series.keyframe, (series.keyframe.imagelength, series.keyframe.imagewidth)
    if series.dtype.name not in PIXEL_TYPES:
        raise InputError(f"has {series.dtype} pixels, not one of {', '.join(PIXEL_TYPES)}.")
    band_count = math.prod(series.shape) // math.prod(size)
    is_alpha = page.extrasamples[-1:] in [(EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)]
    return ImageHeader(series.dtype.name, band_count, is_alpha and band_count in (2, 4), size)


def _unpremultiply(pixels: Any) -> Any:
    is_float, alpha = pixels.dtype.kind == "f", pixels[..., -1:]
    maximum = 1 if is_float else np.iinfo(pixels.dtype).max
    colours = pixels[..., :-1] * (maximum / np.where(alpha > 0, alpha, maximum))
    colours = colours if is_float else colours.round().clip(None, maximum)
    return np.dstack([colours.astype(pixels.dtype), alpha])
