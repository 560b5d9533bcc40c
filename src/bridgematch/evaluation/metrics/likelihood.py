"""The held-out negative log-likelihood, in bits per dimension: −E log₂ p(x) / d.

For 8-bit images with values in [0, 1], each pixel is dequantised uniformly within its bin of width
1/255, and log₂ 255 is added. The result is then an upper bound on the discrete code length.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.splits import DataSplit
from bridgematch.errors import UnsupportedError
from bridgematch.maths.gaussian import is_standard_normal
from bridgematch.runtime.randomness import create_generator

MAX_SAMPLE_COUNT, MAX_NUMEL = 5000, 2**18
MAX_EXACT_DIM = 16  # In more dimensions, the default is Hutchinson's estimator.
PIXEL_BIN_WIDTH = 1 / 255


def compute_bits_per_dim(
    bridge: Bridge, dataset: DataSplit, seed: int, sampling_options: Mapping[str, Any] | None = None
) -> float:
    """Evaluate the probability-flow ODE's likelihood of the held-out target.

    Args:
        bridge: a neural model, whose source is "noise" or a standard normal sample.
        dataset: the data, with its test split.
        seed: the seed of the subsample, of the dequantisation and of Hutchinson's probes.
        sampling_options: options of `Bridge.log_prob`.

    Returns:
        The mean negative log-likelihood in bits per dimension, in the data's units.
    """
    source, target = dataset.test.snapshots[0], dataset.test.snapshots[-1]
    if not (bridge.noise_source or is_standard_normal(source.x.flatten(1))):
        raise UnsupportedError(
            "bits_per_dim needs the source's density, which is known only for N(0, I). Fit from "
            "'noise', or pass source_log_prob to Bridge.log_prob."
        )
    dim, generator = target.x[0].numel(), create_generator(seed, "likelihood")
    count = min(len(target), MAX_SAMPLE_COUNT, max(1, MAX_NUMEL // dim))
    target = target.draw_samples(count, generator)
    x, bits_per_bin = target.x, 0.0
    if bridge.layout.is_image:
        x = x + PIXEL_BIN_WIDTH * (torch.rand(x.shape, generator=generator) - 0.5).to(x)
        bits_per_bin = -math.log2(PIXEL_BIN_WIDTH)
    options: dict[str, Any] = {
        "estimator": "exact" if dim <= MAX_EXACT_DIM else "hutchinson",
        "seed": seed,
    }
    if target.condition is not None:
        options["condition"] = target.condition
    source_log_prob = None if bridge.noise_source else _compute_standard_normal_log_prob
    log_probs = bridge.log_prob(x, source_log_prob, **options | dict(sampling_options or {}))
    return bits_per_bin - float(log_probs.double().mean()) / (dim * math.log(2))


def _compute_standard_normal_log_prob(x: Tensor) -> Tensor:
    return -0.5 * (x.square() + math.log(2 * math.pi)).flatten(1).sum(1)
