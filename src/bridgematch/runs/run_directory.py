"""The files of a training run's directory: which ones a run may replace, and in which order.

A run replaces or deletes a file only if `overwrite=true` covers it, or if the directory's state
file shows that an unfinished run wrote it.
"""

import json
import re
import shlex
import stat
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.series import SeriesModel
from bridgematch.errors import InputError
from bridgematch.evaluation.report import FIGURE_NAMES
from bridgematch.evaluation.validation import FIGURE_DIRECTORY, GRID_DIRECTORY
from bridgematch.io.atomic import remove_partial_files, replace_atomically, write_bytes_atomically
from bridgematch.io.model_file import MODEL_FILE_NAME
from bridgematch.runs.config_file import CONFIG_NAME, write_config
from bridgematch.runs.outputs import LOCK_NAME, check_overwrite
from bridgematch.runs.tracking import LOG_NAME
from bridgematch.schema import Config, NonNegativeInt, Settings

CHECKPOINT_DIRECTORY = "checkpoints"
METRICS_NAME = "metrics.json"
STATE_NAME = ".bridgematch.state.json"
RESULT_NAMES = (MODEL_FILE_NAME, METRICS_NAME, *FIGURE_NAMES, "series.png")


class RunState(Settings):
    """The content of the state file. The field names are its keys.

    Attributes:
        status: "saving" means that the result files in the directory are this run's.
        backup_index: The number in the backup's file name, if this run overwrites a model.
        job_ids: The identifiers by which a requeued job recognises its directory.
    """

    status: Literal["training", "saving", "finished"]
    backup_index: NonNegativeInt | None = None
    job_ids: list[str]


