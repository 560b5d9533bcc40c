"""The 2-D suites: the comparison of all methods, the sweep of β, and other shapes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.conf_files import compose_option, list_options
from bridgematch.data.sources.registry import build_data_source
from bridgematch.data.splits import DataSplit
from bridgematch.data.toys import TOYS
from bridgematch.errors import lookup_option
from bridgematch.evaluation.plots.style import (
    FOREGROUND_COLOUR,
    GENERATED_COLOUR,
    SOURCE_COLOUR,
    TARGET_COLOUR,
)
from bridgematch.maths.distances import compute_grid_tv, compute_wasserstein2
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    create_panels,
    get_method_defaults,
    measure_seconds,
    run_timed_fit,
    select_clock,
)
from bridgematch.runs.result_tables import format_markdown_table, format_means_table
from bridgematch.schema import Config

# The SBB authors' (ε, β) on the tutorial family. Tong et al. use ε = 1 on the runner family.
PUBLISHED_SETTINGS = {
    "tutorial_normal_8gaussians": (1.0, 10.0),
    "tutorial_moons_8gaussians": (5.0, 100.0),
    "tutorial_normal_moons": (1.0, 100.0),
}
RUNNER_SETTINGS = (1.0, 100.0)
PUBLISHED_W2_SAMPLE_COUNT = 10_000
METHOD_VARIANTS = {
    "sf2m_exact": {"method": "sf2m", "coupling": "exact"},
    "sf2m_independent": {"method": "sf2m", "coupling": "independent"},
}
# The pseudo-method of the cases that measure true samples. All methods share their results.
BASELINE = "sampling-noise baseline"
MARGINAL_METRICS = ("w2", "grid_tv")
COST_PATH_COUNT, COST_TIME_COUNT = 2000, 40
MARKERS = "os^vDPX*"
GRID_TV_LABEL = "grid TV (dotted: sampling noise)"


def load_task_data(task: str, seed: int) -> DataSplit:
    """Sample the data of a task.

    Args:
        task: An option of conf/data, or the names of two toy distributions joined by "_".
        seed: The seed of the samples.

    Returns:
        The training samples and fresh test samples.
    """
    name = task.removeprefix("tutorial_")
    if name in list_options("data"):
        return build_data_source(compose_option("data", name)).load(seed)
    pairs = {f"{a}_{b}": {"source": a, "target": b} for a in TOYS for b in TOYS}
    overrides = lookup_option("task", name, pairs)
    return build_data_source(compose_option("data", "normal_moons", overrides)).load(seed)


def get_published_settings(case: Case) -> Config:
    """Return the keywords of `fit` that give the case's method the published ε and β."""
    settings: Config = dict(METHOD_VARIANTS.get(case["method"], {"method": case["method"]}))
    defaults = get_method_defaults(case | {"method": settings["method"]})
    eps, beta = PUBLISHED_SETTINGS.get(case["task"], RUNNER_SETTINGS)
    if "eps" in defaults:
        settings["eps"] = eps
    if math.isfinite(defaults.get("beta", math.inf)):
        settings["beta"] = case.get("beta", beta)
    return settings


def compute_path_costs(bridge: Bridge, x: Tensor, seed: int) -> Row:
    """Integrate the running costs along sampled paths, by the midpoint rule.

    Args:
        bridge: A bridge with drift α and volatility σ.
        x: Source samples, of shape (n, d).
        seed: The seed of the paths.

    Returns:
        "path_energy", ∫ E|α|²/2 dt; and for a finite β, "volatility_cost", ∫ (β/2) E|σ − √ε I|² dt.
    """
    times = ((np.arange(COST_TIME_COUNT) + 0.5) / COST_TIME_COUNT).tolist()
    states = list(zip(bridge.trajectory(x[:COST_PATH_COUNT], times, seed=seed), times, strict=True))
    energies = [bridge.drift(x_t, t).square().sum(1).mean() / 2 for x_t, t in states]
    costs = {"path_energy": float(np.mean(energies))}
    beta = bridge.settings.get("beta", math.inf)
    if math.isfinite(beta):
        reference = math.sqrt(bridge.settings["eps"]) * torch.eye(x.shape[1])
        deviations = (bridge.volatility(x_t, t) - reference for x_t, t in states)
        squared_norms = [deviation.square().sum((1, 2)).mean() for deviation in deviations]
        costs["volatility_cost"] = float(beta / 2 * np.mean(squared_norms))
    return costs


def _build_cases(settings: SuiteSettings) -> list[Case]:
    beta_axis = {"beta": settings.betas} if settings.betas else {}
    fit_options = {"published_settings": settings.published_settings, "shared": settings.shared}
    cases = [
        case | fit_options
        for case in build_case_grid(settings, task=settings.tasks, **beta_axis)
        if case["method"] != "fm" or "normal_" in case["task"]  # fm needs a standard normal source.
    ]
    tasks = list(dict.fromkeys(case["task"] for case in cases))
    baselines = build_case_grid(settings, task=tasks, method=[BASELINE], beta=[None])
    return [case | {"w2_rows": settings.w2_rows} for case in (*cases, *baselines)]


