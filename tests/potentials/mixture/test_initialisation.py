"""Moment matching, and the removal of components that would reveal a sample."""

import math
from dataclasses import replace

import torch

from bridgematch.potentials.mixture.initialisation import (
    MomentMatching,
    find_anonymous_components,
    initialise_potential,
)
from bridgematch.potentials.mixture.potential import MixturePotential


def test_refinement_moves_starts_to_means_of_their_source_samples():
    generator = torch.Generator().manual_seed(0)
    x_0, x_1 = torch.randn(2, 2000, 8, generator=generator, dtype=torch.float64)
    x_1 = 0.7 * x_1 + 0.5 * x_1.sign()

    def compute_error(options):
        generator.manual_seed(1)
        initial = initialise_potential(x_0, x_1, 10, True, 0.5, math.inf, generator, options)
        weights = initial.potential.compute_component_weights(x_0)
        return (weights @ x_0 / weights.sum(1, keepdim=True) - initial.potential.start).norm()

    options = MomentMatching(round_count=2, source_step=0.3)
    assert compute_error(replace(options, refinement_count=8)) < 0.2 * compute_error(options)


def test_component_on_one_sample_is_removed():
    x = torch.tensor([[0.1], [-0.2], [0.3], [0.0], [-0.1], [0.2], [9.0]], dtype=torch.float64)
    centres = x.new_tensor([[0.0], [9.0]])
    excess, offset = torch.full_like(centres, 0.1), x.new_zeros(2)
    potential = MixturePotential(centres, centres, excess, offset, None, 1.0, math.inf)
    assert find_anonymous_components(potential, x).tolist() == [0]
