"""Draws in mixed precision, against the same draws in float64."""

from dataclasses import replace

import pytest
import torch
from mixture_potentials import create_random_potential

from bridgematch.bridges.mixture import MixtureModel
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.potentials.mixture.mixed_precision import MixedPrecisionPotential


def sample_in_both_precisions(potential, x):
    return [
        sampler.sample_x_path(x, [0.5, 1.0], torch.Generator().manual_seed(0))
        for sampler in (MixedPrecisionPotential.from_potential(potential), potential)
    ]


@pytest.mark.parametrize("beta", [5.0, 100.0])
def test_seeded_draws_differ_by_small_fraction_of_noise(beta):
    potential, x = create_random_potential(12, beta, count=20, point_count=1000)
    mixed, exact = sample_in_both_precisions(potential, x)
    errors = (mixed - exact).norm(dim=2) / potential.eps**0.5
    assert 0 < errors.median() < 0.005
    assert (errors < 0.05).double().mean() > 0.99  # A few draws select another component.


def test_logits_too_large_for_float32_use_float64():
    potential, x = create_random_potential(12, 100.0, point_count=100)
    assert torch.equal(*sample_in_both_precisions(replace(potential, eps=1e-6), x))


def test_points_that_require_gradients_use_float64():
    potential, x = create_random_potential(12, 100.0, point_count=100)
    mixed, exact = sample_in_both_precisions(potential, x.requires_grad_())
    torch.testing.assert_close(mixed, exact)


@pytest.mark.parametrize("has_key", [True, False])
def test_only_stored_models_with_the_key_use_mixed_precision(has_key):
    potential, x = create_random_potential(12, 100.0, point_count=100)
    config, tensors = MixtureModel(potential).get_state()
    if not has_key:
        del config["mixed_precision"]
    model = MixtureModel.from_state((config, tensors), (12,), None)
    path = model.sample(x, [0.5, 1.0], SamplingOptions(), torch.Generator().manual_seed(0))
    assert torch.equal(path, sample_in_both_precisions(potential, x)[not has_key])
