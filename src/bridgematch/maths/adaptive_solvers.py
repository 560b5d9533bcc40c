"""Adaptive solvers for dX = f(X, t) dt + √ε dW: torchdiffeq's for ε = 0, and torchsde's otherwise.

They choose each step from an error estimate, so they synchronise with the device at every step.
Every output time ends a step, and the drift is never evaluated outside [0, 1].
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor

from bridgematch.errors import NumericalError
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.runtime.randomness import fork_global_rng

Drift = Callable[[Tensor, float], Tensor]  # (x, t) → dx/dt

ADAPTIVE_ODE_SOLVERS = ("dopri5", "dopri8", "bosh3")
ADAPTIVE_SDE_SOLVERS = ("srk",)
DEFAULT_ODE_TOLERANCE, DEFAULT_SDE_TOLERANCE = 1e-5, 1e-3
INITIAL_SDE_STEP_SIZE = 0.05


def integrate_adaptively(
    drift: Drift,
    x: Tensor,
    times: Sequence[float],
    options: SolverOptions,
    eps: float,
    generator: Generator | None,
) -> Sequence[Tensor]:
    """Solve to a tolerance.

    Args:
        drift: the function (x, t) → dx/dt.
        x: the states at `times[0]`, (n, ...).
        times: distinct times in the order of integration.
        options: the solver's name and its tolerances.
        eps: the noise's variance per unit time.
        generator: seeds the Brownian motion.

    Returns:
        The states (n, ...) at each of `times`.
    """
    default = DEFAULT_SDE_TOLERANCE if eps else DEFAULT_ODE_TOLERANCE
    settings = {
        "method": options.solver,
        "atol": options.atol or default,
        "rtol": options.rtol or default,
    }
    if not eps and len(times) > 1:
        return _integrate_ode(drift, x, times, settings).unbind()
    # torchsde interpolates its outputs linearly, which loses variance, so each interval is a solve.
    states = [x]
    for start, end in pairwise(times):
        equation = _AdditiveNoiseSde(drift, eps, x.shape, start, end)
        states.append(_integrate_sde(equation, states[-1], settings, generator))
    return states


def _integrate_ode(drift: Drift, x: Tensor, times: Sequence[float], settings: dict) -> Tensor:
    from torchdiffeq import odeint  # Imported late, since it is slow to import.

    output_times, last_time = torch.tensor(times, dtype=torch.float64, device=x.device), times[0]

    def evaluate_drift(t: Tensor, state: Tensor) -> Tensor:
        nonlocal last_time
        last_time = min(max(float(t.detach()), 0.0), 1.0)
        return drift(state, last_time)

    try:
        states: Tensor = odeint(
            evaluate_drift, x, output_times, options={"step_t": output_times[1:]}, **settings
        )
    except AssertionError as error:  # torchdiffeq asserts that the step size does not underflow.
        raise NumericalError(
            f"The adaptive solver's step size underflowed at t = {last_time:.4g}. Increase atol "
            "and rtol, or use inputs closer to the training data."
        ) from error
    return states


class _AdditiveNoiseSde:
    """The equation in torchsde's convention: flat states, and elapsed time that increases."""

    noise_type, sde_type = "additive", "ito"

    def __init__(
        self, drift: Drift, eps: float, shape: torch.Size, start: float, end: float
    ) -> None:
        self.drift, self.eps, self.shape = drift, eps, shape
        self.start, self.duration, self.sign = start, abs(end - start), 1 if end > start else -1

    def f(self, elapsed: Tensor, state: Tensor) -> Tensor:
        t = min(max(self.start + self.sign * float(elapsed), 0.0), 1.0)
        return self.sign * self.drift(state.view(self.shape), t).reshape(state.shape)

    def g_prod(self, elapsed: Tensor, state: Tensor, increment: Tensor) -> Tensor:
        return math.sqrt(self.eps) * increment


def _integrate_sde(
    equation: _AdditiveNoiseSde, x: Tensor, settings: dict, generator: Generator | None
) -> Tensor:
    import torchsde  # Imported late, since it is slow to import.

    state = x.reshape(len(x), -1)
    entropy = int(torch.randint(2**31, (), generator=generator, device=x.device))
    brownian_motion = torchsde.BrownianInterval(
        t1=equation.duration,
        size=state.shape,
        dtype=x.dtype,
        device=x.device,
        entropy=entropy,
        levy_area_approximation="space-time",
    )
    interval = torch.tensor([0, equation.duration], dtype=torch.float64, device="cpu")
    with fork_global_rng(
        entropy, device=x.device
    ):  # Its check of shapes draws from the global one.
        states: Tensor = torchsde.sdeint(
            equation,
            state,
            interval,
            brownian_motion,
            dt=INITIAL_SDE_STEP_SIZE,
            adaptive=True,
            **settings,
        )
    return states[-1].view(x.shape)
