"""Callbacks that log metrics and figures of held-out samples during training."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.data.images.writer import create_preview
from bridgematch.data.snapshots import Marginals
from bridgematch.errors import NumericalError
from bridgematch.evaluation.plots.images import INPUT_COUNT, concatenate_images, plot_image_grid
from bridgematch.evaluation.plots.samples import plot_samples
from bridgematch.evaluation.plots.style import save_figure
from bridgematch.evaluation.sampling import sample_outputs, subsample_pairs
from bridgematch.io.atomic import replace_atomically
from bridgematch.maths.distances import compute_energy_distance
from bridgematch.maths.pairs import Pairs
from bridgematch.training.matching import MatchingModule

# Subdirectories of a logger's directory, for a logger that cannot store images itself.
FIGURE_DIRECTORY, GRID_DIRECTORY = "validation", "samples"
GRID_IMAGE_COUNT = 8


class Validation(Callback):
    """Transports the same held-out samples, with the same noise, at each validation.

    It logs `val/energy_distance`, and for given pairs `val/squared_error`, in the data's units. A
    figure goes to each logger that accepts one, and into the directory of any other.

    Args:
        held_out: samples that are not trained on, after any codec. At most 1,000 are used.
    """

    def __init__(self, held_out: Pairs) -> None:
        self.pairs = subsample_pairs(held_out, 0)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, pairs = cast(MatchingModule, pl_module), self.pairs
        bridge = module.bridge()
        latents = _transport_latents(bridge, pairs)
        inputs, outputs, target = (bridge.decode(z).cpu() for z in (pairs.x_0, latents, pairs.x_1))
        distance = compute_energy_distance(outputs.flatten(1), target.flatten(1))
        metrics = {"val/energy_distance": distance}
        if pairs.paired:
            metrics["val/squared_error"] = float((outputs - target).square().mean())
        module.log_dict(metrics, logger=False, sync_dist=True)
        if not (trainer.loggers and trainer.is_global_zero) or trainer.sanity_checking:
            return
        step = trainer.global_step
        if inputs.ndim == 4 and inputs.shape[1] in (1, 3):
            rows = [("input", inputs[:INPUT_COUNT]), ("output", outputs[:INPUT_COUNT])]
            figure = plot_image_grid(rows)
        else:
            figure = plot_samples(inputs, target, outputs, bridge.layout.columns, f"Step {step:,}")
        for logger in trainer.loggers:
            _log_figure(logger, figure, f"{module.log_prefix}val/samples", step)


class SampleGrids(Callback):
    """Logs the same held-out images above their outputs, with the same noise each time.

    Args:
        held_out: images that are not trained on.
        count: the number of grids, which are spaced evenly over training.
    """

    def __init__(self, held_out: Marginals, count: int) -> None:
        source = held_out.snapshots[0]
        self.inputs = source.select_samples(torch.arange(min(GRID_IMAGE_COUNT, len(source))))
        self.count, self._logged_count = count, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_count = self._count_due_grids(cast(MatchingModule, pl_module))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = cast(MatchingModule, pl_module)
        due_count = self._count_due_grids(module)
        if due_count == self._logged_count or not trainer.is_global_zero:
            return
        self._logged_count, bridge = due_count, module.bridge().to(module.device)
        try:
            outputs = sample_outputs(bridge, self.inputs, 0, check_range=False)
        except (NumericalError, IndexError):  # The fit has diverged, and raises its own error.
            return
        rows = [outputs] if bridge.noise_source else [self.inputs.x, outputs]
        grid = create_preview(torch.cat([concatenate_images(row.cpu()) for row in rows], 1))
        for logger in trainer.loggers:
            _log_image(logger, grid, trainer.global_step)

    def _count_due_grids(self, module: MatchingModule) -> int:
        return module.global_step * self.count // module.total_steps


def _transport_latents(bridge: Bridge, pairs: Pairs) -> Tensor:
    """Return the seeded outputs of the encoded samples `pairs.x_0`, under their conditions."""
    if pairs.condition is not None:
        options = SamplingOptions(condition=pairs.condition)
        return bridge.first_segment.sample(pairs.x_0, [1.0], options, 0)[0]
    # The held-out samples are dequantised, so the outputs must not be quantised.
    segment = replace(bridge.part(), column_support=None)
    latents: Tensor = segment.transport(pairs.x_0, seed=0, check_range=False)
    return latents


def _log_image(logger: Any, image: Image, step: int) -> None:
    if hasattr(logger, "log_image"):  # W&B
        logger.log_image("train/samples", [image], step)
    elif hasattr(getattr(logger, "experiment", None), "add_image"):  # TensorBoard
        pixels = np.atleast_3d(np.array(image))
        logger.experiment.add_image("train/samples", pixels, step, dataformats="HWC")
    elif directory := logger.log_dir or logger.save_dir:
        path = Path(directory, GRID_DIRECTORY, f"step_{step:06}.png")
        with replace_atomically(path) as temporary_path:
            image.save(temporary_path)


def _log_figure(logger: Any, figure: Figure, name: str, step: int) -> None:
    if hasattr(logger, "log_image"):  # W&B
        logger.log_image(name, [figure], step)
    elif hasattr(getattr(logger, "experiment", None), "add_figure"):  # TensorBoard
        logger.experiment.add_figure(name, figure, step, close=False)
    elif directory := logger.log_dir or logger.save_dir:
        file_name = f"{name.replace('/', '_')}_{step:06}.png"
        save_figure(figure, Path(directory, FIGURE_DIRECTORY, file_name))
