"""Synthetic data sets: 2-D distributions, and small images of shapes.

The three standard 2-D tasks exist in two parameterisations, whose metrics are not comparable: that
of TorchCFM's tutorials (unprefixed names), and that of its experiment runner (`runner_` names).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bridgematch.errors import lookup_option

Points = NDArray[np.float64]  # Of shape (count, 2)


def sample_toy(name: str, count: int, seed: int | Generator = 0) -> Points:
    """Draw independent samples from a named 2-D distribution.

    Args:
        name: "normal", "8gaussians", "moons", "swiss_roll", "circles", "s_curve", "pinwheel" or
            "checkerboard"; or "runner_8gaussians", "runner_moons", "runner_wide_8gaussians" or
            "runner_wide_moons", as in TorchCFM's experiment runner.
        count: The number of samples.
        seed: A seed, or a NumPy generator.

    Returns:
        An array of shape (count, 2).

    >>> sample_toy("moons", 5).shape
    (5, 2)
    """
    return lookup_option("toy set", name, TOYS)(count, np.random.default_rng(seed))


def _sample_normal(count: int, rng: Generator) -> Points:
    return rng.standard_normal((count, 2))


def _compute_unit_vectors(angle: NDArray[np.floating]) -> Points:
    return np.stack([np.cos(angle), np.sin(angle)], 1)


def _sample_eight_gaussians(count: int, rng: Generator, radius: float, std: float) -> Points:
    centres = radius * _compute_unit_vectors(rng.integers(8, size=count) * (math.pi / 4))
    return centres + std * _sample_normal(count, rng)


def _sample_arcs(count: int, rng: Generator) -> Points:
    """Sample the two interleaved half circles of the moons, without noise."""
    upper_arc = _compute_unit_vectors(rng.uniform(0, math.pi, count))
    return np.where(rng.random((count, 1)) < 0.5, upper_arc, np.array([1.0, 0.5]) - upper_arc)


def _sample_moons(count: int, rng: Generator) -> Points:
    return 3 * (_sample_arcs(count, rng) + rng.uniform(0, 0.2, (count, 1))) - 1


def _sample_runner_moons(count: int, rng: Generator) -> Points:
    return 2 * (_sample_arcs(count, rng) + 0.05 * _sample_normal(count, rng)) - np.array([1.0, 0.0])


def _sample_runner_wide_moons(count: int, rng: Generator) -> Points:
    # These are the exact moments of both coordinates pooled, so that `count` has no effect on them.
    mean, variance = 3 / 8, 13 / 16 - 1 / (2 * math.pi) + 0.1**2 - (3 / 8) ** 2
    points = _sample_arcs(count, rng) + 0.1 * _sample_normal(count, rng)
    return 7 * (points - mean) / math.sqrt(variance)


def _sample_swiss_roll(count: int, rng: Generator) -> Points:
    angle = rng.uniform(1.5 * math.pi, 4.5 * math.pi, count)
    return 0.45 * angle[:, None] * _compute_unit_vectors(angle) + 0.25 * _sample_normal(count, rng)


def _sample_circles(count: int, rng: Generator) -> Points:
    radius = rng.choice([2.5, 5.0], (count, 1))
    angle = rng.uniform(0, 2 * math.pi, count)
    return radius * _compute_unit_vectors(angle) + 0.2 * _sample_normal(count, rng)


def _sample_s_curve(count: int, rng: Generator) -> Points:
    angle = rng.uniform(-1.5 * math.pi, 1.5 * math.pi, count)
    curve = np.stack([np.sin(angle), np.sign(angle) * (np.cos(angle) - 1)], 1)
    return 3 * curve + 0.2 * _sample_normal(count, rng)


def _sample_pinwheel(count: int, rng: Generator) -> Points:
    radius = 3.5 + rng.standard_normal(count)
    angle = rng.integers(5, size=count) * (2 * math.pi / 5) + 0.3 * radius
    return radius[:, None] * _compute_unit_vectors(angle) + 0.2 * _sample_normal(count, rng)


def _sample_checkerboard(count: int, rng: Generator) -> Points:
    column = rng.integers(4, size=count)
    row = 2 * rng.integers(2, size=count) + column % 2
    return 2 * (np.stack([column, row], 1) + rng.random((count, 2))) - 4


TOYS: dict[str, Callable[[int, Generator], Points]] = {
    "normal": _sample_normal,
    "8gaussians": partial(_sample_eight_gaussians, radius=5.0, std=0.1**0.25),
    "moons": _sample_moons,
    "runner_8gaussians": partial(_sample_eight_gaussians, radius=5.0, std=1.0),
    "runner_moons": _sample_runner_moons,
    "runner_wide_8gaussians": partial(_sample_eight_gaussians, radius=12.0, std=1.5),
    "runner_wide_moons": _sample_runner_wide_moons,
    "swiss_roll": _sample_swiss_roll,
    "circles": _sample_circles,
    "s_curve": _sample_s_curve,
    "pinwheel": _sample_pinwheel,
    "checkerboard": _sample_checkerboard,
}


def draw_shapes(shape_name: str, count: int, image_size: int = 16) -> NDArray[np.uint8]:
    """Render a reproducible set of shapes with random positions, sizes and brightnesses.

    Args:
        shape_name: "discs" or "crosses".
        count: The number of images.
        image_size: Their height and width in pixels.

    Returns:
        Greyscale images of shape (count, image_size, image_size).
    """
    rng = np.random.default_rng(len(shape_name))
    centre = rng.uniform(0.38, 0.62, (2, count, 1, 1))
    radius = rng.uniform(0.2, 0.34, (count, 1, 1))
    dy, dx = abs((np.indices((image_size, image_size))[:, None] + 0.5) / image_size - centre)
    signed_distances = {
        "discs": np.hypot(dy, dx) - radius,
        "crosses": np.maximum(np.maximum(dy, dx) - radius, np.minimum(dy, dx) - radius / 3),
    }
    coverage = np.clip(
        0.5 - image_size * lookup_option("shape", shape_name, signed_distances), 0, 1
    )
    return (rng.uniform(120, 255, (count, 1, 1)) * coverage).astype(np.uint8)
