"""The figures of the experiments. Each function takes the cases with their results."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from bridgematch.config import build_perturbation
from bridgematch.evaluation.plots.style import (
    FOREGROUND_COLOUR,
    SOURCE_COLOUR,
    TARGET_COLOUR,
    style_axes,
)
from bridgematch.research.batch import Case
from bridgematch.research.studies.theory import predict_moments

type CaseResult = tuple[Case, dict[str, Any]]  # a case, and what `run_chain` returned for it

# By the time index of the marginal
COLOURS, NAMES = (SOURCE_COLOUR, TARGET_COLOUR), ("source", "target")
MARKERS = {"reflow": "x", "reflow_forward": "+", "resampling": "o", "no_resampling": "s"}
REMEDY_COLOURS = {"none": "#c0392b", "bures": "#1b9e77", "ot": "#2a6fbb", "mix": "#9a6fb0"}
THEORY_LINE: dict[str, Any] = {"color": FOREGROUND_COLOUR, "linewidth": 0.8}


def format_perturbation(config: dict[str, Any]) -> str:
    """Return a perturbation's name followed by its sizes, such as "shift -0.3, 0.3"."""
    perturbation = build_perturbation(config)
    sizes = (perturbation.forward, perturbation.backward) if perturbation else ()
    return f"{config['name']} {', '.join(str(size) for size in sizes if size is not None)}".strip()


def plot_curves(case_results: Sequence[CaseResult]) -> Figure:
    """Plot the mean, variance and W2 by iteration: markers are measured, and lines are theory."""
    groups = _group_cases(case_results, _get_perturbation_label)
    figure, grid = _create_panels(len(groups), 3, (4.2, 3.3))
    for panels, (label, group) in zip(grid, groups.items(), strict=True):
        for case, result in group:
            for time_index, rows in pd.DataFrame(result["rows"]).groupby("marginal"):
                _draw_curves(panels, case, int(time_index), rows)
        for panel, title in zip(panels, (f"Mean ({label})", "Variance", "W2"), strict=True):
            style_axes(panel, title)
            panel.set_xlabel("iteration")
        _set_moment_limits(mean_panel=panels[0], variance_panel=panels[1])
    grid[0, 0].plot([], label="theory", **THEORY_LINE)
    _add_figure_legend(figure, grid[0, 0])
    return figure


def plot_densities(case_results: Sequence[CaseResult]) -> Figure:
    """Plot histograms of both generated marginals, with the true densities, at four iterations."""
    iterations = sorted({round(k) for k in np.linspace(1, case_results[0][0]["iterations"], 4)})
    figure, grid = _create_panels(
        len(case_results), len(iterations), (3.2, 2.7), sharex=True, sharey=True
    )
    for panels, (case, result) in zip(grid, case_results, strict=True):
        x = np.linspace(-7, case["mu"] + 6, 300)
        bin_edges, bin_width = x[::3], x[3] - x[0]
        for panel, iteration in zip(panels, iterations, strict=True):
            for index, (colour, name) in enumerate(zip(COLOURS, NAMES, strict=True)):
                samples = np.ravel(result["samples"].get(f"{iteration}/{index}", []))
                weights = np.full(len(samples), 1 / (max(len(samples), 1) * bin_width))
                label = f"generated {name}"
                panel.hist(
                    samples, bin_edges, weights=weights, color=colour, alpha=0.65, label=label
                )
                density = np.exp(-((x - case["mu"] * index) ** 2) / 2) / math.sqrt(2 * math.pi)
                panel.plot(x, density, label="true" if index else None, **THEORY_LINE)
            style_axes(panel, f"{case['algorithm']}, iteration {iteration}")
            panel.set_ylim(0, 0.9)  # Clamped maps create point masses, which would set the scale.
    grid[0, 0].legend(frameon=False, fontsize=8, loc="upper left")
    return figure


def plot_samples(case_results: Sequence[CaseResult]) -> Figure:
    """Plot the last samples, with circles of two standard deviations for truth and for theory."""
    figure, grid = _create_panels(1, len(case_results), (4.2, 4.2), sharex=True, sharey=True)
    for panel, (case, result) in zip(grid[0], case_results, strict=True):
        iteration = case["iterations"]
        theory = predict_moments(case, iteration)
        for index, (colour, name) in enumerate(zip(COLOURS, NAMES, strict=True)):
            x = np.array(result["samples"].get(f"{iteration}/{index}", [])).reshape(-1, 2)
            panel.scatter(*x.T, s=4, c=colour, alpha=0.5, linewidths=0, label=f"generated {name}")
            _draw_circle(panel, case["mu"] * index, 1.0, ec=colour, ls="--", label=f"true {name}")
            if theory:
                label = "theory" if index else None
                _draw_circle(panel, *theory.get_marginal(index), ec=FOREGROUND_COLOUR, label=label)
        style_axes(panel, f"{case['model']} maps, iteration {iteration}")
        panel.set_aspect("equal")
    grid[0, 0].legend(frameon=False, fontsize=8, loc="upper left", markerscale=3)
    return figure


