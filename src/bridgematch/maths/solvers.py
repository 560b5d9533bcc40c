"""Solvers for dX = f(X, t) dt + √ε dW on [0, 1], forward or backward in time. ε = 0 is an ODE.

Every fixed-step sampler is a `Step` under the one loop `integrate`:

    x_{t + dt} = step(x_t, t, dt, noise),        noise = √(ε |dt|) z,  z ~ N(0, I)

A `Solver` takes the drift f as an extra first argument, so `partial(solver, drift)` is a step.
Backward in time, dt is negative. Times are Python floats, so a step has static shapes and reads
nothing from the device. Adaptive solvers come from torchdiffeq and torchsde.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError, NumericalError, build_unknown_name_error
from bridgematch.maths.adams import AdamsStep
from bridgematch.maths.adaptive_solvers import (
    ADAPTIVE_ODE_SOLVERS,
    ADAPTIVE_SDE_SOLVERS,
    Drift,
    integrate_adaptively,
)
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.runtime.randomness import sample_normal_like

Step = Callable[[Tensor, float, float, Tensor], Tensor]
Solver = Callable[[Drift, Tensor, float, float, Tensor], Tensor]
Field = Callable[[float, Tensor], Tensor]  # (t, x), the argument order of `Fields.drift`

DEFAULT_SOLVER, DEFAULT_SOLVER_STEPS = "heun", 32
MULTISTEP_SOLVER, ONE_STEP_ODE_SOLVER = "adams", "midpoint"


def euler_step(drift: Drift, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
    """Take one Euler–Maruyama step, which has order 1.

    Args:
        drift: the function (x, t) → dx/dt.
        x: the states at time `t`, (n, ...).
        t: the current time.
        dt: the signed step size.
        noise: the Brownian increment, (n, ...); a scalar zero for an ODE.

    Returns:
        The states at time `t + dt`, (n, ...).
    """
    return (x + noise).add_(drift(x, t), alpha=dt)


def midpoint_step(drift: Drift, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
    """Take one midpoint step of an ODE, which has order 2. See `euler_step` for the arguments."""
    return x.add(drift(x.add(drift(x, t), alpha=dt / 2), t + dt / 2), alpha=dt)


def heun_step(drift: Drift, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
    """Take one Heun step, which has (weak) order 2. See `euler_step` for the arguments."""
    slope, diffused = drift(x, t), x + noise
    return diffused.add(slope + drift(diffused.add(slope, alpha=dt), t + dt), alpha=dt / 2)


def rk4_step(drift: Drift, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
    """Take one step of an ODE by Kutta's 3/8 rule, which has order 4. See `euler_step`."""
    k_1 = drift(x, t)
    k_2 = drift(x.add(k_1, alpha=dt / 3), t + dt / 3)
    k_3 = drift(x.add(k_2 - k_1 / 3, alpha=dt), t + 2 * dt / 3)
    k_4 = drift(x.add(k_1 - k_2 + k_3, alpha=dt), t + dt)
    return x.add(k_1 + 3 * (k_2 + k_3) + k_4, alpha=dt / 8)


