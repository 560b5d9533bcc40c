"""Access to the defaults in conf/, composed by Hydra and returned as plain values.

The functions use a config loader of their own in place of Hydra's global instance. They therefore
work inside a user's Hydra application, and leave its state unchanged.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, cast

from bridgematch.errors import InputError, build_unknown_name_error, lookup_option

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# A wheel has conf/ inside the package, and a checkout has it at the top level.
CONF = _PACKAGE_DIRECTORY / "conf"
if not CONF.is_dir():
    CONF = _PACKAGE_DIRECTORY.parents[1] / "conf"


def list_options(group: str, config_directories: Sequence[Path] = ()) -> dict[str, Path]:
    """List the options of a config group.

    Args:
        group: A subdirectory of conf/, such as "method".
        config_directories: The user's directories, which are searched after conf/.

    Returns:
        The file of each option, by name.
    """
    options: dict[str, Path] = {}
    for directory in (CONF, *config_directories):
        for path in sorted((directory / group).glob("*.yaml")):
            options.setdefault(path.stem, path)
    return options


def compose_option(
    group: str,
    name: object,
    overrides: Mapping[str, Any] | None = None,
    config_directories: Sequence[Path] = (),
) -> dict[str, Any]:
    """Compose one option of a config group.

    Args:
        group: A subdirectory of conf/, such as "method".
        name: The option, such as "icfm".
        overrides: Values that replace the option's. A key that it lacks is an error.
        config_directories: The user's directories, which are searched after conf/.

    Returns:
        The option's keys and values, including those that its defaults list inherits.
    """
    options = list_options(group, config_directories)
    lookup_option(group, name, options)
    defaults = _compose_file(f"{group}/{name}", config_directories)[group]
    for key in (overrides or {}).keys() - defaults.keys():
        if owners := [
            other for other in list_options(group) if key in compose_option(group, other)
        ]:
            raise InputError(f"{name} has no setting {key!r}. It belongs to {', '.join(owners)}.")
        raise build_unknown_name_error(f"setting of {name}", key, defaults)
    return defaults | dict(overrides or {})


def compose_command(command: str) -> dict[str, Any]:
    """Return the config that `bridgematch COMMAND` has without overrides."""
    config = _compose_file(command)
    del config["hydra"]
    return config


def get_default_choices(command: str) -> dict[str, str]:
    """Return the default option of each config group of `command`."""
    choices = _compose_file(command)["hydra"]
    return {group: name for group, name in choices.items() if name and "/" not in group}


def _compose_file(config_name: str, config_directories: Sequence[Path] = ()) -> dict[str, Any]:
    """Return a copy of a composition, which is cached until a file of its group changes."""
    directories, group = (CONF, *config_directories), config_name.rpartition("/")[0]
    paths = (path for directory in directories for path in (directory / group).rglob("*.yaml"))
    return deepcopy(_run_hydra(config_name, directories, sum(p.stat().st_mtime_ns for p in paths)))


@cache
def _run_hydra(config_name: str, directories: tuple[Path, ...], _version: int) -> dict[str, Any]:
    """Compose a config. The result's "hydra" entry is the option that was chosen for each group."""
    # Imported here, because `load` must not need Hydra. Its public `compose` works only through
    # the global instance, and replaces the application's OmegaConf resolvers.
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra._internal.defaults_list import create_defaults_list
    from hydra._internal.utils import create_config_search_path_from_sources
    from omegaconf import OmegaConf

    search_path = create_config_search_path_from_sources([f"file://{d}" for d in directories])
    loader = ConfigLoaderImpl(search_path)
    # Only a command refers to Hydra's own config groups, which take most of a composition's time.
    is_command = "/" not in config_name
    defaults_list = create_defaults_list(
        loader.repository, config_name, [], prepend_hydra=is_command, skip_missing=False
    )
    entries = [e for e in defaults_list.defaults if not str(e.config_path).startswith("hydra/")]
    config = loader._compose_config_from_defaults_list(entries, loader.repository)
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    return values | {"hydra": dict(defaults_list.overrides.known_choices)}
