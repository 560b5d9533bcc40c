"""What all commands need to write outputs: directory names, locks and overwrite protection."""

import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from bridgematch.errors import InputError
from bridgematch.io.atomic import write_bytes_atomically

LOCK_NAME = ".bridgematch.lock"
RESULTS_CSV_NAME, RESULTS_TABLE_NAME = "results.csv", "results.md"


def generate_directory_name(label: str) -> Path:
    """Return a path under runs/. Its random suffix separates runs that start in one second."""
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{label}-{secrets.token_hex(3)}"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other runs from it. The lock ends with the process."""
    from filelock import FileLock, Timeout

    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: is a file, but output must be a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_NAME).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory}: another run is using this directory.") from None
    with lock:
        yield


def check_overwrite(paths: Sequence[Path], overwrite: bool, hint: str = "") -> None:
    """Raise `InputError` if one of `paths` exists and `overwrite` is false.

    Args:
        paths: The files that the command will write.
        overwrite: The command's `overwrite` setting.
        hint: A sentence to append to the error message.
    """
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            advice = f"Choose another output, or add overwrite=true. {hint}"
            raise InputError(f"{path} already exists. {advice.strip()}")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Write `values` atomically, with null for the non-finite numbers that JSON cannot hold."""
    text = json.dumps(_replace_non_finite(dict(values)), indent=2)
    write_bytes_atomically(path, text.encode() + b"\n")


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
