"""Convert pixels from their embedded ICC profile to sRGB, with Little CMS.

As in image viewers, a profile that is corrupt or is for another colour space is ignored.
"""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from bridgematch.io.images.raster import Raster

MANAGED_TYPES = ("uint8", "uint16", "float32")


def convert_to_srgb(raster: Raster, profile: bytes | None) -> Raster:
    """Return a grey or RGB raster in sRGB, with its type and its alpha unchanged."""
    pixels, count = raster.pixels, raster.pixels.shape[2] - raster.has_alpha
    if not profile or count not in (1, 3) or pixels.dtype.name not in MANAGED_TYPES:
        return raster
    if (transform := _build_transform(profile, "L" if count == 1 else "RGB")) is None:
        return raster
    colours = np.ascontiguousarray(pixels[..., 0] if count == 1 else pixels[..., :3])
    if pixels.dtype == np.uint8:
        colours = np.asarray(transform.apply(Image.fromarray(colours)))
    else:
        import imagecodecs

        colours = imagecodecs.cms_transform(
            colours,
            profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="gray" if count == 1 else "rgb",
            planar=False,
            outcolorspace="rgb",
        )
    return raster._replace(pixels=np.dstack([colours[..., :count], pixels[..., count:]]))


def convert_cmyk_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a CMYK image in RGB: by its profile, or without one by Pillow's formula."""
    transform = _build_transform(profile, "CMYK") if profile else None
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(16)  # The files of one directory share a few profiles.
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Reader threads share the transform.
        )
    except ImageCms.PyCMSError:
        return None
