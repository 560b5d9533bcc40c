"""Default settings on real and realistic data, compared with a per-column quantile map."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from bridgematch.data.toys import sample_toy
from bridgematch.errors import FitWarning, lookup_option
from bridgematch.evaluation.metrics import sample_quality
from bridgematch.io.tables.files import read_samples
from bridgematch.maths.distances import compute_grid_tv
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks import maps, truth
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    run_timed_fit,
)
from bridgematch.runs.result_tables import format_tables_by_metrics

type Samples = tuple[NDArray[Any], NDArray[Any]]

MAX_TEST_COUNT = 2000  # for each endpoint, and at most half of its samples


def _load_cells(days: tuple[int, int], rng: Generator, case: Case) -> Samples:
    source, target = (read_samples(Path(case["cells"]) / f"day{day}.npy") for day in days)
    return source, target


def _sample_curve(rng: Generator, case: Case) -> Samples:
    angle, dim = rng.uniform(0, 2 * np.pi, (10_000, 1)), 20
    wave = np.sin(angle * (1 + np.arange(dim) % 3 / 2) + rng.uniform(0, 2 * np.pi, dim))
    return rng.normal(size=wave.shape), wave + rng.normal(0, 0.05, wave.shape)


def _load_sklearn_table(
    name: str, is_target: Callable[[Any], Any] | None, rng: Generator, case: Case
) -> Samples:
    """Split a scikit-learn table by its outcome; or split it at random, and shift one half."""
    from sklearn import datasets

    rows, outcome = getattr(datasets, f"load_{name}")(return_X_y=True)
    if is_target is None:
        source, target = np.array_split(rng.permutation(rows), 2)
        return source, target + rows.std(0) / 2
    return rows[~is_target(outcome)], rows[is_target(outcome)]


def _sample_skewed_table(distribution: str, rng: Generator, case: Case) -> Samples:
    """Sample correlated columns. The last is binary, with one distribution at both endpoints."""

    def sample_table(shift: float) -> NDArray[Any]:
        z = 0.6 * rng.normal(size=(5000, 1)) + 0.8 * rng.normal(size=(5000, 6))
        skewed = np.exp((1 + 0.3 * shift) * z[:, :5] + shift)
        values = skewed if distribution == "log_normal" else rng.poisson(skewed**0.5)
        return np.column_stack([values, z[:, 5] > 0]).astype(float)

    return sample_table(0), sample_table(1)


POINT_TASKS: dict[str, Callable[[Generator, Case], Samples]] = {
    "cells_2_to_4": partial(_load_cells, (2, 4)),
    "cells_3_to_7": partial(_load_cells, (3, 7)),
    "curve": _sample_curve,
}
TABLE_TASKS: dict[str, Callable[[Generator, Case], Samples]] = {
    "breast_cancer_moved": partial(_load_sklearn_table, "breast_cancer", None),
    "breast_cancer": partial(_load_sklearn_table, "breast_cancer", lambda outcome: outcome == 0),
    "wine": partial(_load_sklearn_table, "wine", lambda outcome: outcome == 1),
    "diabetes": partial(_load_sklearn_table, "diabetes", lambda outcome: outcome >= 140),
    "log_normal": partial(_sample_skewed_table, "log_normal"),
    "counts": partial(_sample_skewed_table, "counts"),
}


def _measure_sample_quality(case: Case) -> Row:
    rng = np.random.default_rng(case["seed"])
    samples = (rng.permutation(x) for x in (POINT_TASKS | TABLE_TASKS)[case["task"]](rng, case))
    (x, source), (test_target, target) = (
        np.split(rows, [min(MAX_TEST_COUNT, len(rows) // 2)]) for rows in samples
    )

    def wrap_samples(rows: NDArray[Any]) -> Any:
        return pd.DataFrame(rows).add_prefix("c") if case["task"] in TABLE_TASKS else rows

    with warnings.catch_warnings(record=True, action="always", category=FitWarning) as fit_warnings:
        bridge, seconds = run_timed_fit(
            wrap_samples(source), wrap_samples(target), case, **case["settings"]
        )
    outputs = np.asarray(bridge.transport(wrap_samples(x), seed=case["seed"]))
    inputs, generated, real, training_target = map(torch.tensor, (x, outputs, test_target, target))
    metrics = {
        "auc": sample_quality.compute_classifier_auc(generated, real, min_sample_count=20),
        "floor": sample_quality.compute_classifier_auc(training_target, real, min_sample_count=20),
        "quantile_map": sample_quality.compute_classifier_auc(
            _apply_quantile_map(source, target, x), real, min_sample_count=20
        ),
        "novelty": sample_quality.compute_novelty(generated, real, training_target),
        "kept": sample_quality.compute_rank_correlation(inputs, generated),
        "cost_share": sample_quality.compute_cost_ratio(inputs, generated),
    }
    if case["task"] in ("log_normal", "counts"):
        metrics |= {
            "negative": (outputs < 0).any(1).mean(),
            "flipped": (outputs != x)[:, -1].mean(),
        }
    return metrics | {"warned": float(bool(fit_warnings)), "fit_seconds": seconds}


def _apply_quantile_map(
    source: NDArray[Any], target: NDArray[Any], x: NDArray[Any]
) -> torch.Tensor:
    """Map each column of `x` from its quantile in `source` to that quantile of `target`."""
    columns = [
        np.quantile(b, (a.searchsorted(values) + a.searchsorted(values, "right")) / 2 / len(a))
        for a, b, values in zip(np.sort(source, 0).T, target.T, x.T, strict=True)
    ]
    return torch.tensor(np.column_stack(columns))


def _measure_small_sample(case: Case) -> Row:
    seed = 10 * case["seed"]
    source, target = sample_toy("normal", 10_000, seed), sample_toy("8gaussians", 10_000, seed + 1)
    bridge, seconds = run_timed_fit(source, target, case, **case["settings"])
    test_target, baseline = (
        torch.tensor(sample_toy("8gaussians", 200_000, seed + i)) for i in (2, 3)
    )
    outputs = bridge.transport(torch.tensor(sample_toy("normal", 200_000, seed + 4)), seed=seed)
    metrics = {
        "grid_tv": compute_grid_tv(outputs, test_target),
        "grid_tv_floor": compute_grid_tv(baseline, test_target),
    }
    return metrics | {"fit_seconds": seconds}


def _measure_rotated_mixture(dim: int, case: Case) -> Row:
    pair = {"pair": "turned_mixture", "eps": 0.1, "rows": 50_000, "starts": 50}
    metrics = truth.run_case(
        case | pair | {"dim": dim, "beta": truth.select_true_beta(case, 100.0)}
    )
    return {"cbw_uvp_excess": metrics["excess"], "fit_seconds": metrics["fit_seconds"]}


def _measure_known_map(eps: float | None, case: Case) -> Row:
    settings = case["settings"] | ({"eps": eps} if eps else {})
    metrics = maps.run_case(
        case | {"file": str(Path(case["maps"]) / "w2_16.npz"), "settings": settings}
    )
    return {key: metrics[key] for key in ("l2_uvp", "mean_l2_uvp", "fit_seconds")}


TASKS: dict[str, Callable[[Case], Row]] = dict.fromkeys(
    POINT_TASKS | TABLE_TASKS, _measure_sample_quality
)
TASKS |= {"few_rows": _measure_small_sample, "map": partial(_measure_known_map, None)}
TASKS |= {f"map_eps_{eps}": partial(_measure_known_map, eps) for eps in (0.08, 0.02)}
TASKS |= {f"turned_{dim}": partial(_measure_rotated_mixture, dim) for dim in (16, 64, 128)}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    directories = {"cells": suite.cells, "maps": suite.maps}
    tasks = []
    for task in suite.tasks:
        lookup_option("task", task, TASKS)
        required_key = next((key for key in directories if task.startswith(key.rstrip("s"))), None)
        if required_key and directories[required_key] is None:
            print(f"Skipping {task}, which needs {required_key}=DIRECTORY.", file=sys.stderr)
        else:
            tasks.append(task)
    paths = {key: str(path.absolute()) for key, path in directories.items() if path}
    cases = build_case_grid(suite, task=tasks)
    return [case | paths | {"settings": suite.shared or {}} for case in cases]


def _format_report(results: pd.DataFrame, suite: SuiteSettings) -> str:
    return format_tables_by_metrics(results, REAL.group_keys)


def _run_case(case: Case) -> Row:
    return TASKS[case["task"]](case)


REAL = Suite(_build_cases, _run_case, ("task", "method"), format_report=_format_report)
