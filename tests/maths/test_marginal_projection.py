"""Projections of generated samples onto the true marginal."""

import pytest
import torch
from helpers import compute_relative_energy_distance, sample_gaussians

import bridgematch as bm
from bridgematch.maths.marginal_projection import project_moments, project_sliced


@pytest.mark.parametrize("dim", [1, 2, 50])
@pytest.mark.parametrize("project", [project_moments, project_sliced])
def test_projection_inverts_an_affine_error(project, dim):
    x, real = (torch.tensor(z) for z in sample_gaussians(1, 1, 5000, dim))
    projected = project(1.3 * x + 0.5, real, torch.Generator().manual_seed(0))
    assert (projected - x).square().mean().sqrt() < 0.15


def test_sliced_projection_corrects_more_than_the_moments():
    x, real = (torch.tensor(bm.sample_toy(name, 4000)) for name in ("normal", "8gaussians"))
    assert compute_relative_energy_distance(project_moments(x, real), real) > 0.02
    assert (
        compute_relative_energy_distance(
            project_sliced(x, real, torch.Generator().manual_seed(0)), real
        )
        < 5e-4
    )
