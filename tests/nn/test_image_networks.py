"""The patch U-Net, the transformer, the extractor and the discriminator."""

import pytest
import torch
from synthetic_images import draw_bars, draw_textures, measure_verticality, save_extractor

import bridgematch as bm
from bridgematch.nn import unet
from bridgematch.nn.discriminator import ImageDiscriminator
from bridgematch.nn.dit import DiT
from bridgematch.nn.extractor import FeatureExtractor
from bridgematch.nn.patch_unet import PatchUNet
from bridgematch.runtime.randomness import create_generator
from bridgematch.transforms.augmentation import PARAMETER_COUNT, augment_images, flip_randomly

IMAGES = draw_textures(6, 0)


@pytest.mark.parametrize("network_class", [PatchUNet, DiT])
@pytest.mark.parametrize("shape", [(1, 3, 3), (3, 36, 36), (4, 17, 70)])
def test_network_starts_at_zero_at_any_shape(network_class, shape):
    x = torch.randn(2, *shape, generator=create_generator(0))
    network = network_class(shape, 16, 2, paired=True, condition_shapes=[(3,)])
    assert torch.equal(network(x, torch.full((2,), 0.5), x), torch.zeros_like(x))


@pytest.mark.slow
@pytest.mark.parametrize("network", ["patch_unet", "dit"])
def test_flow_matching_changes_content_and_reloads(network, tmp_path, device):
    source, target = draw_bars(200, 0, False, side=8), draw_bars(200, 1, True, side=8)
    settings = {"network": network, "width": 32, "depth": 2, "steps": 100, "blocks": 2}
    bm.fit(source, target, "otcfm", **settings, device=device, check=False).save(tmp_path / "model")
    output = bm.load(tmp_path / "model", device=device).transport(draw_bars(64, 2, False, side=8))
    assert measure_verticality(output) == pytest.approx(1, abs=0.15)


@torch.no_grad()
@pytest.mark.parametrize("width, expected_sizes", [(8, [4, 1]), (16, [2, 2, 1])])
def test_wider_unet_samples_in_smaller_chunks(width, expected_sizes, monkeypatch):
    monkeypatch.setattr(unet, "MAX_ACTIVATION_COUNT", 4 * 8 * 16)
    network, sizes = unet.UNet((1, 4, 4), width, 1), []
    network.unet.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert len(network(torch.zeros(5, 1, 4, 4), torch.zeros(5))) == 5
    assert sizes == expected_sizes


def test_fused_extractor_equals_the_original_model(tmp_path):
    model = save_extractor(tmp_path)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = model.forward_intermediates(
        (IMAGES - mean) / std, [1, 2, 3], intermediates_only=True
    )
    extractor = FeatureExtractor(str(tmp_path), (16, 16), torch.full((3,), 0.4), 0.25)
    assert isinstance(extractor.network.layer1[0].bn1, torch.nn.Identity)
    torch.testing.assert_close(extractor((IMAGES - 0.4) / 0.25), expected, atol=1e-4, rtol=1e-4)


def test_each_adversarial_loss_has_gradients_only_for_its_own_network():
    discriminator = ImageDiscriminator([IMAGES], None, 8)
    generated = draw_textures(6, 1).requires_grad_()
    inputs = [generated, *discriminator.parameters()]
    for loss, is_generator in zip(
        discriminator(generated, IMAGES, False), (True, False), strict=True
    ):
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
        expected = [is_generator] + [not is_generator] * (len(inputs) - 1)
        assert [gradient is not None for gradient in gradients] == expected


def test_augmentation_shifts_by_an_eighth_of_the_side():
    parameters = torch.zeros(len(IMAGES), PARAMETER_COUNT)
    parameters[:, 3:] = torch.tensor([1.0, -1.0])
    assert torch.equal(augment_images(IMAGES, parameters)[..., :-2, 2:], IMAGES[..., 2:, :-2])


def test_flips_keep_pairs_aligned():
    x, negated = flip_randomly([IMAGES, -IMAGES], create_generator(0))
    assert torch.equal(x, -negated) and not torch.equal(x, IMAGES)
