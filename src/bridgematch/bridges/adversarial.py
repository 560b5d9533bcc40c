"""The model that adversarial bridge matching fits."""

import math
from collections.abc import Sequence
from copy import deepcopy

from torch import Generator, Tensor, nn

from bridgematch.bridges.model import NetworkModel, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.nn.endpoint_sampler import EndpointSampler
from bridgematch.nn.registry import describe_network, load_weights, restore_network

MAX_CALLS = 4
NO_DRIFT = "method='asbm' learns no drift or volatility. Use method='dsbm_imf'."


class AdversarialModel(NetworkModel[EndpointSampler]):
    """Samples with the trained generators, in `calls` network evaluations."""

    kind, capabilities, elements_per_sample = "adversarial", (), 64

    def check_options(self, options: SamplingOptions) -> None:
        super().check_options(options)
        if options.reverse and len(self.network.networks) == 1:
            raise UnsupportedError(
                "reverse=True needs a backward generator, and this model was fitted with "
                "backward=False. Fit again with method='asbm', which trains both by default."
            )

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        return self.network.sample(x, times, options.reverse, generator)

    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        raise UnsupportedError(NO_DRIFT)

    def volatility(self, t: float, x: Tensor) -> Tensor:
        raise UnsupportedError(NO_DRIFT)

    def get_state(self) -> State:
        sampler = self.network
        config = {"calls": sampler.calls, "eps": sampler.eps, "backward": len(sampler.networks) > 1}
        return config | describe_network(sampler.networks[0]), sampler.state_dict()

    @classmethod
    def from_state(
        cls, state: State, shape: tuple[int, ...], network: nn.Module | None
    ) -> "AdversarialModel":
        config, tensors = state
        if config["calls"] not in range(1, MAX_CALLS + 1) or not 0 <= config["eps"] < math.inf:
            raise ValueError("calls or eps is out of range")
        network = restore_network(state, shape, network)
        networks = [deepcopy(network) for _ in range(2 if config["backward"] else 1)]
        return cls(load_weights(EndpointSampler(networks, config["calls"], config["eps"]), tensors))
