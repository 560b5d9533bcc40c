"""Atomic file writes: a reader sees the old content or the new one, never a partial file."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-bridgematch-"


@contextmanager
def replace_atomically(path: Path, flush_new_file: bool = True) -> Iterator[Path]:
    """Write to a temporary file, then flush it to disk and rename it to `path`.

    An existing file keeps its permissions, and its new content is private until the rename.

    Args:
        path: The destination. Its parent directories are created.
        flush_new_file: False flushes only a file that replaces another. A flush takes several
            milliseconds, which dominates the time to write many small files.

    Yields:
        The temporary path to write to, in the same directory and with the same suffix.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}{path.suffix}")
    try:
        if path.exists():
            temporary_path.touch(0o600)
        yield temporary_path
        if flush_new_file or path.exists():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        # The standard text replaces the original message, which from HDF5 has many lines.
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(error.errno, reason, str(path)) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` through `replace_atomically`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left in `directory`."""
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        path.unlink()
