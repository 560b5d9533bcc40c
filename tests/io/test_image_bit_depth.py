"""Reading and writing images of more than 8 bits, and files that hold several images."""

import hashlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, PngImagePlugin
from synthetic_images import read_pixels, save_pixels

import bridgematch as bm
from bridgematch.data.images.layout_selection import select_image_layout
from bridgematch.data.images.listing import open_images
from bridgematch.data.images.writer import write_image

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
RAMP = np.arange(48).reshape(6, 8)
COLOURS = np.dstack([RAMP, 47 - RAMP, RAMP % 5])


def open_training_set(path, size=None, channels=None):
    return select_image_layout([open_images(path)], size, channels, keep_depth=True)[1][0]


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("a.png", (RAMP * 87).astype("uint16"), {}),
        ("a.png", (RAMP + 30_000).astype("uint16"), {}),
        ("a.png", (COLOURS * 1001).astype("uint16"), {}),
        ("a.tif", (RAMP * 21).astype("uint16"), {"bitspersample": 10}),
        ("a.tif", (RAMP * 87).astype("uint16"), {"bitspersample": 12, "byteorder": ">"}),
        ("a.tif", (RAMP * 1001).astype("uint16"), {"byteorder": ">", "bigtiff": True}),
        ("a.TIF", (COLOURS * 1001).astype("uint16"), {}),
        ("a.tif", (COLOURS * 3).astype("uint16"), {"photometric": "rgb", "compression": "lzw"}),
        ("a.tif", (RAMP * 50 - 1000).astype("int16"), {}),
        ("a.tif", (RAMP * 1001 - 2**30).astype("int32"), {}),
        ("a.tif", (RAMP + 2**31).astype("uint32"), {}),
        ("a.tif", (RAMP * 1e-6 - 1e-5).astype("float32"), {}),
        ("a.tif", COLOURS / 7, {"photometric": "rgb"}),
    ],
)
def test_high_bit_depth_image_round_trips(tmp_path, name, pixels, options):
    images = open_training_set(save_pixels(tmp_path / name, pixels, **options))
    x = images.load()[0]
    expected = np.atleast_3d((pixels - pixels.min()) / np.ptp(pixels))
    np.testing.assert_allclose(x.permute(1, 2, 0), expected, atol=1e-6)
    write_image(tmp_path / f"out_{name}", x, images.intensity_range)
    written = read_pixels(tmp_path / f"out_{name}")
    assert written.dtype == pixels.dtype
    np.testing.assert_allclose(written, pixels, rtol=0, atol=1e-6 * np.ptp(pixels))


