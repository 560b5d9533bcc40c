"""Base classes for the `data` settings of a run. Each subclass loads a `DataSplit`."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

from bridgematch.data.outliers import apply_outlier_policy
from bridgematch.data.snapshots import Marginals
from bridgematch.data.splits import DataSplit, split_marginals
from bridgematch.schema import Config, FractionBelowOne, Settings


class DataSource(Settings):
    """The settings of one type of data. `kind` is its key in `registry.SOURCE_TYPES`."""

    kind: str = ""

    @abstractmethod
    def load(self, seed: int) -> DataSplit:
        """Return the training and test samples. Equal seeds give equal splits."""

    def get_absolute_paths(self) -> Config:
        """Return the path settings as absolute paths, so a run resumes from any directory."""
        paths: Config = {}
        for key, value in self:
            if isinstance(value, Path):
                paths[key] = str(value.absolute())
            elif isinstance(value, list | tuple) and value and isinstance(value[0], Path):
                paths[key] = [str(path.absolute()) for path in value]
        return paths


class HoldoutSource(DataSource):
    """The user's own samples, of which a fraction is held out.

    Attributes:
        holdout: The fraction to hold out.
        paired: Whether sample i is the same object in every snapshot.
        keep_wild_rows: The outlier policy. See `apply_outlier_policy`.
    """

    holdout: FractionBelowOne = 0.1
    paired: bool = False
    keep_wild_rows: bool | None = None

    @abstractmethod
    def read_marginals(self, seed: int) -> Marginals:
        """Return all samples, as they are stored."""

    def load_marginals(self, seed: int) -> Marginals:
        """Return all samples, with `paired` and `keep_wild_rows` applied."""
        marginals = replace(self.read_marginals(seed), paired=self.paired)
        return apply_outlier_policy(marginals, self.keep_wild_rows)

    def load(self, seed: int) -> DataSplit:
        return split_marginals(self.load_marginals(seed), self.holdout, seed)