def _run_case(case: Case) -> Row:
    split, clock = load_task_data(case["task"], case["seed"]), select_clock(case["device"])
    if case["method"] == BASELINE:
        return _compute_marginal_metrics(split.target_baseline, split, case["w2_rows"])
    settings = get_published_settings(case) if case["published_settings"] else {}
    settings |= case["shared"] or {}
    bridge, fit_seconds = run_timed_fit(split.train.x_0, split.train.x_1, case, **settings)
    metrics, metric_seconds = measure_seconds(lambda: _evaluate_bridge(bridge, split, case), clock)
    return metrics | {"fit_seconds": fit_seconds, "metric_seconds": metric_seconds}


def _evaluate_bridge(bridge: Bridge, split: DataSplit, case: Case) -> Row:
    samples = bridge.transport(split.test.x_0, seed=case["seed"])
    metrics = _compute_marginal_metrics(samples, split, case["w2_rows"])
    costs = compute_path_costs(bridge, split.test.x_0, case["seed"])
    if "beta" in case:
        metrics |= {"transport_cost": sum(costs.values())} | bridge.optimality
    return metrics | costs


def _compute_marginal_metrics(samples: Tensor, split: DataSplit, w2_sample_count: int) -> Row:
    target, extent = split.test.x_1, split.grid_extent or 8.0
    return {
        "w2": compute_wasserstein2(samples[:w2_sample_count], target[:w2_sample_count]),
        "grid_tv": compute_grid_tv(samples, target, -extent, extent),
    }


def _attach_baselines(results: pd.DataFrame) -> pd.DataFrame:
    """Convert the baseline rows to "_floor" columns of the rows with the same task and seed."""
    is_baseline, keys = results["method"] == BASELINE, ["task", "seed"]
    baselines = results[is_baseline].drop_duplicates(keys)
    results = results[~is_baseline].reset_index(drop=True)
    matched = results[keys].merge(baselines, how="left", on=keys)
    for name in MARGINAL_METRICS:
        results.insert(list(results).index(name) + 1, f"{name}_floor", matched[name])
    return results


def _select_colour(method: str) -> str:
    """Distinguish mixture, iterative, other built-in and custom methods."""
    name = METHOD_VARIANTS.get(method, {}).get("method", method)
    if name not in list_options("method"):
        return GENERATED_COLOUR
    defaults = compose_option("method", name)
    if defaults["family"] == "mixture":
        return TARGET_COLOUR
    return FOREGROUND_COLOUR if "schedule" in defaults else SOURCE_COLOUR


def _plot_quality_against_time(results: pd.DataFrame) -> Figure:
    figure, panels = create_panels(results, "task")
    styles: dict[str, dict[str, Any]] = {}
    for method in results.method.unique():
        colour = _select_colour(method)
        index = sum(style["color"] == colour for style in styles.values())
        styles[method] = {"color": colour, "marker": MARKERS[index % len(MARKERS)], "linestyle": ""}
    for axes, rows in panels:
        for method, runs in rows.groupby("method"):
            axes.plot(runs.fit_seconds.mean(), runs.grid_tv.mean(), **styles[method], alpha=0.8)
        axes.axhline(rows.grid_tv_floor.mean(), color="grey", linestyle=":")
        axes.set(xscale="log", xlabel="seconds to fit", ylabel=GRID_TV_LABEL)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    handles = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(handles, list(styles), loc="outside right center", frameon=False, fontsize=8)
    return figure


def _plot_quality_against_beta(results: pd.DataFrame) -> Figure:
    figure, panels = create_panels(results, "task")
    for axes, rows in panels:
        means = rows.groupby("beta")[["grid_tv", "grid_tv_floor"]].mean()
        axes.plot([f"{beta:g}" for beta in means.index], means.grid_tv, "o-", color=TARGET_COLOUR)
        axes.axhline(means.grid_tv_floor.mean(), color="grey", linestyle=":")
        axes.set(xlabel="β", ylabel=GRID_TV_LABEL, ylim=(0, 1.1 * means.grid_tv.max()))
    return figure


def _format_comparison(results: pd.DataFrame, settings: SuiteSettings) -> str:
    published_rows = (
        [name, family, *(value or "" for value in values)]
        for family, rows in (settings.published or {}).items()
        for name, values in rows.items()
    )
    header = ["method", "family", *(task.removeprefix("tutorial_") for task in PUBLISHED_SETTINGS)]
    return (
        f"Measured, with W2 on {settings.w2_rows:,} samples:\n\n"
        f"{format_means_table(results, TABLE.group_keys)}\n"
        f"W2 as published, and not measured here. It is comparable only with "
        f"suite.w2_rows={PUBLISHED_W2_SAMPLE_COUNT}:\n\n"
        f"{format_markdown_table(header, published_rows)}"
    )


SHAPES = Suite(_build_cases, _run_case, ("task", "method"), combine_results=_attach_baselines)
TABLE = replace(SHAPES, plot_results=_plot_quality_against_time, format_report=_format_comparison)
BETA = replace(
    SHAPES, group_keys=("task", "method", "beta"), plot_results=_plot_quality_against_beta
)
