"""The parts of a training run that are specific to `data=series`."""

import json
from collections.abc import Callable
from pathlib import Path

from bridgematch.bridges.series import SeriesModel
from bridgematch.data.sources.series import SeriesSource, compute_series_fingerprint
from bridgematch.errors import InputError
from bridgematch.evaluation.metrics.series import Comparison
from bridgematch.evaluation.plots.style import save_figure
from bridgematch.evaluation.series_report import SeriesReport, evaluate_series
from bridgematch.runs.outputs import write_json
from bridgematch.runs.run_config import RunConfig, TrainSettings
from bridgematch.runs.run_directory import METRICS_NAME, get_checkpoint_path
from bridgematch.schema import Config
from bridgematch.series import SeriesFit
from bridgematch.training.checkpoints import CheckpointSaver, RunIdentity
from bridgematch.training.trainer_factory import TrainerFactory

FIGURE_NAME = "series.png"


class SeriesRun:
    """Loads and encodes the series. It has the methods of `train`'s run of a bridge.

    Args:
        run_config: The validated config, whose source is a `SeriesSource`.
        settings: The keys of `train`.
        config: The config to store.
        is_resuming: Whether `config` comes from a stopped run.

    Attributes:
        config: The config to store, with the data's fingerprint and the chosen settings.
        fit_config: The configuration of the fit.
    """

    def __init__(
        self, run_config: RunConfig, settings: TrainSettings, config: Config, is_resuming: bool
    ) -> None:
        source = run_config.source
        assert isinstance(source, SeriesSource)
        if run_config.validation is not None:
            raise InputError("validation does not apply to data=series. Set method.holdout.")
        series_format, series = source.load_series()
        fingerprint = compute_series_fingerprint(series)
        if is_resuming and config.get("data_fingerprint") != fingerprint:
            raise InputError("The data has changed since this run began.")
        self._split, self._settings = source.split_series(series), settings
        overrides = (source.encoder or {}) | next(iter(run_config.resolved_settings), {})
        self._fit = SeriesFit(self._split.training, series_format, run_config.fit_config, overrides)
        resolved = self._fit.method.settings
        chosen = {key: getattr(resolved, key) for key in ("window", "lags", "steps", "batch_size")}
        self.config: Config = config | {"data_fingerprint": fingerprint, "chosen": [chosen]}
        self.fit_config = self._fit.fit_config

    def create_savers(self, directory: Path) -> list[CheckpointSaver]:
        """Return the saver of the last stage. An earlier stage is repeated when the run resumes."""
        keys = "method", "seed", "data_fingerprint", "chosen"
        settings = json.dumps({key: self.config[key] for key in keys}, sort_keys=True)
        identity = RunIdentity(settings, (), self.fit_config.trainer_factory.process_count)
        path = get_checkpoint_path(directory, 0).absolute()
        return [CheckpointSaver(path, self._settings.checkpoint_seconds, identity)]

    def print_description(self) -> None:
        """Print the size of the data, and how each channel is modelled."""
        count, length, channel_count = self._split.training.shape
        print(f"Training on {count:,} series of {length:,} steps, in {channel_count:,} channel(s).")
        print(self._fit.transform.describe_channels(self._fit.series_format.layout.columns))

    def train_model(self, get_trainer_factory: Callable[[int], TrainerFactory]) -> SeriesModel:
        """Train the model, and compare it with the training series."""
        model = self._fit.train_model(get_trainer_factory(0))
        if self._fit.method.module.global_rank == 0:
            model, self._training_sample = self._fit.check_model(model)
        return model

    def write_results(
        self, model: SeriesModel, directory: Path, fit_statistics: Config
    ) -> tuple[Config, list[Path]]:
        """Write the figure and metrics.json, print the statistics, and return metrics and paths."""
        comparisons = {name: Comparison(**values) for name, values in model.statistics.items()}
        report = SeriesReport(self._training_sample, comparisons, {})
        text, (_, held_out, first_step) = report.format_text("training"), self._split
        if held_out is not None:
            report = evaluate_series(model, held_out, first_step, self.config["seed"])
            text += "\n\n" + report.format_text("held-out")
        figure = report.plot_paths(model, held_out is not None or self._settings.plot_training_data)
        path = save_figure(figure, directory / FIGURE_NAME)
        metrics = report.get_metrics() | {"training": model.statistics} | fit_statistics
        metrics |= {k: v for entry in model.history for k, v in entry.items() if "val/" in k}
        metrics |= {"method": model.settings["name"]}
        write_json(
            directory / METRICS_NAME, metrics
        )  # It marks the run as finished, so it is last.
        print(f"Fitted {model} in {fit_statistics['fit_seconds']:.1f} s.\n{text}")
        print(f"The model, {FIGURE_NAME} and the log are in {directory}")
        return metrics, [path]