def test_planar_tiff_is_read_as_channels_or_as_luma(tmp_path):
    planes = np.moveaxis(COLOURS, 2, 0).astype("uint16")
    path = save_pixels(tmp_path / "a.tif", planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_allclose(open_training_set(path).load()[0], planes / 47, atol=1e-6)
    grey = open_training_set(path, channels=1).load()[0, 0]
    np.testing.assert_allclose(grey, COLOURS @ [0.299, 0.587, 0.114] / 47, atol=1e-6)


@pytest.mark.parametrize("alpha", ["png", "unassalpha", "assocalpha"])
def test_16_bit_alpha_is_composited_over_white(tmp_path, alpha):
    pixels = np.array([[[0, 500, 1000, 65535], [0, 500, 1000, 13107]]], "uint16")
    pixels[0, 1, :3] //= 5 if alpha == "assocalpha" else 1
    path = tmp_path / ("a.png" if alpha == "png" else "a.tif")
    x = open_training_set(
        save_pixels(path, pixels, photometric="rgb", extrasamples=[alpha]), channels=3
    ).load()
    np.testing.assert_allclose(x[0, :, 0].T, [[0, 0.5, 1], [0.8, 0.9, 1]], atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied_to_16_bit_images(tmp_path, name, orientation):
    image = Image.fromarray(RAMP.astype("uint16"))
    image.getexif()[0x0112] = orientation
    upright = np.array(ImageOps.exif_transpose(image))
    image.save(tmp_path / name, exif=image.getexif())
    np.testing.assert_allclose(
        open_training_set(tmp_path / name).load()[0, 0], upright / 47, atol=1e-6
    )


def test_resizing_keeps_precision_beyond_8_bits(tmp_path):
    pixels = np.tile(np.arange(64, dtype="uint16"), (64, 1))
    pixels[-1] = 65535
    row = open_training_set(save_pixels(tmp_path / "a.png", pixels), size=32).load()[0, 0, 0]
    np.testing.assert_allclose(row[3:-3] * 65535, np.arange(32)[3:-3] * 2 + 0.5, atol=1e-3)


def test_digest_depends_on_the_set_only_above_8_bits(tmp_path):
    path = save_pixels(tmp_path / "a.png", RAMP.astype("uint8"))
    expected = hashlib.sha256(b"(1, 6, 8)" + path.read_bytes()).digest()[:16]
    assert open_training_set(path).compute_digests() == [expected]
    single_file_digests = open_training_set(
        save_pixels(path, RAMP.astype("uint16"))
    ).compute_digests()
    save_pixels(tmp_path / "b.png", 2 * RAMP.astype("uint16"))
    assert open_training_set(tmp_path).compute_digests()[:1] != single_file_digests


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.tif", "uint8"), ("a.tif", "uint16"), ("a.png", "uint8"), ("a.webp", "uint8")],
)
def test_multi_frame_file_is_rejected(tmp_path, name, dtype):
    first, *others = (Image.fromarray((RAMP * i).astype(dtype)) for i in (1, 2, 3))
    first.save(tmp_path / name, save_all=True, append_images=others)
    with pytest.raises(bm.InputError, match=f"{name}: has 3 pages or frames"):
        open_training_set(tmp_path)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("imagej", [True, False])
def test_truncated_tiff_stack_is_rejected(tmp_path, dtype, imagej):
    stack, axes = np.stack([RAMP] * 5).astype(dtype), {"metadata": {"axes": "ZYX"}}
    with pytest.raises(bm.InputError, match=r"a\.tif: has 5 pages or frames"):
        open_training_set(
            save_pixels(tmp_path / "a.tif", stack, imagej=imagej, truncate=True, **axes)
        )
    assert (
        len(open_training_set(save_pixels(tmp_path / "a.tif", stack[0], imagej=imagej)).load()) == 1
    )


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 47)])
@pytest.mark.parametrize("order", [1, -1])
def test_tiff_thumbnail_is_skipped(tmp_path, dtype, white, order):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for pixels, subfile_type in [(RAMP.astype(dtype), 0), (np.zeros((2, 2), "uint8"), 1)][
            ::order
        ]:
            file.write(pixels, subfiletype=subfile_type)
    np.testing.assert_allclose(open_training_set(tmp_path).load()[0, 0], RAMP / white, atol=1e-6)


def test_mpo_file_is_read_as_one_image(tmp_path):
    photo, preview = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (4, 4))
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    assert torch.equal(open_training_set(tmp_path).load(), torch.ones(1, 1, 8, 8))


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (np.where(RAMP, RAMP, np.nan), {}, "has pixels that are NaN"),
        (RAMP.astype("uint16"), {"photometric": "miniswhite"}, "has channels other"),
        (RAMP.astype("complex64"), {}, "has complex64 pixels"),
    ],
)
def test_unsupported_tiff_error_names_the_file(tmp_path, pixels, options, cause):
    with pytest.raises(bm.InputError, match=f"a.tif: {cause}"):
        open_training_set(save_pixels(tmp_path / "a.tif", pixels, **options))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("length", [6, 20, 60, -30])
def test_truncated_file_error_names_the_file(tmp_path, name, length):
    path = save_pixels(tmp_path / name, (RAMP**2).astype("uint16"))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(bm.InputError, match=f"{name}: is corrupt"):
        open_training_set(path)


def test_pillow_value_error_names_the_file(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("note", "x" * 2 * PngImagePlugin.MAX_TEXT_CHUNK, zip=True)
    Image.new("L", (4, 4)).save(tmp_path / "a.png", pnginfo=text)
    with pytest.raises(bm.InputError, match=r"a\.png: is corrupt, or not a supported image"):
        open_training_set(tmp_path)


def test_mixed_bit_depths_are_rejected(tmp_path):
    save_pixels(tmp_path / "a.png", RAMP.astype("uint8"))
    save_pixels(tmp_path / "b.png", RAMP.astype("uint16"))
    with pytest.raises(bm.InputError, match=r"a\.png is uint8, but .*b\.png is uint16"):
        open_training_set(tmp_path)


def test_hot_pixel_does_not_change_the_intensity_range(tmp_path):
    pixels = np.random.default_rng(0).integers(100, 200, (4, 16, 16), np.uint16)
    pixels[:, 0, :2], pixels[1:3, 5, 5] = (100, 199), 65535
    for i, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{i}.png")
    x = select_image_layout([open_images(tmp_path)], None, None, True)[1][0].load()
    np.testing.assert_allclose(x[0, 0], (pixels[0] - 100) / 99, atol=1e-6)
    assert x.max() == 5
