"""Custom optimisers and schedulers."""

import warnings
from functools import partial

import numpy as np
import pytest
from lightning.pytorch.callbacks import StochasticWeightAveraging, TQDMProgressBar
from small_fits import (
    SOURCE,
    StepRecorder,
    allow_unconverged_fits,
    fail_on_lightning_warnings,
    fit_small,
)
from torch.optim import SGD
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR

import bridgematch as bm

pytestmark = [fail_on_lightning_warnings, allow_unconverged_fits]

ONE_CYCLE = partial(OneCycleLR, max_lr=0.01, total_steps=15)


def record_learning_rates(callbacks=(), **settings):
    fit_small(callbacks=[recorder := StepRecorder(), *callbacks], steps=20, **settings)
    return recorder.learning_rates


def test_custom_optimiser_keeps_its_learning_rate():
    assert record_learning_rates(optimiser=partial(SGD, lr=0.03)) == [0.03] * 20


def test_custom_optimiser_takes_the_steps():
    bridge = fit_small(optimiser=partial(SGD, lr=0.0), steps=5)
    np.testing.assert_allclose(bridge.transport(SOURCE), SOURCE, atol=1e-5)


def test_lr_with_a_custom_optimiser_raises():
    with pytest.raises(bm.InputError, match="lr"):
        fit_small(optimiser=partial(SGD, lr=0.03), lr=0.1)


def test_custom_scheduler_advances_at_each_step():
    scheduler = partial(StepLR, step_size=10, gamma=0.5)
    rates = record_learning_rates(optimiser=partial(SGD, lr=0.03), scheduler=scheduler)
    assert rates == [0.03] * 10 + [0.015] * 10


def test_plateau_scheduler_advances_at_each_epoch():
    scheduler = partial(ReduceLROnPlateau, patience=2, threshold=0.9)
    settings = {"scheduler": scheduler, "validation": 0.1, "trainer": {"max_epochs": 5}}
    rates = record_learning_rates([TQDMProgressBar()], **settings)
    assert rates == pytest.approx([0.01] * 16 + [0.001] * 4)


def test_stochastic_weight_averaging_replaces_the_schedule():
    with warnings.catch_warnings(action="ignore"):
        rates = record_learning_rates([StochasticWeightAveraging(0.002, 0.5, 2)])
    assert rates[-1] == pytest.approx(0.002)


def test_scheduler_shorter_than_the_fit_raises():
    with pytest.raises(bm.InputError, match=r"ends after 15 steps.*60 \(4 phases of 15\)"):
        fit_small("dsbm_imf", scheduler=ONE_CYCLE)


def test_scheduler_as_long_as_the_fit_completes():
    assert fit_small(scheduler=ONE_CYCLE, steps=15).history[-1]["step"] == 15
