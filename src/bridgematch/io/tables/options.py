"""Options that resolve what is ambiguous in a table file."""

from collections.abc import Sequence
from dataclasses import dataclass

from bridgematch.schema import Settings


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table file. An option that is None is inferred from the file.

    Attributes:
        features: The names of the columns to parse as numbers.
        key: The array to read from an .npz file.
        header: Whether the first row of a text file holds the column names.
        decimal: The decimal mark of a text file: "point" or "comma".
        keep_summaries: Whether a row that may be a summary of the others is a sample.
        exact: False rounds decimal text as pandas 3.0 did, which runs of format 1 need to resume.
    """

    features: Sequence[str] | None = None
    key: str | None = None
    header: bool | None = None
    decimal: str | None = None
    keep_summaries: bool | None = None
    exact: bool = True


class ReadSettings(Settings):
    """The settings that every command which reads tables has. See `ReadOptions`."""

    key: str | None = None
    header: bool | None = None
    decimal: str | None = None
    keep_summaries: bool | None = None

    def get_read_options(self) -> ReadOptions:
        """Return these settings as `ReadOptions`, with `features` and `exact` if declared."""
        return ReadOptions(**{key: value for key, value in self if hasattr(ReadOptions, key)})
