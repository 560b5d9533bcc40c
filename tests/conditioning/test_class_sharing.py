"""A segment for each class, all of which share one built-in network."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    Affine,
    compute_paired_covariance,
    compute_schrodinger_covariance,
    sample_gaussians,
)

import bridgematch as bm

pytestmark = pytest.mark.usefixtures("brief_reports")
SMALL = {"width": 32, "batch_size": 256, "solver_steps": 8}
Z_0, Z_1 = sample_gaussians(1, 1, 6000)
CLASSES = np.array(["up", "down", "up"] * 2000)
SIGNS = np.where(CLASSES == "up", 1.0, -1.0)[:, None]
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::bridgematch.errors.FitWarning")


@pytest.fixture(scope="module")
def bridge():
    """From N(0, 1) to N(±1, 1). The class frequencies differ between the source and the target."""
    mask = (np.arange(6000) < 3000) | (CLASSES == "up")
    condition = CLASSES, CLASSES[mask]
    return bm.fit(Z_0, (Z_1 + SIGNS)[mask], "icfm", condition=condition, steps=500, **SMALL)


def test_each_class_gets_its_own_map(bridge):
    output = bridge.transport(Z_0, condition=CLASSES)
    assert np.abs(output - Z_0 - SIGNS).mean() < 0.1
    assert (output * SIGNS < 0).mean() == pytest.approx(0.159, abs=0.025)  # Φ(−1)


def test_guidance_separates_the_classes(bridge):
    assert (bridge.transport(Z_0, condition=CLASSES, guidance=3) * SIGNS < 0).mean() < 0.03


def test_zero_guidance_gives_the_pooled_target(bridge):
    output = bridge.transport(Z_0, condition=CLASSES, guidance=0)
    assert (output.mean(), output.var()) == pytest.approx((1 / 3, 2 - 1 / 9), abs=0.2)


def test_weights_are_stored_once(bridge):
    assert not any(name.startswith("leg.1") for name in bridge.state()[1])


def test_command_line_applies_guidance(bridge, cli):
    bridge.save("m")
    np.save("x.npy", Z_0[:9])
    cli("transport", "model=m", "input=x.npy", "output=y.npy", "condition=up", "guidance=2")
    expected = bridge.transport(Z_0[:9], condition="up", guidance=2)
    np.testing.assert_array_equal(np.load("y.npy"), expected)


def test_saved_and_exported_part_keeps_its_class(bridge, tmp_path):
    bridge.part("up").save(tmp_path / "part")
    part, x = bm.load(tmp_path / "part", device="cpu"), torch.tensor(Z_0[:9]).float()
    np.testing.assert_allclose(part.drift(x, 0.5), 1, atol=0.15)
    exported = part.export("drift").module()(x, 0.5 + 0 * x[:, 0])
    torch.testing.assert_close(exported, part.drift(x, 0.5))


def test_fine_tuning_keeps_the_classes(bridge):
    settings = {"condition": (CLASSES, CLASSES), "steps": 1, "lr": 1e-9}
    fine_tuned = bm.fit(Z_0, Z_1 + SIGNS, start_from=bridge, **settings)
    assert np.abs(fine_tuned.transport(Z_0, condition=CLASSES) - Z_0 - SIGNS).mean() < 0.15


def test_fine_tuning_without_classes_is_rejected(bridge):
    with pytest.raises(bm.InputError, match="one network for all classes"):
        bm.fit(Z_0, Z_1, start_from=bridge.part("up"))


@pytest.mark.slow
def test_distilled_dsbm_matches_the_schrodinger_bridge_of_each_class():
    stds = np.where(SIGNS > 0, 1.5, 0.8)
    settings = SMALL | {"steps": 180, "lr": 0.02, "iterations": 2, "pairs": 6000}
    settings |= {"distil_steps": 100, "condition": (CLASSES, CLASSES)}
    bridge = bm.fit(Z_0, stds * Z_1, "dsbm_imf", eps=1.0, calls=4, **settings)
    for name, std in ("up", 1.5), ("down", 0.8):
        output = bridge.transport(Z_0, condition=name, seed=0)
        assert compute_paired_covariance(Z_0, output) == pytest.approx(
            compute_schrodinger_covariance(1, std, 1), rel=0.08
        )
        assert output.std() == pytest.approx(std, rel=0.06)


@ignore_fit_warnings
@pytest.mark.parametrize("network", ["local", "unet"])
def test_image_network_receives_the_class(network):
    x, signs = torch.tensor(Z_0[:2400]).view(600, 1, 2, 2), torch.tensor(SIGNS[:600, None, None])
    settings = {"width": 8, "depth": 1, "batch_size": 32, "steps": 60, "solver_steps": 2}
    settings |= {"lr": 0.03, "paired": True, "condition": (CLASSES[:600], CLASSES[:600])}
    bridge = bm.fit(x, x + signs, "icfm", network=network, **settings)
    assert (bridge.transport(x, condition=CLASSES[:600]) - x - signs).square().mean() < 0.2


@ignore_fit_warnings
def test_many_classes_need_one_fit_per_interval():
    cells = pd.DataFrame({"x": Z_0[:, 0], "y": Z_1[:, 0], "day": np.arange(6000) // 2000})
    cells["type"] = [f"type {i % 20}" for i in range(6000)]
    settings = {"steps": 10, "blocks": 1, "solver_steps": 2, "validation": 0.1}
    settings |= {"trainer": {"max_epochs": 1}}
    bridge = bm.fit_course(cells, "day", "otcfm", condition="type", **settings)
    assert sum("loss" in key and "val" not in key for row in bridge.history for key in row) == 2
    assert len(bridge.transport(cells[:40])) == 40


@ignore_fit_warnings
@pytest.mark.parametrize("settings", [{"network": Affine()}, {"one_network": False}])
def test_unconditional_network_is_fitted_per_class_without_guidance(settings):
    bridge = bm.fit(Z_0, Z_1 + SIGNS, "icfm", condition=(CLASSES, CLASSES), steps=1, **settings)
    assert bridge.transport(Z_0, condition="down").mean() == pytest.approx(-1, abs=0.1)
    with pytest.raises(bm.InputError, match="guidance"):
        bridge.transport(Z_0, condition="up", guidance=2)


def test_negative_guidance_is_rejected(bridge):
    with pytest.raises(bm.InputError, match=r"guidance.*-1"):
        bridge.transport(Z_0, condition="up", guidance=-1)
