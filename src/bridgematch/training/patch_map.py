"""The Lightning module that trains a `PatchMap` on random patches of each image batch.

With paired images, the loss is flow matching from the filtered input y to the paired target. With
unpaired images, the map T takes one step and minimises

    cost × (E |T(x) − y|² + edge_weight × edge loss)  +  the adversarial loss of T(x).
"""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import avg_pool2d, mse_loss

from bridgematch.bridges.patch_map import PatchModel
from bridgematch.data.samplers import PairSampler
from bridgematch.maths.pairs import Pairs
from bridgematch.nn.patch_discriminator import PatchDiscriminator
from bridgematch.nn.patch_map import PatchMap
from bridgematch.nn.patches import sample_patches, trim_border
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.training.network_module import NetworkModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.soap import Soap

PAIRED_BETAS, ADVERSARIAL_BETAS = (0.9, 0.99), (0.5, 0.99)
FAINT_EDGE_MAGNITUDE = 0.05  # in standard deviations of the images
MIN_EDGE_LOSS_SIDE = 6  # Pooling and differencing leave nothing of a smaller patch.


class PatchModule(NetworkModule):
    """Trains `patch_map`, by default with SOAP. The fitted model is its moving average.

    Args:
        patch_map: The map, whose filter is already fitted.
        data: Source and target images.
        optimisation: The optimiser's settings.
        patch: The side of a training patch, in pixels.
        cost: The weight of the transport cost, for unpaired images.
        seed: The seed of the batches and of the discriminator's weights.
        validation: Held-out images.
        edge_weight: The weight of `compute_edge_loss` within the transport cost.
        average_window: The span of the weight average, as a fraction of the steps so far.
    """

    def __init__(
        self,
        patch_map: PatchMap,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        patch: int = 16,
        cost: float = 0.3,
        seed: int = 0,
        validation: Pairs | None = None,
        edge_weight: float = 2.0,
        average_window: float = 0.05,
    ) -> None:
        super().__init__(data, optimisation, seed, validation=validation)
        self.patch_map, self.patch, self.cost = patch_map, patch, cost
        self.edge_weight, self.average_window = edge_weight, average_window
        self.average = deepcopy(patch_map).requires_grad_(False)
        # A discriminator as wide as the map overpowers it, which shifts the colours.
        width = math.ceil(patch_map.config["width"] / 2)
        channels, is_paired = patch_map.output_layer.out_features, patch_map.config["paired"]
        with fork_global_rng(seed, "critic"):
            self.critic = None if is_paired else PatchDiscriminator(channels, width)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "patch": self.patch,
            "cost": self.cost,
            "edge_weight": self.edge_weight,
            "average_window": self.average_window,
        }

    @classmethod
    def rebuilt(cls, model: PatchModel) -> dict[str, Any]:
        return {"patch_map": model.copy_trainable_network()}

    def model(self) -> PatchModel:
        patch_map = deepcopy(self.average).requires_grad_()
        patch_map.filter.requires_grad_(False)
        return PatchModel(patch_map)

    def get_default_optimiser(self) -> type[Soap]:
        return Soap

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        return self._compute_patch_loss(self.patch_map, batch, generator)

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        return self._compute_patch_loss(self.average, batch, generator)

    def get_averaged_networks(self, reverse: bool) -> tuple[nn.Module, nn.Module]:
        return self.average, self.patch_map

    def compute_average_fraction(self, step: int) -> float:
        return 1 / (1 + self.average_window * step)

    def _compute_patch_loss(self, network: PatchMap, batch: Pairs, generator: Generator) -> Tensor:
        count, radius = len(batch.x_0), network.receptive_radius
        if self.critic is None:
            images = batch.x_0, batch.x_1
            x_0, x_1 = sample_patches(images, count, self.patch, network.margin, generator)
            y, x_1 = network.apply_filter(x_0), trim_border(x_1, network.margin - radius)
            # Half of the samples get t = 0, the only time that the default single step evaluates.
            t = torch.rand(count, generator=generator, device=y.device).mul(2).sub(1).relu() ** 2
            velocity = network.compute_velocity(y.lerp(x_1, t.view(-1, 1, 1, 1)), t)
            return mse_loss(velocity, trim_border(x_1 - y, radius))
        inputs = network.apply_zoom(batch.x_0)
        (x_0,) = sample_patches([inputs], count, self.patch, network.margin, generator)
        (real,) = sample_patches([batch.x_1], count, self.patch, 0, generator)
        y = network.apply_filter(x_0)
        displacement, y = network.compute_velocity(y, y.new_zeros(1)), trim_border(y, radius)
        generated = (y + displacement).clamp(*network.bounds)
        cost = displacement.square().mean() + self.edge_weight * compute_edge_loss(y, generated)
        return self.cost * cost + self.critic.compute_adversarial_loss(generated, real)


def compute_edge_loss(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the mean squared fraction of the inputs' edge magnitude that the outputs have lost.

    The loss is relative, so it preserves pale shapes, which would otherwise be erased when the
    target has more background than the source.

    Args:
        inputs: Patches `(n, channels, height, width)`.
        outputs: Their translations, of the same shape.
    """
    if min(inputs.shape[2:]) < MIN_EDGE_LOSS_SIDE:
        return inputs.new_zeros(())
    input_edges = _compute_edge_magnitude(inputs)
    reduction = (input_edges - _compute_edge_magnitude(outputs)).relu()
    return (reduction / (input_edges + FAINT_EDGE_MAGNITUDE)).square().mean()


def _compute_edge_magnitude(x: Tensor) -> Tensor:
    x = avg_pool2d(x, 2)  # Pixel noise must not count as edges.
    squares = x.diff(dim=2)[..., 1:].square() + x.diff(dim=3)[..., 1:, :].square()
    return (avg_pool2d(squares.mean(1, True), 2, 1) + 1e-4).sqrt()
