"""Training that starts from a diffusers U-Net."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet1DModel, UNet2DModel

import bridgematch as bm

pytestmark = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
IMAGES = torch.rand(2, 12, 1, 4, 4, generator=torch.Generator().manual_seed(0))
QUICK_SETTINGS = {"steps": 2, "batch_size": 4, "solver_steps": 1, "device": "cpu"}


@pytest.fixture
def unet():
    torch.manual_seed(0)
    return UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(4, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )


def get_network(bridge):
    return bridge.piecewise_model.segments[0][0].model.network.networks[0]


@pytest.mark.parametrize("paired", [False, True])
@torch.no_grad()
def test_training_starts_from_the_unets_weights(unet, paired, tmp_path):
    unet.conv_out.requires_grad_(False)
    method, x = "sf2m" if paired else "icfm", IMAGES[0]
    untrained = bm.fit(*IMAGES, method, paired=paired, network=unet, lr=1e-12, **QUICK_SETTINGS)
    output = get_network(untrained)(x, torch.ones(len(x)), *[IMAGES[1]] * paired)
    torch.testing.assert_close(output, unet(x, 1).sample, atol=1e-4, rtol=0)

    untrained.save(tmp_path / "m")
    np.testing.assert_array_equal(
        *(b.transport(x, seed=0) for b in (untrained, bm.load(tmp_path / "m", device="cpu")))
    )
    tuned = bm.fit(*IMAGES, paired=paired, start_from=untrained, **QUICK_SETTINGS)
    assert tuned.settings["lr"] == 1e-4
    assert not torch.equal(get_network(tuned).unet.conv_in.bias, unet.conv_in.bias)
    assert torch.equal(get_network(tuned).unet.conv_out.weight, unet.conv_out.weight)


@pytest.mark.parametrize("pipeline", [False, True])
def test_model_file_does_not_need_the_unets_directory(cli, unet, pipeline):
    (DDPMPipeline(unet, DDPMScheduler()) if pipeline else unet).save_pretrained("mine")
    np.save("x.npy", IMAGES[0].numpy())
    overrides = [
        "data=files",
        "data.source=x.npy",
        "data.target=x.npy",
        "output=run",
        "method=icfm",
    ]
    cli("train", *overrides, "method.network=mine", "method.steps=1", "method.solver_steps=1")
    shutil.rmtree("mine")
    weights = get_network(bm.load("run", device="cpu")).unet.state_dict()
    torch.testing.assert_close(weights, unet.state_dict(), atol=2e-4, rtol=0)


def test_incompatible_unet_is_rejected(unet, tmp_path):
    unet.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    other = UNet1DModel(
        block_out_channels=(32,), down_block_types=("DownBlock1D",), up_block_types=()
    )
    for images, network, message in [
        (IMAGES.expand(-1, -1, 3, -1, -1), unet, r"1 channel.*\(3, 4, 4\)"),
        (IMAGES, str(tmp_path), "Cannot load the U-Net"),
        (IMAGES, str(tmp_path / "pickled"), "Cannot load the U-Net"),
        (IMAGES, other, "is a UNet1DModel"),
        (IMAGES, "unt", "Did you mean unet"),
    ]:
        with pytest.raises(bm.InputError, match=message):
            bm.fit(*images, "icfm", network=network, **QUICK_SETTINGS)


def test_unknown_config_key_is_ignored_as_in_diffusers(unet, tmp_path):
    unet.register_to_config(key_of_a_later_release=1)
    unet.save_pretrained(tmp_path / "unet")
    bridge = bm.fit(*IMAGES, "icfm", network=str(tmp_path / "unet"), lr=1e-12, **QUICK_SETTINGS)
    bridge.save(tmp_path / "model")
    loaded = get_network(bm.load(tmp_path / "model", device="cpu"))
    torch.testing.assert_close(loaded.unet.conv_in.weight, unet.conv_in.weight)
