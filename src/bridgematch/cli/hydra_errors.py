"""Translate Hydra's and OmegaConf's exceptions to one-line errors that name the key."""

import re
from collections.abc import Sequence

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue

from bridgematch.conf_files import (
    compose_command,
    compose_option,
    get_default_choices,
    list_options,
)
from bridgematch.errors import InputError, build_unknown_name_error, require_extra


def translate_hydra_error(error: Exception, command: str, overrides: Sequence[str]) -> InputError:
    """Build the error to show for a failed composition.

    Args:
        error: The exception that Hydra or OmegaConf raised.
        command: The command's name.
        overrides: The user's arguments after the command.

    Returns:
        An error whose message names the key and, where possible, the fix.
    """
    if isinstance(error, MissingMandatoryValue):
        return InputError(f"{error.full_key}=... is required.")
    if isinstance(error, MissingConfigException) and "submitit" in str(error.missing_cfg_file):
        require_extra(
            "hydra_plugins.hydra_submitit_launcher", "cluster", "hydra-submitit-launcher>=1.4.0rc3"
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return build_unknown_name_error(group, name, error.options)
    if isinstance(error, OverrideParseException):
        return InputError(
            f"Cannot parse {error.override!r}. Write key=value, and quote special characters."
        )
    if match := re.match(r"Could not override '([^']+)'", str(error)):
        return _build_unknown_key_error(match[1], command, overrides)
    if match := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
        return InputError(
            f"{match[1]} has several values. Add -m to sweep, or write [a,b] for a list."
        )
    return InputError(" ".join(str(error).splitlines()[:2]))


def _build_unknown_key_error(key: str, command: str, overrides: Sequence[str]) -> InputError:
    group, _, name = key.partition(".")
    default_choices = get_default_choices(command)
    if name and group in default_choices:
        values = dict(override.partition("=")[::2] for override in overrides)
        for option in values.get(group, default_choices[group]).split(","):
            if option not in list_options(group):
                return InputError(f"{group}={option} has no setting {name!r}.")
            try:
                compose_option(group, option, {name: None})
            except InputError as error:
                return InputError(f"{key}: {error}")
    candidates = sorted(
        f"{group}.{key}"
        for group in default_choices
        if any(key in compose_option(group, option) for option in list_options(group))
    )
    if candidates:
        return InputError(f"Unknown key {key!r}. Did you mean {' or '.join(candidates)}?")
    return build_unknown_name_error("key", key, compose_command(command))
