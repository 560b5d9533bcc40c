"""Detect icons on plain backgrounds, and rescale them within the image.

A local map cannot change the size of an object, so `PatchMap` applies this zoom first.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

MIN_ZOOM, MAX_ZOOM = 0.5, 2.0
MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 30, 500  # for estimating the background and the size
# The definition of a set of icons:
MAX_CORNER_CONTRAST = 0.01  # with the background, as a fraction of the set's maximum contrast
MIN_PLAIN_FRACTION = 0.8  # of the images have such corners
MAX_CENTRE_OFFSET = 0.08  # of the bounding box, as a fraction of the side
FOREGROUND_CONTRAST = 0.25  # as a fraction of the image's maximum contrast
# Blur or a bolder outline can change a bounding box by this much without a zoom.
MIN_PIXEL_CHANGE, MIN_RELATIVE_CHANGE = 3, 0.08


def estimate_background(x: Tensor) -> Tensor:
    """Return the median corner colour `(channels,)` of images `(n, channels, height, width)`."""
    return _get_corners(x[:MAX_IMAGE_COUNT]).transpose(0, 1).flatten(1).median(1).values


def estimate_zoom(x_0: Tensor, x_1: Tensor) -> float:
    """Estimate the ratio of the target icons' size to the source icons'.

    Args:
        x_0: Source images `(n, channels, height, width)`.
        x_1: Target images `(m, channels, height, width)`.

    Returns:
        The ratio, within `MIN_ZOOM` and `MAX_ZOOM`. It is 1 unless both sets show centred objects
        of clearly different sizes on plain backgrounds.
    """
    size_0, size_1 = (_measure_icon_size(x[:: len(x) // MAX_IMAGE_COUNT + 1]) for x in (x_0, x_1))
    min_change = max(MIN_PIXEL_CHANGE, MIN_RELATIVE_CHANGE * size_0)
    if not (size_0 and size_1 and abs(size_1 - size_0) > min_change):
        return 1.0
    return round(min(max(size_1 / size_0, MIN_ZOOM), MAX_ZOOM), 3)


def zoom_icons(x: Tensor, zoom: float, background: Tensor) -> Tensor:
    """Scale images about their centre, and set their one-pixel border to the background colour.

    Args:
        x: Images `(n, channels, height, width)`.
        zoom: The scale factor.
        background: The colour `(channels,)` that fills the uncovered area.

    Returns:
        Images of the same shape as `x`.
    """
    (height, width), background = x.shape[2:], background.view(-1, 1, 1)
    foreground = x - background
    if zoom != 1:
        pad_y, pad_x = (math.floor(side * (1 - zoom) / 2 + 0.5) for side in (height, width))
        size = max(height - 2 * pad_y, 1), max(width - 2 * pad_x, 1)
        foreground = interpolate(foreground, size, mode="bicubic", antialias=True)
        foreground = pad(foreground, (pad_x, pad_x, pad_y, pad_y))
    interior = foreground[..., 1 : height - 1, 1 : width - 1]
    return pad(interior, (1, 1, 1, 1))[..., :height, :width] + background


def _get_corners(x: Tensor) -> Tensor:
    return x[:, :, [0, -1]][..., [0, -1]]


def _measure_icon_size(x: Tensor) -> float:
    """Return the median longer side of the foreground's bounding box, or 0 if not icons."""
    contrast = (x - estimate_background(x).view(-1, 1, 1)).abs().amax(1, keepdim=True)
    is_plain = _get_corners(contrast).amax((1, 2, 3)) <= MAX_CORNER_CONTRAST * contrast.max()
    if len(x) < MIN_IMAGE_COUNT or is_plain.float().mean() < MIN_PLAIN_FRACTION:
        return 0.0
    is_foreground = (contrast > FOREGROUND_CONTRAST * contrast.amax((2, 3), keepdim=True))[:, 0]
    box_sides = []
    for is_occupied in (is_foreground.any(2), is_foreground.any(1)):
        side = is_occupied.shape[1]
        start_gap, end_gap = (mask.byte().argmax(1) for mask in (is_occupied, is_occupied.flip(1)))
        if (start_gap - end_gap).abs().median() > 2 * MAX_CENTRE_OFFSET * side:
            return 0.0
        box_sides.append(side - start_gap - end_gap)
    return float(torch.maximum(*box_sides).median())
