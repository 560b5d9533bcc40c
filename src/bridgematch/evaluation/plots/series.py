"""The figure of a time-series model: paths, autocorrelations and tails, beside the real data's."""

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bridgematch.evaluation.metrics.series import SeriesSample, compute_autocorrelation
from bridgematch.evaluation.plots.style import GENERATED_COLOUR, TARGET_COLOUR, style_axes

PLOTTED_PATH_COUNT, MAX_PLOTTED_LAG, MAX_PLOTTED_VALUE_COUNT = 5, 50, 2**18


def plot_series(sample: SeriesSample, channel_name: str, show_real_paths: bool = True) -> Figure:
    """Plot real and generated series.

    Args:
        sample: The paths and their standardised returns.
        channel_name: The name of the first channel, whose paths are drawn.
        show_real_paths: False leaves out the real paths, and shows only their statistics.

    Returns:
        A figure whose autocorrelations and tails are averaged over the channels.
    """
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    (real_axes, generated_axes), (lag_axes, tail_axes) = figure.subplots(2, 2)
    generated_axes.sharey(real_axes)
    groups = (
        ("Real", TARGET_COLOUR, real_axes, sample.real_paths, sample.real_returns),
        (
            "Generated",
            GENERATED_COLOUR,
            generated_axes,
            sample.generated_paths,
            sample.generated_returns,
        ),
    )
    for label, colour, path_axes, paths, returns in groups:
        if show_real_paths or path_axes is generated_axes:
            path_axes.plot(
                paths[:PLOTTED_PATH_COUNT, :, 0].T.numpy(), color=colour, lw=0.8, alpha=0.7
            )
            style_axes(path_axes, f"{label} paths: {channel_name}")
            path_axes.set_xlabel("step")
        else:
            path_axes.set_axis_off()
        if not returns.numel():
            continue
        lags = range(1, min(returns.shape[1], MAX_PLOTTED_LAG + 1))
        subset = returns[: 1 + MAX_PLOTTED_VALUE_COUNT // returns[0].numel()].float()
        for values, style, name in ((subset.abs(), "-", "|r|"), (subset, ":", "r")):
            curve = [float(compute_autocorrelation(values, lag).nanmean()) for lag in lags]
            lag_axes.plot(lags, curve, style, color=colour, label=f"{label} {name}")
        ordered = returns.flatten(0, 1).sort(0).values.mean(1)
        ranks = torch.from_numpy(np.geomspace(1, max(len(ordered) // 2, 1), 200).astype(int))
        for tail, tail_label in ((ordered[ranks - 1], label), (ordered[-ranks], None)):
            tail_axes.semilogy(
                tail.numpy(), ranks.numpy() / len(ordered), color=colour, label=tail_label
            )
    style_axes(lag_axes, "Autocorrelation of the returns r")
    style_axes(tail_axes, "Probability of a more extreme return")
    lag_axes.set_xlabel("lag")
    lag_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tail_axes.set_xlabel("return, in standard deviations of the real returns")
    for axes in (lag_axes, tail_axes):
        if axes.lines:
            # The curves can fill the axes, so the legend goes below them.
            position = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18)}
            axes.legend(frameon=False, fontsize=8, ncols=4, **position)
    return figure
