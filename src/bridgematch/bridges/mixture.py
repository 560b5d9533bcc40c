"""The fitted model of the mixture family, which samples exactly and needs no solver.

A draw inverts the Bass map at the initial time, samples the Schrödinger bridge Y in closed form,
and applies the Bass map at each requested time. In reverse, a second mixture samples Y.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.conditional_mean import centre_draws
from bridgematch.bridges.model import Model, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.maths.paths import sample_brownian_bridge
from bridgematch.potentials.mixture.mixed_precision import MixedPrecisionPotential
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed
from bridgematch.transforms.scaling import Scaling

FINITE_DIFFERENCE_STEP = 1e-6  # in time


@dataclass(frozen=True)
class ReverseProcess:
    """The Schrödinger bridge from Y_1 to Y_0. Its own time is 1 − t.

    Attributes:
        potential: its potential, with β = ∞.
        scaling: the map from the forward model's coordinates to those of `potential`.
    """

    potential: MixturePotential
    scaling: Scaling

    def sample(self, y_1: Tensor, times: Sequence[float], generator: Generator | None) -> Tensor:
        """Return Y, (T, n, d), at T decreasing `times`, given Y_1 = `y_1` (n, d)."""
        own_times = [1 - t for t in times]
        path = self.potential.sample_path(self.scaling.forward(y_1, 0.0), own_times, generator)
        return self._denormalise(path, own_times)

    def compute_mean_path(self, y_1: Tensor, times: Sequence[float]) -> Tensor:
        """Return E[Y_t | Y_1 = `y_1`], (T, n, d), at T `times`."""
        own_times = [1 - t for t in times]
        path = self.potential.compute_mean_path(self.scaling.forward(y_1, 0.0), own_times)
        return self._denormalise(path, own_times)

    def compute_drift(self, t: float, y: Tensor) -> Tensor:
        """Return the drift (n, d) of Y toward time 0, at Y_t = `y` (n, d)."""
        scaling = self.scaling
        drift = self.potential.compute_drift(1 - t, scaling.forward(y, 1 - t))
        mean_drift = scaling.compute_shift(1) - scaling.compute_shift(0)
        return scaling.denormalise_vector(drift) + mean_drift.to(y.device)

    def _denormalise(self, path: Tensor, own_times: Sequence[float]) -> Tensor:
        states = zip(path, own_times, strict=True)
        return torch.stack([self.scaling.inverse(z, t) for z, t in states])


class MixtureModel(Model):
    """A Schrödinger–Bass bridge with a mixture potential.

    Args:
        potential: the forward potential.
        reverse_process: the process for `reverse=True`, if one was fitted.
        uses_mixed_precision: whether draws may use `MixedPrecisionPotential`. A file without this
            key does not, so that a seed gives the draws that it gave when the file was written.
    """

    kind, capabilities = "mixture", ("underlying",)
    dtype = torch.float64

    def __init__(
        self,
        potential: MixturePotential,
        reverse_process: ReverseProcess | None = None,
        uses_mixed_precision: bool = True,
    ) -> None:
        self.potential, self.beta = potential.to(self.dtype), potential.beta
        self.uses_mixed_precision = uses_mixed_precision
        self._sampling_potential = self._prepare_for_sampling(self.potential)
        self.reverse_process = reverse_process and replace(
            reverse_process, potential=self._prepare_for_sampling(reverse_process.potential)
        )

    @property
    def device(self) -> torch.device:
        return self.potential.start.device

    @property
    def elements_per_sample(self) -> int:
        # This sets the chunk size, and with it the draws that a seed gives.
        component_count, dim = self.potential.start.shape
        if self.potential.axes is None:
            return component_count + dim
        return component_count + (dim**2 // 8 if self.potential.uses_sparse_kernels else dim**2)

    def to(self, device: torch.device) -> "MixtureModel":
        return MixtureModel(
            self.potential.to(device), self.reverse_process, self.uses_mixed_precision
        )

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        return not options.reverse or options.underlying or math.isinf(self.beta)

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        # A draw's noise hides float32's rounding errors, but a mean or the identity of Y does not.
        is_exact = options.mean or options.underlying
        potential = self.potential if is_exact else self._sampling_potential
        initial_time, initial_x = float(options.reverse), x.flatten(1)
        if options.reverse:
            y = potential.invert_bass_map(1.0, initial_x)
            reverse_process = self._get_reverse_process()
            path = reverse_process.sample(y, times, generator)
            if options.mean:
                path = centre_draws(path, reverse_process.compute_mean_path(y, times), options.mean)
        else:
            y, y_1 = potential.sample_endpoints(initial_x, generator)
            path = sample_brownian_bridge(y, y_1, times, potential.eps, generator)
        if not options.underlying:
            states = [
                initial_x if t == initial_time else potential.apply_bass_map(t, y_t)
                for t, y_t in zip(times, path, strict=True)
            ]
            path = torch.stack(states)
        if options.mean and not options.reverse:
            # The drift is a martingale, so the mean of X is parallel to the mean of Y.
            shift = 0 if options.underlying else initial_x - y
            path = centre_draws(path, potential.compute_mean_path(y, times) + shift, options.mean)
        return path.reshape(len(times), *x.shape)

    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        if not reverse:
            return self.potential.compute_drift(t, x.flatten(1)).reshape(x.shape)
        y = self.potential.invert_bass_map(t, x.flatten(1))
        drift = self._get_reverse_process().compute_drift(t, y)
        if math.isfinite(self.beta):
            drift = drift + self._compute_ito_correction(t, y.T, drift.T).T
        return drift.reshape(x.shape)

    def conditional_log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        return self.potential.log_prob(x_1.flatten(1), x_0.flatten(1))

    def volatility(self, t: float, x: Tensor) -> Tensor:
        return self.potential.compute_volatility(t, x.flatten(1))

    def sample_traceable(self, x: Tensor) -> Tensor:
        potential = self.potential
        y_0 = potential.get_bass_map(0.0).invert_traceably(x.flatten(1).T).T
        return potential.apply_bass_map(1.0, potential.sample_endpoint(y_0)).reshape(x.shape)

    def get_state(self) -> State:
        beta = None if math.isinf(self.beta) else self.beta  # JSON has no infinity.
        config, tensors = {"eps": self.potential.eps, "beta": beta}, self.potential.tensors
        config["mixed_precision"] = self.uses_mixed_precision
        if reverse_process := self.reverse_process:
            config["backward_scale"] = reverse_process.scaling.scale
            tensors |= add_prefix("backward.model.", reverse_process.potential.tensors)
            tensors |= add_prefix("backward.scaling.", reverse_process.scaling.tensors)
        return config, tensors

    @classmethod
    def from_state(
        cls, state: State, shape: tuple[int, ...], network: nn.Module | None
    ) -> "MixtureModel":
        (config, tensors), dim = state, math.prod(shape)
        forward_tensors = {key: x for key, x in tensors.items() if not key.startswith("backward.")}
        potential = _read_potential(forward_tensors, dim, config["eps"], config["beta"] or math.inf)
        uses_mixed_precision = bool(config.get("mixed_precision"))
        if "backward_scale" not in config:
            return cls(potential, None, uses_mixed_precision)
        scaling_tensors = extract_prefixed("backward.scaling.", tensors)
        scaling = Scaling(scale=config["backward_scale"], **scaling_tensors)
        scaling.forward(potential.start, 0.0)  # This raises now if the shapes disagree.
        reverse_tensors = extract_prefixed("backward.model.", tensors)
        eps = config["eps"] / scaling.scale**2
        reverse_potential = _read_potential(reverse_tensors, dim, eps, math.inf)
        return cls(potential, ReverseProcess(reverse_potential, scaling), uses_mixed_precision)

    def _prepare_for_sampling(self, potential: MixturePotential) -> MixturePotential:
        """Return `potential` on this model's device, in the precision that draws use."""
        potential = potential.to(self.dtype).to(self.device)
        if not self.uses_mixed_precision:
            return potential
        return MixedPrecisionPotential.from_potential(potential)

    def _get_reverse_process(self) -> ReverseProcess:
        if self.reverse_process is None:
            raise UnsupportedError(
                "reverse=True needs a backward model, and this mixture has none. "
                "Fit with backward=true, and use the finished fit instead of a checkpoint."
            )
        return self.reverse_process

    def _compute_ito_correction(self, t: float, y: Tensor, drift: Tensor) -> Tensor:
        """Return the reverse drift of X − Y = ∇u_t(Y)/β, given that of Y. Points are columns.

        In Itô's formula, the potential's PDE replaces ε ∇Δu/2 by −∂∇u/∂t − ∇²u ∇u.
        """
        u = self.potential.build_quadratics(t)
        later, earlier = (
            self.potential.build_quadratics(t + step).compute_gradient(y)
            for step in (FINITE_DIFFERENCE_STEP, -FINITE_DIFFERENCE_STEP)
        )
        weights = u.compute_weights(y)
        gradient = u.mix_gradients(y, weights)
        hessian_term = u.build_hessian_operator(y, weights, gradient)(drift - gradient)
        return (hessian_term - (later - earlier) / FINITE_DIFFERENCE_STEP) / self.beta


def _read_potential(
    tensors: dict[str, Tensor], dim: int, eps: float, beta: float
) -> MixturePotential:
    """Build a potential from the tensors of a model file, or raise `ValueError`."""
    arguments: dict[str, Any] = {"axes": None} | tensors
    potential = MixturePotential(**arguments, eps=eps, beta=beta)
    count = len(potential.offset)
    for key, tensor in tensors.items():
        expected = {"offset": (count,), "axes": (count, dim, dim)}.get(key, (count, dim))
        if tensor.shape != expected:
            raise ValueError(f"its tensor {key} has shape {tuple(tensor.shape)}, not {expected}")
    if not (count and 0 < eps < math.inf and beta > 0):
        raise ValueError(f"its mixture has components={count}, eps={eps} and beta={beta}")
    return potential
