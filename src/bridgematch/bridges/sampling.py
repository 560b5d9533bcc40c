"""Sampling from a bridge in the data's units: dequantise, encode, transport, decode, quantise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.conditional_mean import average_draws, resolve_draw_count
from bridgematch.bridges.image_range import check_intensity_range
from bridgematch.bridges.inputs import (
    check_seed,
    get_sample_shape,
    read_features,
    read_sampling_options,
    read_start_positions,
)
from bridgematch.bridges.option_transforms import select_option_samples, transform_options
from bridgematch.bridges.resizing import (
    adapt_to_shape,
    is_resizable_image_batch,
    sample_resized_images,
)
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.conditioning.inputs import read_input_conditions
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.data.codecs.linear import LinearCodec
from bridgematch.data.codecs.transform import compose_data_transform
from bridgematch.data.condition_arrays import broadcast_condition
from bridgematch.data.condition_values import ConditionValues
from bridgematch.data.containers import Data
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.runtime.devices import compute_chunk_size
from bridgematch.runtime.randomness import create_generator, derive_seed
from bridgematch.transforms.input_range import find_out_of_range, warn_out_of_range

QUANTISATION_COPY_COUNT = 4  # temporary copies of a chunk that quantisation holds


def sample_trajectories(
    bridge: BridgeComponents, data: Data, times: Sequence[float], **keywords: Any
) -> Tensor:
    """Sample one path from each of the caller's samples, which may differ from the training size.

    Args:
        bridge: The bridge.
        data: The caller's n samples.
        times: The times at which to return states.
        **keywords: The options of `Bridge.trajectory`.

    Returns:
        The features at `times`, (len(times), n, ...).
    """
    if not times:
        raise InputError("times is empty. Give at least one time.")
    check_seed(keywords.get("seed"))
    if is_resizable_image_batch(bridge, getattr(data, "shape", ())):
        return _sample_images(bridge, data, times, **keywords)
    with adapt_to_shape(bridge, get_sample_shape(bridge, data)) as adapted:
        return _sample_data(adapted, data, times, **keywords)


def generate_samples(
    bridge: BridgeComponents,
    count: int,
    *,
    seed: int | None = None,
    shape: Sequence[int] | None = None,
    t: float = 1.0,
    condition: Any = None,
    covariates: Any = None,
    check_range: bool = True,
    **keywords: Any,
) -> Tensor:
    """Transport new standard normal noise.

    Args:
        bridge: A bridge whose source is noise.
        count: The number of samples.
        seed: The seed, or None for new noise.
        shape: The shape of one sample. By default, the training shape.
        t: The time at which to stop.
        condition: One class for all samples, or one for each.
        covariates: Covariates for all samples, or for each.
        check_range: Has no effect, since noise is never out of range.
        **keywords: The fields of `SamplingOptions`.

    Returns:
        The features, (count, ...).
    """
    if not bridge.noise_source:
        raise UnsupportedError("generate needs a bridge whose source is 'noise'. Use transport.")
    if not isinstance(count, Integral) or count < 0:
        raise InputError(f"count must be a non-negative integer, not {count!r}.")
    check_seed(seed)
    shape = bridge.layout.shape if shape is None else _read_shape(shape)
    with adapt_to_shape(bridge, shape) as bridge:
        if bridge.layout.shape != shape:
            raise UnsupportedError(
                f"shape={shape} differs from the training shape {bridge.layout.shape}. That needs "
                "the same number of axes, a custom network, and no columns, kinds or codec."
            )
        latent_shape, conditions = bridge.first_segment.shape, bridge.piecewise_model.conditions
        noise = torch.randn(count, *latent_shape, generator=create_generator(seed, "noise source"))
        noise = noise.double() if bridge.layout.is_dataframe else noise
        options = read_sampling_options(keywords, bridge.layout, count, noise)
        values = read_input_conditions(conditions, None, count, condition, covariates)
        latent_bridge = replace(bridge, layout=Layout(latent_shape), codecs=(), column_support=None)
        latent_options = _encode_options(bridge, options, seed)
        latents = _sample_or_average(latent_bridge, noise, [t], latent_options, seed, 0, values)
    x = compose_data_transform(bridge.codecs, bridge.column_support).inverse(latents[0], t)
    return _restore_observed(bridge, x[None], [t], options)[0]


def _read_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise InputError(f"shape must be a sequence of positive integers, not {shape!r}.")
    return tuple(map(int, sizes))


def _sample_images(
    bridge: BridgeComponents,
    data: Data,
    times: Sequence[float],
    *,
    seed: int | None = None,
    condition: Any = None,
    check_range: bool = True,
    **keywords: Any,
) -> Tensor:
    """Sample paths from images of another size, by tiling or resizing them."""
    layout = replace(bridge.layout, shape=tuple(data.shape[1:]))
    x = read_features(replace(bridge, layout=layout), data)
    if check_range:
        check_intensity_range(bridge, x)

    def sample_tiles(tile_bridge: BridgeComponents, tiles: Tensor, seed: int | None) -> Tensor:
        classes = None
        if condition is not None:
            classes = np.resize(broadcast_condition(condition, len(x)), len(tiles))
        return _sample_data(
            tile_bridge, tiles, times, seed=seed, condition=classes, check_range=False, **keywords
        )

    return sample_resized_images(bridge, x, sample_tiles, seed)


def _sample_data(
    bridge: BridgeComponents,
    data: Data,
    times: Sequence[float],
    *,
    seed: int | None = None,
    start: float | None = None,
    condition: Any = None,
    covariates: Any = None,
    check_range: bool = True,
    **keywords: Any,
) -> Tensor:
    """Read and check the caller's arguments, and sample paths from `data`."""
    x, conditions = read_features(bridge, data), bridge.piecewise_model.conditions
    options = read_sampling_options(keywords, bridge.layout, len(x), x)
    if bridge.noise_source and not (options.reverse or start):
        raise UnsupportedError("This bridge starts from noise. Use generate, or input=noise.")
    starts = read_start_positions(bridge, data, start, options.reverse)
    if check_range:
        check_intensity_range(bridge, x)
        if (limits := _get_input_limits(bridge, starts)) is not None:
            warn_out_of_range(x, limits, bridge.layout.columns)
    values = read_input_conditions(conditions, data, len(x), condition, covariates)
    latent_options = _encode_options(bridge, options, seed)
    path = _sample_or_average(bridge, x, times, latent_options, seed, starts, values)
    return _restore_observed(bridge, path, times, options)


