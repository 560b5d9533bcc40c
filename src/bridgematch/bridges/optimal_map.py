"""A fitted optimal map T, under which samples follow straight lines: x_t = (1 − t) x + t T(x)."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.model import NetworkModel, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.potentials.brenier import BrenierMap


class OptimalMapModel(NetworkModel[BrenierMap]):
    """The model of `neural_ot`. Each direction is one network evaluation."""

    kind, capabilities = "map", ()

    @property
    def elements_per_sample(self) -> int:
        return self.network.width * self.network.depth

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        transport = self.network.inverse if options.reverse else self.network
        terminal = transport(x.flatten(1)).view_as(x)
        return torch.stack([x.lerp(terminal, 1 - t if options.reverse else t) for t in times])

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        return True

    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        if x.requires_grad:
            raise UnsupportedError(
                "The drift of method='neural_ot' is not differentiable, but x has "
                "requires_grad=True. Detach x, or use method='otcfm'."
            )
        velocity = self.network.compute_velocity(t, x.flatten(1)).view_as(x)
        return -velocity if reverse else velocity

    def volatility(self, t: float, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(len(x), self.network.dim, self.network.dim)

    def get_state(self) -> State:
        return {"width": self.network.width, "depth": self.network.depth}, self.network.state_dict()

    @classmethod
    def from_state(
        cls, state: State, shape: tuple[int, ...], network: nn.Module | None
    ) -> "OptimalMapModel":
        config, tensors = state
        if not 0 < config["depth"] <= len(tensors):
            raise ValueError("its network's depth does not match its weights")
        with torch.device("meta"):  # Allocate nothing until the file's sizes have been checked.
            brenier = BrenierMap(math.prod(shape), config["width"], config["depth"])
        shapes = [
            {k: x.shape for k, x in weights.items()} for weights in (tensors, brenier.state_dict())
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("its weights do not fit its network")
        brenier.load_state_dict(tensors, assign=True)
        return cls(brenier)
