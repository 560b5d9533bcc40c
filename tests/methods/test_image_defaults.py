"""The default method for two sets of images."""

import pytest
import torch
from scipy.ndimage import gaussian_filter
from synthetic_images import draw_bars, draw_textures, save_images

import bridgematch as bm
from bridgematch.data.toys import draw_shapes
from bridgematch.methods.pipeline.image_defaults import select_image_default

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")

DEGRADATIONS = {
    "haze": lambda x: 0.6 * torch.tensor(gaussian_filter(x, (0, 0, 1, 1))) + 0.3,
    "darkness": lambda x: 0.4 * x**2,
    "noise": lambda x: x + 0.05 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)),
    "greyscale": lambda x: x.mean(1, True).expand_as(x),
}


@pytest.mark.parametrize("degrade", DEGRADATIONS.values(), ids=DEGRADATIONS)
def test_difference_in_style_selects_patch_map(degrade):
    source, target = (draw_textures(200, seed, side=64) for seed in (0, 1))
    assert select_image_default((degrade(source), target)).method == "patch_map"


@pytest.mark.parametrize("degrade", DEGRADATIONS.values(), ids=DEGRADATIONS)
def test_difference_in_content_is_found_whatever_the_style(degrade):
    source, target = draw_bars(200, 0, False, side=32), draw_bars(200, 1, True, side=32)
    assert "differ in content" in select_image_default((degrade(source), target)).reason


def test_simple_images_select_the_autoencoder():
    shapes = [torch.tensor(draw_shapes(kind, 400))[:, None] / 255 for kind in ("discs", "crosses")]
    assert select_image_default(shapes).codec == "autoencoder"


def test_small_sets_select_patch_map():
    default = select_image_default((draw_bars(30, 0, False), draw_bars(200, 1, True)))
    assert default.method == "patch_map" and "too few" in default.reason


@pytest.mark.parametrize("key, expected", [("zoom", "patch_map"), ("calls", "asbm"), ("eps", None)])
def test_setting_of_one_method_selects_it(key, expected):
    default = select_image_default((draw_textures(4, 0), draw_textures(4, 1)), [key])
    assert (default and default.method) == expected


def test_fit_and_train_select_the_same_settings(cli, monkeypatch):
    monkeypatch.setattr(
        "bridgematch.methods.adversarial.method.AdversarialMethod._create_extractor", lambda _: None
    )
    grain = 0.3 * torch.rand(120, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    tensors = [0.7 * draw_bars(120, seed, bool(seed)) + grain for seed in (0, 1)]
    assert select_image_default(tensors).method == "asbm"
    directories = [save_images(name, x) for name, x in zip("ab", tensors, strict=True)]
    arguments = "data=images", "data.source=a", "data.target=b", "method.steps=2", "sample_grids=0"
    assert "Image defaults: method=asbm" in cli("train", *arguments, "output=run").out
    bridges = bm.load("run"), bm.fit(*directories, steps=2), bm.fit(*tensors, steps=2)
    keys = "name", "backward", "width", "batch_size", "steps", "calls"
    assert len({tuple(bridge.settings[key] for key in keys) for bridge in bridges}) == 1


def test_fit_scales_directories_to_size(tmp_path):
    directories = [save_images(tmp_path / str(seed), draw_textures(4, seed)) for seed in (0, 1)]
    bridge = bm.fit(*directories, "asbm", size=8, steps=1, extractor=None, width=8)
    assert bridge.layout.shape == (3, 8, 8)