def bridge_step(predict_endpoint: Drift, x: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
    """Step along the Brownian bridge to `predict_endpoint(x, t)`. See `euler_step`.

    Unlike the drift (endpoint − x)/(remaining time), this has no pole at the end of the interval.
    """
    fraction = dt / (1 - t if dt > 0 else -t)
    return torch.lerp(x, predict_endpoint(x, t), fraction).add(noise, alpha=(1 - fraction) ** 0.5)


FIXED_STEP_SOLVERS: dict[str, Solver] = {
    "euler": euler_step,
    "midpoint": midpoint_step,
    "heun": heun_step,
    "rk4": rk4_step,
}
EVALUATIONS_PER_STEP = {"euler": 1, "midpoint": 2, "heun": 2, "rk4": 4, MULTISTEP_SOLVER: 1}
ODE_SOLVERS = {name: name for name in (*EVALUATIONS_PER_STEP, *ADAPTIVE_ODE_SOLVERS)}
SDE_SOLVERS = {name: name for name in ("euler", "heun", *ADAPTIVE_SDE_SOLVERS)}


def is_adaptive(solver: object) -> bool:
    """Return whether `solver` names a solver that chooses its own steps."""
    return solver in (*ADAPTIVE_ODE_SOLVERS, *ADAPTIVE_SDE_SOLVERS)


def count_evaluations(solver: str, steps: int) -> int:
    """Return the drift evaluations of a built-in fixed-step `solver` in `steps` steps."""
    return EVALUATIONS_PER_STEP[solver] * steps + (solver == MULTISTEP_SOLVER)


def validate_solver(options: SolverOptions, is_stochastic: bool) -> None:
    """Raise an `InputError` unless `options.solver` suits the equation and the other options."""
    solver, names = options.solver, SDE_SOLVERS if is_stochastic else ODE_SOLVERS
    if not callable(solver) and str(solver) not in names:
        raise build_unknown_name_error(f"{'SDE' if is_stochastic else 'ODE'} solver", solver, names)
    if is_adaptive(solver):
        for name in sorted(options.requested & {"time_grid", "observed"}):
            raise InputError(
                f"{name} needs a fixed-step solver, but solver={solver!r} is adaptive. "
                "Use solver='heun'."
            )
    elif options.atol is not None or options.rtol is not None:
        raise InputError(
            f"atol and rtol apply to adaptive solvers, but solver={solver!r} takes fixed steps. "
            f"Use solver={'srk' if is_stochastic else 'dopri5'!r}, or set solver_steps."
        )


def create_step(solver: Any, drift: Drift) -> Step:
    """Bind a fixed-step solver to a drift.

    Args:
        solver: a name in `EVALUATIONS_PER_STEP`, or a custom `Solver`.
        drift: the function (x, t) → dx/dt.

    Returns:
        The step, for one call of `integrate`.
    """
    if solver == MULTISTEP_SOLVER:
        return AdamsStep(drift)
    return partial(solver if callable(solver) else FIXED_STEP_SOLVERS[solver], drift)


def integrate(
    step: Step,
    x: Tensor,
    grid: Sequence[float],
    times: Sequence[float],
    eps: float = 0.0,
    generator: Generator | None = None,
) -> Tensor:
    """Apply a step over each interval of a time grid.

    Args:
        step: the function (x, t, dt, noise) → the states at t + dt.
        x: the states at `grid[0]`, (n, ...).
        grid: the times, in the order of integration.
        times: the output times, each of which is in `grid`.
        eps: the noise's variance per unit time.
        generator: the source of the noise; by default, torch's global generator.

    Returns:
        The states at `times`, (len(times), n, ...).
    """
    states, output_times, noise = {grid[0]: x}, set(times), x.new_zeros(())
    for t, next_t in pairwise(grid):
        if eps:
            noise = sample_normal_like(x, generator).mul_(math.sqrt(eps * abs(next_t - t)))
        next_x = step(x, t, next_t - t, noise)
        if not isinstance(next_x, Tensor) or next_x.shape != x.shape:
            raise InputError(
                "solver(drift, x, t, dt, noise) must return the next states, as a tensor of shape "
                f"{tuple(x.shape)}, not {getattr(next_x, 'shape', next_x)!r:.80}."
            )
        x = next_x
        if next_t in output_times:
            states[next_t] = x
    return torch.stack([states[t] for t in times])


def solve(
    drift: Drift,
    x: Tensor,
    times: Sequence[float],
    reverse: bool,
    options: SolverOptions,
    eps: float = 0.0,
    generator: Generator | None = None,
    step: Step | None = None,
) -> Tensor:
    """Solve an ODE or SDE with a fixed-step or adaptive solver.

    Args:
        drift: the function (x, t) → dx/dt.
        x: the initial states, (n, ...).
        times: the output times, in the order of integration.
        reverse: whether time decreases.
        options: the solver, which must be set, and its grid, tolerances and start time.
        eps: the noise's variance per unit time.
        generator: the source of the noise.
        step: a step to take instead of the fixed-step solver's own.

    Returns:
        The states at `times`, (len(times), n, ...).

    Raises:
        NumericalError: if the solution is not finite. This check is the only host
            synchronisation of a fixed-step solve.
    """
    validate_solver(options, eps > 0)
    steps = options.solver_steps or DEFAULT_SOLVER_STEPS
    grid = create_time_grid(
        steps, times, reverse, spacing=options.time_grid, start=options.start_time
    )
    if step is None and is_adaptive(options.solver):
        grid = list(dict.fromkeys([grid[0], *times]))
        solution = integrate_adaptively(drift, x, grid, options, eps, generator)
        states = torch.stack([solution[grid.index(t)] for t in times])
    else:
        step = step or create_step(options.solver, drift)
        states = integrate(step, x, grid, times, eps, generator)
    if not torch.compiler.is_compiling():
        _require_finite(states, times, grid)
    return states


def solve_ode(
    velocity: Field,
    x: Tensor,
    times: Sequence[float],
    reverse: bool = False,
    solver: str = DEFAULT_SOLVER,
    steps: int = DEFAULT_SOLVER_STEPS,
) -> Tensor:
    """Solve dx = `velocity(t, x)` dt from t = 0, or from t = 1 in reverse. See `solve`."""
    options = SolverOptions(solver=solver, solver_steps=steps)
    return solve(lambda state, t: velocity(t, state), x, times, reverse, options)


def solve_sde(
    drift: Field,
    eps: float,
    x: Tensor,
    times: Sequence[float],
    reverse: bool = False,
    solver: str = DEFAULT_SOLVER,
    steps: int = DEFAULT_SOLVER_STEPS,
    generator: Generator | None = None,
) -> Tensor:
    """Solve dX = `drift(t, X)` |dt| + √ε dW from t = 0, or from t = 1 in reverse. See `solve`."""

    def compute_time_derivative(state: Tensor, t: float) -> Tensor:
        return -drift(t, state) if reverse else drift(t, state)

    options = SolverOptions(solver=solver, solver_steps=steps)
    return solve(compute_time_derivative, x, times, reverse, options, eps, generator)


def _require_finite(states: Tensor, times: Sequence[float], grid: list[float]) -> None:
    # A non-finite value stays non-finite, so it suffices to check the last state.
    if not states[-1].sum().isfinite():
        t = next(t for t, x in zip(times, states, strict=True) if not x.sum().isfinite())
        raise NumericalError(
            f"The solution is no longer finite by t = {t:.4g} (step {grid.index(t)} of "
            f"{len(grid) - 1}). Increase solver_steps, or use inputs closer to the training data."
        )