def read_state(directory: Path) -> RunState | None:
    """Return the run's state, or None if the directory has no valid state file."""
    try:
        return RunState.model_validate_json((directory / STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


def read_metrics(directory: Path) -> Config:
    """Return the content of a finished run's metrics.json."""
    try:
        return dict(json.loads((directory / METRICS_NAME).read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{directory / METRICS_NAME}: is corrupt.") from error


def get_checkpoint_path(directory: Path, segment_index: int) -> Path:
    """Return the path of the checkpoint of one segment."""
    return directory / CHECKPOINT_DIRECTORY / f"leg{segment_index}.ckpt"


def has_finished(directory: Path) -> bool:
    """Return whether the run wrote its last result. Its model may have been moved since."""
    state = read_state(directory)
    is_training = state is not None and state.status == "training"
    return (directory / METRICS_NAME).exists() and not is_training


def find_backup_model(directory: Path) -> Path | None:
    """Return the backup of the model that an unfinished run is overwriting, if there is one."""
    state = read_state(directory)
    if state is None or state.backup_index is None:
        return None
    path = _get_backup_path(directory, state.backup_index)
    return path if path.exists() else None


def check_writable(directory: Path, overwrite: bool, is_resuming: bool) -> None:
    """Raise `InputError` if the run would replace a file without permission.

    Args:
        directory: The run directory, which need not exist.
        overwrite: The command's `overwrite` setting.
        is_resuming: Whether the run continues the one in `directory`.
    """
    state, results = read_state(directory), [directory / name for name in RESULT_NAMES]
    is_training = state is not None and state.status == "training"
    if is_resuming:
        if is_training:  # It has written no result yet, so any result file is someone else's.
            check_overwrite(results, overwrite)
        return
    resume_hint = f"Resume with: bridgematch train {shlex.quote(f'resume={directory}')}"
    check_overwrite(_list_checkpoints(directory), overwrite, resume_hint)
    check_overwrite([*results, *filter(None, [find_backup_model(directory)])], overwrite)
    if not is_training:  # A run that failed before its first checkpoint may be repeated.
        records = [directory / CONFIG_NAME, directory / LOG_NAME]
        check_overwrite([*records, *_list_progress_figures(directory)], overwrite)


def reject_symlinks(directory: Path) -> None:
    """Raise `InputError` for a symbolic link that would redirect the run's writes elsewhere."""
    for name in (CHECKPOINT_DIRECTORY, FIGURE_DIRECTORY, GRID_DIRECTORY, LOCK_NAME, "wandb"):
        if (path := directory / name).is_symlink():
            raise InputError(f"{path}: is a link. Replace it with a copy of its target.")


def begin_run(
    directory: Path, config: Config, is_resuming: bool, job_ids: list[str]
) -> dict[Path, int]:
    """Write the config and the state, and remove an earlier run's files unless `is_resuming`.

    Nothing is removed until the new config is on disk. An earlier model is renamed, and kept until
    `finish_run`, because resuming with `start_from` may need it.

    Args:
        directory: The run directory, which the caller has locked.
        config: The config to store.
        is_resuming: Whether the run continues the one in `directory`.
        job_ids: The identifiers by which a requeued job recognises this run.

    Returns:
        The permission modes of the earlier run's files, for `save_model` and `restore_modes`.
    """
    check_writable(directory, config["overwrite"], is_resuming)
    paths = (directory / name for name in (*RESULT_NAMES, LOG_NAME))
    modes = {path: path.stat().st_mode for path in paths if path.is_file()}
    previous_state, model_path = read_state(directory), directory / MODEL_FILE_NAME
    if previous_state and previous_state.status != "finished":
        for name in ("", CHECKPOINT_DIRECTORY, FIGURE_DIRECTORY, GRID_DIRECTORY):
            remove_partial_files(directory / name)
    backup_index = None
    if previous_state and (backup_path := find_backup_model(directory)):
        backup_index, modes[model_path] = previous_state.backup_index, backup_path.stat().st_mode
    elif model_path.exists() and not is_resuming:
        backup_index = next(i for i in count() if not _get_backup_path(directory, i).exists())
    has_results = is_resuming and (previous_state is None or previous_state.status != "training")
    state = RunState(
        status="saving" if has_results else "training", backup_index=backup_index, job_ids=job_ids
    )
    with replace_atomically(directory / CONFIG_NAME) as temporary_path:
        write_config(temporary_path, config)
        _write_state(directory, state)
        if not is_resuming:
            if backup_index is not None and not find_backup_model(directory):
                model_path.replace(_get_backup_path(directory, backup_index))
            stale_paths = [*_list_checkpoints(directory), *_list_progress_figures(directory)]
            for path in [*(directory / name for name in RESULT_NAMES), *stale_paths]:
                path.unlink(missing_ok=True)
    return modes


def save_model(directory: Path, bridge: Bridge | SeriesModel, modes: Mapping[Path, int]) -> None:
    """Mark the result files as this run's, and save `bridge` with any earlier model's mode."""
    _update_state(directory, status="saving")
    with replace_atomically(path := directory / MODEL_FILE_NAME) as temporary_path:
        if path in modes:  # The replacement of a private model is never readable by others.
            temporary_path.touch(stat.S_IMODE(modes[path]) | stat.S_IWUSR)
        bridge.save(temporary_path)


def restore_modes(modes: Mapping[Path, int]) -> None:
    """Give each overwritten file the permission mode that `begin_run` returned for it."""
    for path in filter(Path.exists, modes):
        path.chmod(modes[path])


def finish_run(directory: Path) -> None:
    """Delete the overwritten model, and the checkpoints, which may hold training samples."""
    for path in [*_list_checkpoints(directory), *filter(None, [find_backup_model(directory)])]:
        path.unlink()
    with suppress(OSError):  # It may hold the user's files.
        (directory / CHECKPOINT_DIRECTORY).rmdir()
    _update_state(directory, status="finished", backup_index=None)


def _write_state(directory: Path, state: RunState) -> None:
    write_bytes_atomically(directory / STATE_NAME, state.model_dump_json().encode())


def _update_state(directory: Path, **values: object) -> None:
    if state := read_state(directory):
        _write_state(directory, state.replace_values(**values))


def _get_backup_path(directory: Path, index: int) -> Path:
    return directory / f"previous_model{f'_{index}' if index else ''}.safetensors"


def _list_checkpoints(directory: Path) -> list[Path]:
    return _list_matching_files(directory / CHECKPOINT_DIRECTORY, r"leg\d+\.ckpt")


def _list_progress_figures(directory: Path) -> list[Path]:
    figures = _list_matching_files(directory / FIGURE_DIRECTORY, r".*val_samples_\d{6,}\.png")
    return figures + _list_matching_files(directory / GRID_DIRECTORY, r"step_\d{6,}\.png")


def _list_matching_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(path for path in directory.glob("*") if re.fullmatch(pattern, path.name))