def _encode_options(
    bridge: BridgeComponents, options: SamplingOptions, seed: int | None
) -> SamplingOptions:
    """Convert `options` from the data's units to latents."""
    if options.observed is not None and bridge.column_support:
        generator = create_generator(seed, "observed")
        observed = bridge.column_support.dequantise(options.observed, generator)
        options = replace(options, observed=observed)
    return transform_options(options, bridge.codec_transform)


def _restore_observed(
    bridge: BridgeComponents, path: Tensor, times: Sequence[float], options: SamplingOptions
) -> Tensor:
    """Copy the known values of an inpainting task into the terminal states of `path`."""
    if options.observed is None or options.mask is None:
        return path
    model = bridge.piecewise_model
    terminal_time = model.times[0 if options.reverse else -1]
    states = [
        options.observed.where(options.mask, x) if model.parse_time(t) == terminal_time else x
        for x, t in zip(path, times, strict=True)
    ]
    return torch.stack(states)


def _sample_or_average(
    bridge: BridgeComponents,
    x: Tensor,
    times: Sequence[float],
    options: SamplingOptions,
    seed: int | None,
    starts: Tensor | float,
    values: ConditionValues | None,
) -> Tensor:
    """Return one path (T, n, ...) from each of `x`, or the mean path if `options.mean` is set."""
    draw_count = resolve_draw_count(options.mean, _has_exact_mean(bridge, options))
    options = replace(options, mean=draw_count)
    if draw_count <= 1:
        return _sample_paths(bridge, x, times, options, seed, starts, values)

    def sample_draws(indices: Tensor) -> Tensor:
        return _sample_paths(
            bridge,
            x[indices],
            times,
            select_option_samples(options, indices),
            None if seed is None else derive_seed(int(seed), "mean", indices[:1].tolist()),
            starts[indices] if isinstance(starts, Tensor) else starts,
            None if values is None else values[indices.numpy()],
        )

    return average_draws(sample_draws, x, draw_count)


