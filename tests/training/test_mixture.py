"""Both objectives of `MixtureModule`, against exact Gaussian bridges."""

from dataclasses import replace

import pytest
import torch
from helpers import compute_paired_covariance, sample_gaussians
from lightning.pytorch import Trainer
from mixture_potentials import GAUSSIAN_CASES

from bridgematch.maths.pairs import Pairs
from bridgematch.potentials.mixture.initialisation import initialise_potential
from bridgematch.training.iterative import IterativeMatching
from bridgematch.training.mixture import MixtureModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.schedules import SCHEDULES


@pytest.mark.parametrize("objective, stage_count, steps", [("dual", 1, 200), ("matching", 28, 15)])
@pytest.mark.parametrize("case", GAUSSIAN_CASES[3:])
def test_objective_converges_from_wrong_initial_potential(objective, stage_count, steps, case):
    x_0, x_1 = (torch.tensor(x).float() for x in sample_gaussians(case.source_std, case.target_std))
    generator = torch.Generator().manual_seed(0)
    initial = initialise_potential(x_0, x_1, 1, False, case.eps, case.beta, generator)
    exact = initial.potential
    initial = replace(
        initial, potential=replace(exact, excess=3 * exact.excess, end=exact.end + 0.3)
    )
    optimisation = Optimisation(steps, 0.05, 4096, last_lr_share=0.1)
    module = MixtureModule(initial, Pairs(x_0, x_1, False), optimisation, objective)
    callbacks = [IterativeMatching(SCHEDULES["forward"], stage_count)] if stage_count > 1 else []
    Trainer(max_epochs=-1, barebones=True, accelerator="cpu", callbacks=callbacks).fit(module)
    with torch.no_grad():
        potential, x = module.fitted(), x_0.repeat(20, 1)
        y = potential.sample_x_path(x, [1.0], generator)[0]
        first, last = potential.compute_envelope(0.0, x_0), potential.compute_envelope(1.0, x_1)
    assert compute_paired_covariance(x, y) == pytest.approx(case.covariance, rel=0.01)
    assert last.mean() - first.mean() == pytest.approx(case.cost, rel=0.01)
