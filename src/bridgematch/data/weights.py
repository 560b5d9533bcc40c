"""Per-sample weights and known growth rates."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Generator, Tensor

from bridgematch.data.condition_arrays import convert_to_array
from bridgematch.data.condition_values import parse_numbers
from bridgematch.data.containers import Data, get_column_values
from bridgematch.errors import InputError
from bridgematch.maths.weighted_sampling import sample_systematic

MEAN_REPEAT_COUNT = 3  # Rounding to integer repeats then adds 2% to the sampling variance.
MAX_MEAN_REPEAT_COUNT = 20  # up to which integer weights are used as exact repeat counts
MAX_LOG_GROWTH = 50.0

# A column name; or for each snapshot, a column name, values or None.
PerSampleValues = str | Sequence[Any] | None


def get_named_columns(values: PerSampleValues) -> list[str]:
    """Return the column names among `values`."""
    entries = values if isinstance(values, list | tuple) else [values]
    return [entry for entry in entries if isinstance(entry, str)]


def split_by_snapshot(name: str, values: PerSampleValues, snapshot_count: int) -> list[Any]:
    """Expand a setting to one entry per snapshot.

    Args:
        name: the setting's name, for an error message.
        values: the setting's value.
        snapshot_count: the number of snapshots.

    Returns:
        For each snapshot, a column name, an array or None.
    """
    if values is None or isinstance(values, str):
        return [values] * snapshot_count
    is_per_snapshot = isinstance(values, list | tuple) and len(values) == snapshot_count
    if is_per_snapshot and not any(isinstance(entry, Real) for entry in values):
        return list(values)
    if snapshot_count == 1:
        return [values]
    raise InputError(
        f"{name} must name a column, or have {snapshot_count} entries, each values or None."
    )


def read_per_sample_values(name: str, entry: Any, data: Data, sample_count: int) -> Tensor | None:
    """Read one number per sample.

    Args:
        name: the setting's name, for an error message.
        entry: the name of a column of `data`, an array or None.
        data: one snapshot, as the caller gave it.
        sample_count: its number of samples.

    Returns:
        A float64 tensor (sample_count,), or None if `entry` is None.
    """
    if entry is None:
        return None
    if isinstance(entry, str):
        return parse_numbers(get_column_values(data, entry), f"column {entry!r}")
    values = convert_to_array(entry)
    if values.shape != (sample_count,):
        raise InputError(f"has {sample_count:,} rows, but `{name}` has shape {values.shape}.")
    return parse_numbers(values, f"`{name}`")


def validate_weights(weight: Tensor | None, snapshot_name: str) -> None:
    """Raise an `InputError` if any weight is negative, or all are zero."""
    if weight is not None and (weight < 0).any():
        raise InputError(f"Weights cannot be negative, but {snapshot_name} has {weight.min():g}.")
    if weight is not None and not weight.any():
        raise InputError(f"All the weights of {snapshot_name} are zero.")


def apply_growth(weight: Tensor | None, growth: Tensor | None, duration: float) -> Tensor | None:
    """Compute weight × exp(growth × duration).

    Args:
        weight: weights (n,), or None for equal weights.
        growth: log-growth per unit time (n,), or None for no growth.
        duration: the elapsed time.

    Returns:
        Weights (n,), or None if both inputs are None.
    """
    if growth is None:
        return weight
    if (growth * duration).abs().max() > MAX_LOG_GROWTH:
        raise InputError(
            f"growth is a logarithm, per unit time, and {growth.abs().max():g} is out of range. "
            "Give log(descendants) / duration."
        )
    return (growth * duration).exp() * (1 if weight is None else weight)


def repeat_by_weight(weight: Tensor, generator: Generator | None = None) -> Tensor:
    """Express weights as repeated samples, for a method that cannot take weights.

    Args:
        weight: non-negative weights, (n,).
        generator: the source of randomness.

    Returns:
        Sorted indices, each repeated in proportion to its weight. Small integer weights are exact.
    """
    indices = torch.arange(len(weight), device=weight.device)
    if weight.equal(weight.round()) and weight.sum() <= MAX_MEAN_REPEAT_COUNT * len(weight):
        return indices.repeat_interleave(weight.long())
    if weight.min() == weight.max():
        return indices
    count = MEAN_REPEAT_COUNT * int(weight.count_nonzero())
    return sample_systematic(weight, count, generator).sort().values
