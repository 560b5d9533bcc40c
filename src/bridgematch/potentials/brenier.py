"""The optimal map for the cost |x − y|², which is the gradient of a convex function (Brenier).

A change of variables u = x W_0, v = y W_1 with W_0 W_1ᵀ = I / c only scales ⟨x, y⟩, so it preserves
the problem. One such change gives u and v the same diagonal covariance Σ, with a mean variance
of 1. The optimal map between Gaussians is then the identity, and networks φ and ψ, whose outputs
start at zero, learn the remainder:

    v = ∇f(u),    f(u) = |u (I + P A P)|² / 2 + φ(u P)
    u = g(v),     g(v) = v + (v B + ψ(v)) P

P = (Σ / (Σ + δ))^½ attenuates low-variance axes, where a network's error would exceed the signal.
"""

from itertools import pairwise
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from bridgematch.maths.gaussian import apply_matrix_function, compute_moments
from bridgematch.potentials.conjugate import compute_inner_products, solve_conjugate
from bridgematch.runtime.stored_keys import KeyedModule

ATTENUATION_VARIANCE = 0.01  # δ
# These multiply A and B, φ, and ψ. They set relative learning rates, and are part of the format.
LINEAR_SCALE, POTENTIAL_SCALE, INVERSE_SCALE = 0.1, 0.2, 0.5
VELOCITY_CONJUGATE_STEPS = 50


