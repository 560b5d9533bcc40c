"""Fits that start from an existing model, with `start_from`."""

import numpy as np
import pytest
from helpers import sample_gaussians

import bridgematch as bm

X, Y = sample_gaussians(1, 1, 3000, 2)
ITERATIVE_SETTINGS = {"iterations": 2, "pairs": 3000, "solver_steps": 8}
INITIAL_SETTINGS = {
    "light_sbb": {"pca": 2, "backward": False},
    "icfm": {"steps": 200, "width": 32, "batch_size": 256},
    "dsbm_imf": {"steps": 120, "width": 32, "depth": 2, "batch_size": 256, **ITERATIVE_SETTINGS},
}


@pytest.fixture(scope="module", params=list(INITIAL_SETTINGS))
def initial_bridge(request):
    return bm.fit(X, 3 * Y, request.param, **INITIAL_SETTINGS[request.param])


@pytest.fixture(scope="module")
def small_flow():
    return bm.fit(X, Y, "icfm", steps=60, width=16)


def fine_tune(bridge, target, **settings):
    iterative_settings = ITERATIVE_SETTINGS if bridge.settings["name"] == "dsbm_imf" else {}
    return bm.fit(X, target, **{"start_from": bridge} | iterative_settings | settings)


def test_fine_tuning_starts_from_the_stored_weights(initial_bridge, tmp_path):
    initial_bridge.save(tmp_path / "model")
    bridge = fine_tune(initial_bridge, 3 * Y, start_from=tmp_path / "model", lr=1e-9, steps=2)
    expected = initial_bridge.transport(X, seed=0)
    np.testing.assert_allclose(bridge.transport(X, seed=0), expected, atol=1e-3)


def test_fine_tuning_adapts_a_copy_to_the_new_target(initial_bridge):
    initial_outputs = initial_bridge.transport(X, seed=0)
    outputs = fine_tune(initial_bridge, 2.5 * Y + 10, steps=100).transport(X, seed=0)
    assert (outputs.mean(), outputs.std()) == pytest.approx((10, 2.5), abs=0.15)
    np.testing.assert_array_equal(initial_bridge.transport(X, seed=0), initial_outputs)


@pytest.mark.parametrize(
    "data, settings, message",
    [
        (X, {"width": 32}, "width=16"),
        (X, {"method": "light_sb"}, "icfm"),
        (X, {"method": "sf2m"}, "method that it was fitted with"),
        (X[:, :1], {}, "start_from was fitted on"),
    ],
)
def test_change_of_architecture_is_rejected(small_flow, data, settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(data, data, start_from=small_flow, **settings)


def test_schrodinger_bridge_cannot_start_from_a_bass_bridge():
    with pytest.raises(bm.UnsupportedError, match=r"beta ?= ?inf"):
        bm.fit(X, Y, "light_sb", start_from=bm.fit(X, Y, steps=60))


@pytest.mark.usefixtures("brief_reports")
def test_command_line_inherits_the_type_of_process(cli):
    settings = {"steps": 60, "iterations": 1, "pairs": 200, "width": 8, "solver_steps": 4}
    bm.fit(X, Y, "dsbm_imf", generation="ode", **settings).save("model")
    data = ["data=gaussians", "data.dim=2", "data.rows=500", "data.test_rows=100"]
    cli("train", *data, "start_from=model", "method.steps=5", "output=run")
    expected = {"name": "dsbm_imf", "generation": "ode", "eps": None, "solver_steps": 4}
    assert expected.items() <= bm.load("run").settings.items()
