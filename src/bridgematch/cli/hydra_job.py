"""Convert the running Hydra job to a `Job`, which holds plain values and needs no Hydra state."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bridgematch.cli.instantiation import instantiate_target
from bridgematch.cli.overrides import FILE_COMMANDS, OUTPUT_FILE_KEYS
from bridgematch.conf_files import (
    CONF,
    compose_command,
    compose_option,
    get_default_choices,
    list_options,
)
from bridgematch.errors import build_unknown_name_error
from bridgematch.runs.job import Job
from bridgematch.schema import Config


def create_job(command: str, config: DictConfig, launch_id: str) -> Job:
    """Resolve and check the config of the running Hydra job.

    Args:
        command: The command's name.
        config: The config that Hydra composed for this job.
        launch_id: An identifier that all jobs of one invocation share.

    Returns:
        The job. In a sweep, its output files are numbered, and its W&B run has the sweep's group.
    """
    context = HydraConfig.get()
    values = cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    sources = (Path(s.path) for s in context.runtime.config_sources if s.schema == "file")
    directories = tuple(directory for directory in sources if directory != CONF)
    # Hydra itself rejects an unknown key, unless it has a "+" or comes from a user's file.
    if directories or any(override.startswith("+") for override in context.overrides.task):
        _check_keys(command, values, unresolved_text=str(OmegaConf.to_container(config)))
    if isinstance(values.get("trainer"), dict):  # Project templates name the Trainer class there.
        values["trainer"].pop("_target_", None)
    arguments = [*(f"--config-dir={path}" for path in directories), *context.overrides.task]
    if context.job.config_name != command:
        arguments.append(f"--config-name={context.job.config_name}")
    is_sweep = context.mode == RunMode.MULTIRUN
    return Job(
        values | _get_sweep_values(command, values, launch_id) if is_sweep else values,
        _list_explicit_keys(command, directories),
        arguments,
        partial(instantiate_target, directories),
        Path(os.path.normpath(context.runtime.output_dir)) if is_sweep else None,
        f"{launch_id}-{context.job.num}" if is_sweep else None,
        directories,
    )


def parse_job_overrides() -> Config:
    """Return the value of each command-line override of the running job, by key."""
    overrides = OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task))
    return {override.key_or_group: override.value() for override in overrides}


def get_sweep_directory() -> Path:
    """Return the directory of the running sweep's multirun.yaml."""
    return Path(HydraConfig.get().sweep.dir)


def _get_sweep_values(command: str, config: Config, launch_id: str) -> Config:
    values: Config = {}
    for key in OUTPUT_FILE_KEYS if command in FILE_COMMANDS else ():
        if config.get(key) is not None:
            path = Path(str(config[key]))
            values[key] = str(path.with_stem(f"{path.stem}_{HydraConfig.get().job.num}"))
    logger = config.get("logger")
    if isinstance(logger, dict) and logger.get("name") == "wandb" and not logger.get("group"):
        values["logger"] = logger | {"group": f"{get_sweep_directory().name}-{launch_id[:6]}"}
    return values


def _list_explicit_keys(command: str, directories: Sequence[Path]) -> frozenset[str]:
    """Return the keys, to two levels, that the user's overrides and config files set.

    They take precedence over values that are known only after composition, such as those of
    `start_from`, of a resumed run, and of the default method for a set of images.
    """
    keys = {".".join(key.split(".")[:2]) for key in parse_job_overrides()}
    if directories:
        choices = HydraConfig.get().runtime.choices
        defaults = get_default_choices(command)
        keys |= {group for group, name in defaults.items() if choices.get(group, name) != name}
        for key, value in _merge_user_files(directories).items():
            keys |= {key, *(f"{key}.{name}" for name in (value if isinstance(value, dict) else ()))}
    return frozenset(keys)


def _merge_user_files(directories: Sequence[Path]) -> dict[str, Any]:
    """Merge those entries of Hydra's defaults list that are files in `directories`."""
    context, merged = HydraConfig.get(), OmegaConf.create()
    defaults_list = (
        GlobalHydra.instance()
        .config_loader()
        .compute_defaults_list(context.job.config_name, list(context.overrides.task), RunMode.RUN)
    )
    for entry in defaults_list.defaults:
        file_name = f"{str(entry.config_path).removesuffix('.yaml')}.yaml"
        for path in filter(Path.is_file, (directory / file_name for directory in directories)):
            content = cast(DictConfig, OmegaConf.load(path))
            content.pop("defaults", None)
            if entry.package:
                OmegaConf.update(merged, entry.package, content)
            else:
                merged.merge_with(content)
    return cast(Config, OmegaConf.to_container(merged))


def _check_keys(command: str, config: Config, unresolved_text: str) -> None:
    """Reject unknown keys, except top-level ones that an interpolation refers to."""
    known_keys = compose_command(command).keys()
    for key in config.keys() - known_keys:
        if f"${{{key}" not in unresolved_text:
            raise build_unknown_name_error("key", key, known_keys)
    if config.get("resume"):  # The stored run determines the options, and checks their keys.
        return
    for group, name in HydraConfig.get().runtime.choices.items():
        is_built_in = group in config and name in list_options(group)
        if is_built_in and group != "preset" and "_target_" not in config[group]:
            compose_option(group, name, config[group])
