"""Detecting images in 0–255, or in a camera's raw counts, at a bridge that was fitted on 0–1."""

import math

import torch
from torch import Tensor

from bridgematch.bridges.components import BridgeComponents
from bridgematch.errors import InputError

MAX_OVERSHOOT = 2  # A bridge's own outputs may exceed 1, up to about this value.
MAX_BRIGHTNESS_RATIO = 4  # between the root mean squares of the input and of the training images


def check_intensity_range(bridge: BridgeComponents, x: Tensor) -> None:
    """Raise `InputError` if images are far brighter than training images in [0, 1].

    Args:
        bridge: The bridge. The training range is estimated from its means and scales.
        x: Input samples (n, ...). Vectors are not checked.
    """
    x = x.detach()
    if x.ndim < 3 or not len(x) or x.max() <= MAX_OVERSHOOT:
        return
    typical_latents = [
        segment.scaling.compute_shift(t) + sign * segment.scaling.scale
        for segment in bridge.piecewise_model.iterate_segments()
        for t in (0, 1)
        for sign in (-1, 1)
    ]
    typical_images = bridge.codec_transform.inverse(torch.stack(typical_latents).float(), 0.0)
    training_rms = _compute_rms(typical_images)
    if training_rms <= 1 and _compute_rms(x) > MAX_BRIGHTNESS_RATIO * training_rms:
        raise InputError(
            f"The input reaches {x.max():g}, but this bridge was fitted on values of about 0 to 1. "
            "Divide images by 255 or by their white level, or set check_range=False."
        )


def _compute_rms(x: Tensor) -> float:
    return float(x.float().norm()) / math.sqrt(x.numel())
