"""The options of `Bridge.transport`, as keys of the `transport` and `evaluate` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bridgematch.data.condition_arrays import load_if_path
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError
from bridgematch.io.tables.files import read_samples
from bridgematch.runs.job import Job
from bridgematch.schema import (
    Config,
    Count,
    ExpandedPath,
    Finite,
    NonNegativeInt,
    Positive,
    Settings,
)

BOOLEAN_DEFAULTS = {"reverse": False, "mean": False, "underlying": False}


class SamplingSettings(Settings):
    """The keys of conf/sampling.yaml. `Bridge.trajectory` describes them."""

    t: Finite | None
    start: Finite | None
    reverse: bool
    mean: bool | Count
    underlying: bool
    condition: Any
    covariates: Any
    guidance: Finite | None
    sampler: str | None
    solver: str | Config | None
    solver_steps: Count | None
    time_grid: str | list[Finite] | None
    atol: Positive | None
    rtol: Positive | None
    guidance_fn: Config | None
    observed: list[Any] | ExpandedPath | None
    mask: list[Any] | ExpandedPath | None
    corrector_steps: NonNegativeInt | None
    check_range: bool | None


def build_sampling_options(job: Job, layout: Layout) -> Config:
    """Convert the sampling keys of a job to keywords of `Bridge.transport`.

    Args:
        job: A job of `transport` or `evaluate`.
        layout: The model's layout, which determines how `observed` and `mask` are read.

    Returns:
        The options that differ from their defaults, with functions imported and files read.
    """
    values = dict(SamplingSettings.from_known_keys(job.config))
    options = {k: v for k, v in values.items() if v is not BOOLEAN_DEFAULTS.get(k)}
    for key in ("solver", "guidance_fn"):
        if isinstance(options.get(key), dict) and "_target_" not in options[key]:
            raise InputError(f"{key} must name a function, as in {key}={{_target_:module.name}}.")
    for key in ("observed", "mask"):
        if isinstance(path := options.get(key), Path):
            is_image_file = layout.is_image and path.suffix.lower() != ".npy"
            options[key] = _read_images(path, layout, key) if is_image_file else read_samples(path)
    for key in options.keys() & {"condition", "covariates"}:
        options[key] = load_if_path(options[key])
    result: Config = job.instantiate_targets(options)
    return result


def count_per_sample_entries(options: Config, layout: Layout) -> dict[str, int]:
    """Return the length of each array in `options` that has one entry for each sample."""
    sample_ndim = len(layout.shape)
    entry_ndims = {"condition": 0, "covariates": 1, "observed": sample_ndim, "mask": sample_ndim}
    return {
        key: len(options[key])
        for key, entry_ndim in entry_ndims.items()
        if getattr(options.get(key), "ndim", 0) > entry_ndim and len(options[key]) > 1
    }


def _read_images(path: Path, layout: Layout, key: str) -> torch.Tensor:
    """Read target images at the model's size. The known pixels of a mask are the bright ones."""
    from bridgematch.data.images.listing import open_images  # It needs the `images` extra.

    if key == "mask":
        layout = replace(layout, converts_bands=True, depths=())
    images = open_images(path).adapt_to_layout(layout, endpoint_index=1)
    pixels = [images.read(item) for item in images.items]
    if len({image.shape for image in pixels}) > 1:
        raise InputError(f"{key}={path} must hold images of one size.")
    return torch.stack(pixels) > 0.5 if key == "mask" else torch.stack(pixels)
