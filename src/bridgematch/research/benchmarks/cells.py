"""The single-cell protocol: predict one day's cells from the days before and after it.

Each metric is half the unbiased energy distance in the data's units, as in the Light SB paper.
"""

from pathlib import Path

import torch
from torch import Tensor

from bridgematch.data.snapshots import Snapshot
from bridgematch.data.splits import split_snapshot
from bridgematch.errors import InputError
from bridgematch.io.tables.files import read_samples
from bridgematch.maths.distances import compute_energy_distance, sample_mixture_baseline
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    get_method_defaults,
    run_timed_fit,
)
from bridgematch.runtime.randomness import create_generator

TASKS = {"day 3 from 2 and 4": (2, 3, 4), "day 4 from 3 and 7": (3, 4, 7)}


def get_cells_directory(suite: SuiteSettings) -> str:
    """Return the absolute path of the `cells` setting, which is required."""
    if suite.cells is None:
        raise InputError(
            "Give cells=DIRECTORY, with day2.npy, day3.npy, day4.npy and day7.npy in it."
        )
    return str(suite.cells.absolute())


def _build_cases(suite: SuiteSettings) -> list[Case]:
    cases = build_case_grid(suite, task=list(TASKS))
    return [
        case | {"cells": get_cells_directory(suite), "settings": suite.shared or {}}
        for case in cases
    ]


def run_case(case: Case) -> Row:
    """Fit between the outer days of `case`, and score the endpoint and the omitted day."""
    days, seed = TASKS[case["task"]], case["seed"]
    first, middle, last = (
        torch.from_numpy(read_samples(Path(case["cells"]) / f"day{day}.npy")) for day in days
    )
    t = (days[1] - days[0]) / (days[2] - days[0])
    has_eps = "eps" in get_method_defaults(case)
    settings = {"eps": 0.1 * float(torch.cat([first, last]).std(0).mean()) ** 2} if has_eps else {}
    settings |= case.get("settings", {})

    def compute_half_energy(x: Tensor, y: Tensor) -> float:
        return compute_energy_distance(x, y) / 2

    bridge, seconds = run_timed_fit(first, last, case, **settings)
    (train_0, test_0), (train_1, test_1) = (
        [part.x for part in split_snapshot(Snapshot(x), 0.2, seed)] for x in (first, last)
    )
    held_out_bridge = run_timed_fit(train_0, train_1, case, **settings)[0]
    return {
        "endpoint": compute_half_energy(bridge.transport(first, seed=seed), last),
        "endpoint_held_out": compute_half_energy(
            held_out_bridge.transport(test_0, seed=seed), test_1
        ),
        "held_out_day": compute_half_energy(bridge.transport(first, t, seed=seed), middle),
        "copy_baseline": compute_half_energy(first, middle),
        "mix_baseline": compute_half_energy(
            sample_mixture_baseline(first, last, t, create_generator(seed, "mix")), middle
        ),
        "fit_seconds": seconds,
    }


CELLS = Suite(_build_cases, run_case, ("task", "method"))
