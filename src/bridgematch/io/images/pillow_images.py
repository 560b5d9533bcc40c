"""PNG, JPEG, WebP, BMP and PPM files. Pillow truncates 16-bit PNGs, so those use imagecodecs."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile

from bridgematch.errors import InputError
from bridgematch.io.images.colour_profiles import convert_cmyk_to_srgb, convert_to_srgb
from bridgematch.io.images.raster import ImageHeader, Raster, require_single_image

QUALITY = 95  # of JPEG and WebP


def get_header(image: ImageFile.ImageFile) -> ImageHeader:
    """Return the header of an opened image that has not been loaded yet."""
    # A TIFF's pages are counted by tifffile, and an MPO's other frames show the same scene.
    frame_count = 1 if image.format in ("TIFF", "MPO") else getattr(image, "n_frames", 1)
    require_single_image(frame_count, image.width * image.height)
    decoder_args = image.tile[0].args if image.tile else None
    is_16_bit = image.format == "PNG" and ";16" in str(decoder_args)
    is_colour_ppm = image.format == "PPM" and image.mode == "RGB"
    if (
        is_colour_ppm and isinstance(decoder_args, tuple) and decoder_args[-1] > 255
    ):  # the maximum value
        raise InputError("is a 16-bit colour PPM, which is unsupported. Save it as PNG or TIFF.")
    dtype = {"I": "uint16", "F": "float32"}.get(image.mode, "uint16" if is_16_bit else "uint8")
    is_grey = Image.getmodebase(image.mode) == "L" or str(decoder_args).startswith("LA;")
    has_alpha = image.has_transparency_data
    band_count = (1 if is_grey and image.mode != "P" else 3) + has_alpha
    return ImageHeader(dtype, band_count, has_alpha, (image.height, image.width))


def decode_image(image: ImageFile.ImageFile, path: Path, min_size: int | None = None) -> Raster:
    """Return an opened image in sRGB. A JPEG may be reduced to no less than `min_size` a side."""
    header, profile = get_header(image), image.info.get("icc_profile")
    if min_size:
        image.draft(None, (min_size, min_size))
    if header.dtype == "uint8":
        if image.mode == "CMYK":
            return Raster(np.asarray(convert_cmyk_to_srgb(image, profile)))
        mode = ("L", "LA", "RGB", "RGBA")[header.band_count - 1]
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    elif image.format == "PNG":
        import imagecodecs

        pixels = imagecodecs.png_decode(path.read_bytes())
    else:
        pixels = np.asarray(image).astype(header.dtype)
    return convert_to_srgb(Raster(np.atleast_3d(pixels), header.has_alpha), profile)


def write_raster(path: Path, raster: Raster) -> None:
    """Write 1 to 4 bands, in the format that the suffix of `path` names."""
    pixels = raster.pixels[..., 0] if raster.pixels.shape[2] == 1 else raster.pixels
    if pixels.dtype == np.uint8:
        # Without `exact`, WebP discards the other bands wherever the fourth is 0.
        Image.fromarray(pixels).save(path, quality=QUALITY, exact=True)
    else:
        import imagecodecs

        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
