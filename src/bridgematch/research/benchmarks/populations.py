"""Learned growth on a gene circuit and on classes whose proportions change, and large plans."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
import torch

from bridgematch.errors import FitWarning, lookup_option
from bridgematch.maths.distances import compute_wasserstein1
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.features import read_peak_memory_gb
from bridgematch.research.benchmarks.left_out import get_snapshots_path, read_snapshots
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    measure_seconds,
    run_timed_course_fit,
    run_timed_fit,
)
from bridgematch.runs.result_tables import format_tables_by_metrics

GROUP_KEYS = "task", "method"
STATIONARY_RADIUS = 1.0  # One cluster stays within 0.4 of the origin; the other is beyond 1.5.


def _run_gene_circuit(case: Case, **settings: object) -> Row:
    """Follow WFR-FM's protocol: score one weighted trajectory per initial cell at each time."""
    snapshots, seed = read_snapshots(case["path"]), case["seed"]
    bridge, seconds = run_timed_course_fit(snapshots, case, **settings)
    times = list(snapshots)
    path = bridge.trajectory(torch.tensor(snapshots[times[0]]), times, seed=seed)
    mass, distances, errors = torch.ones(path.shape[1]), [], []
    for i, t in enumerate(times[1:]):
        mass = mass * (bridge.growth(path[i], t, start=times[i]) if bridge.growth_models else 1)
        distances.append(compute_wasserstein1(path[i + 1], torch.tensor(snapshots[t]), mass))
        errors.append(abs(float(mass.sum()) / len(snapshots[t]) - 1))
    is_stationary = path.norm(dim=2) < STATIONARY_RADIUS
    return {
        "w1": fmean(distances),
        "mass_error_percent": 100 * fmean(errors),
        "resting_that_leave_percent": 100
        * float((~is_stationary[-1, is_stationary[0]]).double().mean()),
        "fit_seconds": seconds,
    }


def _run_label_transfer(case: Case, dim: int, gap: float) -> Row:
    """Shift two Gaussian classes, and measure the fraction of samples that keep their class."""
    rng = np.random.default_rng(case["seed"])

    def sample_classes(class_fraction: float, shift: float) -> tuple[np.ndarray, np.ndarray]:
        label = rng.random(3000) < class_fraction
        x = rng.normal(size=(3000, dim))
        x[:, 0] += gap * label
        x[:, 1] += shift
        return x, label

    def measure_accuracy(source_fraction: float, target_fraction: float, unbalanced: bool) -> float:
        source, target, test = (
            sample_classes(source_fraction, 0),
            sample_classes(target_fraction, 3),
            sample_classes(source_fraction, 0),
        )
        bridge = run_timed_fit(source[0], target[0], case, unbalanced=unbalanced, backward=False)[0]
        return float(((bridge.transport(test[0], seed=0)[:, 0] > gap / 2) == test[1]).mean())

    return {
        "unbalanced": measure_accuracy(0.7, 0.3, True),
        "balanced": measure_accuracy(0.7, 0.3, False),
        "with_equal_shares": measure_accuracy(0.5, 0.5, False),
    }


def _run_large_plan(case: Case) -> Row:
    """Time fates and plans on three snapshots of 100,000 cells in 30-D, of four fixed types."""
    rng = np.random.default_rng(case["seed"])
    types, centres = rng.integers(4, size=100_000), rng.normal(0, 2, (4, 30))
    cells = {t: np.float32(rng.normal(centres[types] + t / 2)) for t in range(3)}
    mixture_settings = {"components": 8, "covariance": "diagonal"}
    bridge, seconds = run_timed_course_fit(cells, case, unbalanced=True, **mixture_settings)
    row, first, last = (
        {"fit_seconds": seconds, "fit_peak_gb": read_peak_memory_gb()},
        cells[0],
        cells[2],
    )
    for name, (x, y, reverse) in {
        "fates": (first, last, False),
        "ancestors": (last, first, True),
    }.items():
        compute_fates = partial(bridge.fates, x, y, types, reverse=reverse, seed=0)
        fates, row[f"{name}_seconds"] = measure_seconds(compute_fates, time.process_time)
        row[f"{name}_right"] = float(fates.to_numpy()[np.arange(len(types)), types].mean())
    row["plan_seconds"] = measure_seconds(
        partial(bridge.plan, first, last, seed=0), time.process_time
    )[1]
    return row | {"peak_gb": read_peak_memory_gb()}


TASKS: dict[str, Callable[[Case], Row]] = {
    "gene circuit": partial(_run_gene_circuit, unbalanced=True, sizes="rows"),
    "gene circuit, balanced": _run_gene_circuit,
    "label, 20-D, 8 apart": partial(_run_label_transfer, dim=20, gap=8.0),
    "label, 2-D, 6 apart": partial(_run_label_transfer, dim=2, gap=6.0),
    "label, 2-D, 4 apart": partial(_run_label_transfer, dim=2, gap=4.0),
    "100,000 cells": _run_large_plan,
}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    return [
        case
        | ({"path": get_snapshots_path("gene circuit", suite)} if "gene" in case["task"] else {})
        for case in build_case_grid(suite, task=suite.tasks)
    ]


def _run_case(case: Case) -> Row:
    # The balanced baselines warn that they transport mass between clusters.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return lookup_option("task", case["task"], TASKS)(case)


POPULATIONS = Suite(
    _build_cases,
    _run_case,
    GROUP_KEYS,
    isolated=True,
    format_report=lambda rows, _: format_tables_by_metrics(rows, GROUP_KEYS),
)
