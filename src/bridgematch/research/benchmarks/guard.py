"""`DriftGuard`: its false-positive rate, its delay in detecting a shift, and its overhead."""

import time
import warnings
from typing import Any

from lightning.pytorch import Callback

from bridgematch.errors import FitWarning
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    measure_seconds,
    run_timed_fit,
)
from bridgematch.research.benchmarks.toys_2d import load_task_data
from bridgematch.training.guard import DriftGuard
from bridgematch.training.iterative import Marginal
from bridgematch.training.trainer_factory import DEFAULT_STEPS_PER_EXECUTION

SHIFTED_ITERATIONS = 3


def _build_cases(suite: SuiteSettings) -> list[Case]:
    unperturbed = [
        case | {"perturbation": "none"} for case in build_case_grid(suite, task=suite.tasks)
    ]
    return unperturbed + [
        c | {"perturbation": "shift"} for c in unperturbed if c["seed"] == suite.seeds[0]
    ]


class _GuardTimer(Callback):
    """Accumulates the CPU time that the fit's `DriftGuard` takes."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.guard = next(c for c in trainer.callbacks if isinstance(c, DriftGuard))
        self.seconds, self._on_marginal = 0.0, self.guard.on_marginal
        self.guard.on_marginal = self._time_on_marginal  # type: ignore[method-assign]

    def _time_on_marginal(self, module: Any, marginal: Marginal) -> None:
        self.seconds += measure_seconds(
            lambda: self._on_marginal(module, marginal), time.process_time
        )[1]


def _run_case(case: Case) -> Row:
    data, timer = load_task_data(case["task"], case["seed"]).train, _GuardTimer()
    settings = {"callbacks": [timer], "steps_per_execution": DEFAULT_STEPS_PER_EXECUTION}
    if case["perturbation"] != "none":
        settings |= {"iterations": SHIFTED_ITERATIONS, "perturbation": case["perturbation"]}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        seconds = run_timed_fit(data.x_0, data.x_1, case, **settings)[1]
    warning_iterations = [
        monitor.first_warning_iteration
        for monitor in timer.guard.monitors
        if monitor.first_warning_iteration
    ]
    return {
        "alarm": float(bool(warning_iterations)),
        "first_alarm_iteration": min(warning_iterations, default=None),
        "largest_error": max(error for monitor in timer.guard.monitors for error in monitor.errors),
        "guard_percent_of_time": 100 * timer.seconds / seconds,
        "fit_seconds": seconds,
    }


GUARD = Suite(_build_cases, _run_case, ("perturbation", "task", "method"))