def plot_remedy_grid(case_results: Sequence[CaseResult]) -> Figure:
    """Plot the W2 before each correction by iteration, with one colour for each remedy."""
    problems = _group_cases(case_results, _get_problem_label)
    column_count = len(_group_cases(case_results, _get_perturbation_label))
    figure, grid = _create_panels(
        len(problems), column_count, (3.1, 2.4), sharex=True, sharey="row"
    )
    for panels, (problem, group) in zip(grid, problems.items(), strict=True):
        perturbations = _group_cases(group, _get_perturbation_label)
        for panel, (title, runs) in zip(panels, perturbations.items(), strict=True):
            for case, result in runs:
                for time_index, rows in pd.DataFrame(result["rows"]).groupby("marginal"):
                    panel.semilogy(
                        rows.iteration,
                        rows.w2,
                        color=REMEDY_COLOURS[case["remedy"]],
                        linestyle="-" if time_index else ":",
                        label=f"{case['remedy']}, {NAMES[int(time_index)]}",
                    )
            style_axes(panel, title)
        panels[0].set_ylabel(f"W2\n{problem}")
    for panel in grid[-1]:
        panel.set_xlabel("iteration")
    _add_figure_legend(figure, grid[0, 0])
    return figure


FIGURES = {
    "curves": plot_curves,
    "densities": plot_densities,
    "clouds": plot_samples,
    "grid": plot_remedy_grid,
}


def _get_perturbation_label(case: Case) -> str:
    return format_perturbation(case["perturbation"])


def _get_problem_label(case: Case) -> str:
    if case["eps"] is None:
        return f"d = {case['dim']}"
    return f"d = {case['dim']}, " + (f"ε = {case['eps']}" if case["eps"] else "ODE")


def _group_cases(
    case_results: Sequence[CaseResult], get_label: Callable[[Case], str]
) -> dict[str, list[CaseResult]]:
    groups: dict[str, list[CaseResult]] = defaultdict(list)
    for case, result in case_results:
        groups[get_label(case)].append((case, result))
    return groups


def _create_panels(
    row_count: int, column_count: int, panel_size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    size = panel_size[0] * column_count, panel_size[1] * row_count + 0.5
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def _add_figure_legend(figure: Figure, panel: Axes) -> None:
    handles, labels = panel.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)


def _draw_circle(panel: Axes, mean: float, variance: float, **style: Any) -> None:
    panel.add_patch(Circle((mean, mean), 2 * variance**0.5, fill=False, **style))


def _draw_curves(panels: Sequence[Axes], case: Case, time_index: int, rows: pd.DataFrame) -> None:
    theory = [predict_moments(case, iteration) for iteration in rows.iteration]
    if moments := [entry.get_marginal(time_index) for entry in theory if entry]:
        mean, variance = np.array(moments, float).T
        squared_w2 = (mean - case["mu"] * time_index) ** 2 + (variance**0.5 - 1) ** 2
        lines = mean, variance, np.sqrt(case["dim"] * squared_w2)
        for panel, line in zip(panels, lines, strict=True):
            panel.plot(rows.iteration, line, zorder=3, **THEORY_LINE)
    for panel, column in zip(panels, ("mean", "variance", "w2"), strict=True):
        panel.plot(
            rows.iteration,
            rows[column],
            MARKERS[case["algorithm"]],
            color=COLOURS[time_index],
            markevery=slice(1, None, 2) if len(rows) > 20 else None,
            markerfacecolor=COLOURS[time_index] if case["algorithm"] == "resampling" else "none",
            markersize=5,
            label=f"{case['algorithm']}, {NAMES[time_index]}",
        )


def _set_moment_limits(mean_panel: Axes, variance_panel: Axes) -> None:
    """Use a log scale for a diverging variance, and fixed limits for a constant moment."""
    low, high = variance_panel.get_ylim()
    if high > 30:
        variance_panel.set_yscale("log")
    elif high - low < 1e-3:
        variance_panel.set_ylim(0, 2)
    if np.ptp(mean_panel.get_ylim()) < 1e-3:
        mean_panel.set_ylim(-1, 1)
