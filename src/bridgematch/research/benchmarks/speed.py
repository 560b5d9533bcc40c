"""Ratios against the peers, and the time and memory of large jobs. Each job is one function."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from bridgematch.errors import lookup_option
from bridgematch.maths import distances
from bridgematch.maths.couplings import ExactCoupling
from bridgematch.maths.solvers import solve_ode, solve_sde
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.nn.mlp import MLP
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks import cells, toys_2d
from bridgematch.research.benchmarks.features import (
    FEATURES,
    SIZE_INDEPENDENT_FEATURES,
    get_inputs_directory,
    read_peak_memory_gb,
    run_command,
    sample_latent_clusters,
    write_inputs,
)
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    measure_seconds,
    run_timed_fit,
)
from bridgematch.runs.result_tables import (
    format_markdown_table,
    format_mean_and_std,
    format_means_table,
)
from bridgematch.schema import Config

FASTEST_MIXTURE_SETTINGS = {"covariance": "principal", "components": 24, "steps": 60}
FASTEST_MIXTURE_SETTINGS |= {"backward": False, "check": False}


def measure_reference_seconds() -> float:
    """Time 1,000 Adam steps of a 3-64-64-2 SELU network at batch size 512, as the best of three."""
    network = nn.Sequential(
        nn.Linear(3, 64), nn.SELU(), nn.Linear(64, 64), nn.SELU(), nn.Linear(64, 2)
    )
    optimiser, x, y = (
        torch.optim.Adam(network.parameters()),
        torch.randn(512, 3),
        torch.randn(512, 2),
    )

    def train() -> None:
        for _ in range(1000):
            optimiser.zero_grad()
            nn.functional.mse_loss(network(x), y).backward()
            optimiser.step()

    return min(measure_seconds(train, time.process_time)[1] for _ in range(3))


def _run_2d_task(task: str, method: str, case: Case) -> Row:
    case, data = case | {"task": task, "method": method}, toys_2d.load_task_data(task, case["seed"])
    bridge, seconds = run_timed_fit(
        data.train.x_0, data.train.x_1, case, **toys_2d.get_published_settings(case)
    )
    x, expected = data.test.x_0, data.test.x_1
    y = bridge.transport(x, seed=0)
    grid_tv, floor = (distances.compute_grid_tv(z, expected) for z in (y, data.target_baseline))
    quality = f"grid TV {grid_tv:.3f} (floor {floor:.3f})"
    if method == "otcfm":
        i, j = ExactCoupling()(data.train.x_0, data.train.x_1)
        optimal = distances.compute_transport_cost(data.train.x_0[i], data.train.x_1[j])
        quality += f"; cost {distances.compute_transport_cost(x, y) / optimal:.3f} of optimal"
    return {"seconds": seconds, "result": quality}


def _run_cells(case: Case) -> Row:
    job = {
        "task": next(iter(cells.TASKS)),
        "method": "light_sb",
        "settings": FASTEST_MIXTURE_SETTINGS,
    }
    row = cells.run_case(case | job)
    result = f"endpoint {row['endpoint']:.3f}; held-out day {row['held_out_day']:.2f}"
    return {"seconds": row["fit_seconds"], "result": result}


def _run_dsbm(anchor: str, case: Case) -> Row:
    data = toys_2d.load_task_data("gaussians", case["seed"])
    bridge, seconds = run_timed_fit(
        data.train.x_0, data.train.x_1, case, method="dsbm_imf", eps=1.0, anchor=anchor
    )
    x = data.test.x_0
    y = bridge.transport(x, seed=0)
    covariance = ((x - x.mean(0)) * (y - y.mean(0))).mean()
    result = f"mean {y.mean():.3f}; variance {y.var(0).mean():.3f}; covariance {covariance:.3f}"
    return {"seconds": seconds, "result": result}


def _run_high_dim_fit(settings: Config, case: Case) -> Row:
    source, target = (sample_latent_clusters(65_000, 512, case["seed"] + side) for side in (0, 1))
    bridge, seconds = run_timed_fit(source[5000:], target[5000:], case, eps=1.0, **settings)
    distance = distances.compute_energy_distance(
        bridge.transport(source[:5000], seed=0), target[:5000]
    )
    return {"seconds": seconds, "result": f"held-out energy distance {distance:.4f}"}


def _run_large_transport(case: Case) -> Row:
    data = toys_2d.load_task_data("normal_8gaussians", case["seed"])
    bridge = run_timed_fit(
        data.train.x_0, data.train.x_1, case, method="light_sbb", eps=1.0, beta=10.0
    )[0]
    x = np.random.default_rng(case["seed"]).standard_normal((1_000_000, 2))
    return {
        "seconds": measure_seconds(lambda: bridge.transport(x, seed=0))[1],
        "result": "at β = 10",
    }


@torch.no_grad()
def _compare_solvers(case: Case) -> Row:
    network, start, grid = MLP((2,)), torch.randn(2000, 2), create_time_grid(100)

    def compute_drift(t: float, x: Tensor) -> Tensor:
        return network.forward(x, torch.full((len(x),), t))

    def run_plain_loop(eps: float) -> None:
        x = start
        for t, dt in zip(grid, np.diff(grid).tolist(), strict=False):
            x = x + compute_drift(t, x) * dt
            if eps:
                x = x + (eps * dt) ** 0.5 * torch.randn_like(x)

    runs = [
        lambda: solve_ode(compute_drift, start, [1.0], solver="euler", steps=100),
        lambda: run_plain_loop(0.0),
        lambda: solve_sde(compute_drift, 1.0, start, [1.0], solver="euler", steps=100),
        lambda: run_plain_loop(1.0),
    ]
    ode, plain_ode, sde, plain_sde = np.min(
        [[measure_seconds(run)[1] for run in runs] for _ in range(15)], 0
    )
    return {
        "seconds": sde,
        "result": f"ODE {ode / plain_ode:.2f} and SDE {sde / plain_sde:.2f} times a plain loop",
    }


def _run_demo(case: Case) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        demo = run_command("train", f"output={directory}")
        Path(directory, "a.csv").write_text("x,y\n" + "0.5,1.5\n" * 1000)
        transport = run_command(
            "transport", f"model={directory}", f"input={directory}/a.csv", "output=b.csv"
        )
    return demo | {"result": f"then transporting 1,000 rows takes {transport['seconds']:.2f} s"}


JOBS: dict[str, Callable[[Case], Row]] = {
    **{
        task.replace("tutorial", "light_sbb"): partial(_run_2d_task, task, "light_sbb")
        for task in toys_2d.PUBLISHED_SETTINGS
    },
    "light_sb_cells": _run_cells,
    "otcfm": partial(_run_2d_task, "runner_normal_8gaussians", "otcfm"),
    "icfm": partial(_run_2d_task, "runner_normal_8gaussians", "icfm"),
    "dsbm_imf": partial(_run_dsbm, "none"),
    "dsbm_imf_anchored": partial(_run_dsbm, "bures"),
    "light_sb_60000x512": partial(_run_high_dim_fit, {"method": "light_sb"}),
    "light_sbb_60000x512": partial(_run_high_dim_fit, {"method": "light_sbb", "beta": 10.0}),
    "transport_1000000x2": _run_large_transport,
    "solvers": _compare_solvers,
    "demo": _run_demo,
}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    available_jobs = [job for job in JOBS | FEATURES if suite.cells or "cells" not in job]
    cases = []
    for case in build_case_grid(suite, method=suite.methods or available_jobs):
        job = case["method"]
        lookup_option("job", job, dict.fromkeys([*JOBS, *FEATURES]))
        if peer := suite.peer_seconds.get(job):
            case["peer_references"] = peer / suite.reference_seconds
        if "cells" in job:
            case["cells"] = cells.get_cells_directory(suite)
        sizes = (
            suite.sizes[: 1 if job in SIZE_INDEPENDENT_FEATURES else None]
            if job in FEATURES
            else []
        )
        size_entries = [
            {"rows": rows, "dim": dim, "size": f"{rows:,} × {dim}"} for rows, dim in sizes
        ]
        cases += [case | size for size in size_entries or [{"size": ""}]]
    return cases


def _prepare_inputs(cases: list[Case], directory: Path) -> None:
    for case in cases:
        if case["method"] in FEATURES and case["method"] not in SIZE_INDEPENDENT_FEATURES:
            write_inputs(case, directory)


def _run_case(case: Case, directory: Path) -> Row:
    job = case["method"]
    row = (
        JOBS[job](case)
        if job in JOBS
        else FEATURES[job](case, get_inputs_directory(case, directory))
    )
    row.setdefault("peak_gb", read_peak_memory_gb())
    if "peer_references" in case:
        row["peer_seconds"] = case["peer_references"] * measure_reference_seconds()
        row["times_faster"] = row["peer_seconds"] / row["seconds"]
    return row


def _format_report(results: pd.DataFrame, suite: SuiteSettings) -> str:
    jobs, features = results[results["size"] == ""], results[results["size"] != ""]
    sizes = features["size"].unique()

    def format_cell(runs: pd.DataFrame) -> str:
        return (
            f"{format_mean_and_std(runs.seconds)} s, {runs.peak_gb.mean():.1f} GB"
            if len(runs)
            else ""
        )

    lines = [
        [name, *(format_cell(runs[runs["size"] == size]) for size in sizes)]
        for name, runs in features.groupby("method", sort=False)
    ]
    tables = [format_means_table(jobs.drop(columns="size"), ["method"])] if len(jobs) else []
    return "\n".join(
        tables + ([format_markdown_table(["feature", *sizes], lines)] if lines else [])
    )


SPEED = Suite(
    _build_cases,
    _run_case,
    ("method", "size"),
    isolated=True,
    uses_directory=True,
    prepare_inputs=_prepare_inputs,
    format_report=_format_report,
)
