"""A training run: load the data, fit a bridge, and write the run directory."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from bridgematch.api import train_segments
from bridgematch.bridges.bridge import Bridge
from bridgematch.data.sources.series import SeriesSource
from bridgematch.data.splits import DataSplit, split_validation
from bridgematch.errors import InputError, UnsupportedError, lookup_option
from bridgematch.evaluation.report import plot_run
from bridgematch.evaluation.series_report import SERIES_OBJECTIVE
from bridgematch.evaluation.validation import SampleGrids
from bridgematch.io.model_file import MODEL_FILE_NAME
from bridgematch.io.tables.options import ReadSettings
from bridgematch.methods.pipeline.device_selection import select_device
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.runs import run_directory
from bridgematch.runs.config_file import CONFIG_NAME, write_config
from bridgematch.runs.figure_data import select_figure_data
from bridgematch.runs.fingerprints import compute_fingerprints, reload_data_split
from bridgematch.runs.job import Job, JobResult
from bridgematch.runs.outputs import lock_directory
from bridgematch.runs.reporting import print_fit_description, write_report
from bridgematch.runs.resuming import (
    compose_resumed_config,
    create_checkpoint_savers,
    format_resume_command,
    get_job_ids,
    redirect_start_from,
)
from bridgematch.runs.run_config import RunConfig, TrainSettings
from bridgematch.runs.series_run import SeriesRun
from bridgematch.runs.tracking import create_csv_logger, open_tracker
from bridgematch.schema import Config
from bridgematch.training.checkpoints import (
    CheckpointSaver,
    TimeLimitError,
    TrainingInterruptedError,
)
from bridgematch.training.cluster import get_global_rank
from bridgematch.training.trainer_factory import TrainerFactory


def run_training(job: Job, custom_codec: Any) -> JobResult:
    """Start or resume a run. A run that has already finished is left as it is.

    Args:
        job: A job of the `train` command.
        custom_codec: The object that `own_codec` names, or None.

    Returns:
        The run's metrics, and the value of its `objective`.
    """
    settings = TrainSettings.from_known_keys(job.config)
    if settings.resume and run_directory.has_finished(settings.resume):
        metrics = _reopen_finished_run(settings.resume)
    else:
        run = _TrainingRun(job, settings, custom_codec)
        if not run.is_main_process:
            run.train_model()
            return JobResult(objective=0.0, is_main_process=False)
        metrics = run.train_and_save()
    numbers = {key: value for key, value in metrics.items() if isinstance(value, float)}
    is_series_default = SERIES_OBJECTIVE in numbers and "objective" not in job.explicit_keys
    names = [SERIES_OBJECTIVE] if is_series_default else settings.objective
    objectives = [lookup_option("objective", name, numbers) for name in names]
    return JobResult(metrics, objectives[0] if len(objectives) == 1 else objectives)


class _TrainingRun:
    """Construction loads the data and checks everything. It writes nothing to the directory."""

    def __init__(self, job: Job, settings: TrainSettings, custom_codec: Any) -> None:
        self.job = job
        self.is_resuming, config = settings.resume is not None, job.config
        if settings.resume:
            config = compose_resumed_config(job, settings.resume, settings.output)
        config = redirect_start_from(
            config, settings.resume or job.sweep_directory or settings.output
        )
        self.run_config = RunConfig(job, config, custom_codec, self.is_resuming)
        fit_config, source = self.run_config.fit_config, self.run_config.source
        label = fit_config.method.name
        self.directory = settings.resume or job.get_output_directory(settings.output, label)
        is_distributed = fit_config.trainer_factory.process_count > 1
        self.is_main_process = not is_distributed or get_global_rank() == 0
        if is_distributed:
            _check_distributed_job(job, self.is_resuming)
        run_directory.reject_symlinks(self.directory)
        if self.is_main_process:
            run_directory.check_writable(self.directory, settings.overwrite, self.is_resuming)

        config, self.start_time = self.run_config.build_stored_config(), time.perf_counter()
        config |= {"resume": None, "output": str(self.directory)}
        self.fit: _BridgeRun | SeriesRun
        if isinstance(source, SeriesSource):
            self.fit = SeriesRun(self.run_config, settings, config, self.is_resuming)
        else:
            self.fit = _BridgeRun(self.run_config, settings, config, self.is_resuming, custom_codec)
            self.start_time = self.fit.start_time
        self.savers = self.fit.create_savers(self.directory)
        self.resumed_savers = [s for s in self.savers if self.is_resuming and s.path.exists()]
        for saver in self.resumed_savers:
            saver.prepare_resume()

    def train_model(self, loggers: Sequence[Logger] = ()) -> Any:
        """Train each segment, from its checkpoint if the run is resumed and has one."""
        factory = self.fit.fit_config.trainer_factory

        def get_trainer_factory(index: int) -> TrainerFactory:
            saver = self.savers[index]
            return replace(
                factory,
                loggers=[*loggers, *factory.loggers],
                checkpoint_saver=saver,
                ckpt_path=saver.path if saver in self.resumed_savers else factory.ckpt_path,
            )

        return self.fit.train_model(get_trainer_factory)

    def train_and_save(self) -> Config:
        """Train, write the run directory, and return the metrics. Only rank 0 calls this."""
        directory, config, job_ids = self.directory, self.fit.config, get_job_ids(self.job)
        with lock_directory(directory):
            modes = run_directory.begin_run(directory, config, self.is_resuming, job_ids)
            self.fit.print_description()
            with open_tracker(self.run_config.logger, config, directory) as tracker:
                loggers = [create_csv_logger(directory), *filter(None, [tracker])]
                model = self._train_or_exit(loggers)
                statistics = self._get_fit_statistics(model.settings["batch_size"])
                run_directory.save_model(directory, model, modes)
                metrics, figure_paths = self.fit.write_results(model, directory, statistics)
                run_directory.restore_modes(modes)
                run_directory.finish_run(directory)
                if tracker:
                    tracker.log_results(
                        metrics, figure_paths, [directory / MODEL_FILE_NAME], "model"
                    )
        return metrics

    def _train_or_exit(self, loggers: Sequence[Logger]) -> Any:
        """Train the model. If training is stopped, report the command that resumes it."""
        resume_command = format_resume_command(self.directory, self.fit.config, self.job)
        try:
            return self.train_model(loggers)
        except TimeLimitError as error:  # A sweep continues with its next job.
            raise TimeLimitError(f"{error} {resume_command}") from None
        except TrainingInterruptedError as error:  # Unlike an Exception, SystemExit ends a sweep.
            print(error, resume_command, file=sys.stderr)
            sys.exit(error.exit_status)

    def _get_fit_statistics(self, batch_size: int) -> Config:
        factory, image_default = self.fit.fit_config.trainer_factory, self.run_config.image_default
        accumulation = factory.trainer_arguments.get("accumulate_grad_batches", 1)
        return {
            "fit_seconds": time.perf_counter() - self.start_time,
            "global_batch_size": batch_size * factory.process_count * accumulation,
        } | ({"route": str(image_default)} if image_default else {})


class _BridgeRun:
    """The parts of a run that are specific to a bridge. `SeriesRun` has the same methods."""

    def __init__(
        self,
        run_config: RunConfig,
        settings: TrainSettings,
        config: Config,
        is_resuming: bool,
        custom_codec: Any,
    ) -> None:
        self.run_config, self.settings, self.custom_codec = run_config, settings, custom_codec
        if is_resuming:
            self.split = reload_data_split(run_config.source, config)
        else:
            self.split = run_config.source.load(config["seed"])
            config = config | compute_fingerprints(self.split)
        self.start_time = time.perf_counter()
        self.pipeline = _create_pipeline(run_config, self.split)
        self.config: Config = config | {"chosen": self.pipeline.resolved_settings}
        self.fit_config = self.pipeline.fit_config
        self.figure_data = select_figure_data(self.split, settings.plot_training_data)

    def create_savers(self, directory: Path) -> list[CheckpointSaver]:
        """Return a checkpoint saver for each segment."""
        seconds = self.settings.checkpoint_seconds
        return create_checkpoint_savers(self.pipeline, self.config, directory, seconds)

    def print_description(self) -> None:
        """Print what was inferred from the data."""
        print_fit_description(self.pipeline, self.run_config.image_default)

    def train_model(self, get_trainer_factory: Callable[[int], TrainerFactory]) -> Bridge:
        """Train each segment with the factory that `get_trainer_factory` gives for its index."""

        def add_sample_grids(index: int) -> TrainerFactory:
            factory, grid_count = get_trainer_factory(index), self.settings.sample_grids
            has_grids = self.figure_data and self.split.train.layout.is_image and grid_count
            if index or not (has_grids and factory.loggers):
                return factory
            return replace(factory, run_callbacks=[SampleGrids(self.split.test, grid_count)])

        return train_segments(self.pipeline, add_sample_grids)

    def write_results(
        self, bridge: Bridge, directory: Path, fit_statistics: Config
    ) -> tuple[Config, list[Path]]:
        """Write the figures and metrics.json, and return the metrics and the figures' paths."""
        data, aligned = self.figure_data, getattr(self.run_config.source, "aligned", False)
        figures = plot_run(bridge, data, self.config["seed"], self.custom_codec) if data else {}
        results = write_report(bridge, self.split, figures, directory, fit_statistics, aligned)
        self._record_solver_settings(directory)
        return results

    def _record_solver_settings(self, directory: Path) -> None:
        """Rewrite the config with the solver settings that were calibrated after training."""
        chosen = [
            values
            | {k: v for k in ("solver_steps", "nfe") if (v := getattr(method.settings, k, None))}
            for values, method in zip(self.config["chosen"], self.pipeline.methods, strict=True)
        ]
        write_config(directory / CONFIG_NAME, self.config | {"chosen": chosen})


