"""What `transport` and `evaluate` do with a time-series model."""

from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from bridgematch.bridges.series import SeriesModel
from bridgematch.cli.model_command import ModelCommandSettings
from bridgematch.data.sources.series import SeriesSource, compute_series_fingerprint
from bridgematch.errors import InputError, add_error_context
from bridgematch.io.tables.files import ARRAY_SUFFIXES, get_table_suffix, read_samples, write_table
from bridgematch.runs.config_file import read_config
from bridgematch.runs.job import Job, JobResult
from bridgematch.runs.outputs import check_overwrite, write_json
from bridgematch.schema import Count, ExpandedPath, Seed

COMMON_KEYS = {*ModelCommandSettings.model_fields, "network", "seed", "hydra"}


class GenerateSettings(ModelCommandSettings):
    """The keys of `transport` that apply to a time-series model."""

    input: ExpandedPath
    output: ExpandedPath
    seed: Seed | None
    samples: Count
    length: Count | None


class SeriesEvaluateSettings(ModelCommandSettings):
    """The keys of `evaluate` that apply to a time-series model."""

    target: ExpandedPath | None
    seed: Seed
    figure: ExpandedPath | None


def write_generated_paths(model: SeriesModel, job: Job) -> None:
    """Run `transport`: generate paths from input=noise, or continue the series of a file."""
    _reject_other_keys(job, GenerateSettings.model_fields)
    settings = GenerateSettings.from_known_keys(job.config)
    is_array = get_table_suffix(settings.output) in ARRAY_SUFFIXES
    if settings.output.suffix.lower() == ".h5ad":
        raise InputError(f"{settings.output}: write paths to a .npy, .csv or .parquet file.")
    check_overwrite([settings.output], settings.overwrite)
    history, count = None, settings.samples
    if job.config["input"] != "noise":
        history = _read_series(model, settings.input, settings)
        if len(history) > 1:  # Each of the file's series gets `samples` continuations.
            history = history.repeat_interleave(count, 0)
            count = len(history)
    paths = model.generate_tensor(count, settings.length, history=history, seed=settings.seed)
    steps = range(1, paths.shape[1] + 1)
    table = (
        paths.numpy() if is_array else model.series_format.build_table(paths, steps).reset_index()
    )
    write_table(settings.output, table)
    print(f"Wrote {count:,} paths of {len(steps):,} steps to {settings.output}")


def evaluate_series_model(model: SeriesModel, job: Job) -> JobResult:
    """Run `evaluate`: compare generated paths with `target`, or with the run's held-out series."""
    # These import Matplotlib and Hydra, which `transport` does not need.
    from bridgematch.evaluation.diagnostics.series import check_series_statistics
    from bridgematch.evaluation.plots.style import save_figure
    from bridgematch.evaluation.series_report import evaluate_series

    _reject_other_keys(job, SeriesEvaluateSettings.model_fields)
    settings = SeriesEvaluateSettings.from_known_keys(job.config)
    if settings.target:
        series, first_step = _read_series(model, settings.target, settings), 0
    else:
        series, first_step = _load_held_out_series(settings.model)
    report = evaluate_series(model, series, first_step, settings.seed)
    print(f"{model}\n{report.format_text('held-out')}")
    check_series_statistics(report.comparisons, "held-out")
    if settings.figure:
        print(f"The figure is in {save_figure(report.plot_paths(model), settings.figure)}")
    metrics = report.get_metrics()
    if settings.output:
        write_json(settings.output, metrics)
    return JobResult(metrics)


def _read_series(model: SeriesModel, path: Path, settings: ModelCommandSettings) -> Tensor:
    data = read_samples(path, settings.get_read_options())
    with add_error_context(path):
        return model.series_format.read_series(data)


def _load_held_out_series(model_path: Path) -> tuple[Tensor, int]:
    """Return the held-out series of the run that wrote the model, and their first held-out step."""
    try:
        config = read_config(model_path if model_path.is_dir() else model_path.parent)
        source = SeriesSource.from_values(config["data"], "data.")
        series = source.load_series()[1]
        if compute_series_fingerprint(series) != config.get("data_fingerprint"):
            raise InputError("The data has changed since this run began.")
        _, held_out, first_step = source.split_series(series)
        if held_out is None:
            raise InputError("The run held out no series.")
    except InputError as error:
        raise InputError(f"{error} Give target=FILE to evaluate on.") from error
    return held_out, first_step


def _reject_other_keys(job: Job, keys: Collection[str]) -> None:
    given_keys = {key.partition(".")[0] for key in job.explicit_keys}
    if unused_keys := sorted(given_keys & job.config.keys() - COMMON_KEYS - set(keys)):
        raise InputError(f"{unused_keys[0]} does not apply to a time-series model. Leave it out.")
