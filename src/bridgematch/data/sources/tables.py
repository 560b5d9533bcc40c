"""Data sources that read table files: two files, one file that is split, or a time course."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from bridgematch.data.condition_arrays import is_array_path
from bridgematch.data.containers import Data
from bridgematch.data.snapshot_loading import (
    ColumnSelection,
    build_marginals,
    split_table_by_time,
    split_table_by_value,
)
from bridgematch.data.snapshots import Marginals
from bridgematch.data.sources.base import HoldoutSource
from bridgematch.errors import InputError
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadSettings
from bridgematch.schema import Config, ExpandedPath, Finite, OneOrMany


class TableSource(HoldoutSource, ReadSettings):
    """The settings of every table source. See `ColumnSelection` and `ReadOptions`."""

    features: OneOrMany[str] | None = None
    condition: OneOrMany[str] | None = None
    covariates: OneOrMany[str] | None = None
    weights: str | Sequence[str | None] | None = None
    growth: str | None = None
    exact: bool = True

    def get_column_selection(self) -> ColumnSelection:
        """Return the role of each column."""
        return ColumnSelection(
            self.features, self.key, self.condition, self.weights, self.growth, self.covariates
        )

    def read_file(self, path: Path) -> tuple[str, Data]:
        """Return the name of the file at `path` in error messages, and its content."""
        return str(path), read_samples(path, self.get_read_options())


class FilePairSource(TableSource):
    """`data=files`: a source file or "noise", and a target file.

    `condition` and `covariates` may list .npy files instead of columns: the target's, or the
    source's and the target's. Each holds a value for every row of that file.
    """

    source: Annotated[Literal["noise"] | ExpandedPath, Field(union_mode="left_to_right")]
    target: ExpandedPath

    def read_marginals(self, seed: int) -> Marginals:
        target = self.read_file(self.target)
        source = self.read_file(self.source) if isinstance(self.source, Path) else target
        selection = self.get_column_selection()
        for key, paths in self._get_array_paths().items():
            # With only the target's file, a source file is a control, which has no conditions.
            source_path = paths[0] if source is target else None
            changes: Config = {key: paths if len(paths) > 1 else [source_path, *paths]}
            selection = replace(selection, **changes)
        marginals = build_marginals([source, target], (0.0, 1.0), selection)
        return replace(marginals, noise_source=source is target)

    def load_marginals(self, seed: int) -> Marginals:
        if self.source == "noise" and self.paired:
            raise InputError("data.source=noise has no pairs. Set data.paired=false.")
        return super().load_marginals(seed)

    def get_absolute_paths(self) -> Config:
        return super().get_absolute_paths() | self._get_array_paths()

    def _get_array_paths(self) -> dict[str, list[str]]:
        """Return the absolute paths in `condition` and `covariates`, where they list files."""
        settings = {"condition": self.condition, "covariates": self.covariates}
        return {
            key: [str(Path(name).expanduser().absolute()) for name in names]
            for key, names in settings.items()
            if names and all(map(is_array_path, names))
        }


class SplitTableSource(TableSource):
    """`data=table`: one file, in which `column` has the value `source` or `target`."""

    file: ExpandedPath
    column: str
    source: str | bool
    target: str | bool

    def read_marginals(self, seed: int) -> Marginals:
        values, selection = (self.source, self.target), self.get_column_selection()
        return split_table_by_value(*self.read_file(self.file), self.column, values, selection)


class SnapshotSource(TableSource):
    """`data=course`: one `file` with a time `column`, or several `files` with their `times`."""

    file: ExpandedPath | None = None
    column: str | None = None
    files: OneOrMany[ExpandedPath] | None = None
    times: OneOrMany[Finite] | None = None
    labels: str | None = None

    def read_marginals(self, seed: int) -> Marginals:
        selection = replace(self.get_column_selection(), labels=self.labels)
        if self.files and self.times and not self.file:
            return build_marginals(list(map(self.read_file, self.files)), self.times, selection)
        if self.files or not (self.file and self.column):
            raise InputError(
                "Give data.file with data.column, or data.files=[...] with data.times=[...]."
            )
        return split_table_by_time(*self.read_file(self.file), self.column, self.times, selection)
