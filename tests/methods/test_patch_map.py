"""`patch_map`: restoration with and without pairs, tiling, and icons."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from mock_device import DEVICE, Generator, MockDevice
from scipy.stats import skew
from synthetic_images import add_haze, convert_to_batch, draw_scenes, read_scene, save_scenes

import bridgematch as bm
from bridgematch.bridges import resizing
from bridgematch.runtime import randomness

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
TINY = {"steps": 50, "width": 8, "depth": 1, "patch": 8}


def apply_leaky_relu(x):
    return torch.nn.functional.leaky_relu(x - 0.5, 0.2)


def compute_psnr(x, y):
    return -10 * np.log10(float(((x - y) ** 2).mean()))


def test_directories_are_translated_at_their_original_size(cli):
    save_scenes("a", add_haze(draw_scenes(20)))
    save_scenes("b", draw_scenes(20, 26, 30, seed=1))
    overrides = "data=images", "data.source=a", "data.target=b", "method.steps=10", "sample_grids=2"
    report = cli("train", *overrides, "logger=wandb", "steps_per_execution=5", "output=run").out
    assert len(list(Path("run/wandb").glob("offline-*/files/media/images/train/*.png"))) == 2
    assert "Image defaults: method=patch_map" in report and "FURTHER" not in report
    first, last = (read_scene(path) for path in sorted(Path("run/samples").iterdir()))
    assert (first[:26] == last[:26]).all() and (first[26:] != last[26:]).any()

    truth = [draw_scenes(1, *size, seed=2)[0] for size in [(45, 70), (45, 70), (12, 20)]]
    save_scenes("new", [add_haze(x[None])[0] for x in truth])
    cli("transport", "model=run", "input=new", "output=out")
    assert all(compute_psnr(read_scene(f"out/{i}.png"), x) > 27 for i, x in enumerate(truth))
    assert (
        "does not support reverse=True"
        in cli("transport", "model=run", "input=b", "output=back", "reverse=true", status=1).err
    )
    swapped_report = cli("evaluate", "model=run", "source=b", "target=a", "extractor=null").out
    assert "FURTHER from the target" in swapped_report


def test_paired_fit_is_scored_against_the_ground_truth(cli):
    for name, clear in ("", draw_scenes(20)), ("new_", draw_scenes(3, 30, 50, seed=1)):
        save_scenes(f"{name}a", add_haze(clear) ** 2)
        save_scenes(f"{name}b", clear)
    overrides = (
        "data=images",
        "data.source=a",
        "data.target=b",
        "data.paired=true",
        "method.steps=30",
    )
    assert "SSIM" in cli("train", *overrides, "sample_grids=0", "output=run").out
    cli("evaluate", "model=run", "source=new_a", "target=new_b", "extractor=null", "output=s.json")
    cli("transport", "model=run", "input=new_a", "output=out")
    scores = json.loads(Path("s.json").read_text())
    written = np.stack([read_scene(f"out/{i}.png") for i in range(3)])
    assert (
        scores["psnr"] == pytest.approx(compute_psnr(written, clear), abs=0.3)
        and scores["psnr"] > 33
    )
    assert scores["nfe"] == 1
    assert scores["ssim_untranslated"] < 0.9 < scores["ssim"]
    save_scenes("b", draw_scenes(1, 20, 24))
    assert (
        "0.png is 24 × 24, but its paired image is 24 × 20"
        in cli("train", *overrides, status=1).err
    )
    Path("a/3.png").unlink()
    assert (
        "3.png has no file of the same name in the source" in cli("train", *overrides, status=1).err
    )


@pytest.mark.parametrize("paired", [False, True])
def test_network_learns_a_nonlinear_map_that_tiles_without_seams(
    paired, device, monkeypatch, tmp_path
):
    x, new = (
        convert_to_batch(draw_scenes(40, 12, 12)),
        convert_to_batch(draw_scenes(1, 150, 131, seed=2)),
    )
    target = apply_leaky_relu(x if paired else convert_to_batch(draw_scenes(40, 12, 12, seed=1)))
    settings = TINY | {"steps": 200, "lr": 0.003, "paired": paired, "device": device}
    bm.fit(x, target, "patch_map", **settings).save(tmp_path / "m")
    bridge = bm.load(tmp_path / "m", device=device)
    filter_alone = bm.fit(x, target, "patch_map", **settings | {"steps": 1, "lr": 1e-9})
    whole = bridge.transport(new)
    assert (
        skew(whole, None) > skew(filter_alone.transport(new), None) + 0.15
    )  # The ground truth has 1.3.
    assert compute_psnr(whole, apply_leaky_relu(new)) > (31 if paired else 27)
    monkeypatch.setattr(resizing, "MAX_TILE_SIZE", 64)
    torch.testing.assert_close(bridge.transport(new), whole, atol=1e-3, rtol=0)


class ScalingCodec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.full((3, 1, 1), 0.5))

    def encode(self, x):
        return x * self.gain

    def decode(self, z):
        return z / self.gain


@pytest.mark.parametrize("paired", [False, True])
def test_tiling_and_a_custom_codec_run_on_the_device(paired, monkeypatch):
    monkeypatch.setattr(randomness, "Generator", Generator)
    x, large = convert_to_batch(draw_scenes(8, 10, 10)), convert_to_batch(draw_scenes(1, 20, 30))
    settings = TINY | {"steps": 2, "paired": paired, "device": "cpu", "codec": ScalingCodec()}
    with MockDevice():
        trainer = {"strategy": SingleDeviceStrategy(DEVICE)}
        bridge = bm.fit(x, apply_leaky_relu(x), "patch_map", trainer=trainer, **settings)
        bridge.layout = replace(bridge.layout, framing="crops")
        expected = bridge.transport(large)
        bridge.piecewise_model = bridge.piecewise_model.to(DEVICE)
        bridge.codecs[0].to(DEVICE)
        assert torch.equal(bridge.transport(large.to(DEVICE)).cpu(), expected)


def draw_squares(side, seed):
    x = torch.ones(60, 1, 24, 24)
    shades = torch.rand(60, 1, 1, 1, generator=torch.Generator().manual_seed(seed))
    x[..., 12 - side // 2 : 12 + side // 2, 12 - side // 2 : 12 + side // 2] = 0.4 * shades
    return x


@pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
def test_zoom_matches_the_targets_icon_size(tmp_path):
    large, small, settings = (
        draw_squares(20, 0),
        draw_squares(12, 1),
        {"steps": 5, "width": 4, "patch": 8},
    )
    bm.fit(large, small, "patch_map", zoom="match", **settings).save(tmp_path / "m")
    bridge = bm.load(tmp_path / "m")
    for x in large, large[:1].repeat_interleave(20, 2).repeat_interleave(20, 3):
        assert (bridge.transport(x) < 0.6).float().mean() == pytest.approx(0.25, abs=0.06)
    assert bm.fit(large, small, "patch_map", **settings).settings["zoom"] is False
    grainy = large + 0.1 * torch.randn(large.shape, generator=torch.Generator().manual_seed(0))
    with pytest.raises(bm.InputError, match="plain backgrounds"):
        bm.fit(grainy, small, "patch_map", zoom="match", **settings)
