"""Images keep their bands, type and colours from input to output."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import bridgematch as bm
from bridgematch.data.codecs.pretrained import PretrainedCodec
from bridgematch.data.images.layout_selection import select_image_layout
from bridgematch.data.images.listing import open_images
from bridgematch.data.images.writer import write_image
from bridgematch.io.images.files import read_header, read_raster

pytestmark = [
    pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning"),
    pytest.mark.usefixtures("brief_reports"),
]


def draw_pixels(*shape, dtype="uint8", high=256):
    return np.random.default_rng(0).integers(0, high, shape).astype(dtype)


def load_set(path, channels=None, **options):
    return select_image_layout([open_images(Path(path))], None, channels, True, **options)[1][0]


def train_identity(cli, source, *overrides):
    """Fit a patch map from images to themselves, whose least-squares filter is the identity."""
    if not isinstance(source, str):
        np.savez("train.npz", images=source)
        source = "train.npz"
    data = "data=images", f"data.source={source}", f"data.target={source}", "data.paired=true"
    method = "method=patch_map", "method.steps=1", "method.lr=1e-9", "method.width=4"
    cli("train", *data, *method, *overrides, "sample_grids=0", "cache=null", "output=run")


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "float16", "float32"])
@pytest.mark.parametrize("band_count", [2, 3, 4, 13])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_multiband_tiff_is_written_as_one_equal_page(tmp_path, dtype, band_count, planarconfig):
    pixels = draw_pixels(6, 8, band_count, dtype=dtype, high=128)
    stored = pixels if planarconfig == "contig" else np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(
        tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=planarconfig
    )
    images = load_set(tmp_path / "a.tif")
    write_image(tmp_path / "b.tif", images.load()[0], images.intensity_range)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        (page,) = file.pages
        assert page.photometric.name == ("RGB" if band_count > 2 else "MINISBLACK")
        assert page.dtype == dtype
        np.testing.assert_allclose(page.asarray(), pixels, atol=1e-4)
    assert not read_header(tmp_path / "b.tif").has_alpha


def test_imagej_channels_are_bands(tmp_path):
    planes = draw_pixels(5, 6, 8, dtype="uint16")
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(read_raster(tmp_path / "a.tif").pixels, planes.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *((name, "RGB", {}) for name in ("a.ppm", "a.bmp", "a.png")),
        *(("a.tif", mode, {}) for mode in ("1", "L", "P", "RGB", "CMYK", "LA", "RGBA")),
        *(("a.png", mode, {}) for mode in ("1", "P", "LA", "RGBA")),
        ("a.pgm", "L", {}),
        ("a.png", "P", {"transparency": 0}),
        ("a.tif", "1", {"compression": "group4"}),
        ("a.tif", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "YCbCr", {"compression": "jpeg"}),
    ],
)
def test_valid_file_is_read_as_pillow_shows_it(tmp_path, name, mode, options):
    image = Image.fromarray(draw_pixels(8, 16, 4))
    image = image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)
    image.save(path := tmp_path / name, **options)
    pixels = read_raster(path).pixels
    assert read_header(path).band_count == pixels.shape[2]
    actual = Image.fromarray(pixels.squeeze()).convert("RGBA")
    np.testing.assert_array_equal(actual, Image.open(path).convert("RGBA"))


@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_its_bands(tmp_path, band_count):
    pixels = draw_pixels(6, 8, band_count, dtype="uint16", high=2**16)
    imagecodecs.imwrite(tmp_path / "a.png", pixels.squeeze())
    assert read_header(tmp_path / "a.png") == ("uint16", band_count, band_count % 2 == 0, (6, 8))
    np.testing.assert_array_equal(read_raster(tmp_path / "a.png").pixels, pixels)


def test_16_bit_pgm_is_read_and_a_16_bit_ppm_is_rejected_by_name(tmp_path):
    pixels = draw_pixels(6, 8, 3, dtype=">u2", high=2**16)
    (tmp_path / "a.pgm").write_bytes(b"P5 24 6 65535\n" + pixels.tobytes())
    (tmp_path / "a.ppm").write_bytes(b"P6 8 6 65535\n" + pixels.tobytes())
    np.testing.assert_array_equal(read_raster(tmp_path / "a.pgm").pixels, pixels.reshape(6, 24, 1))
    with pytest.raises(bm.InputError, match=r"a\.ppm: is a 16-bit colour PPM"):
        read_raster(tmp_path / "a.ppm")


def test_unsupported_format_is_not_reported_as_corrupt(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "a.gif")
    with pytest.raises(bm.InputError, match=r"a\.gif: has an unsupported format.*\.png"):
        open_images(tmp_path / "a.gif")


@pytest.mark.parametrize(("band_count", "name"), [(4, "00000.png"), (300, "00000.tif")])
def test_every_band_of_an_array_is_transported(cli, band_count, name):
    pixels = draw_pixels(20, 16, 16, band_count, dtype="uint16", high=4096)
    train_identity(cli, pixels)
    cli("transport", "model=run", "input=train.npz", "output=out")
    np.testing.assert_allclose(imagecodecs.imread(f"out/{name}"), pixels[0], atol=20)
    error = cli("transport", "model=run", "input=out/" + name, "output=a.jpg", status=1).err
    assert f"cannot hold {band_count} bands of uint16" in error


def test_alpha_is_a_band_if_every_training_image_has_it(cli):
    Path("a").mkdir()
    for i, pixels in enumerate(draw_pixels(8, 16, 16, 4)):
        tifffile.imwrite(f"a/{i}.tif", pixels, photometric="rgb", extrasamples=["unassalpha"])
    train_identity(cli, "a")
    assert bm.load("run").layout.shape == (4, 16, 16)
    cli("transport", "model=run", "input=a/7.tif", "output=b.tif")
    output = read_raster(Path("b.tif"))
    assert output.has_alpha
    np.testing.assert_allclose(output.pixels, pixels, atol=1)
    assert "takes 1 or 3 bands" in cli("evaluate", "model=run", "extractor=unused").out


def test_rgb_model_copies_the_alpha_of_its_input(cli):
    train_identity(cli, draw_pixels(8, 16, 16, 3))
    pixels = draw_pixels(12, 20, 4)
    Image.fromarray(pixels).save("a.png")
    cli("transport", "model=run", "input=a.png", "output=b.png")
    output, is_visible = np.array(Image.open("b.png")), pixels[..., 3] > 64
    np.testing.assert_array_equal(output[..., 3], pixels[..., 3])
    np.testing.assert_allclose(output[is_visible], pixels[is_visible], atol=3)


@pytest.mark.parametrize("options", [{"channels": 3}, {"keep_bands": False}])
def test_conversion_composites_an_array_over_white(tmp_path, options):
    np.savez(tmp_path / "a.npz", images=np.full((1, 2, 2, 4), [0, 255, 0, 51], "uint8"))
    x = load_set(tmp_path / "a.npz", **options).load()
    np.testing.assert_allclose(x[0, :, 0, 0], [0.8, 1, 0.8], atol=1e-6)


def test_opaque_alpha_band_is_not_a_channel(tmp_path):
    Image.fromarray(draw_pixels(4, 4, 3)).convert("RGBA").save(tmp_path / "a.png")
    assert load_set(tmp_path).shape == (3, 4, 4)


def test_different_band_counts_are_rejected_by_name(tmp_path):
    for name, band_count in ("a", 3), ("b", 5):
        tifffile.imwrite(tmp_path / f"{name}.tif", draw_pixels(6, 8, band_count), planarconfig=1)
    with pytest.raises(bm.InputError, match=r"a\.tif has 3 band.*b\.tif has 5 band"):
        load_set(tmp_path)


def test_greyscale_model_rejects_colour_and_keeps_three_equal_bands(cli):
    train_identity(cli, draw_pixels(8, 16, 16))
    Image.fromarray(draw_pixels(8, 8, 3)).save("colour.png")
    Image.fromarray(draw_pixels(8, 8)).convert("RGB").save("grey.png")
    error = cli("transport", "model=run", "input=colour.png", "output=a.png", status=1).err
    assert "colour.png: is in colour" in error and "data.channels=3" in error
    cli("transport", "model=run", "input=grey.png", "output=a.png")
    np.testing.assert_allclose(np.array(Image.open("a.png")), Image.open("grey.png"), atol=1)


def test_model_trained_with_one_channel_converts_colour(cli):
    pixels = draw_pixels(8, 16, 16, 3)
    train_identity(cli, pixels, "data.channels=1")
    cli("transport", "model=run", "input=train.npz", "output=out")
    expected = pixels[0] @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(np.array(Image.open("out/00000.png")), expected, atol=1)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "uint8", 255), ("a.png", "uint16", 65535), ("a.tif", "float32", 1)],
)
@pytest.mark.parametrize("band_count", [1, 3, 4])
def test_linear_profile_is_converted_to_srgb(tmp_path, name, dtype, white, band_count):
    profile = (
        imagecodecs.cms_profile("gray", gamma=1.0)
        if band_count == 1
        else imagecodecs.cms_profile("linearrgb")
    )
    pixels = np.full((4, 4, band_count), 0.2 * white, dtype).squeeze()
    if name == "a.png":
        (tmp_path / name).write_bytes(imagecodecs.png_encode(pixels, iccprofile=profile))
    else:
        photometric = "rgb" if band_count > 1 else "minisblack"
        tifffile.imwrite(tmp_path / name, pixels, photometric=photometric, iccprofile=profile)
    expected = [*[1.055 * 0.2 ** (1 / 2.4) - 0.055] * 3, 0.2][:band_count]
    np.testing.assert_allclose(
        read_raster(tmp_path / name).pixels[0, 0] / white, expected, atol=0.005
    )


def test_corrupt_profile_is_ignored(tmp_path):
    Image.fromarray(pixels := draw_pixels(4, 4, 3)).save(tmp_path / "a.png", icc_profile=b"x" * 200)
    np.testing.assert_array_equal(read_raster(tmp_path / "a.png").pixels, pixels)


def test_linked_subdirectories_are_followed_and_cycles_are_not(tmp_path):
    for name in "photos/own/0.png", "store/1.png", "outside.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name)
    (tmp_path / "photos/linked").symlink_to("../store")
    (tmp_path / "store/back").symlink_to("../photos")
    (tmp_path / "photos/parent").symlink_to("..")
    assert open_images(tmp_path / "photos").names == ["linked/1.png", "own/0.png"]


def test_dangling_link_is_rejected_by_name(tmp_path):
    (tmp_path / "a.png").symlink_to("missing.png")
    with pytest.raises(bm.InputError, match=r"a\.png: cannot be read"):
        load_set(tmp_path)


def test_outputs_inside_the_input_directory_are_not_inputs(cli):
    train_identity(cli, draw_pixels(8, 16, 16))
    Path("a").mkdir()
    Image.fromarray(draw_pixels(8, 8)).save("a/0.png")
    for _ in range(2):
        cli("transport", "model=run", "input=a", "output=a/out", "overwrite=true")
    assert open_images(Path("a")).names == ["0.png", "out/0.png"]


def test_built_in_codec_takes_any_band_count(cli):
    np.savez("a.npz", images=draw_pixels(20, 8, 8, 5))
    data = "data=images", "data.source=a.npz", "data.target=a.npz", "sample_grids=1"
    codec = "codec=autoencoder", "codec.steps=2", "codec.width=4", "codec.latents=2"
    cli("train", *data, *codec, "method=light_sb", "method.steps=2", "output=run")
    cli("transport", "model=run", "input=a.npz", "output=out")
    assert tifffile.imread("out/00000.tif").shape == (8, 8, 5)


def build_autoencoder(name, channels):
    """Return a small diffusers autoencoder whose stride is 2."""
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "norm_num_groups": 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 2, "out_channels": channels}
    widths = {f"{part}_block_out_channels": (8, 8) for part in ("encoder", "decoder")}
    layers = {f"{part}_layers_per_block": (1, 1) for part in ("encoder", "decoder")}
    options = {
        "AutoencoderKL": blocks | {"block_out_channels": (8, 8)},
        "VQModel": blocks | {"block_out_channels": (8, 8)},
        "AsymmetricAutoencoderKL": blocks
        | {"down_block_out_channels": (8, 8), "up_block_out_channels": (8, 8)},
        "AutoencoderTiny": widths
        | {"num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1), "out_channels": channels},
        "AutoencoderDC": widths | layers | {"latent_channels": 4},
    }
    return getattr(diffusers, name)(in_channels=channels, **options[name])


@pytest.mark.parametrize(
    "name",
    ["AutoencoderKL", "VQModel", "AsymmetricAutoencoderKL", "AutoencoderTiny", "AutoencoderDC"],
)
def test_pretrained_codec_takes_its_own_channels_and_names_its_stride(tmp_path, name):
    build_autoencoder(name, channels=1).save_pretrained(tmp_path)

    def reconstruct(*shape):
        codec = PretrainedCodec(shape, str(tmp_path))
        return codec.decode(codec.encode(torch.zeros(1, *shape)))

    assert reconstruct(1, 8, 6).shape == (1, 1, 8, 6)
    with pytest.raises(bm.InputError, match=r"multiples of 2, not \(7, 7\). Try data.size=8"):
        reconstruct(1, 7, 7)
    with pytest.raises(bm.InputError, match=r"takes 1 channel\(s\), but the images have 3"):
        reconstruct(3, 8, 8)
