"""Reading the arguments of a bridge's methods: samples, times, conditions and sampling options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.conditioning.inputs import read_input_conditions
from bridgematch.data.condition_values import parse_numbers
from bridgematch.data.containers import Data, get_sample_times, is_instance_of
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError, add_error_context
from bridgematch.singlecell.dynamics import ObservedSamples


def read_features(bridge: BridgeComponents, data: Data) -> Tensor:
    """Return the features (n, ...) of the caller's `data`, checked against the bridge's layout."""
    with add_error_context("The input"):
        return bridge.layout.read_features(data)


def get_sample_shape(bridge: BridgeComponents, data: Data) -> tuple[int, ...]:
    """Return the shape of one sample of an array or a tensor, and otherwise the fitted shape."""
    is_array = isinstance(data, Tensor | np.ndarray) and data.ndim > 1
    return tuple(data.shape[1:]) if is_array else bridge.layout.shape


def read_observed_samples(
    bridge: BridgeComponents,
    data: Data,
    start: float | None,
    condition: Any,
    covariates: Any,
    reverse: bool = False,
) -> ObservedSamples:
    """Read samples that lie at observed times.

    Args:
        bridge: The bridge.
        data: The caller's n samples.
        start: The observed time of all samples, or None to read it from `data`.
        condition: The caller's classes, or None to read them from `data`.
        covariates: The caller's covariates, or None to read them from `data`.
        reverse: Whether samples without a time are at the last time, and not at the first.

    Returns:
        The features, the time index and the condition of each sample.
    """
    x, conditions = read_features(bridge, data), bridge.piecewise_model.conditions
    time_indices = torch.as_tensor(read_time_indices(bridge, data, start, reverse), device="cpu")
    values = read_input_conditions(conditions, data, len(x), condition, covariates)
    return ObservedSamples(x, time_indices.expand(len(x)), values)


def read_time_indices(
    bridge: BridgeComponents, data: Data, start: float | None, reverse: bool
) -> Tensor | int:
    """Find the observed time of each sample.

    Args:
        bridge: The bridge.
        data: The caller's n samples, which may have the bridge's time column.
        start: The observed time of all samples, which overrides that column.
        reverse: Whether samples without a time are at the last time, and not at the first.

    Returns:
        One index into the observed times for all samples, or one for each, (n,).
    """
    model = bridge.piecewise_model
    if start is not None:
        return model.get_time_index(start)
    values = get_sample_times(data, bridge.time_column) if bridge.time_column else None
    if values is None:
        return len(model.times) - 1 if reverse else 0
    times = parse_numbers(values, f"Column {bridge.time_column!r}")
    unique_times, inverse = times.unique(return_inverse=True)
    with add_error_context(f"Column {bridge.time_column!r}"):
        indices = [model.get_time_index(t) for t in unique_times.tolist()]
    return torch.tensor(indices, dtype=torch.long)[inverse]


def read_start_positions(
    bridge: BridgeComponents, data: Data, start: float | None, reverse: bool
) -> Tensor | float:
    """Return `read_time_indices`, or a fractional position if `start` is not an observed time."""
    if (
        start is not None
        and (position := bridge.piecewise_model.compute_position(start, "start")) % 1
    ):
        return position
    return read_time_indices(bridge, data, start, reverse)


def read_sample_times(t: Any, sample_count: int) -> Tensor | None:
    """Return per-sample times `t` as a tensor (sample_count,), or None if `t` is one time."""
    is_array = getattr(t, "ndim", 0) > 0
    if isinstance(t, str) or not (is_array or isinstance(t, Sequence)):
        return None
    times = _convert_to_tensor(t, "t").reshape(-1)
    if len(times) not in (1, sample_count):
        raise InputError(
            f"t has {len(times):,} values. Give one time, or one for each of the "
            f"{sample_count:,} samples."
        )
    return times.expand(sample_count)


def check_seed(seed: object) -> None:
    """Raise `InputError` unless `seed` is an integer or None."""
    if not isinstance(seed, Integral | None):
        raise InputError(f"seed must be an integer or None, not {seed!r}.")


def read_sampling_options(
    keywords: Mapping[str, Any], layout: Layout, sample_count: int, like: Tensor
) -> SamplingOptions:
    """Validate the caller's sampling options, and convert those that hold data to tensors.

    Args:
        keywords: The options by name.
        layout: The layout of the data.
        sample_count: The number n of samples.
        like: A tensor with the type and the device of the caller's samples.

    Returns:
        The options in the data's units, with `observed` and `mask` of shape (n, ...).
    """
    options = SamplingOptions.from_keywords(dict(keywords))
    if options.observed is not None:
        shape = sample_count, *layout.shape
        mask = _read_mask(options.mask, layout, shape).to(like.device)
        observed = _read_observed(options.observed, layout, shape).to(like).where(mask, 0)
        if not observed.isfinite().all():
            raise InputError("observed has NaN or inf where mask is True. Set mask to False there.")
        options = replace(options, observed=observed, mask=mask)
    if options.guidance_fn is not None:
        options = replace(options, guidance_fn=_wrap_guidance_fn(options.guidance_fn, like))
    return options


def _read_mask(mask: Any, layout: Layout, shape: Sequence[int]) -> Tensor:
    """Return the caller's `mask` as booleans of `shape`."""
    if is_instance_of(mask, "pandas.DataFrame") and layout.feature_names:
        if missing := [name for name in layout.feature_names if name not in mask]:
            raise InputError(f"mask has no column {missing[0]!r}. Give one for every feature.")
        widths = [len(layout.categories.get(name, [name])) for name in layout.feature_names]
        mask = mask[list(layout.feature_names)].to_numpy().repeat(widths, 1)
    values = _convert_to_tensor(mask, "mask")
    if not ((values == 0) | (values == 1)).all():
        raise InputError("mask must hold only True and False, or 1 and 0.")
    return _broadcast(values.bool(), shape, "mask")


