"""Reading the arguments of `Bridge.plan`, `fates` and `annotate`, and running those analyses."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.dynamics import BridgeDynamics
from bridgematch.bridges.inputs import read_observed_samples, read_time_indices
from bridgematch.data.containers import Data, get_column_values, get_sample_times, is_instance_of
from bridgematch.errors import InputError, add_error_context
from bridgematch.singlecell.descendants import compute_fates, compute_plan
from bridgematch.singlecell.dynamics import ObservedSamples

MAX_DENSE_PLAN_SIZE = 2**26  # entries


class _PlanArguments(NamedTuple):
    """The validated arguments of a transport plan."""

    samples: ObservedSamples
    y: Tensor
    t: float
    seed: int | None
    draw_count: int | None


def estimate_plan(
    bridge: BridgeComponents, x: Data, y: Data, t: float | None, **options: Any
) -> Data:
    """Return the result of `Bridge.plan`, which documents the arguments."""
    arguments = _read_plan_arguments(bridge, x, y, t, **options)
    plan = compute_plan(BridgeDynamics(bridge), *arguments)
    if plan.shape[0] * plan.shape[1] > MAX_DENSE_PLAN_SIZE:
        return plan
    dense = torch.from_numpy(plan.toarray()).to(arguments.samples.x.device)
    return bridge.layout.convert_array(dense, x)


def estimate_fates(
    bridge: BridgeComponents, x: Data, y: Data, labels: Any, t: float | None, **options: Any
) -> Any:
    """Return the result of `Bridge.fates`, which documents the arguments."""
    import pandas as pd  # Loading and transporting do not need pandas, which is slow to import.

    with add_error_context("y"):
        values = get_column_values(y, labels) if isinstance(labels, str) else np.asarray(labels)
        if values.shape != (len(y),) or pd.isna(values).any():
            raise InputError(f"needs a label for each of its {len(y):,} rows.")
    samples, reference, t, seed, draw_count = _read_plan_arguments(bridge, x, y, t, **options)
    fates = compute_fates(BridgeDynamics(bridge), samples, reference, values, t, seed, draw_count)
    table = getattr(x, "obs", x)
    return fates.set_axis(table.index) if isinstance(table, pd.DataFrame) else fates


def read_cells(
    bridge: BridgeComponents, cells: Any, start: float | None, condition: Any, covariates: Any
) -> ObservedSamples:
    """Check and read the AnnData of `Bridge.annotate`, which documents the arguments."""
    if not is_instance_of(cells, "anndata.AnnData") or not len(cells):
        raise InputError(
            "annotate needs an AnnData with cells. For other data, use drift, growth and fates."
        )
    has_times = start is not None or get_sample_times(cells, bridge.time_column or "") is not None
    if len(bridge.piecewise_model.times) > 2 and not has_times:
        column = f", or a column {bridge.time_column!r}" if bridge.time_column else ""
        raise InputError(f"The cells' time is unknown. Give `start`{column}.")
    return read_observed_samples(bridge, cells, start, condition, covariates)


def _read_plan_arguments(
    bridge: BridgeComponents,
    x: Data,
    y: Data,
    t: float | None,
    *,
    start: float | None = None,
    reverse: bool = False,
    condition: Any = None,
    covariates: Any = None,
    seed: int | None = None,
    draws: int | None = None,
) -> _PlanArguments:
    if not (draws is None or (isinstance(draws, Integral) and draws > 0)):
        raise InputError(f"draws must be a positive integer, not {draws!r}.")
    with add_error_context("y"):
        if len(reference := bridge.layout.read_features(y)) == 0:
            raise InputError("is empty.")
        if t is None:
            time_indices = torch.as_tensor(read_time_indices(bridge, y, None, not reverse)).unique()
            if len(time_indices) > 1:
                raise InputError("has rows of several times. Select the rows of one time.")
            t = bridge.piecewise_model.times[int(time_indices)]
    samples = read_observed_samples(bridge, x, start, condition, covariates, reverse)
    return _PlanArguments(samples, reference, t, seed, draws)
