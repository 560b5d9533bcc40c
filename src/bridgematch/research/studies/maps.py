"""Modules that replace a learned bridge by a single map, which each phase fits from scratch."""

from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Generator, Tensor, nn

from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import fork_global_rng
from bridgematch.training.matching import MatchingModule
from bridgematch.training.optimisation import Optimisation

type Map = Callable[[Tensor], Tensor]


class ExactMapModule(MatchingModule):
    """Solves for the map between the marginals of the current pairs, in one step per phase.

    Args:
        fit_map: returns the map from the samples of its first argument to those of its second.
        data: samples of both distributions.
        seed: the seed of all random draws.
    """

    def __init__(self, fit_map: Callable[[Tensor, Tensor], Map], data: Pairs, seed: int = 0):
        super().__init__(data, Optimisation(steps=1, lr=0.0, batch_size=1), seed)
        self.fit_map = fit_map
        self.maps: dict[bool, Map] = {}
        self.placeholder = nn.Parameter(torch.zeros(()))  # Lightning counts an optimiser's steps.

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        pairs = self.samplers[reverse].pairs
        self.maps[reverse] = self.fit_map(pairs.origin(reverse), pairs.get_destination(reverse))
        return 0 * self.placeholder

    def simulate(self, x: Tensor, reverse: bool, generator: Generator) -> Pairs:
        return Pairs(x, x).with_destination(reverse, self.maps[reverse](x))


class DirectMapModule(MatchingModule):
    """Regresses each pair's terminal sample on its initial one.

    Args:
        forward: the network from source to target.
        backward: the network from target to source.
        data: the pairs of the first phase.
        optimisation: the number of steps, the batch size and the optimiser.
        seed: the seed of all random draws.
    """

    def __init__(
        self,
        forward: nn.Module,
        backward: nn.Module,
        data: Pairs,
        optimisation: Optimisation,
        seed: int = 0,
    ) -> None:
        super().__init__(data, optimisation, seed)
        self.maps = nn.ModuleList([forward, backward])

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        predicted = self.maps[reverse](batch.origin(reverse))
        return nn.functional.mse_loss(predicted, batch.get_destination(reverse))

    @torch.no_grad()
    def simulate(self, x: Tensor, reverse: bool, generator: Generator) -> Pairs:
        return Pairs(x, x).with_destination(reverse, self.maps[reverse](x))


class NetworkReset(Callback):
    """Reinitialises the weights and the optimiser's state before each phase, as the paper does."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        module, step = cast(MatchingModule, pl_module), trainer.global_step
        if step % module.optimisation.steps or step >= module.total_steps:
            return
        trainer.optimizers[0].state.clear()
        with fork_global_rng(module.seed, "fresh", step, device=module.device):
            for layer in module.modules():
                if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                    layer.reset_parameters()
