"""Relations between columns that hold in every training row: one-hot groups and orderings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bridgematch.runtime.randomness import create_generator
from bridgematch.transforms.rounding import round_to_step

MAX_COLUMN_COUNT = 1024  # The search compares every pair of columns.
BLOCK_ELEMENT_COUNT = 2**20
SCREENING_SIZE = 32  # A subsample of this size rules out most columns before all rows are read.
MIN_EXPECTED_OVERLAP = 5  # the rows that independent binary columns would share


@dataclass(frozen=True)
class Relations:
    """Constraints on rows (..., d), by column index.

    Attributes:
        one_hot: Groups of binary columns with exactly one 1 in each row.
        exclusive: Groups of binary columns with at most one 1 in each row.
        orderings: The triples (i, j, is_strict) for x_i ≤ x_j, in topological order.
    """

    one_hot: Sequence[Sequence[int]] = ()
    exclusive: Sequence[Sequence[int]] = ()
    orderings: Sequence[Sequence[int]] = ()

    @classmethod
    def fit(cls, x: Tensor, allowed: Tensor, one_hot: Sequence[Sequence[int]] = ()) -> "Relations":
        """Find the relations that hold in every training row.

        Args:
            x: The training rows (n, d).
            allowed: A mask (d,) of the columns that may take part in a relation.
            one_hot: Groups that are already known to be one-hot.

        Returns:
            The relations, which include `one_hot`.
        """
        screening_rows = x[:: len(x) // SCREENING_SIZE + 1]
        allowed = allowed & (x.shape[1] <= MAX_COLUMN_COUNT)
        allowed &= ~_test_all_rows(x, screening_rows, lambda rows, first: rows == first)
        is_binary = _test_all_rows(x, screening_rows, lambda rows, _: (rows == 0) | (rows == 1))
        allowed[[column for group in one_hot for column in group]] = False
        complete, partial = _find_groups(x, allowed & is_binary)
        allowed[[column for group in complete + partial for column in group]] = False
        orderings = _find_orderings(x, _screen_ordered_columns(screening_rows, allowed))
        return cls([*map(list, one_hot), *complete], partial, orderings)

    def __bool__(self) -> bool:
        return bool(self.one_hot or self.exclusive or self.orderings)

    @property
    def grouped_columns(self) -> list[int]:
        return [column for group in (*self.one_hot, *self.exclusive) for column in group]

    def describe(self, names: Sequence[str]) -> list[str]:
        """Return each relation as text, with the columns' `names`."""
        sums = [(group, "=") for group in self.one_hot] + [
            (group, "<=") for group in self.exclusive
        ]
        return [f"{' + '.join(names[i] for i in group)} {sign} 1" for group, sign in sums] + [
            f"{names[i]} {'<' if is_strict else '<='} {names[j]}"
            for i, j, is_strict in self.orderings
        ]

    def select_categories(self, x: Tensor) -> Tensor:
        """Set the largest value of each group to 1, and the other values of the group to 0.

        Args:
            x: Rows (..., d). An exclusive group whose values are all at most 0.5 becomes all 0.

        Returns:
            Rows (..., d) that satisfy the one-hot and exclusive relations.
        """
        columns = list(x.unbind(-1))
        for group in (*self.one_hot, *self.exclusive):
            largest, index = torch.stack([columns[i] for i in group]).max(0)
            is_set = (largest > 0.5) | (group in self.one_hot)
            for position, column in enumerate(group):
                columns[column] = ((index == position) & is_set).to(x.dtype)
        return torch.stack(columns, -1)

    def swap_inversions(self, x: Tensor) -> Tensor:
        """Swap the values that violate an ordering. Unlike clipping, this creates no point mass.

        Args:
            x: Rows (..., d).

        Returns:
            Rows (..., d) with each violating pair of values exchanged.
        """
        columns = list(x.unbind(-1))
        for i, j, _ in self.orderings:
            columns[i], columns[j] = columns[i].minimum(columns[j]), columns[i].maximum(columns[j])
        return torch.stack(columns, -1)

    def enforce_orderings(self, x: Tensor, step: Tensor) -> Tensor:
        """Raise the larger column of each ordering as far as the ordering requires.

        Args:
            x: Rows (..., d).
            step: The decimal step of each column, or 0, (d,).

        Returns:
            Rows (..., d) that satisfy every ordering and stay on their decimal grids.
        """
        columns, step = list(x.unbind(-1)), step.to(x.device)
        for i, j, is_strict in self.orderings:
            is_valid = torch.gt if is_strict else torch.ge
            nearest = round_to_step(columns[i], step[j])
            increment = step[j].where(step[j] > 0, 1e-6 * nearest.abs() + 1e-30)
            above = round_to_step((nearest + increment).to(x.dtype), step[j])
            raised = nearest.where(is_valid(nearest, columns[i]), above)
            columns[j] = columns[j].where(is_valid(columns[j], columns[i]), raised)
        return torch.stack(columns, -1)

    def get_header(self) -> dict[str, Any]:
        """Return the relations under their keys in a model file."""
        return {"one_hot": self.one_hot, "exclusive": self.exclusive, "orderings": self.orderings}

    @classmethod
    def from_header(cls, header: Mapping[str, Any], column_count: int) -> "Relations":
        """Return the relations of `get_header`, checked against `column_count`."""
        relations = cls(*(header.get(key, ()) for key in ("one_hot", "exclusive", "orderings")))
        ordered = [column for i, j, _ in relations.orderings for column in (i, j)]
        if not {*relations.grouped_columns, *ordered} <= set(range(column_count)):
            raise ValueError("its relations do not match its columns")
        return relations


