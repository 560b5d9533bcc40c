"""The definition of a benchmark suite, and the helpers that the suites share."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field

from bridgematch.api import fit, fit_course
from bridgematch.bridges.bridge import Bridge
from bridgematch.conf_files import compose_option
from bridgematch.data.containers import Data
from bridgematch.data.toys import sample_toy
from bridgematch.errors import FitWarning
from bridgematch.evaluation.plots.style import style_axes
from bridgematch.research.batch import Case
from bridgematch.runtime.devices import resolve_device
from bridgematch.schema import (
    Config,
    Count,
    ExpandedPath,
    Number,
    OneOrMany,
    Positive,
    SampleCount,
    Seed,
    Settings,
)

Row = dict[str, Any]  # The measurements of one case, by column name.
MAX_PANEL_COLUMNS = 3


class SuiteSettings(Settings):
    """The keys of the files in conf/suite, and the keys of `benchmark` that override them."""

    name: str
    device: str
    seeds: OneOrMany[Seed]
    methods: OneOrMany[str] | None = None
    custom_methods: dict[str, Config] = Field(default_factory=dict)  # from `--config-dir`, by name
    tasks: Sequence[str] = ()
    cells: ExpandedPath | None = None
    courses: ExpandedPath | None = None
    images: ExpandedPath | None = None
    maps: ExpandedPath | None = None
    w2_rows: SampleCount = 2000
    published_settings: bool = False
    published: dict[str, dict[str, list[str | None]]] | None = None
    betas: Sequence[Number] = ()
    beta: Number = math.inf
    targets: Sequence[str] = ()
    dims: Sequence[Count] = ()
    noise_levels: Sequence[Positive] = ()
    rows: SampleCount | None = None
    starts: Count | None = None
    runs: dict[str, Config] = Field(default_factory=dict)
    shared: Config | None = None
    sizes: Sequence[tuple[SampleCount, Count]] = ()
    reference_seconds: Positive = 1.0
    peer_seconds: dict[str, Positive] = Field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """The functions that define a benchmark.

    Attributes:
        build_cases: Lists the cases for the suite's settings.
        run_case: Measures one case. It also receives the output directory if `uses_directory`.
        group_keys: The case entries that identify a row of the table, which averages over seeds.
        plot_results: Draws the suite's figure.
        isolated: Whether each case needs a new process.
        uses_directory: Whether `run_case` takes the output directory as its second argument.
        prepare_inputs: Writes the files that the cases share, before any case runs.
        format_report: Returns results.md. The default is one table of means.
        combine_results: Converts the table of all cases to the table to report.
    """

    build_cases: Callable[[SuiteSettings], list[Case]]
    run_case: Callable[..., Row]
    group_keys: Sequence[str]
    plot_results: Callable[[pd.DataFrame], Figure] | None = None
    isolated: bool = False
    uses_directory: bool = False
    prepare_inputs: Callable[[list[Case], Path], None] | None = None
    format_report: Callable[[pd.DataFrame, SuiteSettings], str] | None = None
    combine_results: Callable[[pd.DataFrame], pd.DataFrame] | None = None


def build_case_grid(suite: SuiteSettings, **axes: Sequence[Any]) -> list[Case]:
    """List the Cartesian product of the suite's seeds, its methods and further axes.

    Args:
        suite: The suite's settings.
        axes: The values of each further case entry, as in `task=suite.tasks`. An axis named
            `method` replaces the suite's methods.

    Returns:
        One case for each combination, with the suite's device. A custom method's case also has its
        `method_config`, so that editing the method's file invalidates the cached result.
    """
    axes |= {"seed": suite.seeds, "method": axes.pop("method", suite.methods or ())}
    cases: list[Case] = [
        dict(zip(axes, values, strict=True), device=suite.device)
        for values in product(*axes.values())
    ]
    for case in cases:
        if case["method"] in suite.custom_methods:
            case["method_config"] = suite.custom_methods[case["method"]]
    return cases


def get_method_defaults(case: Case) -> Config:
    """Return the default settings of the case's method, which may come from `--config-dir`."""
    return case.get("method_config") or compose_option("method", case["method"])


def create_panels(
    results: pd.DataFrame, key: str
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Create a figure with one titled panel for each value of a column.

    Args:
        results: One row for each case.
        key: The column.

    Returns:
        The figure, and each panel's axes with the rows that have its value.
    """
    groups = list(results.groupby(key, sort=False))
    column_count = min(MAX_PANEL_COLUMNS, len(groups))
    row_count = math.ceil(len(groups) / column_count)
    figure = Figure(figsize=(4.4 * column_count, 3.6 * row_count), layout="constrained")
    panels = []
    for index, (title, rows) in enumerate(groups, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        style_axes(axes, title)
        panels.append((axes, rows))
    return figure, panels


def select_clock(device: str) -> Callable[[], float]:
    """Return CPU time for the CPU, where one thread's is its time on an idle machine."""
    return time.process_time if resolve_device(device).type == "cpu" else time.perf_counter


def measure_seconds(
    function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter
) -> tuple[Any, float]:
    """Call `function`, and return its result and the seconds that it took on `clock`."""
    start_time = clock()
    return function(), clock() - start_time


def run_timed_fit(source: Data, target: Data, case: Case, **settings: Any) -> tuple[Bridge, float]:
    """Time `fit`.

    Args:
        source: The source samples.
        target: The target samples.
        case: The case, which gives the method, the seed and the device.
        settings: Keywords of `fit`, which take precedence over the case.

    Returns:
        The bridge, and the seconds of fitting, without imports.
    """
    return _time_fit_function(partial(fit, source, target), case, settings)


def run_timed_course_fit(
    snapshots: dict[Any, Data], case: Case, **settings: Any
) -> tuple[Bridge, float]:
    """Like `run_timed_fit`, for `fit_course` on a mapping from time to samples."""
    return _time_fit_function(partial(fit_course, snapshots), case, settings)


def _time_fit_function(
    fit_function: Callable[..., Bridge], case: Case, settings: Config
) -> tuple[Bridge, float]:
    _load_deferred_imports()
    settings = {key: case[key] for key in ("method", "seed", "device")} | settings
    if settings["method"] == case["method"] and "method_config" in case:
        settings["method"] = case["method_config"]
    elif isinstance(settings["method"], str):
        compose_option("method", settings["method"])  # Only the first composition takes time.
    return measure_seconds(partial(fit_function, **settings), select_clock(case["device"]))


@cache
def _load_deferred_imports() -> None:
    """Trigger the imports that Lightning, torch and POT defer, so that no timing includes them."""
    import ot  # noqa: F401

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        fit(sample_toy("normal", 100), sample_toy("normal", 100), steps=1)
