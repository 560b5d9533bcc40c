"""Monitors the marginal error of iterative matching, and reverts iterations that increase it.

With d the sliced W2 between generated and held-out samples, b the same distance between two real
samples (the sampling-noise baseline), and σ the standard deviation of the data,

    error = √max(d² − b², 0) / σ.

This is an effect size. A significance test would reject every learned model, given enough samples.
"""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from bridgematch.errors import FitWarning
from bridgematch.maths.distances import compute_sliced_wasserstein2
from bridgematch.maths.pairs import Pairs
from bridgematch.training.iterative import Marginal
from bridgematch.training.matching import MatchingModule

BASELINE_DRAW_COUNT = 4
MIN_STD_RATIO = 0.25  # A nearly constant endpoint is measured against the other one's deviation.
# By the time index of the generated marginal
ENDPOINT_NAMES, DIRECTION_NAMES = ("source", "target"), ("backward", "forward")


@dataclass
class MarginalMonitor:
    """The errors of one marginal, and the latest weights that had not degraded it.

    Attributes:
        errors: the error after each iteration.
        first_warning_iteration: the iteration of the first warning, or None.
        is_growing: whether the latest warning was about a growing error.
        accepted_iteration: the latest iteration whose error had not grown.
        accepted_state: the module's `direction_state` at that iteration.
    """

    errors: list[float] = field(default_factory=list)
    first_warning_iteration: int | None = None
    is_growing: bool = False
    accepted_iteration: int = 0
    accepted_state: dict[str, Tensor] = field(default_factory=dict)

    def accept_state(self, iteration: int, state: dict[str, Tensor]) -> None:
        """Keep a copy of `state` on the CPU, as the weights of `iteration`."""
        self.accepted_state = {name: x.detach().to("cpu", copy=True) for name, x in state.items()}
        self.accepted_iteration = iteration

    def record_warning(self, iteration: int, is_growing: bool) -> None:
        """Note a warning at `iteration`, so that it is not repeated."""
        self.first_warning_iteration = self.first_warning_iteration or iteration
        self.is_growing = is_growing


_STORED_KEYS = {
    "errors": "errors",
    "first_warning_iteration": "alarm",
    "is_growing": "growing",
    "accepted_iteration": "kept_iteration",
    "accepted_state": "kept",
}


