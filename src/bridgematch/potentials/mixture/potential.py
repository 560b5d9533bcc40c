"""The mixture potential u_t = ε log h_t of Light SB and Light SBB.

Component k is a Gaussian bridge that maps `start` to `end` on average. It has the drift
α = end − start and a matrix S > 1/(1 + β). With y_t = start + (t − 1/β) α and E = 1 + t (S − 1),

    q_k(t, y) = a + (t − 1/β)|α|²/2 − (ε/2) log det E
                + α·(y − y_t) + ½ (y − y_t)ᵀ (S − 1) E⁻¹ (y − y_t)
    u_t(y)    = ε logsumexp_k(q_k / ε)

solves ∂u/∂t + |∇u|²/2 + (ε/2) Δu = 0. The bound on S makes u_t + (β/2)|y|² strictly convex, so the
Bass map X_t = Y_t + ∇u_t(Y_t)/β is invertible. Given Y_0, draw k from softmax(q_k(0, Y_0)/ε). Then
Y_1 ~ N(y_1 + S (Y_0 − y_0), ε S), and between the endpoints Y is a Brownian bridge.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Generator, Tensor

from bridgematch.maths.paths import sample_brownian_bridge
from bridgematch.potentials.mixture.bass import BassMap
from bridgematch.potentials.mixture.quadratics import Quadratics
from bridgematch.potentials.mixture.sparse_quadratics import MIN_SPARSE_DIM, SparseQuadratics
from bridgematch.runtime.randomness import sample_normal_like


@dataclass(frozen=True)
class MixturePotential:
    """A Schrödinger–Bass bridge in closed form. Points are rows, of shape (n, d).

    Attributes:
        start: each component's reference point at t = 0, (K, d).
        end: the mean of X_1 given X_0 = `start`, within that component, (K, d).
        excess: the eigenvalues of S − 1/(1 + β), all positive, (K, d).
        offset: the offsets a, which are ε times the log-weights at `start`, (K,).
        axes: the eigenvectors of S as columns, (K, d, d), or None if every S is diagonal.
        eps: the reference variance ε.
        beta: the volatility penalty β, which may be infinite.
    """

    start: Tensor
    end: Tensor
    excess: Tensor
    offset: Tensor
    axes: Tensor | None
    eps: float
    beta: float

    @property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues of the matrices S, (K, d)."""
        return self.excess + 1 / (1 + self.beta)

    @property
    def uses_sparse_kernels(self) -> bool:
        """Whether `build_quadratics` returns `SparseQuadratics` for a single time."""
        is_large = self.axes is not None and self.start.shape[1] >= MIN_SPARSE_DIM
        return is_large and self.start.is_cpu and not torch.compiler.is_exporting()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        tensors = {"start": self.start, "end": self.end, "excess": self.excess}
        tensors["offset"] = self.offset
        return tensors if self.axes is None else tensors | {"axes": self.axes}

    def to(self, device_or_dtype: torch.device | torch.dtype) -> Self:
        """Return a detached copy on that device, or with that dtype."""
        return self._map_tensors(lambda tensor: tensor.detach().to(device_or_dtype))

    def select_components(self, indices: Tensor) -> Self:
        """Return the potential that has only the components at `indices`."""
        return self._map_tensors(lambda tensor: tensor[indices.to(tensor.device)])

    def build_quadratics(self, t: float | Tensor) -> Quadratics:
        """Build the function u_t.

        Args:
            t: a time in [0, 1], or T times of shape (T, 1, 1).

        Returns:
            u_t, with a leading dimension of size T if there are several times.
        """
        eigenvalues, drift = self.eigenvalues, self.end - self.start
        interpolated = (1 - t) + t * eigenvalues
        shifted_time = t - 1 / self.beta
        value = (shifted_time * drift.square() - self.eps * interpolated.log()).sum(-1) / 2
        centre, curvature = self.start + shifted_time * drift, (eigenvalues - 1) / interpolated
        is_sparse = self.uses_sparse_kernels and centre.ndim == 2
        quadratics_class = SparseQuadratics if is_sparse else Quadratics
        return quadratics_class(centre, self.offset + value, drift, curvature, self.axes, self.eps)

    def get_bass_map(self, t: float) -> BassMap:
        """Return the Bass map at time `t`. Those at the endpoints are cached."""
        if t not in (0, 1) or not self._can_cache:
            return BassMap(self.build_quadratics(t), self.beta)
        if t not in self._endpoint_maps:
            self._endpoint_maps[t] = BassMap(self.build_quadratics(t), self.beta)
        return self._endpoint_maps[t]

    def invert_bass_map(self, t: float, x: Tensor) -> Tensor:
        """Return Y_t, (n, d), given X_t = `x` (n, d)."""
        return self.get_bass_map(t).invert(x.T.contiguous()).T

    def apply_bass_map(self, t: float, y: Tensor) -> Tensor:
        """Return X_t, (n, d), given Y_t = `y` (n, d)."""
        return self.get_bass_map(t).apply(y.T).T

    def compute_drift(self, t: float, x: Tensor) -> Tensor:
        """Return the drift α = ∇u_t(Y_t), (n, d), given X_t = `x` (n, d)."""
        return self._compute_gradient(t, self.invert_bass_map(t, x))

    def compute_volatility(self, t: float, x: Tensor) -> Tensor:
        """Return σ = √ε (I + ∇²u_t(Y_t)/β), (n, d, d), given X_t = `x` (n, d)."""
        return self.eps**0.5 * self.compute_jacobian(t, self.invert_bass_map(t, x))

    def compute_jacobian(self, t: float, y: Tensor) -> Tensor:
        """Return the Jacobian (n, d, d) of the Bass map at Y_t = `y` (n, d)."""
        identity = torch.eye(y.shape[1], dtype=y.dtype, device=y.device)
        return identity + self.get_bass_map(t).u.compute_hessians(y.T) / self.beta

    def compute_mean_path(self, y_0: Tensor, times: Sequence[float]) -> Tensor:
        """Compute E[Y_t | Y_0], which is a straight line because the drift is a martingale.

        Args:
            y_0: initial points (n, d).
            times: T times in [0, 1].

        Returns:
            The means, (T, n, d).
        """
        drift = self._compute_gradient(0.0, y_0)
        return torch.stack([y_0 + t * drift for t in times])

    def compute_envelope(self, t: float, x: Tensor) -> Tensor:
        """Return the Moreau envelope min_y u_t(y) + (β/2)|x − y|², (n,), at `x` (n, d)."""
        return self._compute_objective(t, x, self.invert_bass_map(t, x))

    def compute_component_weights(self, y_0: Tensor) -> Tensor:
        """Return the probability (K, n) of each component, given Y_0 = `y_0` (n, d)."""
        return self.get_bass_map(0.0).u.compute_weights(y_0.T)

    def log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        """Compute the log-density of X_1 given X_0, from Y's and the Bass map's Jacobian.

        Args:
            x_1: terminal points (n, d).
            x_0: initial points (n, d).

        Returns:
            The log-densities, (n,).
        """
        y_0, y_1 = self.invert_bass_map(0.0, x_0), self.invert_bass_map(1.0, x_1)
        increment = self.get_bass_map(1.0).u(y_1.T) - self.get_bass_map(0.0).u(y_0.T)
        log_density = (increment - (y_1 - y_0).square().sum(1) / 2) / self.eps
        log_density = log_density - x_0.shape[1] / 2 * math.log(2 * math.pi * self.eps)
        if math.isinf(self.beta):
            return log_density
        return log_density - self.compute_jacobian(1.0, y_1).logdet()

    def sample_endpoint(
        self, y_0: Tensor, generator: Generator | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Draw Y_1 given Y_0.

        Args:
            y_0: initial points (n, d).
            generator: the source of randomness.
            weights: `compute_component_weights(y_0)`, if it is known already.

        Returns:
            One draw for each point, (n, d).
        """
        u_0 = self.get_bass_map(0.0).u
        weights = self.compute_component_weights(y_0.detach()) if weights is None else weights
        cumulative = weights.T.contiguous().cumsum(1, dtype=y_0.dtype)
        uniform = torch.rand_like(cumulative[:, :1], generator=generator)
        indices = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]
        indices = indices.clamp_max(len(self.start) - 1)  # NaN weights would fail a CUDA assert.
        slopes, noise_scales = self._cached_matrices if self._can_cache else self._build_matrices()
        mean = u_0.multiply_selected(slopes, indices, y_0 - u_0.centre.index_select(0, indices))
        noise = u_0.multiply_selected(noise_scales, indices, sample_normal_like(y_0, generator))
        return (u_0.centre + u_0.slope).index_select(0, indices) + (mean + noise)

    def sample_endpoints(
        self, x_0: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return Y_0 and a draw of Y_1, each (n, d), given X_0 = `x_0` (n, d)."""
        y_0 = self.invert_bass_map(0.0, x_0)
        return y_0, self.sample_endpoint(y_0, generator)

    def sample_endpoint_with_cost(self, x_0: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Draw X_1 given X_0, with an unbiased estimate of the path's control cost.

        Args:
            x_0: initial points (n, d).
            generator: the source of randomness.

        Returns:
            The terminal points (n, d), and the costs (n,).
        """
        y_0, y_1 = self.sample_endpoints(x_0, generator)
        x_1, drift = self.apply_bass_map(1.0, y_1), self._compute_gradient(0.0, y_0)
        control_variate = (drift * (y_1 - y_0 - drift)).sum(1)  # Its mean is 0.
        increment = self._compute_objective(1.0, x_1, y_1) - self._compute_objective(0.0, x_0, y_0)
        return x_1, increment - control_variate

    def sample_path(
        self, y_0: Tensor, times: Sequence[float], generator: Generator | None = None
    ) -> Tensor:
        """Draw paths of Y.

        Args:
            y_0: initial points (n, d).
            times: T increasing times in [0, 1].
            generator: the source of randomness.

        Returns:
            Y at `times`, (T, n, d).
        """
        y_1 = self.sample_endpoint(y_0, generator)
        return sample_brownian_bridge(y_0, y_1, times, self.eps, generator)

    def sample_x_path(
        self, x_0: Tensor, times: Sequence[float], generator: Generator | None = None
    ) -> Tensor:
        """Draw paths of X.

        Args:
            x_0: initial points (n, d).
            times: T increasing times in [0, 1].
            generator: the source of randomness.

        Returns:
            X at `times`, (T, n, d).
        """
        y_0, y_1 = self.sample_endpoints(x_0, generator)
        path = sample_brownian_bridge(y_0, y_1, times, self.eps, generator)
        states = zip(times, path, strict=True)
        return torch.stack([self.apply_bass_map(t, y) if t else x_0 for t, y in states])

    @property
    def _can_cache(self) -> bool:
        """Whether tensors that are computed now remain valid in any later autograd mode."""
        is_special_mode = torch.compiler.is_exporting() or torch.is_inference_mode_enabled()
        return not (is_special_mode or self.offset.requires_grad)

    @cached_property
    def _endpoint_maps(self) -> dict[float, BassMap]:
        return {}

    @cached_property
    def _cached_matrices(self) -> tuple[Tensor, Tensor]:
        return self._build_matrices()

    def _build_matrices(self) -> tuple[Tensor, Tensor]:
        """Return the flattened matrices S and √(ε S) of the distribution of Y_1 given Y_0."""
        build_matrices, eigenvalues = self.get_bass_map(0.0).u.build_matrices, self.eigenvalues
        return build_matrices(eigenvalues), build_matrices((self.eps * eigenvalues).sqrt())

    def _compute_gradient(self, t: float, y: Tensor) -> Tensor:
        """Return ∇u_t, (n, d), at `y` (n, d)."""
        return self.get_bass_map(t).u.compute_gradient(y.T).T

    def _compute_objective(self, t: float, x: Tensor, y: Tensor) -> Tensor:
        """Return u_t(y) + (β/2)|x − y|², (n,)."""
        value = self.get_bass_map(t).u(y.T)
        return value if math.isinf(self.beta) else value + self.beta / 2 * (x - y).square().sum(1)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor."""
        changes: dict[str, Any] = {key: function(tensor) for key, tensor in self.tensors.items()}
        return replace(self, **changes)
