"""The Lightning module of adversarial bridge matching.

The remainder of a Schrödinger bridge, from any time t, is itself a Schrödinger bridge. So each call
of the generator, y = x_t + G(x_t, t, z), minimises

    cost × E |y − x_t|² / (1 − t)  +  an adversarial divergence between y and the target.

The states x_t lie on Brownian bridges between the current pairs, which `IterativeMatching`
regenerates. G starts at zero, so the first pairs are the identity coupling.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.adversarial import AdversarialModel
from bridgematch.data.samplers import PairSampler
from bridgematch.maths.pairs import Pairs
from bridgematch.nn.discriminator import ImageDiscriminator
from bridgematch.nn.endpoint_sampler import EndpointSampler
from bridgematch.runtime.devices import compute_chunk_size
from bridgematch.runtime.randomness import sample_normal_like
from bridgematch.training.execution import EAGER, Execution
from bridgematch.training.matching import LossValue
from bridgematch.training.network_module import NetworkModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.optimisers import Muon
from bridgematch.transforms.augmentation import PARAMETER_COUNT, augment_images

DISCRIMINATOR_BETAS = 0.0, 0.99  # Momentum makes the two players oscillate.


class AdversarialModule(NetworkModule):
    """Trains `generators` against `discriminator`. Their moving average, `average`, transports.

    Args:
        generators: the forward generator, and optionally the backward one.
        discriminator: with one set of heads for each direction.
        data: images of both distributions.
        optimisation: the generators' optimiser settings, and the schedule of both networks.
        cost: the weight of the transport cost.
        discriminator_lr: Adam's peak learning rate for the discriminator.
        augment: whether the discriminator sees randomly shifted and recoloured images.
        seed: the seed of the batches and the noise.
        validation: held-out images.
        average_window: the span of the weight average, as a fraction of the steps so far.
        execution: whether the step is compiled, and whether it is replayed as CUDA graphs.
        flip: whether each image is mirrored horizontally with probability 1/2.
    """

    def __init__(
        self,
        generators: EndpointSampler,
        discriminator: ImageDiscriminator,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        cost: float = 0.2,
        discriminator_lr: float = 0.004,
        augment: bool = False,
        seed: int = 0,
        validation: Pairs | None = None,
        *,
        average_window: float = 0.04,
        execution: Execution = EAGER,
        flip: bool = False,
    ) -> None:
        super().__init__(data, optimisation, seed, None, validation, execution=execution, flip=flip)
        self.average_window = average_window
        self.generators, self.discriminator = generators, discriminator
        self.average = deepcopy(generators).requires_grad_(False)
        self.cost, self.discriminator_lr, self.augment = cost, discriminator_lr, augment
        # A single call starts from real samples alone, so needs no generated pairs.
        self.trains_on_generated_pairs = generators.calls > 1

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "discriminator": self.discriminator,
            "cost": self.cost,
            "discriminator_lr": self.discriminator_lr,
            "augment": self.augment,
            "average_window": self.average_window,
        }

    @classmethod
    def rebuilt(cls, model: AdversarialModel) -> dict[str, Any]:
        return {"generators": model.copy_trainable_network()}

    def model(self) -> AdversarialModel:
        return AdversarialModel(deepcopy(self.average).requires_grad_())

    def get_default_optimiser(self) -> type[Muon]:
        return Muon

    def get_parameter_groups(self) -> list[Any]:
        generator, discriminator = (
            {"params": [p for p in network.parameters() if p.requires_grad]}
            for network in (self.generators, self.discriminator)
        )
        adam = {"lr": self.discriminator_lr, "betas": DISCRIMINATOR_BETAS, "orthogonalise": False}
        return [generator, discriminator | ({} if self.optimisation.optimiser else adam)]

    def get_averaged_networks(self, reverse: bool) -> tuple[nn.Module, nn.Module]:
        return self.average.networks[reverse], self.generators.networks[reverse]

    def compute_average_fraction(self, step: int) -> float:
        return 1 / (1 + self.average_window * (step % self.optimisation.steps))

    def direction_state(self, reverse: bool) -> dict[str, Tensor]:
        return self.average.networks[reverse].state_dict()

    @torch.no_grad()
    def simulate(self, x: Tensor, reverse: bool, generator: Generator) -> Pairs:
        chunks = x.split(compute_chunk_size(x[0].numel(), x.device))
        with self.trainer.precision_plugin.forward_context():
            endpoints = [
                self.average.sample(c, [float(not reverse)], reverse, generator) for c in chunks
            ]
        return Pairs(x, x).with_destination(reverse, torch.cat(endpoints, 1)[0])

    def get_active_samplers(self) -> list[PairSampler]:
        return [*super().get_active_samplers(), *filter(None, [self.sampler])]

    def draw(self, position: int) -> Pairs:
        """Return 2n samples: n pairs of the current coupling, then n pairs of real images."""
        assert self.sampler is not None
        (reverse,) = self.directions
        real, coupled = (
            sampler.draw_pairs(self.batch_rows, position, self.create_generator)
            for sampler in (self.sampler, self.samplers.get(reverse, self.sampler))
        )
        return _append_real_samples(coupled, real)

    def draw_loss_inputs(self, batch: Any, reverse: bool, generator: Generator) -> tuple[Any, ...]:
        x, calls = batch.x_0.chunk(2)[0], self.generators.calls
        # Each call gets an equal part of the batch, up to a remainder that rotates at random.
        offset = torch.randint(calls, (1,), generator=generator, device=x.device)
        elapsed = ((torch.arange(len(x), device=x.device) + offset) % calls).to(x.dtype) / calls
        noise = sample_normal_like(x.expand(2, *x.shape), generator)
        parameters = x.new_empty(2, len(x), PARAMETER_COUNT).uniform_(-1, 1, generator=generator)
        t = 1 - elapsed if reverse else elapsed
        return batch, t, noise, reverse, parameters if self.augment else None

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> LossValue:
        """Return both networks' losses, which need not decrease as the outputs improve."""
        batch = _append_real_samples(
            self.simulate(batch.origin(reverse), reverse, generator), batch
        )
        return self.compute_loss(*self.draw_loss_inputs(batch, reverse, generator))

    def compute_loss(
        self,
        batch: Pairs,
        t: Tensor,
        noise: Tensor,
        reverse: bool = False,
        augmentation: Tensor | None = None,
    ) -> LossValue:
        """Compute the losses of the generator and the discriminator.

        Args:
            batch: the 2n samples of `draw`, each (channels, height, width).
            t: the times (n,), which are multiples of 1 / calls.
            noise: (2, n, channels, height, width), for the Brownian bridge and the generator.
            reverse: the direction.
            augmentation: (2, n, PARAMETER_COUNT), for the generated and the real images.

        Returns:
            The scalar terms "cost", "generator" and "discriminator". Their sum is minimised.
        """
        count, times = len(t), t.view(-1, 1, 1, 1)
        std = (self.generators.eps * times * (1 - times)).sqrt()
        x_t = torch.lerp(batch.x_0[:count], batch.x_1[:count], times) + std * noise[0]
        generated = self.generators.predict_endpoint(x_t, t, noise[1], reverse)
        real = batch.get_destination(reverse)[count:]
        transport_cost = ((generated - x_t).square() / (times if reverse else 1 - times)).mean()
        if augmentation is not None:
            generated = augment_images(generated, augmentation[0])
            real = augment_images(real, augmentation[1])
        generator_loss, discriminator_loss = self.discriminator(generated, real, reverse)
        return {
            "cost": self.cost * transport_cost,
            "generator": generator_loss,
            "discriminator": discriminator_loss,
        }


def _append_real_samples(coupled: Pairs, real: Pairs) -> Pairs:
    return Pairs(torch.cat([coupled.x_0, real.x_0]), torch.cat([coupled.x_1, real.x_1]))
