"""Lightning checkpoints rebuild a module, and resume a fit exactly."""

import warnings

import numpy as np
import pytest
import torch
from helpers import Affine
from lightning.pytorch.callbacks import ModelCheckpoint
from small_fits import (
    SMALL_SETTINGS,
    SOURCE,
    X_0,
    X_1,
    allow_unconverged_fits,
    create_trainer,
    fail_on_lightning_warnings,
    fit_small,
)
from torch.utils.data import DataLoader, TensorDataset

import bridgematch as bm
from bridgematch.maths.fields import Fields
from bridgematch.maths.loss_weights import MinSnrLossWeight
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import CosinePath, LinearPath
from bridgematch.maths.time_samplers import LogitNormalTimeSampler
from bridgematch.training.mixture import MixtureModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.velocity import VelocityModule

pytestmark = [fail_on_lightning_warnings, allow_unconverged_fits]


@pytest.mark.parametrize("method", SMALL_SETTINGS)
def test_checkpoint_loads_without_arguments(method, tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val/loss", save_top_k=-1)
    bridge = fit_small(method, validation=0.1, callbacks=[saver], pca=2, trainer={"max_epochs": 2})
    losses = [row["val/loss"] for row in bridge.history if "val/loss" in row]
    assert saver.best_model_score == pytest.approx(min(losses))
    module_class = MixtureModule if method == "light_sbb" else VelocityModule
    loaded = module_class.load_from_checkpoint(list(saver.best_k_models)[-1]).bridge()
    np.testing.assert_array_equal(*(b.transport(SOURCE, seed=0) for b in (loaded, bridge)))


def test_checkpoint_stores_the_parts_of_the_method(tmp_path):
    parts = {"path": "cosine", "time_sampler": {"name": "logit_normal", "std": 0.5}}
    saver = ModelCheckpoint(tmp_path)
    fit_small(steps=2, callbacks=saver, loss_weight="min_snr", prediction="noise", **parts)
    module = VelocityModule.load_from_checkpoint(saver.best_model_path)
    assert (module.path, module.time_sampler) == (CosinePath(), LogitNormalTimeSampler(std=0.5))
    assert (module.loss_weight, module.fields.prediction.name) == (MinSnrLossWeight(), "noise")


def create_flow_module():
    data = Pairs(X_0, X_1, paired=False)
    return VelocityModule(Fields(Affine(), "flow"), LinearPath(), data, Optimisation(60, 0.02, 128))


@pytest.fixture(scope="module")
def custom_network_run(tmp_path_factory):
    """A module that a plain `Trainer` has fitted, and its checkpoint at step 45 of 60."""
    saver = ModelCheckpoint(tmp_path_factory.mktemp("checkpoints"), every_n_train_steps=45)
    create_trainer(callbacks=[saver], enable_checkpointing=True).fit(module := create_flow_module())
    return module, saver.best_model_path


def test_plain_trainer_resumes_exactly(custom_network_run):
    uninterrupted, path = custom_network_run
    with warnings.catch_warnings(action="ignore"):  # The checkpoint's callback is absent.
        create_trainer().fit(resumed := create_flow_module(), ckpt_path=path)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_checkpoint_of_a_custom_network_needs_that_network(custom_network_run):
    with pytest.raises(bm.InputError, match="network="):
        VelocityModule.load_from_checkpoint(custom_network_run[1])
    module = VelocityModule.load_from_checkpoint(custom_network_run[1], network=Affine())
    assert float(module.bridge().transport(X_0).std()) == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("saved, resumed", [(1, 1), (1, 5), (5, 1)])
def test_fit_resumes_exactly_with_any_steps_per_execution(saved, resumed, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=25, save_top_k=-1)
    with warnings.catch_warnings(action="ignore"):  # Lightning's advice about `saver`
        expected = fit_small("dsbm_imf", callbacks=saver, steps_per_execution=saved)
        path = tmp_path / "step=25.ckpt"
        actual = fit_small("dsbm_imf", ckpt_path=path, steps_per_execution=resumed)
    np.testing.assert_array_equal(*(b.transport(SOURCE, seed=0) for b in (expected, actual)))
    assert actual.history == expected.history


def test_module_from_fit_rejects_a_loader(tmp_path):
    fit_small(steps=2, callbacks=[saver := ModelCheckpoint(tmp_path)])
    module = VelocityModule.load_from_checkpoint(saver.best_model_path, "cpu")
    with pytest.raises(bm.InputError, match="start_from"), warnings.catch_warnings(action="ignore"):
        create_trainer().validate(module, DataLoader(TensorDataset(X_0, X_1), 500))
