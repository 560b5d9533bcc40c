"""Lightning's callbacks, trainer arguments and validation work through `fit`."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Affine
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from small_fits import (
    SMALL_SETTINGS,
    SOURCE,
    TARGET,
    StepRecorder,
    allow_unconverged_fits,
    fail_on_lightning_warnings,
    fit_small,
)

import bridgematch as bm
from bridgematch.maths.losses import FLOW, Loss

pytestmark = [fail_on_lightning_warnings, allow_unconverged_fits]


@pytest.fixture(scope="module", params=SMALL_SETTINGS)
def recorded_fit(request):
    recorder = StepRecorder()
    return request.param, fit_small(request.param, callbacks=[recorder]), recorder


def test_callback_sees_every_step(recorded_fit):
    assert recorded_fit[2].steps == list(range(60))


def test_callback_sees_real_batches(recorded_fit):
    x_0, x_1 = map(torch.cat, zip(*recorded_fit[2].batches[:15], strict=True))
    assert float(x_1.std() / x_0.std()) == pytest.approx(2, rel=0.05)


def test_fused_steps_equal_single_steps(recorded_fit):
    method, unfused, _ = recorded_fit
    fused = fit_small(method)
    np.testing.assert_array_equal(*(b.transport(SOURCE, seed=0) for b in (unfused, fused)))
    assert unfused.history == fused.history


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer": {"gradient_clip_val": 0.01}},
        {"clip": 0.01},
        {"trainer": {"gradient_clip_val": 0.01, "precision": "bf16-mixed"}},
    ],
)
def test_gradients_are_clipped(settings):
    fit_small(callbacks=[recorder := StepRecorder()], steps=10, **settings)
    assert max(recorder.gradient_norms) == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("method", ["icfm", "dsbm_imf"])
def test_accumulation_uses_several_batches_in_each_step(method):
    recorder = StepRecorder()
    bridge = fit_small(method, callbacks=[recorder], trainer={"accumulate_grad_batches": 2})
    assert recorder.steps == sorted(2 * list(range(60)))
    assert not torch.equal(recorder.batches[0].x_0, recorder.batches[1].x_0)
    assert bridge.transport(SOURCE, seed=0).std() == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize(
    "settings, epoch_count, step_count",
    [
        ({"trainer": {"max_steps": 35}, "steps": None}, 18, 35),
        ({"trainer": {"max_epochs": 3}, "steps": 30}, 3, 30),
    ],
)
def test_trainer_arguments_set_the_length(settings, epoch_count, step_count):
    end_steps = []
    callback = LambdaCallback(on_train_epoch_end=lambda t, m: end_steps.append(t.global_step))
    fit_small(callbacks=callback, **settings)
    assert (len(end_steps), end_steps[-1]) == (epoch_count, step_count)


@pytest.mark.parametrize("method", SMALL_SETTINGS)
def test_validation_logs_metrics_and_figures_after_each_epoch(method, tmp_path):
    logger = CSVLogger(tmp_path, "", "")
    bridge = fit_small(method, validation=0.2, logger=logger, trainer={"max_epochs": 2})
    log = pd.read_csv(tmp_path / "metrics.csv").dropna(subset="val/loss")
    assert list(log.step) == [30, 60] and len(list(tmp_path.glob("validation/*.png"))) == 2
    assert bridge.history[-1]["step"] == 60
    assert abs(log["val/energy_distance"].iloc[-1]) < 0.05


def test_validation_loss_reaches_the_gaussian_minimum():
    rows = [row for row in fit_small(validation=0.2).history if "val/loss" in row]
    assert len(rows) == 20 and rows[0]["val/energy_distance"] > 0.1
    # The minimum is π/2 times the product of the two normalised standard deviations.
    assert rows[-1]["val/loss"] == pytest.approx(np.pi / 2.5, rel=0.1)


def test_validation_uses_the_data_units_and_column_names():
    source, target = (pd.DataFrame(1000 * x + 50, columns=["a", "b"]) for x in (SOURCE, TARGET))
    outputs = []
    callback = LambdaCallback(
        on_validation_end=lambda _, module: outputs.append(module.bridge().transport(source))
    )
    held_out = source[["b", "a"]], target[["b", "a"]].assign(a=target.a + 20_000)
    settings = SMALL_SETTINGS["icfm"] | {"callbacks": [callback], "trainer": {"max_epochs": 1}}
    bridge = bm.fit(source, target, "icfm", validation=held_out, check=False, **settings)
    pd.testing.assert_frame_equal(outputs[-1], bridge.transport(source))
    assert 30_000 < bridge.history[-1]["val/energy_distance"] < 40_000


def test_early_stopping_stops_each_segment_separately():
    callback = EarlyStopping("val/loss", patience=2, min_delta=100)
    settings = SMALL_SETTINGS["icfm"] | {"validation": 0.1, "callbacks": [callback], "check": False}
    bridge = bm.fit_course({0: SOURCE, 1: TARGET, 2: SOURCE}, method="icfm", **settings)
    for name in ("leg0/val/loss", "leg1/val/loss"):
        assert [row["step"] for row in bridge.history if name in row] == [3, 6, 9]


def test_monitoring_validation_without_validation_data_raises():
    with pytest.raises(bm.InputError, match="validation="):
        fit_small(callbacks=[EarlyStopping("val/loss")])


def test_named_loss_terms_are_summed_and_logged():
    def compute_terms(fields, sample, reverse):
        return {"flow": FLOW.value(fields, sample, reverse), "constant": torch.tensor(3.0)}

    settings = {"steps": 10, "validation": 0.1, "trainer": {"max_epochs": 1}}
    training, validation = fit_small(loss=Loss("flow", compute_terms), **settings).history
    expected = fit_small(**settings).history[0]["loss"]
    assert (training["loss/flow"], training["loss/constant"]) == (expected, 3)
    assert training["loss"] == pytest.approx(expected + 3)
    assert validation["val/loss"] == pytest.approx(validation["val/loss/flow"] + 3)


def test_frozen_parameters_stay_frozen_through_fine_tuning():
    network = Affine()
    network.features.requires_grad_(False)
    first = bm.fit(SOURCE, TARGET, "icfm", network=network, steps=5, check=False)
    for bridge in (first, bm.fit(SOURCE, TARGET, start_from=first, steps=5, check=False)):
        (trained,) = bridge.first_segment.model.network.networks
        assert torch.equal(trained.features.weight, network.features.weight)
        assert not torch.equal(trained.gain.weight, network.gain.weight)


def test_fully_frozen_network_raises():
    with pytest.raises(bm.InputError, match="nothing to train"):
        fit_small(network=Affine().requires_grad_(False))


def test_lightning_warnings_reach_the_caller():
    network = Affine()
    network.features.eval()
    with warnings.catch_warnings(action="always"), pytest.warns(match="in eval mode"):
        fit_small(network=network, steps=2)


def test_iterative_fit_warns_if_stopped_early():
    with pytest.warns(bm.FitWarning, match="stopped in phase 1 of 4"):
        fit_small("dsbm_imf", trainer={"max_steps": 15})


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"trainer": {"gradient_clip": 1}}, r"Did you mean .*gradient_clip_val"),
        ({"trainer": {"gradient_clip_val": 1}, "steps_per_execution": 10}, "manual optimization"),
        ({"trainer": {"min_steps": 999}}, "min_steps=999 exceeds the 60 steps"),
        ({"trainer": {"precision": "64-true"}}, "precision='64-true'"),
        ({"trainer": {"val_check_interval": 500}, "validation": 0.1}, "500 exceeds the 60 batches"),
    ],
)
def test_unusable_trainer_argument_raises(settings, message):
    with pytest.raises(bm.InputError, match=message):
        fit_small(**settings)


def test_failed_fit_restores_nondeterministic_algorithms():
    with pytest.raises(bm.InputError, match="min_steps"):
        fit_small(trainer={"min_steps": 999, "deterministic": True})
    assert not torch.are_deterministic_algorithms_enabled()
