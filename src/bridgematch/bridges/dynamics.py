"""A bridge's drift and growth, in the form that the single-cell analyses use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.inputs import read_sample_times
from bridgematch.bridges.sampling import sample_trajectories
from bridgematch.data.codecs.transform import DIFFERENCE_STEP
from bridgematch.data.layout import Layout
from bridgematch.singlecell.dynamics import ObservedSamples


@dataclass(frozen=True)
class BridgeDynamics:
    """The implementation of `PopulationDynamics` for a bridge. That protocol documents each member.

    Attributes:
        bridge: The bridge.
    """

    bridge: BridgeComponents

    @property
    def times(self) -> Sequence[float]:
        return self.bridge.piecewise_model.times

    @property
    def layout(self) -> Layout:
        return self.bridge.layout

    @property
    def has_growth(self) -> bool:
        return bool(self.bridge.growth_models)

    @property
    def has_quantile_transform(self) -> bool:
        return self.bridge.traits.standardise == "quantiles"

    def get_position(self, t: float) -> float:
        return self.bridge.piecewise_model.compute_position(t)

    def group_samples(self, samples: ObservedSamples) -> Iterable[tuple[Tensor, int, int]]:
        model = self.bridge.piecewise_model
        return model.partition_samples(samples.time_indices, samples.conditions)

    def encode(self, x: Tensor) -> Tensor:
        return self.bridge.codec_transform.forward(x, 0.0)

    def sample_paths(
        self,
        samples: ObservedSamples,
        times: Sequence[float],
        time_index: int,
        reverse: bool,
        seed: int | None,
    ) -> Tensor:
        return sample_trajectories(
            self.bridge,
            samples.x,
            times,
            start=self.times[time_index],
            reverse=reverse,
            condition=samples.conditions,
            # A range warning would name a row of the repeated samples, and not one of the caller's.
            check_range=self.bridge.input_ranges is None,
            seed=seed,
        )

    def compute_log_growth(self, samples: ObservedSamples, group: int, interval: int) -> Tensor:
        z, model = self.encode(samples.x), self.bridge.piecewise_model
        effects = model.compute_interval_effects(samples.conditions, group, interval, z, 0)
        growth_model = self.bridge.growth_models[group][interval]
        return growth_model.compute_log_growth(effects.source_effect.remove(z)).cpu()

    def compute_drift(self, samples: ObservedSamples, t: Any, reverse: bool) -> Tensor:
        model, z = self.bridge.piecewise_model, self.encode(samples.x)
        drift = model.compute_drift(
            z, self._read_positions(samples, t), reverse, samples.conditions
        )
        if not self.bridge.codecs:
            return drift
        step = DIFFERENCE_STEP * (self.times[-1] - self.times[0])
        decode = self.bridge.codec_transform.inverse
        return (decode(z + step * drift, 0.0) - decode(z - step * drift, 0.0)) / (2 * step)

    def _read_positions(self, samples: ObservedSamples, t: Any) -> Tensor:
        """Return the positions (n,) of `t`: one time, one per sample, or None for the observed."""
        if t is None:
            return samples.time_indices.double()
        if (times := read_sample_times(t, len(samples.x))) is not None:
            return self.bridge.piecewise_model.compute_positions(times)
        return torch.full_like(samples.time_indices, self.get_position(t), dtype=torch.float64)
