"""The parts of the Gaussian-process effects: dose clusters and the kernel."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import Matern

from bridgematch.conditioning.effects.doses import merge_dose_clusters
from bridgematch.conditioning.effects.kernel import ConditionSpace


def test_dose_cluster_is_merged_unless_the_samples_change_within_it():
    rng = np.random.default_rng(0)
    dose = torch.tensor(np.repeat([0.1, 0.3, 10], 500) * rng.lognormal(0, 0.02, 1500))
    x = torch.tensor(rng.normal(size=(1500, 3))) + 5 * (dose * (dose > 5))[:, None]
    merged = merge_dose_clusters(dose, x)
    assert merged[:1000].unique().tolist() == pytest.approx([0.1, 0.3], rel=0.01)
    assert merged[1000:].equal(dose[1000:])


def test_uniform_doses_are_not_merged():
    rng = np.random.default_rng(0)
    dose = torch.tensor(rng.random(1500))
    assert merge_dose_clusters(dose, torch.tensor(rng.normal(size=(1500, 3)))).equal(dose)


def test_dose_kernel_equals_scikit_learn_matern():
    doses = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]
    theta = torch.tensor([[-99, -99, 0, np.log(0.4), -20]], dtype=torch.float64)
    kernel = ConditionSpace.fit(doses, 9, 0).compute_kernel(doses, doses, theta)
    np.testing.assert_allclose(kernel, 1 + Matern(0.4, nu=2.5)(doses.numpy()), atol=1e-6)
