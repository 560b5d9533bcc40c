"""Plot a population's velocity, growth rate and fate probabilities in two dimensions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.conditioning.effects.bins import compute_group_means
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.errors import UnsupportedError
from bridgematch.evaluation.plots.samples import fit_projection, is_standardised
from bridgematch.evaluation.plots.style import FOREGROUND_COLOUR, style_axes
from bridgematch.evaluation.sampling import get_column_name, select_initial_samples
from bridgematch.maths.clustering import find_nearest_centres, fit_k_means
from bridgematch.maths.separated_clusters import find_separated_clusters
from bridgematch.runtime.randomness import create_generator
from bridgematch.singlecell.descendants import compute_fates, compute_growth_rates, compute_velocity
from bridgematch.singlecell.dynamics import ObservedSamples
from bridgematch.singlecell.embedding import project_velocity

MAX_POINT_COUNT = 2400  # For all times together
DRAW_COUNT = 8  # For each point's fate probabilities
MAX_GRID_SIZE = 22  # The number of arrows along each axis
MIN_POINTS_PER_ARROW = 3
MAX_FATE_COUNT = 7
MAX_BAR_COUNT = 16
DEFAULT_CLUSTER_COUNT = 4  # For samples with neither labels nor well-separated clusters
MISSING_VALUE_COLOUR = "#d5d7db"


def plot_population_figures(bridge: Bridge, marginals: Marginals, seed: int) -> dict[str, Figure]:
    """Plot what a bridge predicts for a subsample of each snapshot.

    Args:
        bridge: The fitted bridge.
        marginals: The samples to plot, at the bridge's times.
        seed: The seed of the subsample and of the bridge's draws.

    Returns:
        The figure "fates", and "flow" if the method has a drift.
    """
    view = _PlanarView(bridge, marginals, seed)
    figures = {"fates": _plot_fates(bridge, view, seed)}
    with suppress(UnsupportedError):
        figures["flow"] = _plot_flow(bridge, view)
    return figures


class _PlanarView:
    """A subsample of each snapshot, with 2-D coordinates.

    The coordinates are the file's embedding if it has one, time and value for a single feature, and
    otherwise a linear projection.
    """

    def __init__(self, bridge: Bridge, marginals: Marginals, seed: int) -> None:
        self.snapshots = snapshots = _subsample_snapshots(bridge, marginals, seed)
        counts = torch.tensor([len(snapshot) for snapshot in snapshots])
        time_indices = torch.arange(len(snapshots)).repeat_interleave(counts)
        conditions: list[Any] = [snapshot.condition for snapshot in snapshots]
        x = torch.cat([snapshot.x for snapshot in snapshots]).flatten(1)
        self.samples = ObservedSamples(
            x, time_indices, None if conditions[0] is None else np.concatenate(conditions)
        )
        self.times = torch.tensor(marginals.times)[time_indices]
        self.has_embedding = bool(marginals.embedding_key)
        self.projection: Callable[[Tensor], Tensor] | None = None
        self.axis_names: Sequence[str]
        if self.has_embedding:
            embeddings: list[Any] = [snapshot.embedding for snapshot in snapshots]
            self.points = torch.cat(embeddings)[:, :2]
            self.axis_names = [f"{marginals.embedding_key} {i}" for i in (1, 2)]
        elif x.shape[1] == 1:
            self.points = torch.stack([self.times, x[:, 0]], 1)
            self.axis_names = ["time", get_column_name(bridge, 0)]
        else:
            self.projection, self.axis_names = fit_projection(
                x[::2], x[1::2], bridge.layout.columns, is_standardised(bridge)
            )
            self.points = self.projection(x)

    def project_vectors(self, velocity: Tensor) -> Tensor:
        """Return the samples' `velocity` (n, d) in the plot's coordinates, of shape (n, 2)."""
        if self.projection:
            return self.projection(self.samples.x + velocity) - self.points
        if self.has_embedding:
            return project_velocity(self.samples.x, velocity, self.points)
        return torch.cat([torch.ones_like(velocity), velocity], 1)

    def draw_points(self, axes: Axes, values: Any, title: str, **style: Any) -> None:
        """Draw the points, coloured by `values` (n,). Those with NaN are grey."""
        x, y = self.points.T
        axes.scatter(x, y, s=7, c=MISSING_VALUE_COLOUR, linewidths=0)
        markers = axes.scatter(x, y, s=7, c=values, linewidths=0, **style)
        axes.figure.colorbar(markers, ax=axes, shrink=0.7).ax.tick_params(labelsize=8)
        axes.set_xlabel(self.axis_names[0], parse_math=False, fontsize=9)
        axes.set_ylabel(self.axis_names[1], parse_math=False, fontsize=9)
        style_axes(axes, title)


def _subsample_snapshots(bridge: Bridge, marginals: Marginals, seed: int) -> list[Snapshot]:
    """Return an equally weighted subsample of each snapshot."""
    generator, max_count = create_generator(seed, "plane"), MAX_POINT_COUNT // len(marginals.times)
    snapshots = [s.draw_samples(min(len(s), max_count), generator) for s in marginals.snapshots]
    if bridge.piecewise_model.conditions:
        # A control takes the conditions of the next snapshot. An empty interval applies no growth.
        interval = marginals.times[0], marginals.times[0]
        snapshots[0] = select_initial_samples(
            bridge, marginals.snapshots[0], snapshots[1], generator, interval
        )
    return snapshots


def _plot_flow(bridge: Bridge, view: _PlanarView) -> Figure:
    """Plot the velocity field, and next to it the growth rate if one was learned."""
    dynamics = bridge.dynamics
    vectors = view.project_vectors(compute_velocity(dynamics, view.samples))
    panel_count = 2 if dynamics.has_growth else 1
    figure = Figure(figsize=(6.2 * panel_count, 5), layout="constrained")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    view.draw_points(panels[0], view.times, "Velocity, coloured by time", cmap="viridis", alpha=0.6)
    _draw_mean_vectors(panels[0], view.points.double(), vectors.double())
    if dynamics.has_growth:
        rates, title = compute_growth_rates(dynamics, view.samples), "Log-growth per unit time"
        view.draw_points(panels[1], rates, title, cmap="coolwarm", norm=CenteredNorm())
    return figure


def _draw_mean_vectors(axes: Axes, points: Tensor, vectors: Tensor) -> None:
    """Draw the mean of `vectors` (n, 2) in each populated bin of a grid over `points` (n, 2)."""
    lower, upper = points.aminmax(dim=0)
    grid_size = min(MAX_GRID_SIZE, math.ceil(math.sqrt(len(points) / MIN_POINTS_PER_ARROW)))
    bin_size = (upper - lower).clamp_min(1e-30) / grid_size
    _, bin_indices, counts = ((points - lower) // bin_size).unique(
        dim=0, return_inverse=True, return_counts=True
    )
    is_drawn = counts >= min(MIN_POINTS_PER_ARROW, int(counts.max()))
    origins, means = (
        compute_group_means(values, bin_indices, len(counts))[is_drawn]
        for values in (points, vectors)
    )
    # With this scale, 90% of the arrows are at most 1.5 bins long.
    scale = float((means / bin_size).norm(dim=1).quantile(0.9)) / 1.5 or 1.0
    axes.quiver(
        *origins.T.numpy(),
        *means.T.numpy(),
        angles="xy",
        scale_units="xy",
        scale=scale,
        color=FOREGROUND_COLOUR,
        width=0.004,
    )


def _plot_fates(bridge: Bridge, view: _PlanarView, seed: int) -> Figure:
    """Plot the mean fate of each initial label, and each point's probability of each fate."""
    first, last = view.snapshots[0], view.snapshots[-1]
    labels = _merge_rare_labels(_get_labels(last), MAX_FATE_COUNT)
    fates = compute_fates(
        bridge.dynamics, view.samples, last.x, labels, bridge.times[-1], seed, DRAW_COUNT
    )
    panel_count = fates.shape[1] + 1
    column_count = 3 if panel_count in (3, 5, 6) else 4
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(4.2 * column_count, 3.6 * row_count), layout="constrained")
    initial_labels = _merge_rare_labels(_get_labels(first), MAX_BAR_COUNT)
    mean_fates = fates[: len(first)].groupby(initial_labels).mean()
    _draw_fate_bars(figure.add_subplot(row_count, column_count, 1), mean_fates, bridge.times[0])
    for index, name in enumerate(fates, 2):
        axes = figure.add_subplot(row_count, column_count, index)
        title = f"Fate probability: {name}"
        view.draw_points(axes, fates[name], title, cmap="viridis", vmin=0, vmax=1)
    return figure


