"""The metrics and the figures of a finished run, for images and for all other data."""

from typing import Any

from matplotlib.figure import Figure

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.splits import DataSplit
from bridgematch.evaluation.image_report import format_image_metrics
from bridgematch.evaluation.metrics.held_out import Metrics, evaluate_bridge, format_metrics
from bridgematch.evaluation.metrics.images import compute_image_metrics
from bridgematch.evaluation.plots.columns import plot_columns
from bridgematch.evaluation.plots.images import plot_image_figures
from bridgematch.evaluation.plots.population import plot_population_figures
from bridgematch.evaluation.plots.samples import plot_bridge

FIGURE_NAMES = ("bridge.png", "columns.png", "flow.png", "fates.png", "samples.png", "strip.png")


def evaluate_run(
    bridge: Bridge, dataset: DataSplit, seed: int, aligned: bool = False
) -> tuple[Metrics, str]:
    """Compute a run's held-out metrics.

    Args:
        bridge: the fitted bridge.
        dataset: the data, with its test split.
        seed: the seed of the selection and of the noise.
        aligned: for images, whether each test input has its ground truth at the same index.

    Returns:
        The metrics by name, and their text for the terminal.
    """
    if bridge.layout.is_image:
        metrics = compute_image_metrics(bridge, dataset, seed, aligned=aligned)[0]
        return metrics, format_image_metrics(metrics)
    metrics = evaluate_bridge(bridge, dataset, seed)
    return metrics, format_metrics(metrics)


def plot_run(bridge: Bridge, dataset: DataSplit, seed: int, custom_codec: Any) -> dict[str, Figure]:
    """Draw the figures that apply to a run.

    Args:
        bridge: the fitted bridge.
        dataset: the data.
        seed: the seed of the selection and of the noise.
        custom_codec: the user's codec, or None. If the data is its latents, it decodes them.

    Returns:
        The figures, by the stem of their file names.
    """
    if bridge.layout.is_image:
        return plot_image_figures(bridge, dataset.test, seed)
    figures = {"bridge": plot_bridge(bridge, dataset, seed)}
    if custom_codec is not None and not bridge.codecs:
        figures |= plot_image_figures(bridge, dataset.test, seed, custom_codec.decode)
    else:
        figures["columns"] = plot_columns(bridge, dataset, seed)
    if len(bridge.layout.shape) == 1 and _is_population_model(bridge, dataset):
        figures |= plot_population_figures(bridge, dataset.train, seed)
    return figures


def _is_population_model(bridge: Bridge, dataset: DataSplit) -> bool:
    """Return whether the data has observation times, growth or labels to plot."""
    has_times = bool(bridge.time_column) or list(bridge.times) != [0, 1]
    has_labels = dataset.train.snapshots[0].plot_label is not None
    return has_times or has_labels or bool(bridge.growth_models)
