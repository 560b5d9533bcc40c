"""The drift model: how one or two networks define a drift in each direction.

    roles         networks                       forward drift    backward drift
    flow          v                              v                −v
    flow_score    v, and s = (ε/2) ∇log p_t      v + s            −v + s
    two_way       f, b                           f                b
    paired        F(x, x_0), B(x, x_1)           F/(1 − t)        B/t

The probability-flow velocity is (forward − backward)/2, and the score is (forward + backward)/ε.
A drift that depends on x alone loses a given coupling, so `paired` networks also take the initial
state of the path, and predict the remaining displacement.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from torch import Generator, Tensor, nn

from bridgematch.errors import InputError, UnsupportedError, lookup_option
from bridgematch.maths import paths, solvers
from bridgematch.maths.adaptive_solvers import Drift
from bridgematch.maths.distilled_sampler import DistilledSampler
from bridgematch.maths.normalisation import Normalisation
from bridgematch.maths.prediction import Prediction
from bridgematch.maths.reference_process import ReferenceProcess
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.runtime.module_copy import copy_module, detach_cached_tensors, replace_submodule
from bridgematch.runtime.stored_keys import KeyedModule

# The coefficient of each network in the forward drift and in the backward drift.
ROLES = {
    "flow": ((1,), (-1,)),
    "flow_score": ((1, 1), (-1, 1)),
    "two_way": ((1, 0), (0, 1)),
    "paired": ((1, 0), (0, 1)),
}
# The calibrated step count holds only for the default sampler, which these options change.
UNCALIBRATED_OPTIONS = frozenset({"sampler", "solver", "time_grid", "guidance_fn", "observed"})


class Fields(KeyedModule):
    """The networks of a neural model, with the default solver that integrates their drift.

    Args:
        network: the module `network(x, t)`. It is copied once for each network in `roles`.
        roles: the parameterisation: "flow", "flow_score", "two_way" or "paired".
        eps: the noise's variance per unit time.
        sampler: the default equation, "sde" or "ode".
        solver: the name of the default solver.
        solver_steps: the default number of steps.
        path: the conditional path that the networks are trained on; by default, the linear path or
            the Brownian bridge. A custom path is not kept.
        prediction: the quantity that the networks predict: "velocity", "endpoint" or "noise".
        normalisation: the means and the scale that were removed from the data.
        has_noise_source: whether the source is N(0, I) in the data's units, and is paired
            independently with the target. The velocity then determines the score.
    """

    stored_keys = {"distilled_sampler": "jumps"}

    def __init__(
        self,
        network: nn.Module,
        roles: str,
        eps: float = 0.0,
        sampler: str = "sde",
        solver: str = solvers.DEFAULT_SOLVER,
        solver_steps: int = solvers.DEFAULT_SOLVER_STEPS,
        *,
        path: paths.Path | None = None,
        prediction: str = "velocity",
        normalisation: Normalisation | None = None,
        has_noise_source: bool = False,
    ) -> None:
        super().__init__()
        self.drift_coefficients = lookup_option("roles", roles, ROLES)
        self.networks = nn.ModuleList(copy_module(network) for _ in self.drift_coefficients[0])
        self.roles, self.eps = roles, 0.0 if roles == "flow" else eps
        self.sampler = sampler if self.eps else "ode"
        self.solver, self.solver_steps = solver, solver_steps
        self.path = _select_built_in_path(path, eps)
        self.prediction = _create_prediction(prediction, self.path, roles)
        self.normalisation = normalisation
        is_affine_flow = roles == "flow" and self.path is not None and not self.path.eps
        self.has_noise_source = has_noise_source and is_affine_flow and normalisation is not None
        self.calibrated_steps: int | None = None
        self.distilled_sampler: DistilledSampler | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update(detach_cached_tensors(self) | memo)
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        duplicate.__setstate__(deepcopy(self.__getstate__(), memo))
        return duplicate

    @property
    def directions(self) -> tuple[bool, ...]:
        """The values of `reverse` that are trained separately."""
        return (False, True) if self.roles in ("two_way", "paired") else (False,)

    @property
    def default_steps(self) -> int:
        """The number of steps that `sample` takes when it is given no solver option."""
        return self.calibrated_steps or self.solver_steps

    @property
    def nfe(self) -> int | None:
        """Network evaluations for each sample in a default solve; None for an adaptive solver."""
        if self.roles == "paired":
            return self.default_steps
        if solvers.is_adaptive(self.solver):
            return None
        network_count = sum(c != 0 for c in self._get_coefficients(False, self.sampler))
        return network_count * solvers.count_evaluations(self.solver, self.default_steps)

    def get_trained_module(self, reverse: bool) -> nn.Module:
        """Return the network or networks that the loss of one direction trains."""
        return self.networks[reverse] if len(self.directions) == 2 else self.networks

    def set_calibrated_steps(self, steps: int | None) -> None:
        """Set the number of steps that suffices for the default solver, or clear it."""
        self.calibrated_steps = steps

    def set_distilled_sampler(self, sampler: DistilledSampler | None) -> None:
        """Attach the few-step sampler that was distilled from this model, or remove it."""
        self.distilled_sampler = sampler

    def wrap_networks(self, wrapper: Callable[[nn.Module], nn.Module]) -> Self:
        """Return a view that shares the weights, with `wrapper` applied to each network."""
        return replace_submodule(self, "networks", nn.ModuleList(map(wrapper, self.networks)))

    def undistilled(self, calls: int) -> DistilledSampler:
        """Create the initial state of a distilled sampler.

        Args:
            calls: its number of network evaluations for each sample.

        Returns:
            A sampler with a copy of the network of each of `directions`.
        """
        networks = (copy_module(self.networks[reverse]) for reverse in self.directions)
        eps = self.eps if self.sampler == "sde" else 0.0
        return DistilledSampler(networks, calls, eps, self.roles == "paired", self.prediction)

    def create_reference_process(self) -> ReferenceProcess:
        """Return the Brownian or Ornstein–Uhlenbeck process whose bridge is this model's path."""
        theta = self.path.theta if isinstance(self.path, paths.OrnsteinUhlenbeckBridgePath) else 0.0
        return ReferenceProcess(self.eps, self.solver_steps, theta)

    def endpoint(self, t: float | Tensor, x: Tensor, start: Tensor, reverse: bool) -> Tensor:
        """Predict the terminal states of a paired model.

        Args:
            t: one time, or one for each sample, (n,).
            x: the current states, (n, ...).
            start: the initial states of the paths, (n, ...).
            reverse: whether the paths run from t = 1 to t = 0.

        Returns:
            The expected terminal states, (n, ...).
        """
        return x + self.networks[reverse](x, _expand_time(t, x), start).to(x.dtype)

    def drift(self, t: float | Tensor, x: Tensor, reverse: bool = False) -> Tensor:
        """Evaluate the drift.

        Args:
            t: one time, or one for each sample, (n,).
            x: the states, (n, ...).
            reverse: whether the process runs from t = 1 to t = 0.

        Returns:
            The drift along the direction of integration, (n, ...).
        """
        return self._combine_networks(self.drift_coefficients[reverse], x, t)

    def velocity(self, t: float | Tensor, x: Tensor) -> Tensor:
        """Return dx/dt (n, ...) of the probability-flow ODE, which has the SDE's marginals."""
        return self._combine_networks(self._velocity_coefficients, x, t)

    def compute_score(self, t: float | Tensor, x: Tensor) -> Tensor:
        """Return an SDE's score ∇log p_t(x), (n, ...), from its forward and backward drifts."""
        sums = [(f + b) / self.eps for f, b in zip(*self.drift_coefficients, strict=True)]
        return self._combine_networks(sums, x, t)

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        reverse: bool = False,
        generator: Generator | None = None,
        sampler: str | None = None,
        solver: str | None = None,
        solver_steps: int | None = None,
    ) -> Tensor:
        """Integrate the model from t = 0, or from t = 1 in reverse.

        Args:
            x: the initial states, (n, ...).
            times: the output times, in the order of integration.
            reverse: whether time decreases.
            generator: the source of the noise; by default, torch's global generator.
            sampler: "sde" or "ode"; by default, the model's.
            solver: a solver's name; by default, the model's.
            solver_steps: the number of steps; by default, the model's.

        Returns:
            The states at `times`, (len(times), n, ...).
        """
        options = SolverOptions(sampler=sampler, solver=solver, solver_steps=solver_steps)
        return self.solve(x, times, reverse, generator, options)

    def solve(
        self,
        x: Tensor,
        times: Sequence[float],
        reverse: bool,
        generator: Generator | None,
        options: SolverOptions,
    ) -> Tensor:
        """Integrate the model like `sample`, with any `SolverOptions`."""
        options = self.resolve_options(options)
        eps = self.eps if options.sampler == "sde" else 0.0
        solvers.validate_solver(options, eps > 0)
        step = None
        if self.roles == "paired" or not solvers.is_adaptive(options.solver):
            step = self.create_step(x, reverse, options)
        drift = self.create_drift(reverse, options)
        return solvers.solve(drift, x, times, reverse, options, eps, generator, step)

    def resolve_options[O: SolverOptions](self, options: O) -> O:
        """Return `options` with the model's defaults for the sampler, the solver and the steps."""
        sampler = options.sampler or self.sampler
        if sampler == "sde" and not self.eps:
            raise InputError(
                "sampler='sde' is unavailable, since this model has no SDE. "
                "Use sampler='ode', or fit sf2m or dsbm_imf."
            )
        steps, is_calibrated = options.solver_steps, not UNCALIBRATED_OPTIONS & options.requested
        if steps is None and not isinstance(options.time_grid, tuple):
            steps = self.default_steps if is_calibrated else self.solver_steps
        solver = self.solver
        # A multistep solver is inaccurate in too few steps, and on a drift that is not smooth.
        is_calibrated &= (steps or 0) >= self.default_steps
        if solver == solvers.MULTISTEP_SOLVER and self.calibrated_steps and not is_calibrated:
            solver = solvers.ONE_STEP_ODE_SOLVER
        return replace(
            options, sampler=sampler, solver=options.solver or solver, solver_steps=steps
        )

    def create_drift(self, reverse: bool, options: SolverOptions) -> Drift:
        """Return the function (x, t) → dx/dt under resolved `options`, including any guidance."""
        drift = partial(self._combine_networks, self._get_coefficients(reverse, options.sampler))
        if (guidance_fn := options.guidance_fn) is None:
            return drift
        return lambda x, t: drift(x, t).add(guidance_fn(x, t), alpha=-1 if reverse else 1)

    def create_step(self, x: Tensor, reverse: bool, options: SolverOptions) -> solvers.Step:
        """Create the step of a fixed-step solve. Override this to change the sampler.

        Args:
            x: the initial states, (n, ...).
            reverse: whether time decreases.
            options: the result of `resolve_options`.

        Returns:
            The function (x, t, dt, noise) → the states at t + dt.
        """
        if self.roles != "paired" or options.sampler == "ode":
            return solvers.create_step(options.solver, self.create_drift(reverse, options))
        if callable(options.solver) or solvers.is_adaptive(options.solver):
            raise _build_paired_error(f"solver={options.solver!r}")
        if options.start_time not in (None, float(reverse)):
            raise _build_paired_error(f"start={options.start_time:g}")

        def predict_endpoint(state: Tensor, t: float) -> Tensor:
            endpoint = self.endpoint(t, state, x, reverse)
            if options.guidance_fn is None:
                return endpoint
            return endpoint + (t if reverse else 1 - t) * options.guidance_fn(state, t)

        return partial(solvers.bridge_step, predict_endpoint)

    @property
    def _velocity_coefficients(self) -> list[float]:
        return [(f - b) / 2 for f, b in zip(*self.drift_coefficients, strict=True)]

    def _get_coefficients(self, reverse: bool, sampler: str | None) -> list[float]:
        """Return each network's coefficient in dx/dt."""
        if self.eps and sampler == "ode":
            return self._velocity_coefficients
        # Without noise, each direction of a two-way model is a separate ODE.
        return [-c if reverse else c for c in self.drift_coefficients[reverse]]

    def _combine_networks(
        self, coefficients: Sequence[float], x: Tensor, t: float | Tensor
    ) -> Tensor:
        """Return a linear combination of the networks' drifts, skipping zero coefficients."""
        if self.roles == "paired":
            raise _build_paired_error("an ODE or a drift at a point")
        times, total = _expand_time(t, x), None
        for index, coefficient in enumerate(coefficients):
            if coefficient:
                output = self.networks[index](x, times).to(x.dtype)
                term = self.prediction.decode_drift(output, x, times, reverse=index == 1)
                term = term if coefficient == 1 else coefficient * term
                total = term if total is None else total + term
        assert total is not None
        return total


