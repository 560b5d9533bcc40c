"""The offsets that give each component its mass."""

import pytest
import torch

from bridgematch.potentials.mixture.assignment import balance_masses, refine_masses


@pytest.mark.parametrize("eps", [0.02, 0.3])
def test_refinement_moves_mass_between_separated_clusters(eps):
    x = 0.3 * torch.randn(2000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x += torch.tensor([-3.0, 3.0]).repeat(1000)
    centres, masses = x.new_tensor([-3.2, -2.8, 2.8, 3.2]), x.new_tensor([0.35, 0.3, 0.2, 0.15])
    values = centres[:, None] * x - centres[:, None] ** 2 / 2
    assignment = refine_masses(values, masses, eps, balance_masses(values, masses, eps))
    weights = ((values + assignment.offset[:, None]) / eps).softmax(0)
    torch.testing.assert_close(weights.mean(1), masses, atol=0.005, rtol=0)
