"""The Lightning module that fits the steps of a time series, by maximum likelihood.

From a single point, the dual objective of a Schrödinger bridge is the negative log-likelihood of
its terminal distribution, up to a constant.
"""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Generator, Tensor

from bridgematch.data.samplers import PairSampler
from bridgematch.maths.pairs import Pairs
from bridgematch.nn.step_network import StepNetwork
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.training.matching import MatchingModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.weight_average import MovingAverage

EVALUATION_COUNT = 20
MAX_HELD_OUT_TOKEN_COUNT, CHUNK_TOKEN_COUNT = 2**16, 2**13


class SeriesModule(MatchingModule):
    """Trains `network`, and retains the weight average that has the best held-out likelihood.

    Args:
        network: The network to train, in place.
        data: Steps whose `x_1` (n, d) is the residual and whose `condition` is the encoded past.
        optimisation: The number of steps, the batch size and the optimiser.
        held_out: Steps of the same form. If there are none, the last weight average is retained.
        ema: The decay of the weight average.
        seed: The seed of the batches.

    Attributes:
        best_network: The retained network.
        best_loss: Its held-out loss, in nats per step and channel.
    """

    best_loss: Tensor

    def __init__(
        self,
        network: StepNetwork,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        held_out: Pairs,
        ema: float,
        seed: int = 0,
    ) -> None:
        super().__init__(data, optimisation, seed)
        self.network, self.ema = network, ema
        self.average = deepcopy(network).requires_grad_(False)
        self.best_network = deepcopy(self.average)
        self.register_buffer("best_loss", torch.tensor(math.inf))
        self._held_out_chunks = []
        if count := len(held_out.x_1):
            token_count, generator = network.encoder.token_count, create_generator(seed, "held out")
            max_count = 1 + MAX_HELD_OUT_TOKEN_COUNT // token_count
            indices = subsample(torch.arange(count), max_count, generator)
            chunks = indices.split(1 + CHUNK_TOKEN_COUNT // token_count)
            self._held_out_chunks = list(map(held_out.select, chunks))

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        return _compute_losses(self.network, batch).mean()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._moving_average = MovingAverage(self.average, self.network)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        self._moving_average.update(max(1 - self.ema, 9 / (step + 10)))
        if (self.total_steps - step - 1) % math.ceil(self.total_steps / EVALUATION_COUNT):
            return
        if chunks := self._held_out_chunks:
            losses = [_compute_losses(self.average, chunk.to(self.device)) for chunk in chunks]
            loss = torch.cat(losses).mean()
            self.record(step=step + 1, **{"val/loss": float(loss)})
            if not loss < self.best_loss:
                return
            self.best_loss.copy_(loss)
        self.best_network.load_state_dict(self.average.state_dict())

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"ema": self.ema}


def _compute_losses(network: StepNetwork, steps: Pairs) -> Tensor:
    """Return the negative log-likelihood (n,) of each step, per channel."""
    losses: Tensor = -network(steps.condition).log_prob(steps.x_1) / steps.x_1.shape[1]
    return losses
