"""The interface of a fitted model, which works in normalised coordinates on times in [0, 1]."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from torch import Generator, Tensor, nn

from bridgematch import bridges
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.runtime.discovery import find_registered_class

type LogDensity = Callable[[Tensor], Tensor]  # maps samples (n, ...) to log-densities (n,)
State = tuple[dict[str, Any], dict[str, Tensor]]  # a JSON header, and tensors by name


class Model(ABC):
    """A fitted process dX = α(t, X) dt + σ(t, X) dW.

    Every tensor argument has the model's `dtype`, and is on its `device`.

    Attributes:
        kind: The name of the subclass in a model file. Defining it registers the subclass.
        dtype: The type that the model computes in.
        capabilities: The groups of `SamplingOptions` that `sample` supports, and
            "per_sample_time" if `drift` accepts a tensor of times.
        beta: The Schrödinger–Bass β, which is infinite for every other process.
        registry: The subclasses by `kind`. A model file can only select among these.
    """

    kind: ClassVar[str]
    dtype: ClassVar[torch.dtype]
    capabilities: ClassVar[tuple[str, ...]]
    beta = math.inf
    registry: ClassVar[dict[str, type["Model"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "kind"):
            Model.registry.setdefault(cls.kind, cls)

    @staticmethod
    def get_kind_class(kind: object) -> type["Model"]:
        """Return the subclass whose name is `kind`, from any module of this package."""
        return find_registered_class("kind of model", kind, Model.registry, bridges)

    def check_options(self, options: SamplingOptions) -> None:
        """Raise `UnsupportedError` if `options` requests something that this model cannot do."""
        options.check_supported(self.kind, self.capabilities)

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device of the model's tensors."""

    @property
    @abstractmethod
    def elements_per_sample(self) -> int:
        """The approximate working memory for sampling one input, in tensor elements."""

    @property
    def constant_variance(self) -> float | None:
        """The variance ε per unit time if σ = √ε I everywhere, and otherwise None."""
        return None

    @abstractmethod
    def to(self, device: torch.device) -> "Model":
        """Return this model on `device`."""

    @abstractmethod
    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        """Sample one path from each input.

        Args:
            x: The initial states, (n, ...).
            times: Distinct times, ordered along the direction of travel.
            options: The direction and the sampler, which `check_options` has accepted.
            generator: The source of the noise. With None, torch's global generator is used.

        Returns:
            The states at `times`, (len(times), n, ...).
        """

    @abstractmethod
    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        """Evaluate the drift α. A conditional model takes `condition` (n, ...) as well.

        Args:
            t: The time. With the capability "per_sample_time", it may be a tensor (n,).
            x: The states, (n, ...).
            reverse: Whether to use the reverse process.

        Returns:
            The drift along the direction of travel, (n, ...).
        """

    @abstractmethod
    def volatility(self, t: float, x: Tensor) -> Tensor:
        """Return the volatility σ (n, d, d) at time `t` and states `x` (n, ...) of d elements."""

    def log_prob(
        self,
        x: Tensor,
        source_log_prob: LogDensity,
        options: SamplingOptions,
        generator: Generator | None = None,
    ) -> Tensor:
        """Compute the log-density of the probability-flow ODE at time 1.

        Args:
            x: Samples at time 1, (n, ...).
            source_log_prob: The log-density at time 0.
            options: The solver and the divergence estimator.
            generator: The source of a stochastic estimator's noise.

        Returns:
            The log-densities (n,).
        """
        raise UnsupportedError(
            f"A {self.kind} model does not support log_prob with source_log_prob. Use an ODE "
            "method, such as otcfm. A mixture supports log_prob(y, given=x)."
        )

    def conditional_log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        """Return the transition log-densities (n,) of `x_1` given `x_0`, both (n, ...)."""
        raise UnsupportedError(
            f"A {self.kind} model does not support log_prob(given=...). Use light_sbb or light_sb."
        )

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        """Return whether `sample` with `options.mean == 1` gives the exact conditional mean."""
        return False

    def sample_traceable(self, x: Tensor) -> Tensor:
        """Sample the states at time 1 from `x` (n, ...), without data-dependent control flow."""
        return self.sample(x, [1.0], SamplingOptions(), None)[0]

    @abstractmethod
    def get_state(self) -> State:
        """Return the header and the tensors from which `from_state` rebuilds the model."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, shape: tuple[int, ...], network: nn.Module | None) -> "Model":
        """Rebuild a stored model.

        Args:
            state: The result of `get_state`.
            shape: The shape of one sample.
            network: The caller's architecture, if the model was fitted with a custom network.

        Returns:
            The model, on the CPU.
        """


class NetworkModel[N: nn.Module](Model):
    """A model whose weights are those of a torch module.

    Args:
        network: The module, which is frozen and put in evaluation mode.
    """

    dtype = torch.float32

    def __init__(self, network: N) -> None:
        self._requires_grad = [parameter.requires_grad for parameter in network.parameters()]
        self.network = network.eval().requires_grad_(False)

    def copy_trainable_network(self) -> N:
        """Return a CPU copy for fine-tuning. Parameters that the caller froze stay frozen."""
        network = deepcopy(self.network).cpu().train()
        for parameter, requires_grad in zip(network.parameters(), self._requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
        return network

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def to(self, device: torch.device) -> Self:
        self.network.to(device)
        return self
