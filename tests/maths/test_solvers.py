"""The convergence order, the time grids and the failures of the ODE and SDE solvers."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

import bridgematch as bm
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.maths.solvers import solve, solve_ode, solve_sde
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.runtime.randomness import create_generator

ONE = torch.ones(1, 1, dtype=torch.float64)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "solver, order", [("euler", 1), ("midpoint", 2), ("heun", 2), ("adams", 3), ("rk4", 4)]
)
def test_ode_solver_has_its_order(solver, order, reverse):
    def compute_velocity(t, x):
        return -(1 + t) * x**2 / 4

    def compute_error(steps):
        end = solve_ode(compute_velocity, ONE, [1.0 - reverse], reverse, solver, steps)
        return abs(end.item() - 1 / (1 + (-1.5 if reverse else 1.5) / 4))

    assert math.log2(compute_error(64) / compute_error(128)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("time", [1e-9, 0.01, 0.5 - 1e-7, 0.5 + 1e-7, 0.5 + 1e-3, 0.9999])
def test_adams_is_accurate_with_an_output_time_near_a_grid_point(time):
    def compute_error(times):
        states = solve_ode(lambda t, x: -3 * x, ONE.float(), times, solver="adams", steps=16)
        return abs(states[-1].item() - math.exp(-3))

    assert compute_error([time, 1.0]) < 1.5 * compute_error([1.0]) < 2e-3


@pytest.mark.parametrize("solver, order", [("euler", 1), ("heun", 2)])
def test_sde_solver_has_its_weak_order(solver, order):
    def compute_error(steps):
        # The terminal state is linear in the noise, so a regression gives its variance exactly.
        x, generator = torch.zeros(3 * steps, 1, dtype=torch.float64), create_generator(0)
        end = solve_sde(lambda t, x: -2 * x, 1.0, x, [1.0], False, solver, steps, generator)[0]
        generator = create_generator(0)
        noise = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for _ in range(steps)]
        variance = torch.linalg.lstsq(torch.cat(noise, 1), end).solution.square().sum()
        return abs(variance.item() - (1 - math.exp(-4)) / 4)

    assert math.log2(compute_error(32) / compute_error(64)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("reverse", [False, True])
def test_euler_solver_equals_a_hand_written_loop(reverse):
    def compute_drift(t, x):
        return torch.sin(x) * (1 + t)

    start, generator = torch.ones(5, 2, 3), create_generator(0)
    expected, grid = start, create_time_grid(100, reverse=reverse)
    for t, next_t in pairwise(grid):
        dt, noise = abs(next_t - t), torch.randn(start.shape, generator=generator)
        expected = expected + compute_drift(t, expected) * dt + (0.5 * dt) ** 0.5 * noise
    end = solve_sde(
        compute_drift, 0.5, start, grid[-1:], reverse, "euler", 100, create_generator(0)
    )
    torch.testing.assert_close(end[0], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("solver", ["heun", "srk"])
def test_states_between_steps_have_their_full_variance(solver):
    times, x = [0.013, 0.31, 1.0], torch.zeros(100_000, 1)
    states = solve_sde(lambda t, x: 0 * x, 2.0, x, times, False, solver, 2, create_generator(0))
    np.testing.assert_allclose(states.var((1, 2)), 2 * np.array(times), rtol=0.02)


def test_euler_solver_never_evaluates_the_pole_of_a_bridge():
    x, generator = torch.zeros(1000, 1), create_generator(0)
    end = solve_sde(lambda t, x: (3 - x) / (1 - t), 1.0, x, [1.0], False, "euler", 100, generator)
    assert (end - 3).abs().max() < 0.3


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("solver", ["dopri5", "dopri8", "bosh3"])
def test_adaptive_ode_solver_is_accurate_within_the_interval(solver, reverse):
    def compute_velocity(t, x):
        assert 0 <= t <= 1
        return x

    states = solve_ode(compute_velocity, ONE, [0.5, 1.0 - reverse], reverse, solver)
    expected = np.exp(np.array([0.5, 1]) * (-1 if reverse else 1))
    np.testing.assert_allclose(states.flatten(), expected, rtol=1e-4)


def test_smaller_tolerances_give_a_smaller_error():
    def compute_error(tolerance):
        options = SolverOptions(solver="dopri5", atol=tolerance, rtol=tolerance)
        end = solve(lambda x, t: 10 * math.cos(10 * t) * x, ONE, [1.0], False, options)
        return abs(end.item() - math.exp(math.sin(10)))

    assert compute_error(1e-10) < 1e-8 < 1e-5 < compute_error(1e-3)


@pytest.mark.parametrize("reverse", [False, True])
def test_adaptive_sde_solver_has_the_ornstein_uhlenbeck_moments(reverse):
    x, generator = torch.ones(10_000, 1, 2), create_generator(0)
    end = solve_sde(lambda t, x: -2 * x, 1.0, x, [1.0 - reverse], reverse, "srk", 1, generator)
    assert float(end.mean()) == pytest.approx(math.exp(-2), abs=0.012)
    assert float(end.var()) == pytest.approx((1 - math.exp(-4)) / 4, rel=0.03)


def test_adaptive_sde_solver_draws_only_from_its_generator():
    state = torch.get_rng_state()
    first, second, other = (
        solve_sde(lambda t, x: -x, 1.0, ONE, [1.0], False, "srk", 1, create_generator(seed))
        for seed in (0, 0, 1)
    )
    assert first == second != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
@pytest.mark.parametrize("reverse", [False, True])
def test_solve_starts_at_any_time(solver, reverse):
    options, end_time = SolverOptions(solver=solver, start_time=0.3), 1.0 - reverse
    states = solve(lambda x, t: 2 * t + 0 * x, ONE, [0.3, end_time], reverse, options)
    np.testing.assert_allclose(states.flatten(), [1, 1 + end_time**2 - 0.09], atol=1e-6)


@pytest.mark.parametrize(
    "options, reverse, expected",
    [
        ({"time_grid": "uniform", "solver_steps": 2}, False, [(0, 0.5), (0.5, 0.5)]),
        ({"time_grid": "uniform", "solver_steps": 2}, True, [(1, -0.5), (0.5, -0.5)]),
        ({"time_grid": [0, 0.75, 1]}, False, [(0, 0.75), (0.75, 0.25)]),
        ({"time_grid": [1, 0.75, 0]}, True, [(1, -0.25), (0.75, -0.75)]),
        ({"time_grid": [0.25, 0.75], "start_time": 0.5}, False, [(0.5, 0.25), (0.75, 0.25)]),
    ],
)
def test_custom_step_receives_the_intervals_of_the_grid(options, reverse, expected):
    intervals = []

    def record_step(drift, x, t, dt, noise):
        intervals.append((t, dt))
        return x + dt * drift(x, t) + noise

    solver_options = SolverOptions(solver=record_step, **options)
    end = solve(lambda x, t: torch.ones_like(x), ONE, [1.0 - reverse], reverse, solver_options)
    assert intervals == expected
    assert end.item() == 1 + sum(dt for _, dt in expected)


def test_divergence_error_names_the_time_and_step():
    with pytest.raises(bm.NumericalError, match=r"t = 0\.5 \(step 16 of 32\)"):
        solve_sde(lambda t, x: x**3, 1.0, 20 * ONE, [0.5, 1.0], generator=create_generator(0))


def test_step_size_underflow_error_names_the_time():
    with pytest.raises(bm.NumericalError, match=r"underflowed at t = 0\.05"):
        solve_ode(lambda t, x: x**2, 20 * torch.ones(2, 1), [1.0], solver="dopri5")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"solver": "heun", "atol": 1e-3}, "atol and rtol apply to adaptive solvers"),
        ({"solver": "dopri5", "rtol": -1}, "rtol must be a finite number above 0, not -1"),
        ({"solver": "dopri5", "time_grid": "uniform"}, "time_grid needs a fixed-step solver"),
        ({"solver": "eular"}, "Did you mean euler"),
        ({"solver": lambda *_: None}, "must return the next states"),
        ({"solver_steps": 0}, "solver_steps must be an integer from 1"),
        ({"time_grid": "unifrom"}, "Did you mean uniform"),
        ({"time_grid": [0, 0.6, 0.4, 1]}, "strictly monotonic"),
        ({"time_grid": 4}, "strictly monotonic"),
        ({"time_grid": [0, 1], "solver_steps": 4}, "Give only one"),
        ({"solver": "heun", "start_time": 0.8}, "t=0.5 precedes start=0.8"),
        ({"observed": ONE}, "both observed and mask"),
        ({"probe_count": 4}, "needs estimator='hutchinson'"),
        ({"guidance_fn": 2.0}, "guidance_fn must be a function"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(bm.InputError, match=message):
        solve(lambda x, t: x, ONE, [0.5], False, SolverOptions(**options))
