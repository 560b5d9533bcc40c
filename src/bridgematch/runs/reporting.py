"""What a training run prints before its fit, and the metrics and figures that it writes after."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bridgematch.bridges.bridge import Bridge
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.data.condition_values import list_column_names
from bridgematch.data.splits import DataSplit
from bridgematch.evaluation.plots.style import save_figure
from bridgematch.evaluation.report import evaluate_run
from bridgematch.methods.pipeline.column_inference import STANDARDISE_DESCRIPTIONS
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.methods.pipeline.image_defaults import ImageDefault
from bridgematch.runs.outputs import write_json
from bridgematch.runs.run_directory import METRICS_NAME
from bridgematch.schema import Config

MAX_LISTED_NAMES = 20
OPTIMALITY_TEMPLATE = (
    "\nThe transport cost is {cost:.4g}, and its dual lower bound is {lower_bound:.4g} ± "
    "{standard_error:.2g}. The marginal error is {marginal_error:.3f}, with a sampling-noise "
    "baseline of {marginal_floor:.3f}."
)


def print_fit_description(pipeline: FitPipeline, image_default: ImageDefault | None) -> None:
    """Print what `pipeline` inferred from the data, and `image_default` if there is one."""
    preprocessor, conditions = pipeline.preprocessor, pipeline.conditions
    if image_default:
        print(f"Image defaults: {image_default}")
    if columns := pipeline.marginals.layout.columns:
        _print_names("Features", columns)
    if columns or preprocessor.standardise:
        print(f"Geometry: {STANDARDISE_DESCRIPTIONS[preprocessor.standardise]}")
    if column_types := preprocessor.kinds:
        _print_names("Column types", [f"{name} is {kind}" for name, kind in column_types.items()])
    if preprocessor.relations:
        _print_names("Relations", preprocessor.relations)
    if isinstance(conditions, SharedConditions):
        for name, levels in zip(
            list_column_names(conditions.column), conditions.levels, strict=False
        ):
            _print_names(f"Classes of {name}", levels)
        if conditions.covariates:
            _print_names("Covariates", conditions.covariates)
        print(f"The conditions share {len(conditions.group_names)} bridge(s) for each interval.")
    elif conditions:
        _print_names("Classes", conditions.group_names)


def write_report(
    bridge: Bridge,
    split: DataSplit,
    figures: Mapping[str, Figure],
    directory: Path,
    fit_statistics: Config,
    aligned: bool,
) -> tuple[Config, list[Path]]:
    """Evaluate a fitted bridge, write its figures and metrics.json, and print a summary.

    Args:
        bridge: The fitted bridge.
        split: The run's training and held-out data.
        figures: The figures to save, by name. There are none if no samples may be shown.
        directory: The run directory.
        fit_statistics: Further entries for metrics.json, including "fit_seconds".
        aligned: Whether source and target images with the same index are true pairs.

    Returns:
        The content of metrics.json, and the paths of the figures.
    """
    settings, seed = bridge.settings, bridge.settings["seed"]
    metrics, text = evaluate_run(bridge, split, seed, aligned)
    paths = [save_figure(figure, directory / f"{name}.png") for name, figure in figures.items()]
    metrics |= {k: v for entry in bridge.history for k, v in entry.items() if "val/" in k}
    metrics |= fit_statistics
    if bridge.piecewise_model.segments[0][0].optimality:
        metrics |= bridge.optimality
        text += OPTIMALITY_TEMPLATE.format(**bridge.optimality)
    weights = "ema" if settings.get("ema") else "last"
    metrics |= {"method": settings["name"], "eps": settings.get("eps"), "weights": weights}
    write_json(directory / METRICS_NAME, metrics)  # It marks the run as finished, so it is last.
    print(f"Fitted {bridge} in {fit_statistics['fit_seconds']:.1f} s.\n{text}")
    if not figures:
        print(
            "No figures were drawn: no samples are held out. To draw training samples, set "
            "plot_training_data=true."
        )
    print(
        f"{', '.join(['The model', *(path.name for path in paths)])} and the log are in {directory}"
    )
    return metrics, paths


def _print_names(title: str, names: Sequence[object]) -> None:
    remainder = f", and {len(names) - MAX_LISTED_NAMES} more" * (len(names) > MAX_LISTED_NAMES)
    print(f"{title} ({len(names)}): {', '.join(map(str, names[:MAX_LISTED_NAMES]))}{remainder}")
