"""A run's loggers: always a CSV file, and Weights & Biases (W&B) on request."""

import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger

from bridgematch.schema import Config, Positive, Settings
from bridgematch.training.cluster import run_as_rank_zero

if TYPE_CHECKING:
    import pandas as pd

LOG_NAME = "metrics.csv"
# By default, W&B also records terminal output, the host, packages, code and git's state.
WANDB_PRIVACY_SETTINGS = {
    "console": "off",
    "host": "unrecorded",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class LoggerSettings(Settings):
    """The keys of conf/logger."""

    name: Literal["csv", "wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    finish_timeout: Positive = 300  # In seconds. The default serves configs that lack the key.


class WandbTracker(WandbLogger):
    """A W&B logger that reports its first failure as a warning, so that training continues."""

    has_failed = False

    @contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Convert an exception to a warning, which is shown only once."""
        try:
            yield
        except Exception as error:  # wandb forwards exceptions of many types from its service.
            if not self.has_failed:
                _warn_of_failure(error)
            self.has_failed = True

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self.has_failed:
            with self.suppress_errors():
                super().log_metrics(metrics, step)

    def log_result_table(self, results: "pd.DataFrame") -> None:
        """Log `results` as the W&B table "results"."""
        import wandb

        # A W&B column has one type, so a column that mixes text and numbers becomes text.
        table = results.infer_objects()
        for column in table.select_dtypes(exclude=["number", "bool"]):
            table[column] = table[column].fillna("").astype(str)
        with self.suppress_errors():
            self.experiment.log({"results": wandb.Table(dataframe=table)})

    def log_results(
        self,
        summary: Mapping[str, Any],
        figures: Sequence[Path],
        files: Sequence[Path],
        artifact_type: str,
    ) -> None:
        """Log the final outputs of a run.

        Args:
            summary: Values for the W&B run's summary.
            figures: Image files, each logged under the stem of its name.
            files: Files to upload.
            artifact_type: The type of the artifact that holds `files` in an online run.
        """
        import wandb

        with self.suppress_errors():
            run = self.experiment
            run.summary.update(dict(summary))
            run.log({path.stem: wandb.Image(str(path)) for path in figures})
            copies = [shutil.copy(path, run.dir) for path in files]
            if run.offline:
                # An artifact records absolute paths, which `wandb sync` cannot find after a move.
                for copy in copies:
                    run.save(copy, base_path=run.dir, policy="end", glob=False)
            else:
                artifact = wandb.Artifact(f"{artifact_type}-{run.id}", type=artifact_type)
                for copy in copies:  # "immutable" stages nothing outside the run's directory.
                    artifact.add_file(copy, policy="immutable", skip_cache=True)
                run.log_artifact(artifact)


def create_csv_logger(directory: Path) -> Logger:
    """Return a logger that writes metrics.csv in `directory`, replacing any existing one."""
    (directory / LOG_NAME).unlink(missing_ok=True)  # A resumed run logs its history again.
    # Lightning would parse a relative path such as "file:a" as a URL.
    logger = CSVLogger(directory.absolute(), name="", version="", flush_logs_every_n_steps=20)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")  # It holds config.yaml.
        logger.experiment  # noqa: B018 (reading the property opens the log)
    return logger


@contextmanager
def open_tracker(
    settings: LoggerSettings, config: Config, directory: Path, job_type: str | None = None
) -> Iterator[WandbTracker | None]:
    """Start a W&B run, and always finish it, so that the jobs of a sweep are separate runs.

    Args:
        settings: The `logger` settings.
        config: The config to log.
        directory: The output directory. It names the W&B run, and holds its local files.
        job_type: W&B's label for the role of a run within its group.

    Yields:
        The logger; or None if `settings` do not request W&B, or if W&B cannot start.
    """
    with run_as_rank_zero():
        is_requested, exit_status = settings.name == "wandb", 1
        tracker = _start_tracker(settings, config, directory, job_type) if is_requested else None
        try:
            yield tracker
            exit_status = 0
        finally:
            if tracker:
                with tracker.suppress_errors():
                    tracker.experiment.finish(exit_status)


def strip_directories(value: Any) -> Any:
    """Reduce each absolute path in `value` to its last component, since it may name the user."""
    if isinstance(value, dict):
        return {key: strip_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strip_directories, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def select_wandb_mode(directory: Path) -> str:
    """Return "online" only if credentials are stored, because wandb would otherwise prompt."""
    import wandb

    with suppress(wandb.Error):
        mode = wandb.setup().settings.mode
        if mode != "online" or wandb.login(prompt=False, verify=False):
            return str(mode)
    print(f"Not logged in to W&B, so logging offline in {directory / 'wandb'}.", file=sys.stderr)
    return "offline"


def _start_tracker(
    settings: LoggerSettings, config: Config, directory: Path, job_type: str | None
) -> WandbTracker | None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # An offline run sends nothing.
    timeout = {"finish_timeout": settings.finish_timeout, "finish_timeout_raises": True}
    try:
        tracker = WandbTracker(
            name=directory.name,
            save_dir=directory.absolute(),
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            job_type=job_type,
            config=strip_directories(config),
            mode=select_wandb_mode(directory),
            settings=WANDB_PRIVACY_SETTINGS | timeout,
        )
        tracker.experiment  # noqa: B018 (reading the property starts the run)
    except Exception as error:
        _warn_of_failure(error)
        return None
    return tracker


def _warn_of_failure(error: Exception) -> None:
    reason = " ".join(str(error).split())[:300]
    warnings.warn(f"W&B failed, and the run continues without it: {reason}", stacklevel=1)
