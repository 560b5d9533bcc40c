"""The log-sum-exp of K quadratics, which is a mixture potential at one time.

    q_k(y) = v_k + g_k·(y − c_k) + ½ (y − c_k)ᵀ H_k (y − c_k)
    u(y)   = ε logsumexp_k(q_k / ε),     w = softmax_k(q_k / ε)
    ∇u     = Σ w_k ∇q_k,                 ∇²u = Σ w_k H_k + Cov_w(∇q_k) / ε

Each q_k is linear in the F features (½ y yᵀ, y, 1), so every quantity is a matrix product with one
(K, F) matrix of coefficients. In this module points are columns, of shape (d, n), because that
layout vectorises when d is small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

type LinearOperator = Callable[[Tensor], Tensor]  # maps columns (d, n) to columns (d, n)

MIN_LOG2_WEIGHT = -70  # Smaller weights would produce subnormal numbers, which are slow.
FEATURE_BLOCK_NUMEL = 2**19  # The features of one block of points fit in the CPU cache.
MIN_BLOCK_SIZE = 256


@dataclass(frozen=True)
class Quadratics:
    """K quadratics and their log-sum-exp u. Leading dimensions, if any, index several times.

    Attributes:
        centre: the expansion points c_k, (..., K, d).
        value: the values v_k at those points, (..., K).
        slope: the gradients g_k at those points, (..., K, d).
        curvature: the eigenvalues of the Hessians H_k, (..., K, d).
        axes: the eigenvectors of H_k as columns, (K, d, d), or None if every H_k is diagonal.
        eps: the temperature ε.
    """

    centre: Tensor
    value: Tensor
    slope: Tensor
    curvature: Tensor
    axes: Tensor | None
    eps: float

    @property
    def dim(self) -> int:
        """The dimension d of a point."""
        return self.centre.shape[-1]

    @cached_property
    def hessians(self) -> Tensor:
        """The matrices H_k, flattened as by `build_matrices`."""
        return self.build_matrices(self.curvature)

    @cached_property
    def coefficients(self) -> Tensor:
        """The coefficients of the features in each q_k, (..., K, F)."""
        hessian_centre = self._multiply(self.hessians.mT, self.centre.mT).mT
        constant = self.value + (self.centre * (hessian_centre / 2 - self.slope)).sum(-1)
        linear = self.slope - hessian_centre
        return torch.cat([self._get_quadratic_coefficients(), linear, constant.unsqueeze(-1)], -1)

    def build_matrices(self, eigenvalues: Tensor) -> Tensor:
        """Build symmetric matrices that have the eigenvectors `axes`.

        Args:
            eigenvalues: (..., K, d).

        Returns:
            The flattened matrices (..., K, d²), or their diagonals (..., K, d) if `axes` is None.
        """
        if self.axes is None:
            return eigenvalues
        return ((self.axes * eigenvalues.unsqueeze(-2)) @ self.axes.mT).flatten(-2)

    def compute_features(self, y: Tensor) -> Tensor:
        """Return the features (..., F, n) of the points `y` (..., d, n)."""
        return torch.cat([self._outer(y / 2, y), y, torch.ones_like(y[..., :1, :])], -2)

    def compute_logits(self, y: Tensor) -> Tensor:
        """Return q_k / ε, (..., K, n), at the points `y` (..., d, n)."""
        return self._apply_coefficients(self.coefficients / self.eps, y)

    def compute_weights(self, y: Tensor) -> Tensor:
        """Return the weights w, (..., K, n), at the points `y` (..., d, n)."""
        if torch.is_grad_enabled() and (self.coefficients.requires_grad or y.requires_grad):
            logits = self.compute_logits(y)
            minima = logits.detach().amax(-2, keepdim=True) + MIN_LOG2_WEIGHT * math.log(2)
            return (logits + (minima - logits.detach()).relu_()).softmax(-2)
        return self.compute_weights_and_value(y)[0]

    def __call__(self, y: Tensor) -> Tensor:
        """Return u, (..., n), at the points `y` (..., d, n)."""
        return self.eps * self.compute_logits(y).logsumexp(-2)

    @torch.no_grad()
    def compute_weights_and_value(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Compute w and u without gradients, several times faster than `softmax` does.

        Args:
            y: points (..., d, n).

        Returns:
            The weights w (..., K, n) and the values u (..., n).
        """
        temperature = self.eps * math.log(2)
        logits = self._apply_coefficients(self.coefficients / temperature, y)
        maxima = logits.amax(-2, keepdim=True)
        powers = logits.sub_(maxima).clamp_min_(MIN_LOG2_WEIGHT).exp2_()
        sums = powers.sum(-2, keepdim=True)
        return powers.mul_(sums.reciprocal()), temperature * (maxima + sums.log2()).squeeze(-2)

    def compute_gradient(self, y: Tensor) -> Tensor:
        """Return ∇u, (..., d, n), at the points `y` (..., d, n)."""
        return self.mix_gradients(y, self.compute_weights(y))

    def mix_gradients(self, y: Tensor, weights: Tensor) -> Tensor:
        """Compute Σ_k weights_k ∇q_k(y).

        Args:
            y: points (..., d, n).
            weights: (..., K, n). They need not sum to 1.

        Returns:
            The weighted sums, (..., d, n).
        """
        mixed = self.coefficients[..., :-1].mT @ weights
        return self._multiply(mixed[..., : -self.dim, :], y) + mixed[..., -self.dim :, :]

    def build_mixed_operator(self, matrices: Tensor, weights: Tensor) -> LinearOperator:
        """Build the operator v → Σ_k weights_k M_k v, which has its own weights for each column.

        Args:
            matrices: the M_k, as `build_matrices` returns them.
            weights: (..., K, n).

        Returns:
            The operator on columns (..., d, n).
        """
        mixed = matrices.mT @ weights
        return lambda v: self._multiply(mixed, v)

    def multiply_selected(self, matrices: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        """Multiply each row by the symmetric matrix of one component.

        Args:
            matrices: the M_k, as `build_matrices` returns them for one time.
            indices: each row's component, (n,).
            rows: vectors (n, d).

        Returns:
            The products, (n, d).
        """
        selected = matrices.index_select(0, indices)
        if self.axes is None:
            return selected * rows
        return (selected.unflatten(1, (self.dim, self.dim)) * rows.unsqueeze(2)).sum(1)

    def prune_weights(self, weights: Tensor) -> Tensor:
        """Return `weights` (K, n), without those too small to affect a Newton direction.

        Dense products gain nothing from zeros, so this class keeps every weight.
        """
        return weights

    def build_hessian_operator(
        self, y: Tensor, weights: Tensor, gradient: Tensor
    ) -> LinearOperator:
        """Build the operator v → ∇²u(y) v without forming a matrix.

        Args:
            y: points (..., d, n).
            weights: w at `y`, (..., K, n).
            gradient: ∇u at `y`, (..., d, n).

        Returns:
            The operator on columns (..., d, n).
        """
        apply_mean_hessian = self.build_mixed_operator(self.hessians, weights)

        def apply_hessian(v: Tensor) -> Tensor:
            mean_derivative = (gradient * v).sum(-2, keepdim=True)
            features = torch.cat([self._outer(v, y), v, -mean_derivative], -2) / self.eps
            # These are the derivatives of the weights along v: w_k (∇q_k − ∇u)·v / ε.
            derivatives = (self._derivative_coefficients @ features) * weights
            return apply_mean_hessian(v) + self.mix_gradients(y, derivatives)

        return apply_hessian

    def compute_hessians(self, y: Tensor) -> Tensor:
        """Return ∇²u, (n, d, d), at the points `y` (d, n)."""
        weights = self.compute_weights(y)
        apply_hessian = self.build_hessian_operator(y, weights, self.mix_gradients(y, weights))
        identity = torch.eye(self.dim, dtype=y.dtype, device=y.device)
        columns = [apply_hessian(basis[:, None].expand_as(y)) for basis in identity]
        return torch.stack(columns).permute(2, 1, 0)

    def build_envelopes(self, beta: float, min_jacobian: float = 0.0) -> Self:
        """Build each component's Moreau envelope, min_y q_k(y) + (β/2)|x − y|².

        Args:
            beta: β.
            min_jacobian: a lower bound to impose on `compute_jacobian_eigenvalues`.

        Returns:
            The envelopes, which are quadratics in x.
        """
        jacobians = self.compute_jacobian_eigenvalues(beta).clamp_min(min_jacobian)
        return replace(
            self,
            centre=self.centre + self.slope / beta,
            value=self.value + self.slope.square().sum(-1) / (2 * beta),
            curvature=self.curvature / jacobians,
        )

    def compute_jacobian_eigenvalues(self, beta: float) -> Tensor:
        """Return the eigenvalues (..., K, d) of I + H_k/β, kept positive despite rounding."""
        return (1 + self.curvature / beta).clamp_min(torch.finfo(self.curvature.dtype).eps)

    @cached_property
    def _derivative_coefficients(self) -> Tensor:
        """`coefficients` with 1 in place of the constant term, which has no derivative."""
        return functional.pad(self.coefficients[..., :-1], (0, 1), value=1.0)

    def _get_quadratic_coefficients(self) -> Tensor:
        """Return the coefficients of the second-order features."""
        return self.hessians

    def _apply_coefficients(self, coefficients: Tensor, y: Tensor) -> Tensor:
        """Return `coefficients` (..., K, F) times the features of `y`, in blocks on a CPU."""
        block_size = max(MIN_BLOCK_SIZE, FEATURE_BLOCK_NUMEL // coefficients.shape[-1])
        if torch.compiler.is_exporting() or not y.is_cpu or y.shape[-1] <= block_size:
            return coefficients @ self.compute_features(y)
        blocks = y.split(block_size, -1)
        return torch.cat([coefficients @ self.compute_features(block) for block in blocks], -1)

    def _multiply(self, matrices: Tensor, v: Tensor) -> Tensor:
        """Multiply each column of `v` (..., d, n) by the flattened matrix in the same column."""
        if self.axes is None:
            return matrices * v
        return (matrices.unflatten(-2, (self.dim, self.dim)) * v.unsqueeze(-3)).sum(-2)

    def _outer(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the flattened outer product of each pair of columns, or its diagonal."""
        if self.axes is None:
            return a * b
        return (a.unsqueeze(-2) * b.unsqueeze(-3)).flatten(-3, -2)
