"""The exceptions and warnings of bridgematch, and the functions that build their messages."""

import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

MAX_LISTED_ROW_COUNT = 12
MAX_SUGGESTION_COUNT = 3


class BridgeError(Exception):
    """Base class of the expected failures, which the command line prints without a traceback."""

    exit_status = 1


class InputError(BridgeError, ValueError):
    """The data, a setting or a file is invalid."""


class UnsupportedError(InputError, NotImplementedError):
    """The method does not support the request. The message names a method that does."""


class NumericalError(BridgeError, RuntimeError):
    """Training diverged, or a solver did not reach its tolerance."""


class FitWarning(UserWarning):
    """The fit finished, but a diagnostic failed. Check the model before using it."""


class RangeWarning(FitWarning):
    """An input or a covariate lies outside the range of the training data."""


class RowWarning(UserWarning):
    """Some rows were dropped, such as the summary rows of a file, or outliers."""


def warn_dropped_rows(path: object, unit: str, rows: Mapping[int, str], reason: str) -> None:
    """Issue one `RowWarning` that lists the dropped rows of a file, unless `rows` is empty.

    Args:
        path: The file that was read.
        unit: What the numbers count: "line" or "row".
        rows: The text of each dropped row, by its number.
        reason: Why the rows were dropped.
    """
    if not rows:
        return
    listed_rows = sorted(rows.items())[:MAX_LISTED_ROW_COUNT]
    listing = ", ".join(f"{unit} {number} ({text[:30]!r})" for number, text in listed_rows)
    if unlisted_count := len(rows) - len(listed_rows):
        listing += f" and {unlisted_count:,} more"
    warnings.warn(f"{path}: dropped {listing}: {reason}.", RowWarning, stacklevel=2)


def suggest_names(name: object, known_names: Iterable[str]) -> str:
    """Return a sentence with the `known_names` most similar to `name`, or all if none is."""
    known_names = sorted(known_names)
    completions = [option for option in known_names if option.startswith(str(name))]
    similar_names = list(dict.fromkeys(completions + get_close_matches(str(name), known_names)))
    if similar_names:
        return f"Did you mean {' or '.join(similar_names[:MAX_SUGGESTION_COUNT])}?"
    return f"Choose from {', '.join(known_names)}."


def build_unknown_name_error(category: str, name: object, known_names: Iterable[str]) -> InputError:
    """Build the error for a name that is not among the valid ones.

    Args:
        category: What the name refers to, such as "method".
        name: The invalid name.
        known_names: The valid names.

    Returns:
        An error whose message suggests valid names.
    """
    return InputError(f"Unknown {category} {name!r}. {suggest_names(name, known_names)}")


def lookup_option[T](category: str, name: object, options: Mapping[str, T]) -> T:
    """Resolve a name from a user or a file in a fixed table, so that it is never imported.

    Args:
        category: What the name refers to, for the error message.
        name: The name to resolve.
        options: The valid options, by name.

    Returns:
        `options[name]`.

    Raises:
        InputError: If `name` is not a key of `options`.
    """
    if not isinstance(name, str) or name not in options:
        raise build_unknown_name_error(category, name, options)
    return options[name]


@contextmanager
def add_error_context(name: object) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with `name`, a file or an argument."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from error.__cause__


def require_extra(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module to import.
        extra: The extra of bridgematch that includes it.
        package: Its name on PyPI, if that differs from `module`.

    Returns:
        The module.

    Raises:
        InputError: If it is not installed. The message has the command that installs it.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", package or module])
        raise InputError(
            f"This needs {package or module}, of the {extra} extra. Run: {command}"
        ) from error
