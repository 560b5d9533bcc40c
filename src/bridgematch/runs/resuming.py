"""Resume a training run: which settings come from its directory, and which ones may change."""

import json
import os
import shlex
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridgematch.errors import InputError, build_unknown_name_error
from bridgematch.io.model_file import MODEL_FILE_NAME
from bridgematch.methods.pipeline.fit_pipeline import FitPipeline
from bridgematch.runs.config_file import read_config
from bridgematch.runs.job import Job, get_nested_value
from bridgematch.runs.run_config import TrainSettings
from bridgematch.runs.run_directory import (
    find_backup_model,
    get_checkpoint_path,
    has_finished,
    read_state,
)
from bridgematch.schema import Config
from bridgematch.training.checkpoints import (
    CheckpointSaver,
    RunIdentity,
    compute_encoded_fingerprint,
)

# These keys are never read from the directory, so that another person's run cannot choose what is
# imported, how many processes start, or where anything is written or sent.
INVOCATION_KEYS = (
    *("resume", "output", "overwrite", "cache", "logger", "checkpoint_seconds", "device"),
    *("objective", "steps_per_execution", "progress", "ckpt_path", "plot_training_data"),
    *("devices", "nodes", "own_codec", "trainer", "callbacks"),
)
# The defaults of the invocation keys that affect the result. Any other value must be given again.
REPEATED_KEY_DEFAULTS: Config = {
    "devices": 1,
    "nodes": 1,
    "own_codec": None,
    "trainer": {},
    "callbacks": {},
}
RECORDED_KEYS = ("format", "chosen", "data_fingerprint", "held_out_fingerprint")
IDENTITY_KEYS = (
    "method",
    "perturbation",
    "seed",
    "codec",
    "standardise",
    "pca",
    "data_fingerprint",
)


def get_job_ids(job: Job) -> list[str]:
    """Return the identifiers that `job` keeps when its launcher or SLURM requeues it."""
    job_ids = [job.launch_id] if job.launch_id else []
    if slurm_id := os.environ.get("SLURM_JOB_ID"):  # One SLURM job may run several commands.
        job_ids.append(f"slurm-{slurm_id}-{zlib.crc32(shlex.join(job.arguments).encode()):08x}")
    return job_ids


def resume_if_requeued(job: Job) -> Job:
    """Return `job` with `resume` set, if it was requeued and its directory has progress to keep."""
    settings = TrainSettings.from_known_keys(job.config)
    directory = job.sweep_directory or settings.output
    if settings.resume or directory is None:
        return job
    state = read_state(directory)
    stored_ids = state.job_ids if state else []
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" or job.launch_id in stored_ids
    is_complete = has_finished(directory) and not set(stored_ids).isdisjoint(get_job_ids(job))
    if not (is_requeued and (is_complete or get_checkpoint_path(directory, 0).exists())):
        return job
    # With seed=null, the first attempt drew a seed, which this one must keep.
    explicit_keys = job.explicit_keys - ({"seed"} if job.config["seed"] is None else set())
    config = job.config | {"resume": str(directory), "output": None}
    return replace(job, config=config, explicit_keys=explicit_keys)


def compose_resumed_config(job: Job, directory: Path, output: Path | None) -> Config:
    """Combine a stored run's config with the job that resumes it.

    Args:
        job: The resuming job. It may rename input files, but may not change other settings.
        directory: The run directory.
        output: The job's `output`, which must be None or `directory`.

    Returns:
        The config of `train`.
    """
    stored, requested = _drop_time_limit(read_config(directory)), _drop_time_limit(job.config)
    if output and output.resolve() != directory.resolve():
        raise InputError(f"A resumed run stays in {directory}. Leave out output=.")
    for key in sorted(_get_repeated_values(stored).keys() - _get_repeated_values(requested).keys()):
        raise InputError(f"{directory} was started with {key} set. Give {key}= again.")
    for key in sorted(job.explicit_keys | {"trainer"}):
        group, *subkeys = path = key.split(".")
        if group not in stored or (group in INVOCATION_KEYS and group != "trainer"):
            continue
        old, new = (_get_option_name(get_nested_value(c, path)) for c in (stored, requested))
        if group == "data" and len(subkeys) == 1 and not isinstance(new, dict):
            stored["data"][subkeys[0]] = new  # The fingerprint verifies that the data is the same.
        elif group in ("start_from", "validation") and isinstance(old, str | list):
            stored[group] = new
        elif group == "method" and subkeys and subkeys[0] not in stored[group]:
            raise build_unknown_name_error("key", subkeys[0], stored[group])
        elif old != new and str(old) != str(new):
            raise InputError(
                f"{directory} was started with {key}={old}, and cannot resume with {new}. "
                "Start a new run instead."
            )
    return merge_stored_config(job.config, stored)