def _test_all_rows(
    x: Tensor, screening_rows: Tensor, predicate: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Return the mask (d,) of the columns in which `predicate(rows, first row)` always holds."""
    holds = predicate(screening_rows, x[0]).all(0)
    candidates = holds.nonzero()[:, 0]
    holds[candidates] = predicate(x[:, candidates], x[0, candidates]).all(0)
    return holds


def _screen_ordered_columns(screening_rows: Tensor, allowed: Tensor) -> Tensor:
    """Return the `allowed` (d,) columns that are in some ordering on `screening_rows`."""
    columns = allowed.nonzero()[:, 0]
    holds = ~torch.eye(len(columns), dtype=torch.bool)
    for row in screening_rows[:, columns]:
        holds &= row[:, None] <= row
    return allowed.index_put((columns,), (holds | holds.T).any(0))


def _find_groups(x: Tensor, is_binary: Tensor) -> tuple[list[list[int]], list[list[int]]]:
    """Return the one-hot groups, and the groups that are only mutually exclusive."""
    columns = is_binary.nonzero()[:, 0].tolist()
    indicators = x[:, columns].double()
    overlaps = indicators.T @ indicators
    counts, unassigned = overlaps.diagonal(), list(range(len(columns)))

    def build_disjoint_group(order: Sequence[int]) -> list[int]:
        group, conflicts = [], torch.zeros_like(counts)
        for i in order:
            if not conflicts[i]:
                group.append(i)
                conflicts += overlaps[i]
        return sorted(group)

    complete, partial = [], []
    # Encoders write a group's columns next to each other, so try the columns in order first.
    for i in range(len(columns)):
        if i not in unassigned:
            continue
        group = build_disjoint_group(unassigned[unassigned.index(i) :])
        if counts[group].sum() == len(x):
            complete.append(group)
            unassigned = [j for j in unassigned if j not in group]
    # Then start from the frequent columns, since rare columns exclude each other by chance.
    unassigned.sort(key=lambda i: -float(counts[i]))
    while unassigned:
        sizes = counts[group := build_disjoint_group(unassigned)]
        expected_overlap = (sizes.sum() ** 2 - sizes.square().sum()) / 2 / len(x)
        if sizes.sum() == len(x):
            complete.append(group)
        elif expected_overlap >= MIN_EXPECTED_OVERLAP:
            partial.append(group)
        else:
            group = unassigned[:1]
        unassigned = [j for j in unassigned if j not in group]
    one_hot = [[columns[i] for i in group] for group in complete]
    return one_hot, [[columns[i] for i in group] for group in partial]


def _find_orderings(x: Tensor, allowed: Tensor) -> list[list[int]]:
    """Return the orderings that hold in every row, but fail once the rows are paired at random."""
    if not allowed.any():
        return []
    columns = allowed.nonzero()[:, 0]
    columns = columns[x.double().mean(0)[columns].argsort(stable=True)]
    pairs = torch.cartesian_prod(columns, columns)
    pairs = pairs[x.amax(0)[pairs[:, 0]] >= x.amin(0)[pairs[:, 1]]]
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    order = torch.randperm(len(x), generator=create_generator(0, "orderings"))
    is_strict, is_informative = torch.ones(len(pairs), dtype=torch.bool), torch.zeros(len(pairs))
    start = 0
    while start < len(x) and len(pairs):
        # Blocks double in size, since nearly every pair fails within a few rows.
        size = min(start + 8, max(8, BLOCK_ELEMENT_COUNT // len(pairs)))
        rows = x[order[start : start + size]]
        smaller, larger = rows[:, pairs[:, 0]], rows[:, pairs[:, 1]]
        is_strict &= (smaller < larger).all(0)
        is_informative += (smaller > larger.roll(1, 0)).any(0)
        holds = (smaller <= larger).all(0)
        pairs, is_strict, is_informative = pairs[holds], is_strict[holds], is_informative[holds]
        start += size
    return torch.cat([pairs, is_strict[:, None]], 1)[is_informative > 0].tolist()