def _draw_fate_bars(axes: Axes, probabilities: pd.DataFrame, time: float) -> None:
    """Draw a stacked bar for each initial label (row), with a segment for each fate (column)."""
    positions, offsets = range(len(probabilities)), probabilities.cumsum(axis=1) - probabilities
    bars = [
        axes.barh(positions, probabilities[name], left=offsets[name], color=colormaps["tab10"](i))
        for i, name in enumerate(probabilities)
    ]
    axes.set_yticks(positions, probabilities.index, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(probabilities) - 0.5, -0.5))
    style = {"frameon": False, "fontsize": 8, "ncols": 3, "bbox_to_anchor": (0.5, -0.08)}
    for text in axes.legend(bars, probabilities.columns, loc="upper center", **style).get_texts():
        text.set_parse_math(False)
    style_axes(axes, f"Fates of the samples at time {time:g}")


def _get_labels(snapshot: Snapshot) -> pd.Series:
    """Return the snapshot's labels (n,), or else the names of its clusters."""
    if snapshot.plot_label is not None:
        return pd.Series(snapshot.plot_label)
    x = snapshot.x.flatten(1).double()
    if not (clusters := find_separated_clusters(x)).any():
        centres = fit_k_means(x, DEFAULT_CLUSTER_COUNT, create_generator(0, "fates"))
        clusters = find_nearest_centres(x, centres)
    return pd.Series([f"cluster {index + 1}" for index in clusters.tolist()])


def _merge_rare_labels(labels: pd.Series, max_count: int) -> NDArray[Any]:
    """Return `labels` with the rarest merged into "other", so that at most `max_count` remain."""
    counts = labels.value_counts()
    frequent_labels = counts.index[: max_count - (len(counts) > max_count)]
    return labels.where(labels.isin(frequent_labels), "other").to_numpy()
