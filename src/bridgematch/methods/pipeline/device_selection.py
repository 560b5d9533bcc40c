"""The fits that `device="auto"` keeps on the CPU, because kernel launches would dominate them."""

import math
from dataclasses import replace

from bridgematch.data.layout import Layout
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.runtime.randomness import CPU


def select_device(fit_config: FitConfig, layout: Layout) -> FitConfig:
    """Move a small fit to the CPU, unless the caller chose its device.

    Args:
        fit_config: The configuration, whose automatic device is CUDA if that is available.
        layout: The layout of the data.

    Returns:
        The configuration with its final device.
    """
    settings, limits = dict(fit_config.method), fit_config.heuristics
    is_small = (
        math.prod(layout.shape) <= limits.max_cpu_dim
        and settings.get("network", "mlp") == "mlp"
        and (settings.get("width") or 0) <= limits.max_cpu_width
        and (settings["batch_size"] or 0) <= limits.max_cpu_batch_size
    )
    trainer_factory = fit_config.trainer_factory
    if trainer_factory.is_device_automatic and is_small and not settings.get("cuda_graphs"):
        return replace(fit_config, trainer_factory=replace(trainer_factory, device=CPU))
    return fit_config
