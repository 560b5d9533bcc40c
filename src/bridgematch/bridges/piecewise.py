"""Segments joined into one process: one segment for each condition group and each time interval.

A position counts intervals from the first observed time, so 1.5 is halfway through the second.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from bridgematch.bridges.option_transforms import select_option_samples, transform_options
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.segment_conditions import EffectTransform
from bridgematch.conditioning.base import AffineEffect, Conditions
from bridgematch.conditioning.classes import BinnedCovariate
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.data.condition_values import ConditionValues
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.runtime.randomness import create_generator, derive_seed
from bridgematch.transforms.base import Time


@dataclass(frozen=True)
class PiecewiseModel:
    """The process through all snapshots, between latents and in the caller's time.

    Attributes:
        segments: The segments, indexed by condition group and then by interval.
        times: The observed times, in increasing order.
        conditions: The map from a sample's condition to its group, its effects and the network's
            condition.
    """

    segments: Sequence[Sequence[Segment]]
    times: Sequence[float] = (0.0, 1.0)
    conditions: Conditions | None = None

    @property
    def has_effects(self) -> bool:
        """Whether a sample's condition shifts or scales it."""
        return isinstance(self.conditions, SharedConditions | BinnedCovariate)

    def iterate_segments(self) -> Iterator[Segment]:
        """Yield every segment, by group and then by interval."""
        return (segment for group in self.segments for segment in group)

    def map_segments(self, function: Callable[[Segment], Segment]) -> "PiecewiseModel":
        """Return a copy in which `function` has been applied to every segment."""
        return replace(self, segments=[list(map(function, group)) for group in self.segments])

    def to(self, device: torch.device) -> "PiecewiseModel":
        """Return this model on `device`."""
        return self.map_segments(lambda segment: replace(segment, model=segment.model.to(device)))

    def parse_time(self, t: Any) -> float:
        """Return `t` as a float, or NaN. A float32 copy of an observed time gives that time."""
        try:
            value = math.nan if isinstance(t, str) else float(t)
        except (TypeError, ValueError):
            return math.nan
        originals = dict(zip(np.array(self.times, np.float32).tolist(), self.times, strict=True))
        return value if value in self.times else originals.get(value, value)

    def compute_position(self, t: Any, name: str = "t") -> float:
        """Return the position of time `t`, or raise an `InputError` about the parameter `name`."""
        first, last, value = self.times[0], self.times[-1], self.parse_time(t)
        if not first <= value <= last:
            raise InputError(f"{name} must be a number from {first:g} to {last:g}, not {t!r}.")
        interval = max(bisect_left(self.times, value), 1) - 1
        return interval + (value - self.times[interval]) / self._get_duration(interval)

    def compute_positions(self, times: Tensor) -> Tensor:
        """Return the float64 positions (n,) of `times` (n,), on the CPU."""
        values = times.detach().cpu().double().numpy()
        for time in self.times:
            values = np.where(values == np.float32(time), time, values)
        for extreme in (values.min(), values.max()) if len(values) else ():
            self.compute_position(float(extreme))
        return torch.from_numpy(np.interp(values, self.times, np.arange(len(self.times))))

    def get_time_index(self, t: float) -> int:
        """Return the index of the observed time `t`."""
        if self.parse_time(t) not in self.times:
            raise InputError(
                f"start must be one of the observed times {list(self.times)}, not {t!r}."
            )
        return list(self.times).index(self.parse_time(t))

    def partition_samples(
        self,
        time_indices: Tensor,
        values: ConditionValues | None,
        generator: Generator | None = None,
    ) -> list[tuple[Tensor, int, int]]:
        """Split samples into those that share a condition group and a time index.

        Args:
            time_indices: Each sample's index in `times`, (n,).
            values: Each sample's condition (n,), or None.
            generator: With one, a sample between two groups is assigned at random. Without one, it
                is assigned to the nearer group.

        Returns:
            The sample indices, the group and the time index of each non-empty part.
        """
        keys, time_count = time_indices, len(self.times)
        if self.conditions and values is not None:
            keys = keys + time_count * self.conditions.assign_groups(values, generator=generator)
        return [
            ((keys == key).nonzero()[:, 0], *divmod(key, time_count))
            for key in keys.unique().tolist()
        ]

    def encode_condition(self, values: ConditionValues | None) -> Tensor | None:
        """Return the network's condition (n, ...) for `values` (n,), if the network takes one."""
        return None if self.conditions is None or values is None else self.conditions.encode(values)

    def compute_interval_effects(
        self, values: ConditionValues | None, group: int, interval: int, x: Tensor, t: float
    ) -> EffectTransform:
        """Compute the effects of the conditions over one interval.

        Args:
            values: Each sample's condition (n,), or None.
            group: The samples' condition group.
            interval: The index of the interval.
            x: The samples (n, ...), on which the effects may depend.
            t: The time of `x` within the interval, in [0, 1].

        Returns:
            The transform that removes the effects.
        """
        if self.conditions is None or values is None:
            return EffectTransform(AffineEffect(), AffineEffect())
        effects = self.conditions.compute_interval_effects(values, group, interval, x, t)
        return EffectTransform(*effects)

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        seed: int | None,
        starts: Tensor | float,
        values: ConditionValues | None,
    ) -> Tensor:
        """Sample one path from each input.

        Args:
            x: The initial latents, (n, ...).
            times: The times at which to return states, in any order.
            options: The sampling options, in the coordinates of `x` and in the caller's time.
            seed: The seed, or None for new noise.
            starts: The position of all of `x`, or each sample's index in `self.times`, (n,).
            values: Each sample's condition (n,), or None.

        Returns:
            The states at `times`, (len(times), n, ...).
        """
        positions = [self.compute_position(t) for t in times]
        if self.conditions is None and not isinstance(starts, Tensor):
            return self._sample_group(x, positions, options, seed, 0, starts, None)
        self._check_guidance(options)
        if (condition := self.encode_condition(values)) is not None:
            options = replace(options, condition=condition)
        is_shared_start = not isinstance(starts, Tensor)
        time_indices = torch.as_tensor(starts, device="cpu").long().expand(len(x))
        parts = self.partition_samples(time_indices, values, create_generator(seed, "groups"))
        # A segment can centre the draws of one input on their mean only if it gets all of them.
        if options.mean > 1 and any(_splits_draws(part[0], options.mean) for part in parts):
            options = replace(options, mean=0)
        result = x.new_empty(len(times), *x.shape)
        for indices, group, time_index in parts:
            result[:, indices] = self._sample_group(
                x[indices],
                positions,
                select_option_samples(options, indices),
                seed,
                group,
                float(starts) if is_shared_start and starts % 1 else time_index,
                None if values is None else values[indices.numpy()],
            )
        return result

    def compute_drift(
        self, x: Tensor, positions: Tensor, reverse: bool, values: ConditionValues | None
    ) -> Tensor:
        """Evaluate the drift. At an observed time, it is that of the interval ahead.

        Args:
            x: The latents, (n, ...).
            positions: The float64 position of each latent, (n,).
            reverse: Whether to use the reverse process.
            values: Each sample's condition (n,), or None.

        Returns:
            The drift along the direction of travel, per unit of the caller's time, (n, ...).
        """
        intervals = positions.ceil() - 1 if reverse else positions.floor()
        intervals = intervals.long().clamp(0, len(self.times) - 2)
        result = torch.zeros_like(x)
        for indices, group, interval in self.partition_samples(intervals, values):
            segment = self.segments[group][interval]
            is_vectorised = "per_sample_time" in segment.model.capabilities and not self.has_effects
            for rows, t in _split_by_time(indices, positions[indices] - interval, is_vectorised):
                row_values = None if values is None else values[rows.numpy()]
                drift = self._compute_segment_drift(
                    x[rows], t, reverse, row_values, group, interval
                )
                result[rows] = drift / self._get_duration(interval)
        return result

    def _compute_segment_drift(
        self,
        x: Tensor,
        t: Time,
        reverse: bool,
        values: ConditionValues | None,
        group: int,
        interval: int,
    ) -> Tensor:
        """Return the drift per unit of the segment's time, including that of the effects."""
        segment = self.segments[group][interval]
        if isinstance(t, Tensor) or not self.has_effects:
            return segment.drift(x, t, reverse, self.encode_condition(values))
        effects = self.compute_interval_effects(values, group, interval, x, t)
        z = effects.forward(x, t)
        effect_velocity = effects.inverse(z, float(not reverse)) - effects.inverse(
            z, float(reverse)
        )
        return effects.interpolate_effect(t).scale * segment.drift(z, t, reverse) + effect_velocity

    def _sample_group(
        self,
        x: Tensor,
        positions: Sequence[float],
        options: SamplingOptions,
        seed: int | None,
        group: int,
        start: float,
        values: ConditionValues | None,
    ) -> Tensor:
        """Sample paths that share a group and the position `start`, one interval at a time."""
        reverse = options.reverse
        self._check_direction(positions, start, options)
        if len(self.times) == 2 and values is None and start == reverse:
            segment_options = self._convert_time_options(options, 0, start)
            return self.segments[group][0].sample(x, positions, segment_options, seed)

        effect = self._compute_effect(values, group, start, x, is_removed=False)
        states, position, z = {start: x}, start, effect.remove(x)
        while not states.keys() >= set(positions) or (options.underlying and position == start):
            interval = math.ceil(position) - 1 if reverse else math.floor(position)
            end = interval + (not reverse)
            segment_options = self._convert_time_options(options, interval, position)
            if self.has_effects and (options.guidance_fn or options.observed is not None):
                effects = self.compute_interval_effects(
                    values, group, interval, effect.apply(z), position - interval
                )
                segment_options = transform_options(segment_options, effects)
            stops = sorted({p for p in positions if interval <= p <= interval + 1} | {end})
            segment_seed = None if seed is None else derive_seed(int(seed), group, start, interval)
            path = self.segments[group][interval].sample(
                z, [p - interval for p in stops], segment_options, segment_seed
            )
            z = path[stops.index(end)]
            end_effect = self._compute_effect(values, group, end, z, is_removed=True)
            for stop, state in zip(stops, path, strict=True):
                if stop != position or options.underlying:
                    fraction = abs(stop - position) / abs(end - position)
                    states[stop] = effect.interpolate(end_effect, fraction).apply(state)
            position, effect = end, end_effect
        return torch.stack([states[p] for p in positions])

    def _compute_effect(
        self,
        values: ConditionValues | None,
        group: int,
        position: float,
        x: Tensor,
        is_removed: bool,
    ) -> AffineEffect:
        """Return the effect on `x` at `position`. If `is_removed`, `x` already excludes it."""
        if self.conditions is None or values is None:
            return AffineEffect()
        interval, t = int(position), position % 1
        if not t:
            return self.conditions.compute_effect(values, group, interval, x, is_removed)
        return self.compute_interval_effects(values, group, interval, x, t).interpolate_effect(t)

    def _convert_time_options(
        self, options: SamplingOptions, interval: int, start: float
    ) -> SamplingOptions:
        """Express the options that refer to the caller's time in the time of one segment."""
        changes: dict[str, Any] = {"start_time": start - interval} if start % 1 else {}
        if not isinstance(options.time_grid, str | None):
            grid = {self.compute_position(t, "time_grid") - interval for t in options.time_grid}
            grid |= {0.0, 1.0} if len(self.times) > 2 else set()
            changes["time_grid"] = tuple(sorted(t for t in grid if 0 <= t <= 1))
        if guidance_fn := options.guidance_fn:
            origin, duration = self.times[interval], self._get_duration(interval)
            changes["guidance_fn"] = lambda x, t: duration * guidance_fn(x, origin + t * duration)
        final_interval = 0 if options.reverse else len(self.times) - 2
        if options.observed is not None and interval != final_interval:
            changes |= {"observed": None, "mask": None}
        return replace(options, **changes) if changes else options

    def _get_duration(self, interval: int) -> float:
        return self.times[interval + 1] - self.times[interval]

    def _check_guidance(self, options: SamplingOptions) -> None:
        if options.guidance_scale == 1:
            return
        if self.conditions and not self.conditions.supports_guidance:
            raise UnsupportedError(
                f"guidance={options.guidance} needs a network that takes the condition. Fit a "
                "neural method, such as icfm, with label_dropout above 0 and without one_model."
            )
        is_per_class = len(self.segments) > 1
        if is_per_class and self.segments[0][0].quantiles:
            raise UnsupportedError(
                f"guidance={options.guidance} has no effect with standardise=quantiles, which "
                "normalises each class separately. Fit with standardise=true or false."
            )

    def _check_direction(
        self, positions: Sequence[float], start: float, options: SamplingOptions
    ) -> None:
        if any(p > start if options.reverse else p < start for p in positions):
            start_time = np.interp(start, range(len(self.times)), self.times)
            raise InputError(
                f"Samples that start at time {start_time:g} cannot reach "
                f"{'a later' if options.reverse else 'an earlier'} time with "
                f"reverse={options.reverse}. Change `start` or `reverse`."
            )
        if options.underlying and len(self.times) > 2:
            raise UnsupportedError(
                "underlying=True needs a single interval, because Y is discontinuous at each "
                "observed time. Use bridge.part(start=...)."
            )


def _splits_draws(indices: Tensor, draw_count: int) -> bool:
    """Return whether `indices` holds some, but not all, of one input's consecutive draws."""
    return len((indices // draw_count).unique()) * draw_count != len(indices)


def _split_by_time(
    indices: Tensor, times: Tensor, is_vectorised: bool
) -> Iterator[tuple[Tensor, Time]]:
    """Yield the `indices` (n,) of each distinct time, or all with their `times` (n,) at once."""
    unique_times, counts = times.unique(return_counts=True)
    if is_vectorised and len(unique_times) > 1:
        yield indices, times
        return
    parts = indices[times.argsort(stable=True)].split(counts.tolist())
    yield from zip(parts, unique_times.tolist(), strict=True)
