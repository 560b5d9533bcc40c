"""Inpainting with exact Gaussian velocities, against the conditional distribution."""

import pytest
import torch
from gaussian_networks import GaussianPredictor

from bridgematch.maths.fields import Fields
from bridgematch.maths.inpainting import inpaint
from bridgematch.maths.normalisation import Normalisation
from bridgematch.maths.paths import create_path
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.runtime.randomness import create_generator

COVARIANCE = 0.9 ** (torch.arange(5) - torch.arange(5)[:, None]).abs()
OBSERVED = torch.tensor([1.0, 1.5, torch.nan, torch.nan, 0.8])
MASK = ~OBSERVED.isnan()


@pytest.fixture(
    scope="module", params=["linear", "gaussian_source", "cosine", "variance_preserving"]
)
def samples(request):
    path, generator = create_path(request.param), create_generator(0)
    fields = Fields(
        GaussianPredictor(path, COVARIANCE),
        "flow",
        solver="midpoint",
        path=path,
        normalisation=Normalisation(torch.zeros(2, 1), 1.0),
        has_noise_source=True,
    )
    x_0 = torch.randn(2000, 5, generator=generator)
    options = SolverOptions(observed=OBSERVED.expand_as(x_0), mask=MASK.expand_as(x_0))
    return inpaint(fields, x_0, [1.0], generator, options)[0]


def test_known_entries_equal_the_observation(samples):
    assert (samples[:, MASK] == OBSERVED[MASK]).all()


def test_unknown_entries_have_the_conditional_moments(samples):
    gain = COVARIANCE[~MASK][:, MASK] @ COVARIANCE[MASK][:, MASK].inverse()
    covariance = COVARIANCE[~MASK][:, ~MASK] - gain @ COVARIANCE[MASK][:, ~MASK]
    unknown = samples[:, ~MASK]
    torch.testing.assert_close(unknown.mean(0), gain @ OBSERVED[MASK], atol=0, rtol=0.04)
    torch.testing.assert_close(unknown.std(0), covariance.diag().sqrt(), atol=0, rtol=0.05)