class ZeroInitialisedMLP(KeyedModule):
    """`depth` SiLU layers of `width` units, from `dim` inputs to `output_dim` outputs of zero."""

    stored_keys = {"output_weight": "last"}

    def __init__(self, dim: int, width: int, depth: int, output_dim: int) -> None:
        super().__init__()
        layers = [nn.Linear(*sizes) for sizes in pairwise([dim, *[width] * depth])]
        layers[0].weight.data *= 2
        self.layers = nn.ModuleList(layers)
        self.output_weight = nn.Parameter(torch.zeros(width, output_dim))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = silu(layer(x))
        return x @ self.output_weight

    def compute_value_and_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a single output (n, 1) and its gradient (n, d) at `x`, (n, d).

        Unlike autograd, the explicit gradient can be exported and works in inference mode.
        """
        backward_factors = []
        for layer in self.layers:
            z = layer(x)
            gate = z.sigmoid()
            x = z * gate
            backward_factors.append((torch.addcmul(x, gate, 1 - x), cast(Tensor, layer.weight)))
        gradient = self.output_weight.T
        for activation_derivative, weight in reversed(backward_factors):
            gradient = (gradient * activation_derivative) @ weight
        return x @ self.output_weight, gradient


class BrenierMap(KeyedModule):
    """The map T between centred samples, and its inverse. Both start as the identity.

    The attributes are named after the symbols of the module's equations, and `attenuation` is P.

    Args:
        dim: the dimension d of a sample.
        width: the units in each hidden layer of φ and ψ.
        depth: the number of hidden layers.
    """

    stored_keys = {"attenuation": "fade"}
    w_0: Tensor
    w_1: Tensor
    c: Tensor
    attenuation: Tensor

    def __init__(self, dim: int, width: int, depth: int) -> None:
        super().__init__()
        self.dim, self.width, self.depth = dim, width, depth
        self.phi = ZeroInitialisedMLP(dim, width, depth, 1)
        self.psi = ZeroInitialisedMLP(dim, width, depth, dim)
        self.a, self.b = (nn.Parameter(torch.zeros(dim, dim)) for _ in range(2))
        self.register_buffer("w_0", torch.eye(dim))
        self.register_buffer("w_1", torch.eye(dim))
        self.register_buffer("c", torch.ones(()))
        self.register_buffer("attenuation", torch.ones(dim))

    def fit_gaussian_map(self, x: Tensor, y: Tensor) -> Self:
        """Start as the optimal map between the Gaussians that fit `x` and `y`, each (n, d)."""
        root_0, root_1 = (torch.linalg.cholesky(_estimate_covariance(z)) for z in (x, y))
        left, sigma, right = torch.linalg.svd(root_0.T @ root_1)
        self.c.copy_(c := sigma.mean())
        self.w_0.copy_(root_1 @ right.T / (c * sigma).sqrt())
        self.w_1.copy_(root_0 @ left / (c * sigma).sqrt())
        self.attenuation.copy_((sigma / (sigma + ATTENUATION_VARIANCE * c)).sqrt())
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Return T(x) for source samples `x`, (n, d)."""
        return self.c * self.compute_f_and_gradient(x @ self.w_0)[1] @ self.w_0.T

    def inverse(self, y: Tensor) -> Tensor:
        """Return the learned inverse of T for target samples `y`, (n, d)."""
        return self.c * self.g(y @ self.w_1) @ self.w_1.T

    def compute_velocity(self, t: float, x_t: Tensor) -> Tensor:
        """Return the velocity of the displacement interpolation.

        Args:
            t: the time, in [0, 1].
            x_t: points at that time, (n, d).

        Returns:
            T(x) − x, (n, d), for the x that solves (1 − t) x + t T(x) = x_t.
        """
        identity = torch.eye(self.dim, dtype=torch.float64, device=x_t.device)
        gaussian_map = self.c * self.w_0.double() @ self.w_0.double().T
        # The search is over z, with x = z @ root, where the potential has a curvature of about 1.
        root = apply_matrix_function(identity.lerp(gaussian_map, t), torch.rsqrt).to(x_t)
        z_to_u = root @ self.w_0

        def evaluate_potential(z: Tensor) -> tuple[Tensor, Tensor]:
            x, (value, v) = z @ root, self.compute_f_and_gradient(z @ z_to_u)
            return (
                (compute_inner_products(x, x) / 2).lerp(self.c * value, t),
                (x @ root).lerp(self.c * v @ z_to_u.T, t),
            )

        z_t = x_t @ root
        x = solve_conjugate(evaluate_potential, z_t, z_t, VELOCITY_CONJUGATE_STEPS) @ root
        # x_t − x is t times the velocity, and is the more accurate estimate where T is steep.
        return (1 - t) * (self(x) - x) + x_t - x

    def f(self, u: Tensor) -> Tensor:
        """Return the potential f(u), (n, 1), for `u` of shape (n, d)."""
        linear = u.addmm(u, self._compute_linear_term())
        phi = self.phi(u * self.attenuation)
        return compute_inner_products(linear, linear) / 2 + POTENTIAL_SCALE * phi

    def compute_f_and_gradient(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return f(u), (n, 1), and ∇f(u), (n, d), for `u` of shape (n, d)."""
        linear = u.addmm(u, matrix := self._compute_linear_term())
        phi, gradient = self.phi.compute_value_and_gradient(u * self.attenuation)
        return (
            compute_inner_products(linear, linear) / 2 + POTENTIAL_SCALE * phi,
            linear.addmm(linear, matrix.T) + gradient * (POTENTIAL_SCALE * self.attenuation),
        )

    def g(self, v: Tensor) -> Tensor:
        """Return g(v), (n, d), which approximates the inverse of ∇f."""
        return v + (LINEAR_SCALE * v @ self.b + INVERSE_SCALE * self.psi(v)) * self.attenuation

    def _compute_linear_term(self) -> Tensor:
        """Return P A P."""
        return LINEAR_SCALE * self.attenuation[:, None] * self.a * self.attenuation


def _estimate_covariance(x: Tensor) -> Tensor:
    """Return a non-singular covariance, shrunk toward its diagonal by (d / n)²."""
    (sample_count, dim), covariance = x.shape, compute_moments(x)[1]
    shrinkage = min(max((dim / sample_count) ** 2, 1e-10), 1.0)
    return (1 - shrinkage) * covariance + (shrinkage * covariance.diagonal() + 1e-16).diag()
