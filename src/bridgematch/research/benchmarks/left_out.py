"""Leave-one-out prediction of each interior snapshot, compared with the exact transport plan."""

from pathlib import Path
from statistics import fmean

from bridgematch.data.containers import Data
from bridgematch.data.snapshot_loading import ColumnSelection, build_marginals
from bridgematch.errors import InputError, lookup_option
from bridgematch.evaluation.metrics.leave_one_out import LeaveOneOutTask
from bridgematch.io.tables.files import read_samples
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.cells import get_cells_directory
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    run_timed_course_fit,
)

FILES = {"EMT": "emt.csv", "gene circuit": "simulation_gene.csv", "cells": None}
DAYS, SAMPLE_COUNT = (2, 3, 4, 7), 2000


def get_snapshots_path(task: str, suite: SuiteSettings) -> str:
    """Return the CSV file or the directory that holds the data of `task`."""
    if (name := lookup_option("task", task, FILES)) is None:
        return get_cells_directory(suite)
    if suite.courses is None:
        raise InputError(f"Give courses=DIRECTORY, with {name} in it.")
    return str(suite.courses.absolute() / name)


def read_snapshots(path: str) -> dict[float, Data]:
    """Return the samples at each time, from the cells' directory or from a CSV file."""
    if Path(path).is_dir():
        return {day: read_samples(Path(path) / f"day{day}.npy") for day in DAYS}
    groups = read_samples(Path(path)).groupby("samples")
    return {float(time): rows.drop(columns="samples").to_numpy() for time, rows in groups}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    """List each run on each task. `eps_share` sets ε × duration, as a fraction of the variance."""
    return [
        case | {"run": name, "settings": run, "path": get_snapshots_path(case["task"], suite)}
        for name, run in suite.runs.items()
        if not suite.methods or run["method"] in suite.methods
        for case in build_case_grid(suite, task=suite.tasks, method=[run["method"]])
    ]


def _run_case(case: Case) -> Row:
    snapshots, rows = read_snapshots(case["path"]), []
    times = list(snapshots)
    marginals = build_marginals(
        [(f"time {t}", x) for t, x in snapshots.items()], times, ColumnSelection()
    )
    for time in times[1:-1]:
        task, settings = (
            LeaveOneOutTask(marginals, time, case["seed"], SAMPLE_COUNT),
            dict(case["settings"]),
        )
        start, _, end = task.times
        endpoints = {t: snapshots[t] for t in (start, end)}
        if eps_fraction := settings.pop("eps_share", None):
            settings["eps"] = (
                eps_fraction * fmean(x.var(0).mean() for x in endpoints.values()) / (end - start)
            )
        bridge, seconds = run_timed_course_fit(endpoints, case, **settings)
        rows.append(
            task.compute_metrics(bridge) | task.compute_baselines() | {"fit_seconds": seconds}
        )
    return {key: fmean(row[key] for row in rows) for key in rows[0]}


LEFT_OUT = Suite(_build_cases, _run_case, ("task", "run"))