def _read_observed(observed: Any, layout: Layout, shape: Sequence[int]) -> Tensor:
    """Return the caller's `observed` as a tensor of `shape`, in which unknown values may be NaN."""
    if not is_instance_of(observed, "pandas.DataFrame"):
        return _broadcast(_convert_to_tensor(observed, "observed"), shape, "observed")
    # The layout rejects NaN, so read the frame with two fill values, and see where they differ.
    numeric_columns = observed.select_dtypes("number").columns
    with add_error_context("observed"):
        first, second = (
            layout.read_features(observed.fillna(dict.fromkeys(numeric_columns, fill_value)))
            for fill_value in (0, 1)
        )
    return _broadcast(first.where(first == second, torch.nan), shape, "observed")


def _wrap_guidance_fn(
    guidance_fn: Callable[[Tensor, float], Any], like: Tensor
) -> Callable[[Tensor, float], Tensor]:
    """Call `guidance_fn` on tensors like `like`, with autograd enabled, and check its result."""

    def compute_guidance(x: Tensor, t: float) -> Tensor:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            result = guidance_fn(x.to(like) if is_differentiated else x.detach().to(like), t)
        correction = _convert_to_tensor(result, "The result of guidance_fn").to(x)
        correction = correction if is_differentiated else correction.detach()
        return _broadcast(correction, x.shape, "The result of guidance_fn")

    return compute_guidance


def _convert_to_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        if values is None:
            raise TypeError("got None")
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers ({error}).") from error


def _broadcast(values: Tensor, shape: Sequence[int], name: str) -> Tensor:
    try:
        return values.expand(*shape)
    except RuntimeError as error:
        raise InputError(
            f"{name} has shape {tuple(values.shape)}, which does not broadcast to the samples' "
            f"shape {tuple(shape)}."
        ) from error
