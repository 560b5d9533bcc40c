"""The config.yaml of a run directory. It may come from another person, so it is only data."""

import json
from pathlib import Path

import yaml

from bridgematch.errors import InputError, add_error_context
from bridgematch.io.atomic import write_bytes_atomically
from bridgematch.io.migrations import migrate_run_config
from bridgematch.schema import Config, Seed, Settings

CONFIG_NAME = "config.yaml"
RUN_FORMAT = 3


class _StoredRun(Settings):
    """The keys that the config of every training run has."""

    seed: Seed
    method: Config
    data: Config
    perturbation: Config
    codec: Config
    data_fingerprint: str
    format: int = 1


def write_config(path: Path, config: Config) -> None:
    """Write `config` atomically, as YAML without aliases."""
    copy = json.loads(json.dumps(config))  # PyYAML would write a repeated object as an alias.
    write_bytes_atomically(path, yaml.safe_dump(copy, sort_keys=False).encode())


def read_config(directory: Path) -> Config:
    """Read the config of a training run, without resolving interpolations or importing targets.

    Args:
        directory: The run directory.

    Returns:
        The config, with the settings that a run of an earlier format implies.
    """
    path = directory / CONFIG_NAME
    if not path.is_file():
        raise InputError(f"{directory}: is not a run directory (it has no {CONFIG_NAME}).")
    try:
        content = path.read_bytes()
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(content)):
            raise ValueError("Nested aliases can expand a few lines to gigabytes.")
        config = json.loads(json.dumps(yaml.safe_load(content)))
        if not config.keys() >= {"standardise", "pca", "data_fingerprint"}:
            raise ValueError("The keys of a training run are missing.")
    except (yaml.YAMLError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is corrupt, or is not the config of a training run.") from error
    with add_error_context(path):
        run_format = _StoredRun.from_known_keys(config).format
        if run_format > RUN_FORMAT:
            raise InputError("is from a newer release. Upgrade bridgematch.")
    return migrate_run_config(config | {"format": run_format})
