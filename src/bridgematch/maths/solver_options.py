"""The options of one numerical solve."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from torch import Tensor

from bridgematch.errors import InputError, build_unknown_name_error
from bridgematch.limits import MAX_SOLVER_STEPS
from bridgematch.maths.parts import require_in_range
from bridgematch.maths.time_grids import TIME_GRIDS, validate_step_count

NAMED_VALUES = {"sampler": ("sde", "ode"), "estimator": ("exact", "hutchinson")}


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    """How to integrate a model. An option that is None takes the model's default.

    Attributes:
        sampler: "sde", or "ode" for the probability flow.
        solver: a solver's name, or a function `step(drift, x, t, dt, noise)`.
        solver_steps: the number of steps over the whole of [0, 1].
        time_grid: "sinusoidal", "uniform", or the grid's times.
        atol: the absolute tolerance of an adaptive solver.
        rtol: the relative tolerance of an adaptive solver.
        start_time: the time of the initial states, if they are not at an endpoint.
        guidance_fn: a function of the states (n, ...) and the time, which is added to the drift
            along the direction of integration.
        observed: for inpainting, the values of the terminal samples where `mask` is True.
        mask: for inpainting, True at the known entries, (n, ...).
        corrector_steps: for inpainting, the Krylov or Langevin iterations in each solver step.
        estimator: for a log-density, "exact" or "hutchinson".
        probe_count: the number of random vectors that Hutchinson's estimator averages.
    """

    sampler: str | None = None
    solver: str | Callable[..., Tensor] | None = None
    solver_steps: int | None = None
    time_grid: str | tuple[float, ...] | None = None
    atol: float | None = None
    rtol: float | None = None
    start_time: float | None = None
    guidance_fn: Callable[[Tensor, float], Tensor] | None = None
    observed: Tensor | None = None
    mask: Tensor | None = None
    corrector_steps: int | None = None
    estimator: str | None = None
    probe_count: int | None = None

    def __post_init__(self) -> None:
        for name, values in NAMED_VALUES.items():
            if getattr(self, name) not in (None, *values):
                raise build_unknown_name_error(name, getattr(self, name), values)
        for name in ("solver_steps", "corrector_steps", "probe_count"):
            if getattr(self, name) is not None:
                validate_step_count(getattr(self, name), name)
        for name in ("atol", "rtol"):
            if getattr(self, name) is not None:
                require_in_range(name, getattr(self, name))
        if isinstance(self.time_grid, str):
            if self.time_grid not in TIME_GRIDS:
                raise build_unknown_name_error("time_grid", self.time_grid, TIME_GRIDS)
        elif self.time_grid is not None:
            object.__setattr__(self, "time_grid", _parse_time_grid(self.time_grid))
        self._check_combination()

    def _check_combination(self) -> None:
        """Reject options that contradict each other, or that would have no effect."""
        if isinstance(self.time_grid, tuple) and self.solver_steps is not None:
            raise InputError(
                f"solver_steps={self.solver_steps} conflicts with a list of times as time_grid, "
                "which sets the steps. Give only one of them."
            )
        if self.guidance_fn is not None and not callable(self.guidance_fn):
            raise InputError(f"guidance_fn must be a function (x_t, t), not {self.guidance_fn!r}.")
        if (self.observed is None) != (self.mask is None):
            raise InputError("Inpainting needs both observed and mask. Give the missing one.")
        if self.corrector_steps is not None and self.observed is None:
            raise InputError("corrector_steps applies to inpainting. Give observed and mask too.")
        if self.probe_count is not None and self.estimator != "hutchinson":
            raise InputError(f"probe_count={self.probe_count} needs estimator='hutchinson'.")

    @property
    def requested(self) -> set[str]:
        """The names of the options that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {
            field.name
            for field, value in values
            if (value is not None if field.default is None else value != field.default)
        }


def _parse_time_grid(time_grid: Any) -> tuple[float, ...]:
    """Return a strictly monotonic sequence of times as an increasing tuple."""
    try:
        times = [float(t) for t in time_grid] if isinstance(time_grid, Iterable) else []
    except (TypeError, ValueError):
        times = []
    ordered = times[::-1] if times and times[0] > times[-1] else times
    if not 1 <= len(times) <= MAX_SOLVER_STEPS + 1 or not all(a < b for a, b in pairwise(ordered)):
        raise InputError(
            f"time_grid must be one of {', '.join(TIME_GRIDS)}, or a strictly monotonic list of at "
            f"most {MAX_SOLVER_STEPS + 1:,} times, not {time_grid!r:.80}."
        )
    return tuple(ordered)
