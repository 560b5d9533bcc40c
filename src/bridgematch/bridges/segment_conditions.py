"""Specialising a segment to one class, or to the effects of one condition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from bridgematch.bridges.neural import NeuralModel
from bridgematch.bridges.segment import Segment
from bridgematch.conditioning.base import AffineEffect
from bridgematch.transforms.base import Time, Transform
from bridgematch.transforms.quantile import KNOT_SCORES, QuantileTransform


@dataclass(frozen=True)
class EffectTransform(Transform):
    """Removes the effects of the conditions, interpolated over one interval at a float time.

    Attributes:
        source_effect: The effect at time 0.
        target_effect: The effect at time 1.
    """

    source_effect: AffineEffect
    target_effect: AffineEffect

    def interpolate_effect(self, t: Time) -> AffineEffect:
        """Return the effect at time `t`."""
        return self.source_effect.interpolate(self.target_effect, cast(float, t))

    def forward(self, x: Tensor, t: Time) -> Tensor:
        return self.interpolate_effect(t).remove(x)

    def inverse(self, z: Tensor, t: Time) -> Tensor:
        return self.interpolate_effect(t).apply(z)

    def log_abs_det_jacobian(self, z: Tensor, t: Time) -> Tensor:
        return self.forward_vector(torch.ones_like(z), z, t).log().flatten(1).sum(1)

    def forward_vector(self, vector: Tensor, z: Tensor, t: Time) -> Tensor:
        return vector / self.interpolate_effect(t).scale


def bind_class_label(segment: Segment, label: int) -> Segment:
    """Return the segment of class `label`, from a `segment` whose network serves every class."""
    return replace(segment, model=cast(NeuralModel, segment.model).bind_label(label))


def bind_network_condition(segment: Segment, condition: Tensor) -> Segment:
    """Return `segment` with its network's `condition` (1, ...) fixed for every sample."""
    return replace(segment, model=cast(NeuralModel, segment.model).with_condition(condition))


def bind_effects(segment: Segment, effects: Sequence[AffineEffect]) -> Segment:
    """Fold the effects of one condition into a segment's transform.

    Args:
        segment: A segment that was fitted with the effects removed.
        effects: The effects on one sample, at time 0 and at time 1.

    Returns:
        The segment of that condition.
    """
    zero = torch.zeros_like(segment.scaling.source_mean)
    scale = torch.stack([zero[None] + effect.scale for effect in effects])
    shift = torch.stack([zero[None] + effect.shift for effect in effects])
    if segment.quantiles:
        knots = segment.quantiles.knots * scale + shift
        return replace(segment, quantiles=replace(segment.quantiles, knots=knots))
    if (scale == 1).all():
        source_mean = segment.scaling.source_mean + shift[0, 0]
        target_mean = segment.scaling.target_mean + shift[1, 0]
        scaling = replace(segment.scaling, source_mean=source_mean, target_mean=target_mean)
        return replace(segment, scaling=scaling)
    # `Scaling` has one scale for all columns, but linear quantile curves can have one each.
    linear_knots = KNOT_SCORES[:, None] * scale + shift
    return replace(segment, quantiles=QuantileTransform(linear_knots, zero + 1))
