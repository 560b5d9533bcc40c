"""Fits to samples whose partners are given."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import Affine, sample_gaussians
from PIL import Image

import bridgematch as bm
from bridgematch.data.toys import draw_shapes

X, HELD_OUT = sample_gaussians(1, 1, 3000, 2)
ROTATION = np.array([[0, 1], [-1, 0]])
SETTINGS = {"steps": 300, "width": 32, "depth": 2, "batch_size": 256}


@pytest.fixture(scope="module", params=["icfm", "sf2m"])
def rotation_bridge(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    bm.fit(X, X @ ROTATION, request.param, paired=True, **SETTINGS).save(path)
    return bm.load(path)


def test_rotation_is_learned_in_both_directions(rotation_bridge):
    rotated = HELD_OUT @ ROTATION
    assert np.square(rotation_bridge.transport(HELD_OUT, seed=0) - rotated).mean() < 0.01
    reverse_outputs = rotation_bridge.transport(rotated, reverse=True, seed=0)
    assert np.square(reverse_outputs - HELD_OUT).mean() < 0.01


def test_midpoint_has_the_variance_of_the_conditional_path(rotation_bridge):
    midpoints = (HELD_OUT + HELD_OUT @ ROTATION) / 2
    variance = (rotation_bridge.transport(HELD_OUT, 0.5, seed=0) - midpoints).var()
    expected = 0.25 / 4 if rotation_bridge.settings["name"] == "sf2m" else 0  # ε t (1 − t)
    assert variance == pytest.approx(expected, abs=0.008)


@pytest.mark.filterwarnings("ignore::bridgematch.FitWarning")
@pytest.mark.parametrize(
    "methods",
    [("icfm", "otcfm", "reflow", "sbcfm"), ("sf2m", "dsbm_imf", "dsb")],
    ids=["ode", "sde"],
)
def test_methods_of_one_equation_reduce_to_the_same_paired_fit(methods):
    settings = SETTINGS | {"steps": 3, "paired": True}
    expected, *others = (
        bm.fit(X, X @ ROTATION, method, **settings).transport(HELD_OUT[:8], seed=0)
        for method in methods
    )
    for outputs in others:
        np.testing.assert_array_equal(outputs, expected)


def test_sde_learns_noisy_pairs_whose_paths_cross():
    bridge = bm.fit(X, -X + 0.5 * HELD_OUT, "sf2m", paired=True, **SETTINGS)
    residual = bridge.transport(HELD_OUT, seed=0) + HELD_OUT
    assert (residual.mean(), residual.std()) == pytest.approx((0, 0.5), abs=0.07)


def test_ode_warns_about_pairs_whose_paths_cross():
    with pytest.warns(bm.FitWarning, match="paired MSE"):
        bm.fit(X, -X, "icfm", paired=True, **SETTINGS | {"steps": 100})


@pytest.mark.parametrize(
    "target, method, settings, message",
    [
        (X[:100], "icfm", {}, "3,000.*100"),
        (X, None, {}, "icfm.*sf2m"),
        (X, "fm", {}, "icfm.*sf2m"),
        (X, "sf2m", {"network": Affine()}, r"network\(x, t, start\)"),
        (X, "icfm", {"condition": (X[:, 0] > 0, X[:, 1] > 0)}, "same condition"),
    ],
)
def test_invalid_paired_fit_is_rejected(target, method, settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(X, target, method, paired=True, **settings)


@pytest.mark.usefixtures("brief_reports")
def test_holdout_and_validation_splits_keep_pairs_together(cli):
    np.save("a.npy", X)
    np.save("b.npy", X @ ROTATION)
    arguments = ["data=files", "data.source=a.npy", "data.target=b.npy", "data.paired=true"]
    arguments += ["method=icfm", "method.steps=200", "method.width=32", "method.batch_size=256"]
    arguments += ["validation=0.1", "trainer.val_check_interval=200", "output=run"]
    assert float(cli("train", *arguments).out.split("squared error")[1].split()[0]) < 0.01
    assert pd.read_csv("run/metrics.csv")["val/squared_error"].dropna().iloc[-1] < 0.01


@pytest.fixture
def image_arguments(cli):
    """Write images and their negatives under equal stems, and return the arguments of `train`."""
    for directory in "ab":
        Path(directory).mkdir()
    for index, disc in enumerate(draw_shapes("discs", 60, 8)):
        Image.fromarray(disc).save(f"a/{index}.png")
        Image.fromarray(255 - disc).save(f"b/{index}.bmp")
    arguments = ["data=images", "data.source=a", "data.target=b", "data.paired=true", "codec=none"]
    return [*arguments, "method=sf2m", "method.network=local", "method.width=8"]


@pytest.mark.usefixtures("brief_reports")
def test_image_files_are_paired_by_name(cli, image_arguments):
    training = ["method.batch_size=32", "method.steps=200", "method.lr=0.03", "sample_grids=0"]
    cli("train", *image_arguments, *training, "output=run")
    assert pd.read_json("run/metrics.json", typ="series")["squared_error"] < 0.002


def test_image_without_a_partner_is_rejected(cli, image_arguments):
    Path("b/7.bmp").unlink()
    assert "7.png has no file of the same name" in cli("train", *image_arguments, status=1).err
