"""Regression methods on pixels and on patches."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import bridgematch as bm
from bridgematch.data.toys import draw_shapes
from bridgematch.maths.pairs import Pairs
from bridgematch.training.velocity import VelocityModule

DISCS, CROSSES = (draw_shapes(shape_name, 400) for shape_name in ("discs", "crosses"))


def convert_to_batch(images):
    return torch.tensor(images)[:, None] / 255


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")
@pytest.mark.parametrize("method", ["otcfm", "dsbm_imf", "alpha_dsbm"])
def test_unet_translates_pixels(method, device, tmp_path):
    generator = torch.Generator().manual_seed(0)
    source = torch.rand(64, 1, 1, 1, generator=generator).expand(-1, 1, 7, 6) / 2
    target = 0.2 * source.flip(0) + torch.linspace(0, 0.8, 6)
    method_settings = (
        {"blocks": 1} if method == "otcfm" else {"iterations": 1, "pairs": 64, "eps": 0.01}
    )
    small = {"width": 8, "depth": 2, "steps": 70, "lr": 0.02, "solver_steps": 5}
    small |= {"batch_size": 16, "check": False}
    bridge = bm.fit(
        source, target, method, preset="pixels_cpu", device=device, **small, **method_settings
    )
    output = bridge.transport(source, seed=0)
    assert (output.mean(0) - target.mean(0)).abs().mean() < 0.06
    bridge.save(tmp_path / "m")
    assert torch.allclose(
        bm.load(tmp_path / "m", device=device).transport(source, seed=0), output, atol=1e-4
    )


def test_style_learned_on_patches_applies_to_whole_images(tmp_path):
    def add_stripes(images, depth):
        return convert_to_batch(images) * (1 - depth * (torch.arange(16) % 2))

    source, target = add_stripes(DISCS, 0.1), add_stripes(DISCS[::-1].copy(), 0.6)
    small = {"patch": 6, "steps": 150, "blocks": 2, "width": 16}
    bm.fit(source, target, "otcfm", preset="patches", **small).save(tmp_path / "m")
    error = bm.load(tmp_path / "m").transport(source) - add_stripes(DISCS, 0.6)
    assert error.square().mean() < 0.25 * (source - add_stripes(DISCS, 0.6)).square().mean()


@pytest.fixture(scope="module")
def restored_module(tmp_path_factory):
    """A `pixels_fast` module from its checkpoint, with networks that still return almost zero."""
    saver = ModelCheckpoint(tmp_path_factory.mktemp("checkpoints"))
    settings = {"width": 8, "depth": 1, "steps": 1, "lr": 1e-9, "blocks": 1, "batch_size": 6}
    settings |= {"iterations": 1, "pairs": 4, "check": False, "callbacks": saver}
    with warnings.catch_warnings(action="ignore", category=bm.FitWarning):
        images = map(convert_to_batch, (DISCS, CROSSES))
        bm.fit(*images, "dsbm_imf", preset="pixels_fast", **settings)
    return VelocityModule.load_from_checkpoint(saver.best_model_path)


def test_loss_whitening_weights_detail_above_brightness(restored_module):
    def compute_loss(target):
        zeros = torch.zeros(1, 1, 16, 16)
        return restored_module.compute_loss(Pairs(zeros, zeros + target), torch.zeros(1), zeros)

    assert compute_loss(1.0) < 0.5 and compute_loss((-1.0) ** torch.arange(16)) > 2


def test_batch_has_distinct_pairs_without_antithetic_noise(restored_module):
    assert restored_module.batch_rows == 6


def test_loss_whitening_rejects_vectors():
    with pytest.raises(bm.InputError, match=r"loss_whitening=0.5 needs images .* shape \(2,\)"):
        bm.fit(
            *(bm.sample_toy(name, 50) for name in ("normal", "moons")), "icfm", loss_whitening=0.5
        )
