"""The figure of each column's distribution in the source, the target and the outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.splits import DataSplit
from bridgematch.evaluation.plots.samples import COLOURS, select_plotted_samples
from bridgematch.evaluation.plots.style import style_axes
from bridgematch.evaluation.sampling import get_column_name, sample_outputs
from bridgematch.maths.distances import compute_ks_distances

MAX_PANEL_COUNT, PANELS_PER_ROW = 12, 4


def plot_columns(
    bridge: Bridge, dataset: DataSplit, seed: int, sampling_options: Mapping[str, Any] | None = None
) -> Figure:
    """Plot histograms of the columns whose outputs differ most from the target.

    Args:
        bridge: the fitted bridge.
        dataset: the data.
        seed: the seed of the selection and of the noise.
        sampling_options: options of `Bridge.transport`.

    Returns:
        A figure with one panel for each column, in decreasing order of its KS distance.
    """
    source, target, inputs = select_plotted_samples(bridge, dataset, seed)
    samples = {
        "target": target.x.flatten(1),
        "generated": sample_outputs(bridge, inputs, seed, **sampling_options or {}).flatten(1),
    }
    if not bridge.noise_source:
        samples["source"] = source.x.flatten(1)
    distances = compute_ks_distances(samples["generated"], samples["target"])
    indices = distances.argsort(descending=True, stable=True)[:MAX_PANEL_COUNT].tolist()
    grid_width = min(PANELS_PER_ROW, len(indices))
    grid_height = -(-len(indices) // grid_width)
    width, height = 3.1 * grid_width, 2.2 * grid_height + 0.4  # in inches
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(0.2 / width, 0.4 / height, 1 - 0.2 / width, 1 - 0.7 / height, 0.08, 0.45)
    for panel_number, index in enumerate(indices, 1):
        panel = figure.add_subplot(grid_height, grid_width, panel_number)
        _draw_column(panel, {name: x[:, index].double() for name, x in samples.items()})
        style_axes(panel, f"{get_column_name(bridge, index):.22}: KS {distances[index]:.2f}")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def _draw_column(panel: Axes, samples: dict[str, Tensor]) -> None:
    bins = _choose_bin_edges(torch.cat(list(samples.values())).numpy(), len(samples["target"]))
    for name, values in samples.items():
        fractions, is_filled = np.histogram(values.numpy(), bins)[0] / len(values), name == "target"
        alpha = 0.5 if is_filled else 1
        panel.stairs(fractions, bins, color=COLOURS[name], label=name, fill=is_filled, alpha=alpha)
    panel.set_yticks([])
    panel.locator_params(axis="x", nbins=4)


def _choose_bin_edges(values: np.ndarray, sample_count: int) -> np.ndarray:
    """Return equally spaced edges. Integers get an integer bin width, which avoids aliasing."""
    low, high = np.quantile(values, [0.002, 0.998])
    bin_count = min(40, max(8, round(sample_count**0.5)))
    if (values == values.round()).all() and high - low < 1e6:
        bin_width = np.ceil((high - low + 1) / bin_count)
        return np.arange(np.floor(low) - 0.5, high + bin_width, bin_width)
    margin = 1e-9 * max(abs(low), abs(high), 1e-300)
    return np.linspace(low - margin, high + margin, bin_count + 1)
