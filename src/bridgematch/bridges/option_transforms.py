"""Converting the sampling options that depend on the samples or on their coordinates.

Every other option reaches the model unchanged.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.transforms.base import Transform

PER_SAMPLE_FIELDS = ("condition", "observed", "mask")


def select_option_samples(
    options: SamplingOptions, indices: Tensor | slice, device: torch.device | None = None
) -> SamplingOptions:
    """Select some samples in each option that has one entry for each sample.

    Args:
        options: The sampling options of n samples.
        indices: The samples to select.
        device: The device to move the selected entries to. By default, they are not moved.

    Returns:
        The options of the selected samples.
    """
    values = {name: getattr(options, name) for name in PER_SAMPLE_FIELDS}
    changes: dict[str, Any] = {
        name: x[indices].to(device or x.device) for name, x in values.items() if x is not None
    }
    return replace(options, **changes) if changes else options


def transform_options(options: SamplingOptions, transform: Transform) -> SamplingOptions:
    """Express `observed` and `guidance_fn` in the output coordinates of a transform.

    Args:
        options: Sampling options in the coordinates of x.
        transform: The map from x to z.

    Returns:
        The equivalent options in the coordinates of z.
    """
    if options.observed is not None:
        if not transform.is_elementwise:
            raise UnsupportedError(
                "observed and mask are not supported with pca or a codec, which mix known and "
                "unknown elements. Fit without them, or pass the known part as covariates."
            )
        observed = transform.forward(options.observed, float(not options.reverse))
        options = replace(options, observed=observed)
    if (guidance_fn := options.guidance_fn) is None:
        return options

    def compute_guidance(z: Tensor, t: float) -> Tensor:
        return transform.forward_vector(guidance_fn(transform.inverse(z, t), t), z, t).to(z)

    return replace(options, guidance_fn=compute_guidance)
