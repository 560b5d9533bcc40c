"""Deciding whether data is a table, whose columns have separate units, and what they hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bridgematch.bridges.traits import Standardise
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError
from bridgematch.transforms.column_types import (
    ONE_HOT_TYPE,
    ColumnType,
    DeclaredKinds,
    infer_column_types,
)
from bridgematch.transforms.moments import compute_column_means, compute_squared_deviations
from bridgematch.transforms.relations import MAX_COLUMN_COUNT, Relations
from bridgematch.transforms.rounding import find_decimal_step

STANDARDISE_DESCRIPTIONS: dict[Standardise, str] = {
    "quantiles": "each column by its ranks, so units do not matter (standardise=quantiles)",
    True: "each column at unit variance (standardise=true)",
    False: "the data's own, so high-variance columns dominate (standardise=false)",
}


def is_table(layout: Layout, samples: Sequence[Tensor], min_std_ratio: float) -> bool:
    """Decide whether the columns have separate units, as opposed to being coordinates.

    Args:
        layout: The layout of the data.
        samples: The samples (n, ...) of each snapshot.
        min_std_ratio: The ratio between two columns' standard deviations that implies it.

    Returns:
        True for named columns, and for an array whose standard deviations differ by that ratio.
    """
    if len(layout.shape) != 1 or layout.key:
        return False
    if layout.columns:
        return True
    variances = torch.zeros(layout.shape, dtype=torch.float64)
    for x in samples:
        variances += compute_squared_deviations(x, compute_column_means(x)) / len(x)
    return bool(((variances > 0) & (min_std_ratio**2 * variances < variances.max())).any())


def infer_constraints(
    layout: Layout, samples: Sequence[Tensor], kinds: DeclaredKinds, has_table_units: bool
) -> tuple[dict[str, ColumnType], Relations]:
    """Infer the constraints that every output must satisfy.

    Measurements get full column types. Coordinates are unbounded, so they get only decimal grids
    and relations. Embeddings and images get no constraints.

    Args:
        layout: The layout of the data.
        samples: The samples (n, ...) of each snapshot.
        kinds: The caller's declarations.
        has_table_units: Whether the fit treats the data as a table.

    Returns:
        Each column's type by its name or its position, and the relations between the columns.
    """
    if len(layout.shape) != 1:
        if has_table_units or kinds not in (None, "real"):
            raise InputError(
                f"kinds and standardise=quantiles are for columns, not for shape {layout.shape}. "
                "Leave them out, or flatten the samples."
            )
        return {}, Relations()
    is_measurement = has_table_units or bool(layout.columns)
    is_measurement = is_measurement or not (layout.key or any(x.amin() < 0 for x in samples))
    is_embedding = layout.key or layout.shape[0] > MAX_COLUMN_COUNT
    is_unconstrained = kinds == "real" or (is_embedding and not (kinds or is_measurement))
    if is_unconstrained and not layout.categories:
        return {}, Relations()

    names = layout.columns or layout.feature_names or [str(i) for i in range(layout.shape[0])]
    declared = dict.fromkeys(names, kinds) if isinstance(kinds, str) else kinds or {}
    x = torch.cat(list(samples))
    inferred = infer_column_types(samples, names, declared) if is_measurement or declared else []
    column_types = [
        inferred[i]
        if is_measurement or name in declared
        else ColumnType(step=find_decimal_step(x[:, i]))
        for i, name in enumerate(names)
    ]
    allows_relations = torch.tensor([declared.get(name) != "real" for name in names])
    relations = Relations.fit(x, allows_relations, layout.category_groups)
    for index in relations.grouped_columns:
        column_types[index] = ONE_HOT_TYPE
    return dict(zip(names, column_types, strict=True)), relations
