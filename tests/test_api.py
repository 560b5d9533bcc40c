"""`bm.fit`: types, units, seeds, global state and invalid input."""

import logging
import math
import os
import random
import signal

import numpy as np
import pandas as pd
import pytest
import torch

import bridgematch as bm

SOURCE, TARGET = bm.sample_toy("normal", 600), bm.sample_toy("moons", 500)
SETTINGS = {
    "light_sbb": {"steps": 60, "components": 6},
    "sf2m": {"steps": 100, "blocks": 1, "block": 256, "width": 32, "batch_size": 128},
}


@pytest.fixture(scope="module")
def bridge():
    return bm.fit(SOURCE, TARGET, "light_sb", steps=60)


@pytest.fixture(scope="module", params=SETTINGS)
def reference(request):
    """A method's name, and the seeded output of its fit to the unmodified data."""
    fitted = bm.fit(SOURCE, TARGET, request.param, **SETTINGS[request.param])
    return request.param, fitted.transport(SOURCE, seed=0)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e-2, -10), (1e9, 7e11)])
def test_fit_is_invariant_to_units(reference, scale, offset):
    method, expected = reference
    source, target = SOURCE * scale + offset, TARGET * scale + offset
    output = bm.fit(source, target, method, check=False, **SETTINGS[method]).transport(
        source, seed=0
    )
    assert np.median(abs((output - offset) / scale - expected)) < 1e-3


def get_global_state():
    loggers = [logging.getLogger(name) for name in ("", "lightning", "lightning.pytorch")]
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        torch.get_num_threads(),
        [(logger.level, list(logger.handlers)) for logger in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        dict(os.environ),
    )


def test_fit_has_no_side_effects(reference, tmp_path, monkeypatch, capfd):
    method, _ = reference  # That first fit has done the imports, which may configure loggers.
    monkeypatch.chdir(tmp_path)
    initial_state, source = get_global_state(), SOURCE.copy()
    bm.fit(source, TARGET, method, **SETTINGS[method]).transport(source)
    assert get_global_state() == initial_state
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    np.testing.assert_array_equal(source, SOURCE)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_same_seed_gives_same_fit_with_autograd_disabled(reference, mode):
    method, expected = reference
    with mode():
        source, target = torch.tensor(SOURCE), torch.tensor(TARGET)
        fitted = bm.fit(source, target, method, check=False, **SETTINGS[method])
        np.testing.assert_array_equal(fitted.transport(source, seed=0), expected)


def test_other_seed_gives_other_fit(bridge):
    other = bm.fit(SOURCE, TARGET, "light_sb", steps=60, seed=1, check=False)
    assert not np.allclose(other.transport(SOURCE, seed=0), bridge.transport(SOURCE, seed=0))


def test_transport_without_seed_draws_new_noise(bridge):
    assert not np.allclose(bridge.transport(SOURCE), bridge.transport(SOURCE))


def test_data_frames_are_matched_by_name_and_keep_other_columns(bridge):
    source = pd.DataFrame(SOURCE, columns=["a", "b"]).assign(label="x", cell_id=range(600))
    target = pd.DataFrame({"B ": TARGET[:, 1], "A": TARGET[:, 0]})
    table_bridge = bm.fit(
        source, target, "light_sb", steps=60, standardise=False, kinds="real", check=False
    )
    x = source[["label", "b", "cell_id", "a"]].iloc[::-1]
    original = x.copy()
    output = table_bridge.transport(x, seed=0)
    np.testing.assert_allclose(
        output[["a", "b"]], bridge.transport(SOURCE[::-1], seed=0), atol=1e-3
    )
    pd.testing.assert_frame_equal(output[["label", "cell_id"]], x[["label", "cell_id"]])
    pd.testing.assert_frame_equal(x, original)
    assert list(output) == list(x)


def test_single_column_keeps_its_container_shape_and_type():
    bridge = bm.fit(SOURCE[:, 0], pd.Series(TARGET[:, 0]), "light_sb", steps=60)
    assert bridge.transport(SOURCE[:, 0]).shape == (600,)
    assert bridge.transport(SOURCE[:, :1].astype("float32")).dtype == np.float32
    assert bridge.transport(pd.Series([1, 2], name="x", index=[7, 9])).index.tolist() == [7, 9]
    assert bridge.transport(np.empty((0, 1))).shape == (0, 1)


def insert_into_target(value):
    x = TARGET.copy()
    x[7, 1] = value
    return x


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.ones((9, 3)), "target: has 3 feature column.*2"),
        (insert_into_target(np.nan), "target: row 8, column 2 is nan"),
        (insert_into_target(-np.inf), "row 8, column 2 is -inf"),
        (np.empty((0, 2)), "target: is empty"),
        ([[1, 2], [3]], "all of one length"),
        (TARGET.astype(complex), "real numbers"),
        (pd.DataFrame({"a": [1, 2, 3], "b": ["1", "oops", "3"]}), "row 2, column 'b' is 'oops'"),
    ],
)
def test_invalid_data_is_reported(target, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(SOURCE, target)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 0}, "eps must be"),
        ({"eps": math.nan}, "eps must be"),
        ({"eps": 1e-20}, "out of proportion"),
        ({"beta": -1}, "beta must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"betta": 1}, "Did you mean beta"),
        ({"method": "lightsbb"}, "Did you mean light_sbb"),
        ({"method": "light_sb", "beta": 3}, "use light_sbb"),
        ({"method": "icfm", "eps": 1}, "sf2m"),
        ({"method": "sf2m", "solver": "rk4"}, "solver"),
        ({"perturbation": "shift"}, "dsbm_imf"),
        ({"components": 10**7}, "limited to"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_invalid_setting_is_reported(settings, message):
    with pytest.raises(bm.InputError, match=message):
        bm.fit(SOURCE, TARGET, **settings)


@pytest.mark.parametrize("source", [2 * SOURCE, (TARGET - TARGET.mean(0)) / TARGET.std(0)])
def test_fm_rejects_source_that_is_not_standard_normal(source):
    with pytest.raises(bm.UnsupportedError, match="icfm"):
        bm.fit(np.tile(source, (10, 1)), TARGET, "fm")


def test_fit_with_too_few_steps_warns_and_returns():
    with pytest.warns(bm.FitWarning, match="steps=2 is too few.*far from"):
        assert bm.fit(SOURCE, TARGET, "icfm", steps=2).transport(SOURCE).shape == SOURCE.shape


@pytest.mark.parametrize("settings", [{"components": 2, "covariance": "full"}, {"method": "icfm"}])
def test_divergence_raises(settings):
    with pytest.raises(bm.NumericalError, match="diverged"):
        bm.fit(SOURCE[:50], TARGET[:50], lr=1e6, steps=4, batch_size=16, **settings)


@pytest.mark.parametrize("name", bm.__all__)
def test_public_name_is_importable(name):
    assert getattr(bm, name).__name__ == name
