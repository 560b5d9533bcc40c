"""The dtype and units of images, from the training files to the translated files."""

import json
from pathlib import Path

import numpy as np
import pytest
from synthetic_images import read_pixels, save_pixels

import bridgematch as bm
from bridgematch.data.images.listing import open_images
from bridgematch.data.toys import draw_shapes

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
FLOW_OVERRIDES = ["codec=none", "method=icfm", "method.steps=30", "method.width=8"]
MIXTURE_OVERRIDES = ["codec=none", "method.steps=30", "method.components=1"]


def train_on_images(cli, source, target, *overrides):
    endpoints = f"data.source={source}", f"data.target={target}"
    cli(
        "train", "data=images", *endpoints, *overrides, "cache=null", "sample_grids=0", "output=run"
    )


def save_noisy_images(directory, level, dtype, suffix):
    """Images within a tenth of `level`."""
    for i, noise in enumerate(np.random.default_rng(0).uniform(0.9, 1.1, (30, 4, 4))):
        save_pixels(f"{directory}/{i}{suffix}", (level * noise).astype(dtype))


def test_autoencoder_fit_is_invariant_to_the_intensity_scale(cli):
    discs = draw_shapes("discs", 60).astype("uint16") // 3
    outputs = []
    for name, gain in [("dim", 1), ("bright", 700)]:
        np.savez(f"{name}.npz", images=discs * gain)
        overrides = "codec=autoencoder", "codec.steps=150", "codec.width=8", "method.steps=30"
        overrides += "codec.finish_steps=0", "codec.batch_size=16", "method.backward=false"
        train_on_images(cli, f"{name}.npz", f"{name}.npz", *overrides, "overwrite=true")
        cli("transport", "model=run", f"input={name}.npz", f"output={name}", "seed=0")
        outputs.append(np.stack([read_pixels(path) for path in sorted(Path(name).iterdir())]))
    assert outputs[0].dtype == np.uint16
    assert outputs[0].mean() == pytest.approx(discs.mean(), rel=0.25)
    np.testing.assert_allclose(outputs[0], outputs[1] / 700, atol=0.51)


def test_run_without_intensity_ranges_reads_the_top_8_bits(cli):
    save_noisy_images("a", 100 * 256, "uint16", ".png")
    train_on_images(cli, "a", "a", *MIXTURE_OVERRIDES, "data.keep_depth=false")
    config = Path("run/config.yaml")
    config.write_text(
        config.read_text().replace("  keep_depth: false\n", "").replace("format: 3", "")
    )
    cli("evaluate", "model=run", "extractor=null")  # It fails if the images now decode differently.
    with pytest.warns(UserWarning, match="top 8 bits"):
        open_images(Path("a")).adapt_to_layout(bm.load("run").layout, 0)
    cli("transport", "model=run", "input=a/0.png", "output=same.png", "t=0")
    np.testing.assert_array_equal(read_pixels("same.png"), read_pixels("a/0.png") >> 8)


@pytest.fixture
def uint8_to_float_run(cli):
    save_noisy_images("a", 100, "uint8", ".png")
    save_noisy_images("b", 5000, "float32", ".tif")
    train_on_images(cli, "a", "b", *FLOW_OVERRIDES)


@pytest.fixture
def uint16_run(cli):
    save_noisy_images("a", 100, "uint16", ".png")
    save_noisy_images("b", 300, "uint16", ".png")
    train_on_images(cli, "a", "b", *FLOW_OVERRIDES)


def test_output_has_the_dtype_and_units_of_its_destination(cli, uint8_to_float_run):
    cli("transport", "model=run", "input=a", "output=forward")
    cli("transport", "model=run", "input=b", "output=reverse", "reverse=true")
    forward, reverse = read_pixels("forward/0.tif"), read_pixels("reverse/0.tif")
    assert (forward.dtype, forward.mean()) == ("float32", pytest.approx(5000, rel=0.05))
    assert (reverse.dtype, reverse.mean()) == ("uint8", pytest.approx(100, rel=0.05))


def test_evaluate_normalises_each_endpoint_by_its_own_range(cli, uint8_to_float_run):
    cli("evaluate", "model=run", "source=a", "target=b", "extractor=null", "output=scores.json")
    assert json.loads(Path("scores.json").read_text())["change_ratio"] < 1.1


def test_incompatible_input_or_output_format_is_rejected(cli, uint8_to_float_run):
    save_pixels("a/0.tif", read_pixels("a/0.png"))
    for overrides, message in [
        (("input=b", "output=c"), "0.tif: is float32, but the model was fitted on uint8"),
        (("input=a/0.png", "output=c.png"), "cannot hold float32. Use .tif"),
        (("input=a", "output=c"), "would both become 0.tif"),
    ]:
        assert message in cli("transport", "model=run", *overrides, status=1).err


def test_intensity_range_is_interpolated_in_time(cli, uint16_run):
    cli("transport", "model=run", "input=a/0.png", "output=half.png", "t=0.5")
    assert read_pixels("half.png").mean() == pytest.approx(200, rel=0.05)


def test_input_above_the_training_range_warns_and_is_not_clipped(cli, uint16_run):
    bright = save_pixels("bright.png", (4000 + np.arange(16).reshape(4, 4)).astype("uint16"))
    cli("transport", "model=run", f"input={bright}", "output=start.png", "t=0")
    np.testing.assert_array_equal(read_pixels("start.png"), read_pixels(bright))
    stderr = cli("transport", "model=run", f"input={bright}", "output=end.png").err
    assert "is 4015, but that of the training images was 109" in stderr
    assert read_pixels("end.png").mean() > 1000


def test_python_api_takes_normalised_intensities(uint16_run):
    bridge, pixels = bm.load("run"), read_pixels("a/0.png")[None, None]
    source_range, target_range = bridge.layout.depths
    output = target_range.restore(bridge.transport(source_range.normalise(pixels)))
    assert output.mean() == pytest.approx(300, rel=0.05)
    with pytest.raises(bm.InputError, match="0 to 1"):
        bridge.transport(pixels)
