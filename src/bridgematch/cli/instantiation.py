"""Import the user's code. Its names come only from the user's config, never from a stored file."""

import inspect
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate

from bridgematch.errors import InputError
from bridgematch.schema import Config

PARTIAL_KEYS = ("method.optimiser", "method.scheduler")  # These are called once weights exist.
# These take a callable: a class is instantiated, and a function only has its arguments bound.
CALLABLE_KEYS = (
    "method.cost",
    "method.time_sampler",
    "method.loss_weight",
    "solver",
    "guidance_fn",
)

_user_import_paths: set[str] = set()


def instantiate_target(config_directories: Sequence[Path], key: str, node: Config) -> Any:
    """Instantiate a config node that has a `_target_`.

    Args:
        config_directories: Directories to import from, in addition to the working directory.
        key: The node's dotted key in the config.
        node: The `_target_` and its arguments.

    Returns:
        The result of calling the target; or a partial call, if the target is to be called later.
    """
    _extend_import_path(config_directories)
    try:
        is_function = key in CALLABLE_KEYS and inspect.isroutine(
            pkgutil.resolve_name(node["_target_"])
        )
        node = {"_convert_": "all", "_partial_": is_function or key in PARTIAL_KEYS} | node
        # The config's author can already run any code, so an allow-list would protect nothing.
        return instantiate(node, _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        reason = f"{type(cause).__name__}: {str(cause).partition('\n')[0]}"
        raise InputError(f"{key}: cannot build {node['_target_']}. {reason}") from error


def import_codec(name: object) -> Any:
    """Import the codec that `own_codec` names.

    Args:
        name: "module:name" of a codec, or of a class or function that returns one; or None.

    Returns:
        The codec, or None if `name` is None.
    """
    if name is None:
        return None
    _extend_import_path([])
    try:
        target = pkgutil.resolve_name(str(name))
        codec = target() if isinstance(target, type) or not hasattr(target, "decode") else target
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"own_codec={name} must be the module:name of a codec or of its factory ({error})."
        ) from error
    if not hasattr(codec, "decode"):
        raise InputError(f"own_codec={name} has no decode method.")
    return codec


def has_imported_user_code() -> bool:
    """Return whether this process has instantiated a `_target_` or imported a custom codec."""
    return bool(_user_import_paths)


def _extend_import_path(directories: Sequence[Path]) -> None:
    """Extend `sys.path` permanently, because data loader workers import from it later."""
    paths = [str(path) for path in (Path.cwd(), *directories)]
    _user_import_paths.update(paths)
    sys.path += [path for path in paths if path not in sys.path]
