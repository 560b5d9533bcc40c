"""Log-densities and volatilities in the data's units."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.inputs import check_seed, read_features, read_sampling_options
from bridgematch.bridges.model import LogDensity
from bridgematch.bridges.option_transforms import select_option_samples
from bridgematch.bridges.segment import transform_density
from bridgematch.conditioning.inputs import read_input_conditions
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.containers import Data
from bridgematch.errors import InputError, UnsupportedError


def compute_log_prob(
    bridge: BridgeComponents,
    y: Data,
    source_log_prob: LogDensity | None,
    given: Data,
    *,
    seed: int | None = None,
    condition: Any = None,
    covariates: Any = None,
    **keywords: Any,
) -> Tensor:
    """Compute the log-density of samples at time 1, as `Bridge.log_prob` describes.

    Args:
        bridge: The bridge.
        y: The caller's n samples.
        source_log_prob: The source's log-density, or None.
        given: The samples at time 0 to condition on, or None.
        seed: The seed of a stochastic estimator.
        condition: The caller's classes, or None to read them from `y`.
        covariates: The caller's covariates, or None to read them from `y`.
        **keywords: The fields of `SamplingOptions`.

    Returns:
        The log-densities (n,).
    """
    if bridge.noise_source and source_log_prob is None and given is None:
        source_log_prob = _compute_standard_normal_log_prob
    if (source_log_prob is None) == (given is None):
        raise InputError("log_prob needs either source_log_prob, or given=x, but not both.")
    model, transform = bridge.piecewise_model, bridge.codec_transform
    if model.has_effects or list(model.times) != [0, 1]:
        raise UnsupportedError(
            "log_prob is not supported for a time course, or with one model for all conditions. "
            "Call it on one bridge.part(condition, start, covariates)."
        )
    check_seed(seed)
    x_1 = read_features(bridge, y)
    options = read_sampling_options(keywords, bridge.layout, len(x_1), x_1)
    values = read_input_conditions(model.conditions, y, len(x_1), condition, covariates)
    z_1 = transform.forward(x_1, 1.0)
    result = transform.log_abs_det_jacobian(z_1, 1.0)
    if source_log_prob is None:
        if options.requested:
            raise InputError(f"log_prob(given=...) takes no options, but got {sorted(keywords)}.")
        z_0 = transform.forward(_read_given(bridge, given, len(x_1)), 0.0).expand_as(z_1)
    else:
        options = replace(options, condition=model.encode_condition(values))
        if not bridge.noise_source:  # Noise is a latent already.
            source_log_prob = transform_density(source_log_prob, transform)
    for indices, group, _ in model.partition_samples(
        torch.zeros(len(z_1), dtype=torch.long), values
    ):
        segment = model.segments[group][0]
        if source_log_prob is None:
            result[indices] += segment.conditional_log_prob(z_1[indices], z_0[indices])
        else:
            group_options = select_option_samples(options, indices)
            result[indices] += segment.log_prob(z_1[indices], source_log_prob, group_options, seed)
    return result


def compute_volatility(bridge: BridgeComponents, data: Data, t: float) -> Tensor:
    """Evaluate the volatility σ.

    Args:
        bridge: A bridge without conditions or codecs.
        data: The caller's n samples, of d elements each.
        t: The time.

    Returns:
        The matrices (n, d, d).
    """
    model = bridge.piecewise_model
    if model.conditions:
        raise UnsupportedError(
            "volatility is not supported with conditions. Call it on one "
            "bridge.part(condition, start, covariates)."
        )
    if bridge.codecs:
        is_linear = all(isinstance(codec, LinearCodec) for codec in bridge.codecs)
        cause = "standardise=true" if bridge.traits.standardise is True else "pca"
        raise UnsupportedError(
            f"With {cause if is_linear else 'a codec'}, call volatility on bridge.part(), with "
            "latents from bridge.encode." + " Or fit with standardise=false and no pca." * is_linear
        )
    position = model.compute_position(t)
    interval = max(math.ceil(position) - 1, 0)
    sigma = model.segments[0][interval].volatility(read_features(bridge, data), position - interval)
    return sigma / math.sqrt(model.times[interval + 1] - model.times[interval])


def _read_given(bridge: BridgeComponents, given: Data, sample_count: int) -> Tensor:
    x_0 = read_features(bridge, given)
    if len(x_0) not in (1, sample_count):
        raise InputError(f"given has {len(x_0):,} rows. Give one, or {sample_count:,} as y has.")
    return x_0


def _compute_standard_normal_log_prob(x: Tensor) -> Tensor:
    return -(x.square() + math.log(2 * math.pi)).flatten(1).sum(1) / 2