def _select_built_in_path(path: paths.Path | None, eps: float) -> paths.AffinePath | None:
    """Return `path` if it is built in, the default path if it is None, and otherwise None."""
    if path is None:
        return paths.BrownianBridgePath(eps) if eps else paths.LinearPath()
    is_built_in = type(path) in paths.PATHS.values()
    return path if is_built_in and isinstance(path, paths.AffinePath) else None


def _create_prediction(name: str, path: paths.AffinePath | None, roles: str) -> Prediction:
    """Return the predicted quantity, after checking that it determines the model's drift."""
    prediction = Prediction(name, path or paths.LinearPath())
    if name == "velocity" or (name, roles) == ("endpoint", "paired"):
        return Prediction()
    if path is None:
        raise UnsupportedError(
            f"prediction={name!r} needs a built-in path. Use prediction='velocity'."
        )
    if (roles == "flow" and not path.eps) or (name, roles) == ("endpoint", "two_way"):
        return prediction
    raise UnsupportedError(
        f"prediction={name!r} is undefined for this method's path and loss. Use icfm or otcfm, "
        "which take any prediction, or dsbm_imf with prediction='endpoint'."
    )


def _build_paired_error(request: str) -> UnsupportedError:
    return UnsupportedError(
        f"A paired SDE's drift depends on each path's initial state, so it does not support "
        f"{request}. Use icfm with paired=True."
    )


def _expand_time(t: float | Tensor, x: Tensor) -> Tensor:
    """Return one time for each sample of `x`, (n,)."""
    if isinstance(t, Tensor):
        return t if t.ndim else t.expand(x.shape[0])
    return x.new_full(x.shape[:1], t)