def _has_exact_mean(bridge: BridgeComponents, options: SamplingOptions) -> bool:
    """Return whether the model has an exact mean, and every step around it is affine."""
    model = bridge.piecewise_model
    is_affine = not bridge.column_support and all(isinstance(c, LinearCodec) for c in bridge.codecs)
    if isinstance(model.conditions, SharedConditions):
        is_affine &= not model.conditions.depends_on_cluster and len(model.segments) == 1
    if not is_affine or len(model.times) > 2:
        return False
    return all(segment.has_exact_mean(options) for segment in model.iterate_segments())


def _sample_paths(
    bridge: BridgeComponents,
    x: Tensor,
    times: Sequence[float],
    options: SamplingOptions,
    seed: int | None,
    starts: Tensor | float,
    values: ConditionValues | None,
) -> Tensor:
    """Return one path (T, n, ...) from each of the features `x`. The `options` are for latents."""
    model, support = bridge.piecewise_model, bridge.column_support
    transform = compose_data_transform(bridge.codecs, support, create_generator(seed, "spread"))
    path = model.sample(transform.forward(x, 0.0), times, options, seed, starts, values)
    if bridge.codecs:
        path = bridge.codec_transform.inverse(path.flatten(0, 1), 1.0).view(len(times), *x.shape)
    if support is None or options.underlying:
        return path
    positions = torch.tensor([model.compute_position(t) for t in times], dtype=torch.float64)
    elapsed = (positions[:, None] - starts).abs()[..., None].to(x.device)
    if not (bridge.noise_source and options.reverse):  # Noise does not lie in the support.
        excess = support.compute_excess(x.detach())
        slack = _compute_slack(bridge, x, excess, elapsed, starts)
        if slack is None and not path.requires_grad:  # Chunks stay in the cache.
            element_count = QUANTISATION_COPY_COUNT * len(path) * math.prod(path.shape[2:])
            for chunk in path.split(compute_chunk_size(element_count, path.device), 1):
                chunk.copy_(support.quantise(chunk))
        else:
            path = support.quantise(path, slack)
    return path if elapsed.all() else x.where(elapsed == 0, path)


def _compute_slack(
    bridge: BridgeComponents, x: Tensor, excess: Tensor, elapsed: Tensor, starts: Tensor | float
) -> Tensor | None:
    """Return how far (T, n, d) the paths from `x` may exceed the bounds, or None if nowhere.

    The slack starts at the input's own `excess`, and decreases to 0 over one interval.
    """
    slack = excess * (1 - elapsed).clamp_min(0).to(x)
    if bridge.traits.is_martingale:  # Clipping an out-of-range input would move its mean.
        is_outside = excess > 0
        if (limits := _get_input_limits(bridge, starts)) is not None:
            is_outside |= find_out_of_range(x, limits)
        slack = slack.masked_fill(is_outside, math.inf)
    return slack if slack.any() else None


def _get_input_limits(bridge: BridgeComponents, starts: Tensor | float) -> Tensor | None:
    """Return the training range at `starts`. There is none between the observed times."""
    if bridge.input_ranges is None or not isinstance(starts, Tensor | int):
        return None
    return bridge.input_ranges[starts]
