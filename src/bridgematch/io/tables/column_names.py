"""Match column names regardless of letter case and surrounding whitespace."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from bridgematch.errors import InputError, suggest_names

# "Unnamed: 0" and the empty name are what pandas makes of a stored index.
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|unnamed: 0|)|.*[a-z]I[dD]")


def normalise_name(name: Hashable) -> str:
    """Return the form in which column names are compared: stripped and case-folded."""
    return str(name).strip().casefold()


def is_identifier_name(name: Hashable) -> bool:
    """Return whether `name` is like `id`, `index`, `sample_id` or `cellID`."""
    return _IDENTIFIER_NAME.fullmatch(str(name).strip()) is not None


def has_column_names(labels: Collection[Hashable]) -> bool:
    """Return whether column `labels` differ from pandas' default, the integers 0, 1, 2, …."""
    return list(labels) != list(range(len(labels)))


def find_column_indices(labels: Sequence[Hashable], names: Sequence[str]) -> list[int]:
    """Find columns by name. Letter case and surrounding whitespace only break ties.

    Args:
        labels: The column labels of a table.
        names: The names to find.

    Returns:
        The index in `labels` of each name.

    Raises:
        InputError: If a name matches no column, or several.
    """
    indices_by_name = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_name[normalise_name(label)].append(index)
    indices: dict[int, None] = {}  # An ordered set
    for name in names:
        candidates = indices_by_name[normalise_name(name)]
        matches = [index for index in candidates if str(labels[index]) == name] or candidates
        if not matches:
            suggestion = suggest_names(name, map(str, labels))[:300]
            raise InputError(f"there is no column {name!r}. {suggestion}")
        if len(matches) > 1 or matches[0] in indices:
            raise InputError(f"more than one column is named {name!r}. Rename one of them.")
        indices[matches[0]] = None
    return list(indices)