def merge_stored_config(config: Config, stored: Config) -> Config:
    """Override the config of `train` by a stored run's, except for the invocation keys."""
    keys = {*config, *RECORDED_KEYS}.difference(INVOCATION_KEYS)
    return config | {key: value for key, value in stored.items() if key in keys}


def redirect_start_from(config: Config, directory: Path | None) -> Config:
    """Point `start_from` at the backup of its model, if a run in `directory` has renamed it."""
    start_from = config["start_from"]
    if directory is None or not isinstance(start_from, str):
        return config
    model_paths = directory.resolve(), directory.resolve() / MODEL_FILE_NAME
    if Path(start_from).expanduser().resolve() not in model_paths:
        return config
    backup_path = find_backup_model(directory)
    return config | {"start_from": str(backup_path)} if backup_path else config


def format_resume_command(directory: Path, config: Config, job: Job) -> str:
    """Return a sentence with the shell command that resumes the run of `job` in `directory`."""
    arguments = [f"{key}={value}" for key, value in _get_repeated_values(config).items()]
    if "_target_" in json.dumps(config) or config["trainer"]:
        arguments = [a for a in job.arguments if not a.startswith(("output=", "resume="))]
    return "Resume with: " + shlex.join(["bridgematch", "train", f"resume={directory}", *arguments])


def create_checkpoint_savers(
    pipeline: FitPipeline, config: Config, directory: Path, interval_seconds: float
) -> list[CheckpointSaver]:
    """Create a checkpoint saver for each segment of a run.

    Args:
        pipeline: The fit, before training.
        config: The run's stored config.
        directory: The run directory.
        interval_seconds: The time between periodic checkpoints.

    Returns:
        The savers, in the order of `pipeline.methods`.
    """
    keys = (*IDENTITY_KEYS, *(("unbalanced", "sizes") if config["unbalanced"] else ()))
    settings = json.dumps({key: config[key] for key in keys}, sort_keys=True)
    process_count = pipeline.fit_config.trainer_factory.process_count
    # Format 3 changed the quantile transform, so an older table run continues in the new one.
    is_reencoded = config["format"] < 3 and pipeline.preprocessor.uses_quantiles
    savers = []
    for index, method in enumerate(pipeline.methods):
        fingerprint = () if is_reencoded else compute_encoded_fingerprint(method.module.data.x_1)
        identity = RunIdentity(settings, fingerprint, process_count)
        path = get_checkpoint_path(directory, index).absolute()
        savers.append(CheckpointSaver(path, interval_seconds, identity))
    return savers


def _drop_time_limit(config: Config) -> Config:
    """Remove `trainer.max_time`. It limits one invocation, so a resumed run may change it."""
    if not isinstance(trainer := config.get("trainer"), dict):
        return config
    return config | {"trainer": {key: value for key, value in trainer.items() if key != "max_time"}}


def _get_repeated_values(config: Config) -> Config:
    """Return the values that a resuming command must give again."""
    defaults = REPEATED_KEY_DEFAULTS.items()
    return {
        key: config[key] for key, default in defaults if (config.get(key) or default) != default
    }


def _get_option_name(value: Any) -> Any:
    """Return the name of the option that a config group holds. Other values are unchanged."""
    if not isinstance(value, dict) or "_target_" in value:
        return value
    if value.get("kind") == "toys":
        return f"{value['source']}_{value['target']}"
    return value.get("name", value.get("kind", value))
