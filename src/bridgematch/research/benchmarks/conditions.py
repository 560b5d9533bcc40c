"""Synthetic treatments with one shared control: unseen doses, unseen drugs, and many classes.

Each error is the distance between the predicted and the true mean shift, as a percentage of the
true shift's norm.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bridgematch.errors import lookup_option
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import Row, Suite, build_case_grid, run_timed_fit
from bridgematch.runs.result_tables import format_tables_by_metrics

GROUP_KEYS, DIM, CONTROL_COUNT = ("task", "method"), 10, 4000


def _fit_shift_predictor(
    case: Case, shifts: np.ndarray, **conditions: Any
) -> tuple[Any, Any, float]:
    """Fit a conditional bridge from N(0, I) to N(`shifts`, I), for `shifts` of shape (n, DIM).

    Returns:
        A function from conditions to the predicted mean shift, the observed shift of each treated
        sample, and the seconds of fitting.
    """
    rng = np.random.default_rng([case["seed"], 1])
    control, test_control = rng.normal(size=(2, CONTROL_COUNT, DIM))
    treated = rng.normal(shifts)
    target_conditions = {key: (None, values) for key, values in conditions.items()}
    bridge, seconds = run_timed_fit(control, treated, case, **target_conditions)

    def predict_shift(**queries: Any) -> Any:
        return (bridge.transport(test_control, seed=0, **queries) - test_control).mean(0)

    return predict_shift, treated - control.mean(0), seconds


def _compute_errors(predicted: Any, expected: np.ndarray) -> np.ndarray:
    return 100 * np.linalg.norm(predicted - expected, axis=1) / np.linalg.norm(expected, axis=1)


def _run_dose_task(
    case: Case, levels: list[float], jitter: float, response: Callable[[Any], Any]
) -> Row:
    """Predict the doses between `levels`. The baseline interpolates the mean shifts linearly."""
    rng, training_doses = np.random.default_rng(case["seed"]), np.array(levels)
    level, direction = rng.integers(len(training_doses), size=10_000), rng.normal(size=DIM)
    dose = training_doses[level] * np.exp(jitter * rng.normal(size=len(level)))
    predict_shift, treated, seconds = _fit_shift_predictor(
        case, np.outer(response(dose), direction), covariates=dose
    )
    queries = (training_doses[1:] + training_doses[:-1]) / 2
    means = np.array([treated[level == i].mean(0) for i in range(len(training_doses))])
    expected = np.outer(response(queries), direction)
    errors = _compute_errors([predict_shift(covariates=value) for value in queries], expected)
    return {
        "error": errors.mean(),
        "worst_error": errors.max(),
        "baseline_error": _compute_errors((means[1:] + means[:-1]) / 2, expected).mean(),
        "fit_seconds": seconds,
    }


def _run_drug_task(case: Case) -> Row:
    """Train on 80 drugs and predict 20. A drug's effect is a random MLP of its 8-D embedding."""
    from sklearn.linear_model import RidgeCV  # slow to import

    rng, drug = np.random.default_rng(case["seed"]), np.arange(8000) % 80
    embedding = rng.normal(size=(100, 8))
    hidden = np.tanh(embedding @ rng.normal(0, 0.5, (8, 16)))
    shifts: Any = hidden @ rng.normal(0, 0.3, (16, DIM)) + 0.5
    predict_shift, treated, seconds = _fit_shift_predictor(
        case, shifts[drug], covariates=embedding[drug]
    )
    ridge = RidgeCV().fit(embedding[:80], treated.reshape(-1, 80, DIM).mean(0))
    return {
        "error": _compute_errors(
            [predict_shift(covariates=e) for e in embedding[80:]], shifts[80:]
        ).mean(),
        "mean_effect_error": _compute_errors(treated.mean(0), shifts[80:]).mean(),
        "ridge_error": _compute_errors(ridge.predict(embedding[80:]), shifts[80:]).mean(),
        "fit_seconds": seconds,
    }


def _run_class_task(case: Case, count: int) -> Row:
    """Fit 60,000 samples in `count` classes. The baseline is each class's sample mean."""
    shifts = np.random.default_rng(case["seed"]).normal(size=(count, DIM))
    drug = np.arange(60_000) % count
    predict_shift, treated, seconds = _fit_shift_predictor(
        case, shifts[drug], condition=np.char.mod("d%d", drug)
    )
    scored_classes = range(min(count, 30))
    expected = shifts[: len(scored_classes)]
    return {
        "error": _compute_errors(
            [predict_shift(condition=f"d{i}") for i in scored_classes], expected
        ).mean(),
        "own_mean_error": _compute_errors(
            [treated[drug == i].mean(0) for i in scored_classes], expected
        ).mean(),
        "fit_seconds": seconds,
    }


def _compute_hill_response(dose: Any) -> Any:
    return 2 * dose / (dose + 1)


TASKS: dict[str, Callable[[Case], Row]] = {
    "5 log-spaced doses": partial(
        _run_dose_task, levels=[0.1, 0.3, 1, 3, 10], jitter=0, response=_compute_hill_response
    ),
    "5 clusters of doses": partial(
        _run_dose_task, levels=[0.1, 0.3, 1, 3, 10], jitter=0.01, response=_compute_hill_response
    ),
    "2 clusters, linear": partial(
        _run_dose_task, levels=[1, 10], jitter=0.01, response=lambda d: d / 10
    ),
    "6 clusters, a peak": partial(
        _run_dose_task,
        levels=[1, 2, 3, 5, 7, 9],
        jitter=0.01,
        response=lambda d: d * np.exp(-d / 3),
    ),
    "unseen drugs": _run_drug_task,
    **{
        f"{count} classes": partial(_run_class_task, count=count) for count in (10, 100, 1000, 5000)
    },
}

CONDITIONS = Suite(
    lambda suite: build_case_grid(suite, task=suite.tasks),
    lambda case: lookup_option("task", case["task"], TASKS)(case),
    GROUP_KEYS,
    format_report=lambda rows, _: format_tables_by_metrics(rows, GROUP_KEYS),
)
