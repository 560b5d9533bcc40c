"""`VelocityModule` with the caller's own `Trainer` and loaders."""

import pytest
import torch
from helpers import compute_paired_covariance, compute_schrodinger_covariance
from small_fits import SOURCE, X_0, X_1, create_trainer, fail_on_lightning_warnings
from torch.utils.data import DataLoader

from bridgematch.data.samplers import Pairing
from bridgematch.maths.couplings import ExactCoupling, IndependentCoupling
from bridgematch.maths.fields import Fields
from bridgematch.maths.losses import DRIFT
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import BrownianBridgePath, LinearPath
from bridgematch.nn.mlp import MLP
from bridgematch.training.iterative import IterativeMatching
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.schedules import SCHEDULES
from bridgematch.training.velocity import VelocityModule

pytestmark = fail_on_lightning_warnings

ROTATED = torch.stack([-X_0[:, 1], X_0[:, 0]], 1)


def create_loader(x_0, x_1, batch_size):
    """Return a loader that indexes whole batches, which is faster than collating samples."""
    return DataLoader(range(len(x_0)), batch_size, True, collate_fn=lambda i: (x_0[i], x_1[i]))


def create_flow_module(steps, pairing):
    torch.manual_seed(0)
    fields = Fields(MLP((2,), 32, depth=2), "flow", solver_steps=6)
    return VelocityModule(
        fields, LinearPath(), None, Optimisation(steps, 0.02, 128), "flow", pairing
    )


def compute_squared_error(module, expected):
    return float((module.bridge().transport(X_0) - expected).square().mean())


def test_loader_pairs_are_kept_by_default():
    module, loader = create_flow_module(200, None), create_loader(X_0, ROTATED, 128)
    create_trainer().fit(module, loader, DataLoader([(X_0, ROTATED)], batch_size=None))
    assert compute_squared_error(module, ROTATED) < 0.005
    assert module.history[-1]["val/loss"] < 0.01


def test_independent_pairing_discards_loader_pairs():
    module = create_flow_module(60, Pairing(IndependentCoupling()))
    create_trainer().fit(module, create_loader(X_0, ROTATED, 128))
    assert compute_squared_error(module, ROTATED) == pytest.approx(2, rel=0.1)


def test_exact_pairing_of_a_loader_learns_the_optimal_map():
    module = create_flow_module(200, Pairing(ExactCoupling()))
    create_trainer(barebones=True).fit(module, create_loader(X_0, X_1, 128))
    assert (module.average.sample(X_0, [1.0])[0] - 2 * X_0).abs().mean() < 0.08


def test_iterative_matching_with_a_loader_trains_on_generated_pairs():
    torch.manual_seed(0)
    fields = Fields(MLP((2,), 16, depth=1), DRIFT.roles, 0.5, solver_steps=8)
    data, optimisation = Pairs(X_0, X_1, paired=False), Optimisation(100, 0.02, 256)
    module = VelocityModule(fields, BrownianBridgePath(0.5), data, optimisation, DRIFT)
    callback = IterativeMatching(SCHEDULES["imf"], iterations=3, pairs=4000)
    create_trainer(callbacks=[callback]).fit(module, create_loader(X_0, X_1, 256))
    actual = compute_paired_covariance(SOURCE, module.bridge().transport(SOURCE, seed=0))
    # The exact value is 1.77, and one phase on independent pairs gives 1.64.
    assert actual == pytest.approx(compute_schrodinger_covariance(1, 2, 0.5), abs=0.06)
