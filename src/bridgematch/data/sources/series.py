"""The data source of `data=series`."""

from typing import NamedTuple

from torch import Tensor

from bridgematch.data.series import SeriesFormat
from bridgematch.data.sources.base import DataSource
from bridgematch.data.splits import DataSplit
from bridgematch.errors import UnsupportedError, add_error_context
from bridgematch.io.model_file import compute_checksum
from bridgematch.io.tables.files import read_samples
from bridgematch.io.tables.options import ReadSettings
from bridgematch.schema import Config, ExpandedPath, FractionBelowOne, OneOrMany

MIN_SPLIT_PATH_COUNT = 10  # With fewer paths, the end of each is held out instead of whole paths.
MIN_HELD_OUT_LENGTH = 5


class SeriesSplit(NamedTuple):
    """The training series, and the held-out series, if there are any.

    Attributes:
        training: The training series, (n, length, d).
        held_out: Series (m, total, d) whose values from `first_step` on are not in `training`.
        first_step: The index of the first held-out value.
    """

    training: Tensor
    held_out: Tensor | None
    first_step: int


class SeriesSource(DataSource, ReadSettings):
    """One file of paths, or one long table. conf/data/series.yaml describes the keys."""

    file: ExpandedPath
    time: str | None = None
    path: str | None = None
    features: OneOrMany[str] | None = None
    holdout: FractionBelowOne = 0.1
    encoder: Config | None = None

    def load(self, seed: int) -> DataSplit:
        raise UnsupportedError("data=series has no source and target. Use it with `train` only.")

    def load_series(self) -> tuple[SeriesFormat, Tensor]:
        """Return the format of the file, and its series (n, length, d)."""
        data = read_samples(self.file, self.get_read_options())
        with add_error_context(self.file):
            series_format = SeriesFormat.infer(data, self.time, self.path, self.features)
            return series_format, series_format.read_series(data)

    def split_series(self, series: Tensor) -> SeriesSplit:
        """Hold out the last of `series` (n, length, d), or if n is small, the end of each."""
        if len(series) >= MIN_SPLIT_PATH_COUNT:
            training_count = len(series) - int(self.holdout * len(series))
            held_out = series[training_count:] if training_count < len(series) else None
            return SeriesSplit(series[:training_count], held_out, 0)
        held_out_count = int(self.holdout * series.shape[1])
        if held_out_count < MIN_HELD_OUT_LENGTH:
            return SeriesSplit(series, None, 0)
        return SeriesSplit(series[:, :-held_out_count], series, series.shape[1] - held_out_count)


def compute_series_fingerprint(series: Tensor) -> str:
    """Return the hash of `series` that a run's config stores as `data_fingerprint`."""
    return compute_checksum("", {"series": series})
