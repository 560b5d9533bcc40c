"""`bridgematch evaluate`: compute a fitted bridge's metrics on samples outside its training set."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, StrictBool

from bridgematch.bridges.bridge import Bridge
from bridgematch.cli.instantiation import import_codec
from bridgematch.cli.model_command import ModelCommandSettings
from bridgematch.cli.sampling import build_sampling_options
from bridgematch.cli.series import evaluate_series_model
from bridgematch.data.evaluation_data import load_matching_marginals
from bridgematch.data.snapshots import Marginals
from bridgematch.data.sources.registry import build_data_source
from bridgematch.data.splits import DataSplit, split_marginals
from bridgematch.errors import InputError
from bridgematch.evaluation.image_report import format_image_metrics
from bridgematch.evaluation.metrics.held_out import (
    Metrics,
    evaluate_bridge,
    format_metrics,
    format_nfe_curve,
)
from bridgematch.evaluation.metrics.image_protocol import evaluate_images
from bridgematch.evaluation.metrics.likelihood import compute_bits_per_dim
from bridgematch.evaluation.metrics.nfe_curve import DEFAULT_STEP_COUNTS, compute_nfe_curve
from bridgematch.runs.config_file import read_config
from bridgematch.runs.fingerprints import reload_data_split
from bridgematch.runs.job import Job, JobResult
from bridgematch.runs.outputs import check_overwrite, write_json
from bridgematch.runtime.devices import resolve_device
from bridgematch.runtime.randomness import create_generator
from bridgematch.schema import (
    Config,
    Count,
    ExpandedPath,
    Finite,
    OneOrMany,
    Positive,
    SampleCount,
    Seed,
)

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
MIN_TARGET_SAMPLE_COUNT = 4  # Two are evaluated, and two give the sampling-noise baseline.
CONDITION_OPTIONS = {"condition", "covariates"}
LIKELIHOOD_OPTIONS = {"solver", "solver_steps", "time_grid", "atol", "rtol", *CONDITION_OPTIONS}


class EvaluateSettings(ModelCommandSettings):
    """The keys of conf/evaluate.yaml."""

    source: ExpandedPath | None
    target: ExpandedPath | None
    paired: bool | None
    seed: Seed
    leave_out: Finite | Literal["all"] | None
    eps_scales: OneOrMany[Positive] = Field(min_length=1)
    extractor: str | None
    fid: bool
    lpips: bool
    download_weights: bool
    w2_rows: SampleCount
    bits_per_dim: bool
    estimator: str | None
    probe_count: Count | None
    nfe_curve: StrictBool | OneOrMany[Count]
    nfe_figure: ExpandedPath | None
    figure: ExpandedPath | None

    @property
    def run_directory(self) -> Path:
        """The directory that holds the model file."""
        return self.model if self.model.is_dir() else self.model.parent


def run(job: Job) -> JobResult:
    """Run the command, and return the metrics."""
    settings = EvaluateSettings.from_known_keys(job.config)
    figure_paths = [path for path in (settings.figure, settings.nfe_figure) if path]
    for path in figure_paths:
        if path.suffix.lower() not in FIGURE_SUFFIXES:
            raise InputError(f"A figure must end in .png, .svg or .pdf, not {path.name!r}.")
    check_overwrite([*filter(None, [settings.output]), *figure_paths], settings.overwrite)
    if series_model := settings.load_series_model(job):
        return evaluate_series_model(series_model, job)
    bridge = settings.load_bridge(job, import_codec(job.config["own_codec"]))
    options = build_sampling_options(job, bridge.layout)
    _check_combination(settings, options, bridge.layout.is_image)
    if settings.leave_out is None:
        metrics, text = _evaluate_held_out(bridge, settings, options)
    else:
        metrics, text = _evaluate_left_out(bridge, job, settings, settings.leave_out)
    print(f"{bridge}\n{text}")
    if settings.output:
        write_json(settings.output, metrics)
    return JobResult(metrics)


def _check_combination(settings: EvaluateSettings, options: Config, is_image: bool) -> None:
    """Reject the keys that would have no effect."""
    if settings.leave_out is not None:
        keys = [
            k for k in ("figure", "bits_per_dim", "nfe_curve", "nfe_figure") if getattr(settings, k)
        ]
        if keys := [*keys, *options]:
            raise InputError(
                f"leave_out does not support {', '.join(keys)}. Evaluate it separately."
            )
    elif settings.eps_scales != [1]:
        raise InputError("eps_scales are compared on left-out times. Give leave_out=all too.")
    if settings.figure and is_image:
        raise InputError(
            "figure plots the distribution of each column, and images have no columns."
        )
    if (settings.estimator or settings.probe_count) and not settings.bits_per_dim:
        raise InputError("estimator and probe_count apply to bits_per_dim. Give bits_per_dim=true.")
    if settings.bits_per_dim and options.keys() & {"reverse", "start", "t"}:
        raise InputError(
            "bits_per_dim is the likelihood of the target. Leave out reverse, start and t."
        )
    if options.keys() & CONDITION_OPTIONS and not settings.target:
        raise InputError(
            "The run's held-out samples have their own conditions. To evaluate one condition, give "
            "its samples as source=FILE target=FILE."
        )


def _evaluate_held_out(
    bridge: Bridge, settings: EvaluateSettings, options: Config
) -> tuple[Metrics, str]:
    """Return the metrics and their text, and write the requested figures."""
    split, aligned = _load_split(bridge, settings, not options.keys() & CONDITION_OPTIONS)
    options = dict(options)
    split = _select_times(
        split, options.pop("start", None), options.pop("t", None), "reverse" in options
    )
    # These come first, because they fail immediately for a model that does not support them.
    extra_metrics = _compute_requested_metrics(bridge, split, settings, options)
    if bridge.layout.is_image:
        metrics = _evaluate_images(bridge, split, aligned, settings, options)
        lines = [format_image_metrics(metrics)]
    else:
        metrics = evaluate_bridge(bridge, split, settings.seed, settings.w2_rows, options)
        lines = [format_metrics(metrics)]
    if "bits_per_dim" in extra_metrics:
        lines.append(f"  {'bits per dim':<19}{extra_metrics['bits_per_dim']:.4g}")
    if "nfe_curve" in extra_metrics:
        lines.append(format_nfe_curve(extra_metrics["nfe_curve"]))
    if settings.figure or settings.nfe_figure:
        lines += _write_figures(bridge, split, settings, options, extra_metrics)
    elif not bridge.layout.is_image:
        lines.append("To plot the distribution of each column, give figure=FILE.png.")
    return metrics | extra_metrics, "\n".join(lines)


def _write_figures(
    bridge: Bridge, split: DataSplit, settings: EvaluateSettings, options: Config, metrics: Metrics
) -> list[str]:
    """Write the requested figures, and return a line of text for each."""
    from bridgematch.evaluation.plots.columns import plot_columns  # Matplotlib imports slowly.
    from bridgematch.evaluation.plots.nfe_curve import plot_nfe_curve
    from bridgematch.evaluation.plots.style import save_figure

    lines = []
    if settings.nfe_figure:
        path = save_figure(plot_nfe_curve(metrics["nfe_curve"]), settings.nfe_figure)
        lines.append(f"The NFE curve is plotted in {path}")
    if settings.figure:
        path = save_figure(plot_columns(bridge, split, settings.seed, options), settings.figure)
        lines.append(f"The distribution of each column is plotted in {path}")
    return lines


def _compute_requested_metrics(
    bridge: Bridge, split: DataSplit, settings: EvaluateSettings, options: Config
) -> Metrics:
    """Return "bits_per_dim" and "nfe_curve", if `settings` request them."""
    metrics: Metrics = {}
    if settings.bits_per_dim:
        likelihood_options = {k: v for k, v in options.items() if k in LIKELIHOOD_OPTIONS}
        likelihood_options |= settings.model_dump(
            include={"estimator", "probe_count"}, exclude_none=True
        )
        metrics["bits_per_dim"] = compute_bits_per_dim(
            bridge, split, settings.seed, likelihood_options
        )
    if settings.nfe_curve or settings.nfe_figure:
        step_counts = (
            settings.nfe_curve if isinstance(settings.nfe_curve, list) else DEFAULT_STEP_COUNTS
        )
        metrics["nfe_curve"] = compute_nfe_curve(bridge, split, settings.seed, step_counts, options)
    return metrics


def _select_times(
    split: DataSplit, start: float | None, t: float | None, reverse: bool
) -> DataSplit:
    """Order the snapshots in the direction of transport. `start` or `t` selects two of them."""
    times = list(split.test.times)
    indices = list(range(len(times)))[:: -1 if reverse else 1]
    if start is not None or t is not None:
        for key, time in (("start", start), ("t", t)):
            if time is not None and time not in times:
                raise InputError(
                    f"{key}={time:g} has no samples to evaluate on. Use one of {times}."
                )
        indices = [
            indices[0] if start is None else times.index(start),
            indices[-1] if t is None else times.index(t),
        ]

    def select_snapshots(marginals: Marginals) -> Marginals:
        snapshots = [marginals.snapshots[index] for index in indices]
        return replace(marginals, snapshots=snapshots, times=[times[index] for index in indices])

    baselines = [split.baselines[index] for index in indices if split.baselines]
    train, test = select_snapshots(split.train), select_snapshots(split.test)
    return replace(split, train=train, test=test, baselines=baselines)


def _evaluate_left_out(
    bridge: Bridge, job: Job, settings: EvaluateSettings, time: float | Literal["all"]
) -> tuple[Metrics, str]:
    from bridgematch.runs.leave_one_out import evaluate_left_out_times  # It imports Lightning.

    run_config = read_config(settings.run_directory)
    return evaluate_left_out_times(
        bridge, run_config, job, time, settings.eps_scales, settings.seed, settings.w2_rows
    )


def _evaluate_images(
    bridge: Bridge, split: DataSplit, aligned: bool, settings: EvaluateSettings, options: Config
) -> Metrics:
    protocol = settings.model_dump(
        include={"seed", "extractor", "fid", "lpips", "download_weights"}
    )
    device = resolve_device(settings.device)
    metrics = evaluate_images(
        bridge, split, aligned=aligned, device=device, sampling_options=options, **protocol
    )
    if settings.source:
        metrics["protocol"] |= {"source": str(settings.source), "target": str(settings.target)}
    return metrics


def _load_split(
    bridge: Bridge, settings: EvaluateSettings, reads_conditions: bool
) -> tuple[DataSplit, bool]:
    """Return the evaluation data, and whether its source and target are aligned by index."""
    if settings.source or settings.target:
        return _load_split_from_files(bridge, settings, reads_conditions), False
    try:
        run_config = read_config(settings.run_directory)
        if "_target_" in str(run_config["data"]):
            raise InputError("The run's data has a _target_, which a run directory cannot import.")
        source = build_data_source(run_config["data"])
        return reload_data_split(source, run_config), getattr(source, "aligned", False)
    except InputError as error:
        raise InputError(f"{error} Give source=FILE target=FILE to evaluate on.") from error


def _load_split_from_files(
    bridge: Bridge, settings: EvaluateSettings, reads_conditions: bool
) -> DataSplit:
    """Use all images; or half of each table, whose other half gives the sampling-noise baseline."""
    if settings.source is None or settings.target is None:
        raise InputError("Give both source= and target=, or neither.")
    paired = bridge.settings.get("paired", False) if settings.paired is None else settings.paired
    template = Marginals(bridge.layout, [], (bridge.times[0], bridge.times[-1]), paired=paired)
    if reads_conditions and (conditions := bridge.piecewise_model.conditions) is not None:
        template = replace(
            template, condition_column=conditions.column, covariate_columns=conditions.covariates
        )
    files = [("source", settings.source), ("target", settings.target)]
    marginals = load_matching_marginals(template, files, settings.get_read_options())
    is_image = bridge.layout.is_image
    if len(marginals.snapshots[1]) < MIN_TARGET_SAMPLE_COUNT and not (paired and is_image):
        raise InputError(
            f"{settings.target}: evaluation needs at least {MIN_TARGET_SAMPLE_COUNT} samples."
        )
    if not is_image:
        return replace(split_marginals(marginals, 0.5, settings.seed), is_training_data=False)
    # Shuffling makes batches and halves random. Sets of equal length get the same permutation.
    snapshots = [
        snapshot.select_samples(
            torch.randperm(len(snapshot), generator=create_generator(settings.seed, "order"))
        )
        for snapshot in marginals.snapshots
    ]
    marginals = replace(marginals, snapshots=snapshots)
    return DataSplit(marginals, marginals, [], is_training_data=False)
