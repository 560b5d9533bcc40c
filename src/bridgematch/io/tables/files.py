"""Read and write table files, in the format that the suffix names.

The modules for each format are imported on use, so that arrays need neither pandas nor PyArrow.
"""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bridgematch.errors import InputError, add_error_context, lookup_option, require_extra
from bridgematch.io.atomic import replace_atomically
from bridgematch.io.tables.options import (
    ReadOptions,
)

SUFFIX_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
ARRAY_SUFFIXES = (".npy", ".npz")
TABLE_SUFFIXES = (*SUFFIX_SEPARATORS, ".parquet", ".h5ad", *ARRAY_SUFFIXES)


def get_table_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case, or raise `InputError` if it is unsupported."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path}: unknown file type. Use one of {', '.join(TABLE_SUFFIXES)}.")
    return path.suffix.lower()


def read_samples(path: Path, options: ReadOptions | None = None) -> Any:
    """Read a table file, without unpickling anything.

    Args:
        path: A file with one of `TABLE_SUFFIXES`.
        options: How to resolve ambiguities. By default, an ambiguous file is an error.

    Returns:
        An array for .npy and .npz, an AnnData for .h5ad, and otherwise a data frame.
    """
    if not path.is_file():
        raise InputError(f"{path}: {'is a directory' if path.is_dir() else 'no such file'}.")
    suffix = get_table_suffix(path)
    with add_error_context(path):
        if path.stat().st_size == 0:
            raise InputError("is empty.")
        try:
            return _read_format(path, suffix, options or ReadOptions())
        except (InputError, PermissionError):
            raise
        except (ValueError, EOFError, OSError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise InputError(f"is corrupt, or not a {suffix} file of numbers.") from error


def write_table(path: Path, table: Any) -> None:
    """Write a table file atomically.

    Args:
        path: A file with one of `TABLE_SUFFIXES`.
        table: The content, in the type that `read_samples` returns for that suffix.
    """
    suffix = get_table_suffix(path)
    with replace_atomically(path) as temporary_path:
        if suffix in ARRAY_SUFFIXES:
            with temporary_path.open("wb") as file:
                (np.save if suffix == ".npy" else np.savez)(file, table)
        elif suffix == ".h5ad":
            from bridgematch.io.anndata_matrices import write_h5ad

            write_h5ad(temporary_path, table)
        elif suffix == ".parquet":
            table.rename(columns=str).to_parquet(temporary_path)
        else:
            from bridgematch.io.tables.csv_writer import write_csv

            write_csv(temporary_path, table, SUFFIX_SEPARATORS[suffix])


def _read_format(path: Path, suffix: str, options: ReadOptions) -> Any:
    """Call the reader for `suffix`."""
    if suffix in SUFFIX_SEPARATORS:
        from bridgematch.io.tables.csv_reader import read_csv

        return read_csv(path, options)
    if suffix == ".parquet":
        from bridgematch.io.tables.parquet_reader import read_parquet

        return read_parquet(path, options.keep_summaries)
    if suffix == ".h5ad":
        return require_extra("anndata", "tables").read_h5ad(path)
    content = np.load(path, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return content
    with content as archive:
        if options.key is None and len(archive.files) != 1:
            raise InputError(f"holds the arrays {', '.join(archive.files)}. Choose one with `key`.")
        return lookup_option("array", options.key or archive.files[0], archive)
