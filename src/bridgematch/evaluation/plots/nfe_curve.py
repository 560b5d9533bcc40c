"""The figure of sample quality against the number of network evaluations."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from bridgematch.evaluation.plots.style import FOREGROUND_COLOUR, GENERATED_COLOUR, style_axes

TITLES = {"energy_distance": "Energy distance", "sliced_w2": "Sliced W2"}


def plot_nfe_curve(curve: Sequence[Mapping[str, float]]) -> Figure:
    """Plot each distance against the NFE, with its sampling-noise baseline.

    Args:
        curve: the result of `compute_nfe_curve`.

    Returns:
        A figure with one panel for each distance.
    """
    figure = Figure(figsize=(9, 3.6))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.15, top=0.9)
    nfe = [point["nfe"] for point in curve]
    for axes, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        values, baseline = [point[name] for point in curve], curve[0][f"{name}_floor"]
        axes.plot(nfe, values, marker="o", color=GENERATED_COLOUR, label="generated")
        axes.axhline(baseline, linestyle="--", color=FOREGROUND_COLOUR, label="real samples")
        axes.set_xscale("log")
        axes.set_xticks(nfe, [f"{count:g}" for count in nfe])
        axes.minorticks_off()
        axes.set_xlabel("network evaluations per sample")
        style_axes(axes, title)
    figure.axes[0].legend(frameon=False, fontsize=9)
    return figure
