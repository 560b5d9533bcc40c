"""Convert the user's command-line arguments to Hydra's override grammar."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from bridgematch.conf_files import compose_command, get_default_choices, list_options
from bridgematch.errors import InputError, build_unknown_name_error
from bridgematch.runs.outputs import RESULTS_CSV_NAME, RESULTS_TABLE_NAME, generate_directory_name

FILE_COMMANDS = ("transport", "annotate", "evaluate")  # Their `output` is not a run directory.
OUTPUT_FILE_KEYS = ("output", "figure", "nfe_figure")
PATH_KEYS = {
    *OUTPUT_FILE_KEYS,
    *("model", "input", "resume", "source", "target", "cells", "images", "cache"),
    *("data.source", "data.target", "data.file", "data.files", "data.folder"),
    *("codec.model", "start_from", "ckpt_path", "ends", "courses", "maps", "observed", "mask"),
}
TIME_KEYS = ("data.times", "t", "start", "leave_out")
SWEEP_FILE_NAMES = ("multirun.yaml", RESULTS_CSV_NAME, RESULTS_TABLE_NAME)
# Keys of Lightning and of the user's classes. No file lists them, but they need no "+".
OPEN_KEY_PATTERN = re.compile(
    r"(trainer|callbacks|logger|network|solver|guidance_fn|check_thresholds|(method|suite)\.\w+)"
    r"\.[\w.]+=|(trainer|callbacks|check_thresholds)=[{\[]"
)


def select_sweep_directory(command: str, overrides: Sequence[str]) -> Path | None:
    """Choose the directory for a sweep's multirun.yaml and result tables.

    Args:
        command: The command's name.
        overrides: The user's arguments after the command.

    Returns:
        None if `overrides` request no sweep. Otherwise `output`; or a subdirectory of it, if the
        sweep would replace a file there without `overwrite=true`.
    """
    if not {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(overrides):
        return None
    values = _split_overrides(overrides)
    if (output_directory := _get_output_directory(command, overrides)) is None:
        return generate_directory_name("sweep")
    has_files = any((output_directory / name).exists() for name in SWEEP_FILE_NAMES)
    if not has_files or values.get("overwrite", "").lower() == "true":
        return output_directory
    candidates = (output_directory / f"multirun_{index}" for index in count(2))
    return next(path for path in candidates if not path.exists())


def build_hydra_arguments(
    command: str, overrides: Sequence[str], sweep_directory: Path | None = None
) -> list[str]:
    """Check the user's arguments, quote their paths, and add "+" where Hydra requires it.

    Args:
        command: The command's name.
        overrides: The user's arguments after the command.
        sweep_directory: The result of `select_sweep_directory`.

    Returns:
        The arguments for `hydra.main`.
    """
    for override in overrides:
        _check_override(command, override)
    arguments = [_add_plus_prefix(_quote_path(o, sweep_directory is not None)) for o in overrides]
    if _split_overrides(overrides).get("resume", "null") != "null":
        # The stored run has its own options, whose keys the default options may lack.
        arguments = [f"++{a}" if a.startswith(("data.", "method.")) else a for a in arguments]
    if sweep_directory is None:
        return arguments
    if command not in FILE_COMMANDS:
        arguments = [argument for argument in arguments if not argument.startswith("output=")]
    arguments.append(f"hydra.sweep.dir={_quote(str(sweep_directory))}")
    if _get_output_directory(command, overrides) not in (None, sweep_directory):
        job_name = _split_overrides(overrides).get("hydra.sweep.subdir", "${hydra.job.num}")
        arguments.append(f"hydra.sweep.subdir='../{job_name.strip('\'"')}'")
    return arguments


def _split_overrides(overrides: Sequence[str]) -> dict[str, str]:
    return dict(override.lstrip("+").partition("=")[::2] for override in overrides)


def _get_output_directory(command: str, overrides: Sequence[str]) -> Path | None:
    output = _split_overrides(overrides).get("output", "null")
    return None if command in FILE_COMMANDS or output == "null" else Path(output).expanduser()


def _add_plus_prefix(override: str) -> str:
    if OPEN_KEY_PATTERN.match(override):
        return f"++{override}"
    if re.match(r"(trainer|callbacks)=(?!null$)\w", override):  # It names a file of the user's.
        return f"+{override}"
    return override.removeprefix("+") if override.startswith("+experiment=") else override


def _check_override(command: str, override: str) -> None:
    key, equals, value = override.partition("=")
    if key.startswith("-") and key != "-m" and key.lstrip("-") in compose_command(command):
        raise InputError(f"Write {key.lstrip('-')}=VALUE, without dashes.")
    if key.startswith("~") and not key.startswith(("~hydra", "~callbacks.", "~trainer.")):
        raise InputError(f"{key[1:]} cannot be removed. Give it another value.")
    if value == "null" and list_options(key) and key in get_default_choices(command):
        raise build_unknown_name_error(key, value, list_options(key))
    if key in TIME_KEYS and re.search(r"\d_\d", value):
        raise InputError(f"{override}: Hydra would drop the underscore. Write a time such as 9.5.")
    if key in PATH_KEYS and equals and not value:
        raise InputError(f"{key}= is empty. Give a path.")


def _quote_path(override: str, is_sweep: bool) -> str:
    """Quote a path, so that Hydra does not parse its commas, brackets and equals signs."""
    key, _, value = override.partition("=")
    if key not in PATH_KEYS or value in ("", "null") or value[0] in "'\"" or "_target_" in value:
        return override
    if key == "data.files" and re.fullmatch(r"""\[[^]['"]+\]""", value):
        return f"{key}=[{','.join(_quote(item.strip()) for item in value[1:-1].split(','))}]"
    is_list = key.startswith(("data.", "observed", "mask")) and value[0] == "[" and value[-1] == "]"
    is_swept = is_sweep and "," in value and key != "output"
    if (is_list or is_swept) and not Path(value).exists():
        return override
    return f"{key}={_quote(value)}"


def _quote(value: str) -> str:
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # OmegaConf would interpolate "${".
    return QuotedString(escaped, Quote.single).with_quotes()
