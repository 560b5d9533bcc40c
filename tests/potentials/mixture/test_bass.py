"""The inverse of the Bass map."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mixture_potentials import create_random_potential

from bridgematch import NumericalError
from bridgematch.potentials.mixture import bass


@pytest.mark.slow
@settings(max_examples=60, deadline=None)
@given(
    beta=st.sampled_from([0.1, 1.0, 10.0, 1e3, math.inf]),
    t=st.floats(0, 1),
    shape=st.sampled_from([(1, False), (2, True), (2, False), (6, True), (8, True), (512, False)]),
    seed=st.integers(0, 1000),
)
def test_inverse_meets_tolerance(beta, t, shape, seed):
    potential, x = create_random_potential(shape[0], beta, shape[1], seed)
    error = (potential.apply_bass_map(t, potential.invert_bass_map(t, x)) - x).norm(dim=1)
    assert (error <= 1.01e-6 * (1 + x.norm(dim=1))).all()


@pytest.mark.parametrize("beta", [0.5, 100.0, math.inf])
def test_solution_has_weights_and_envelope_of_its_points(beta):
    potential, x = create_random_potential(beta=beta)
    bass_map = potential.get_bass_map(1.0)
    solution = bass_map.solve(x.T.contiguous(), 1e-7, 200)
    torch.testing.assert_close(solution.weights, bass_map.u.compute_weights(solution.y))
    torch.testing.assert_close(solution.envelope, potential.compute_envelope(1.0, x))


def test_non_convergence_raises_numerical_error(monkeypatch):
    potential, x = create_random_potential(beta=0.1)
    monkeypatch.setattr(bass, "MAX_ITERATIONS", 1)
    with pytest.raises(NumericalError, match="could not be inverted"):
        potential.invert_bass_map(1.0, x)


def test_solving_several_times_together_equals_solving_each():
    potential, x = create_random_potential(beta=0.5)
    times = torch.tensor([0.0, 1.0], dtype=torch.float64).view(2, 1, 1)
    bass_map = bass.BassMap(potential.build_quadratics(times), potential.beta)
    solution = bass_map.solve(torch.stack([x.T, -x.T]), 1e-8, 200)
    expected = torch.stack([potential.invert_bass_map(0.0, x), potential.invert_bass_map(1.0, -x)])
    torch.testing.assert_close(solution.y.mT, expected, atol=1e-4, rtol=0)