class DriftGuard(Callback):
    """Warns when a generated marginal degrades. Pass it to the `Trainer` with `IterativeMatching`.

    When training ends, it restores each direction's latest iterate whose error had not grown. It
    does not select the lowest error, since the first iterate often has the best marginal and the
    wrong coupling.

    Args:
        held_out: real samples that are not trained on, in the data's units.
        others: at least as many other real samples, for the sampling-noise baseline.
        tolerance: the error, as a fraction of the standard deviation, that is never reported.
        remedy: the advice in the warning about a reverted iterate.
        growth_factor: an error has grown if it exceeds the lowest one so far by this factor.
        baseline_factor: a distance below this multiple of the baseline is never reported.
        stagnation_ratio: an error has stagnated if it exceeds this fraction of its value two
            iterations earlier.
    """

    def __init__(
        self,
        held_out: Pairs,
        others: Pairs,
        tolerance: float = 0.1,
        remedy: str = "more steps",
        *,
        growth_factor: float = 1.5,
        baseline_factor: float = 2.5,
        stagnation_ratio: float = 0.9,
    ) -> None:
        self.tolerance, self.remedy = tolerance, remedy
        self.growth_factor, self.baseline_factor = growth_factor, baseline_factor
        self.stagnation_ratio = stagnation_ratio
        self.monitors = [MarginalMonitor(), MarginalMonitor()]
        self._held_out = [x.flatten(1) for x in (held_out.x_0, held_out.x_1)]
        self._baseline_samples = [x.flatten(1) for x in (others.x_0, others.x_1)]
        self._baselines: dict[int, float] = {}
        stds = [float(x.var(0, correction=0).mean().sqrt()) for x in self._held_out]
        self._stds = [max(std, MIN_STD_RATIO * max(stds)) or 1.0 for std in stds]

    def on_marginal(self, module: MatchingModule, marginal: Marginal) -> None:
        """Measure the `marginal` that `module` has just generated, and warn if it has degraded."""
        index, iteration = marginal.time_index, marginal.iteration
        monitor, std = self.monitors[index], self._stds[index]
        distance, baseline = self._measure_distances(module, marginal)
        metrics = {f"marginal{index}/sliced_w2": distance, f"marginal{index}/floor": baseline}
        module.record(iteration=iteration, **metrics)

        error = math.sqrt(max(distance**2 - baseline**2, 0)) / std
        lowest_error = min(monitor.errors, default=math.inf)
        monitor.errors.append(error)
        is_large = error > self.tolerance and distance > self.baseline_factor * baseline
        has_grown = is_large and error > self.growth_factor * lowest_error
        # IPF starts with a large error, so that is reported only once it stops decreasing.
        has_stagnated = (
            is_large
            and len(monitor.errors) > 2
            and error > self.stagnation_ratio * monitor.errors[-3]
        )
        if not has_grown:
            monitor.accept_state(iteration, module.direction_state(marginal.reverse))
        is_first_warning = monitor.first_warning_iteration is None
        if (has_grown and not monitor.is_growing) or (has_stagnated and is_first_warning):
            trend = f"is growing, from {lowest_error:.0%}" if has_grown else "is not shrinking"
            _warn_on_rank_zero(
                module,
                f"at iteration {iteration} the error of the generated {ENDPOINT_NAMES[index]} is "
                f"{error:.0%} of its standard deviation (the sampling-noise baseline is "
                f"{baseline / std:.0%}), and it {trend}.",
            )
            monitor.record_warning(iteration, has_grown)
            module.record(iteration=iteration, **{f"marginal{index}/alarm": 1.0})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(MatchingModule, pl_module)
        for index, monitor in enumerate(self.monitors):
            if monitor.accepted_iteration < len(monitor.errors):
                module.set_direction_state(index == 0, monitor.accepted_state)
                _warn_on_rank_zero(
                    module,
                    f"the generated {ENDPOINT_NAMES[index]} degraded, so the "
                    f"{DIRECTION_NAMES[index]} model was reverted to iteration "
                    f"{monitor.accepted_iteration} of {len(monitor.errors)}. Its coupling may not "
                    f"have converged. Try {self.remedy}.",
                )

    def state_dict(self) -> dict[str, Any]:
        states = [
            {key: getattr(monitor, name) for name, key in _STORED_KEYS.items()}
            for monitor in self.monitors
        ]
        return {"watches": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.monitors = [
            MarginalMonitor(**{name: state[key] for name, key in _STORED_KEYS.items()})
            for state in state_dict["watches"]
        ]

    def _measure_distances(self, module: MatchingModule, marginal: Marginal) -> tuple[float, float]:
        """Return the sliced W2 of `marginal`, averaged over ranks, and its baseline."""
        index, held_out = marginal.time_index, self._held_out[marginal.time_index]
        if index not in self._baselines:  # It depends on the number of generated samples.
            self._baselines[index] = _compute_baseline(
                self._baseline_samples[index], held_out[: len(marginal.samples)]
            )
        distance = compute_sliced_wasserstein2(marginal.samples.flatten(1), held_out)
        mean = module.trainer.strategy.reduce(torch.tensor(distance, device=module.device))
        return float(mean), self._baselines[index]


def _compute_baseline(samples: Tensor, held_out: Tensor) -> float:
    """Return the root mean square sliced W2 between `held_out` and subsets of `samples`."""
    subsets = [subset for subset in samples.split(len(held_out)) if len(subset) == len(held_out)]
    squares = [compute_sliced_wasserstein2(x, held_out) ** 2 for x in subsets[:BASELINE_DRAW_COUNT]]
    return math.sqrt(sum(squares) / len(squares))


def _warn_on_rank_zero(module: MatchingModule, message: str) -> None:
    if module.global_rank == 0:
        warnings.warn(f"Drift guard: {message}", FitWarning, stacklevel=2)