def _reopen_finished_run(directory: Path) -> Config:
    """Complete the clean-up of a run that was killed after its results, and return its metrics."""
    if (state := run_directory.read_state(directory)) and state.status != "finished":
        run_directory.reject_symlinks(directory)
        with lock_directory(directory):
            run_directory.finish_run(directory)
    print(f"{directory} has already finished.")
    return run_directory.read_metrics(directory)


def _check_distributed_job(job: Job, is_resuming: bool) -> None:
    if job.config["seed"] is None and not is_resuming:
        raise InputError("seed=null would give each process a different seed. Give seed=N.")
    if job.sweep_directory is not None and int(os.environ.get("SLURM_NTASKS", 1)) == 1:
        raise UnsupportedError(
            "A local sweep runs in one process, so it cannot use several devices per job. Use "
            "hydra/launcher=submitit_slurm, and set hydra.launcher.tasks_per_node to `devices`."
        )


def _create_pipeline(run_config: RunConfig, split: DataSplit) -> FitPipeline:
    read_options = ReadSettings.from_known_keys(dict(run_config.source)).get_read_options()
    seed = run_config.fit_config.seed
    marginals, validation = split_validation(split.train, run_config.validation, seed, read_options)
    fit_config = select_device(run_config.fit_config, marginals.layout)
    return FitPipeline(marginals, fit_config, validation, run_config.resolved_settings)
