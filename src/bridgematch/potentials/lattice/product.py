"""The bridge between products of independent blocks, which is the product of the blocks' bridges.

A lattice covers only a bounded range of x. The part of an input that lies beyond it, x − ∇ψ_t(y),
is its *residual*. A martingale preserves the residual. Any other bridge reduces it to 0 by time 1,
at a constant speed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from bridgematch.potentials.lattice.convex import Derivatives
from bridgematch.potentials.lattice.potential import LatticePotential


@dataclass(frozen=True)
class ProductPotential:
    """The sum of the potentials of consecutive `blocks` of coordinates. Points are (n, d)."""

    blocks: Sequence[LatticePotential]

    @property
    def eps(self) -> float:
        """The reference variance ε."""
        return self.blocks[0].eps

    @property
    def beta(self) -> float:
        """The penalty β."""
        return self.blocks[0].beta

    @property
    def sizes(self) -> list[int]:
        """The number of coordinates in each block."""
        return [block.dim for block in self.blocks]

    def to(self, device: torch.device) -> "ProductPotential":
        """Return this potential on `device`."""
        return ProductPotential([block.to(device) for block in self.blocks])

    def __call__(self, t: float, y: Tensor) -> Derivatives:
        """Evaluate ψ_t, whose gradient is the Bass map, at the points `y`."""
        parts = [block(t, columns) for block, columns in self._split(y)]
        hessian, start = y.new_zeros(*y.shape, y.shape[1]), 0
        for part, size in zip(parts, self.sizes, strict=True):
            hessian[:, start : start + size, start : start + size] = part.hessian
            start += size
        value = torch.stack([part.value for part in parts]).sum(0)
        return Derivatives(value, _concatenate([part.gradient for part in parts]), hessian)

    def apply_bass_map(self, t: float, y: Tensor) -> Tensor:
        """Return X_t given Y_t = `y`."""
        return _concatenate([block.apply_bass_map(t, columns) for block, columns in self._split(y)])

    def invert_bass_map(self, t: float, x: Tensor) -> Tensor:
        """Return Y_t given X_t = `x`."""
        return _concatenate([block.invert_bass_map(t, part) for block, part in self._split(x)])

    def project_state(self, t: float, x: Tensor, y: Tensor) -> Tensor:
        """Return `x` minus its residual, given its inverse Bass map `y`."""
        triples = zip(self.blocks, x.split(self.sizes, 1), y.split(self.sizes, 1), strict=True)
        return _concatenate([block.project_state(t, *parts) for block, *parts in triples])

    def sample_endpoint(self, y: Tensor, generator: Generator | None, t: float = 0.0) -> Tensor:
        """Sample Y_1 given Y_t = `y`."""
        draws = [block.sample_endpoint(columns, generator, t) for block, columns in self._split(y)]
        return _concatenate(draws)

    def compute_residual_fraction(self, elapsed: float) -> float:
        """Return what remains of a residual after the fraction `elapsed` of the time to 1."""
        return 1 - elapsed if self.beta else 1.0

    def compute_drift(self, t: float, x: Tensor) -> Tensor:
        """Return the drift (n, d) at X_t = `x`."""
        y = self.invert_bass_map(t, x)
        projected = self.project_state(t, x, y)
        decay_rate = 1 / (1 - t) if self.beta and t < 1 else 0.0
        return self.beta * (projected - y) - decay_rate * (x - projected)

    def compute_reverse_drift(self, t: float, y: Tensor, y_drift: Tensor) -> Tensor:
        """Compute the drift of X's reverse process, which is ∇²ψ (b + α) − α + ε ∇Δψ.

        Args:
            t: The time.
            y: Y_t, (n, d).
            y_drift: The drift b of Y's reverse process, (n, d).

        Returns:
            The drift, (n, d).
        """
        _, x, hessian = self(t, y)
        alpha = self.beta * (x - y)
        ito_terms = [block.compute_laplacian_gradient(t, part) for block, part in self._split(y)]
        transported = (hessian @ (y_drift + alpha)[:, :, None])[:, :, 0]
        return transported - alpha + self.eps * _concatenate(ito_terms)

    def log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        """Return the log-density (n,) of X_1 = `x_1` given X_0 = `x_0`.

        It is that of Y, which is an h-transform, minus the log-determinant of the Bass map.
        """
        y_0 = self.invert_bass_map(0.0, x_0)
        psi_0 = self(0.0, y_0)
        residual = self.compute_residual_fraction(1.0) * (x_0 - psi_0.gradient)
        y_1 = self.invert_bass_map(1.0, x_1 - residual)
        psi_1 = self(1.0, y_1)
        v_change = psi_1.value - psi_0.value - (y_1.square() - y_0.square()).sum(1) / 2
        exponent = self.beta * v_change - (y_1 - y_0).square().sum(1) / 2
        normaliser = x_0.shape[1] / 2 * math.log(2 * math.pi * self.eps)
        return exponent / self.eps - normaliser - psi_1.hessian.logdet()

    def compute_envelope(self, t: float, x: Tensor) -> Tensor:
        """Return the Moreau envelope T[u_t] (n,) at `x`. At β = 0, return the limit of T/β."""
        return self._compute_envelope_at(t, x, self.invert_bass_map(t, x))

    def sample_endpoint_with_cost(self, x_0: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return a sample (n, d) of X_1 given X_0 = `x_0`, and its expected cost (n,)."""
        y_0 = self.invert_bass_map(0.0, x_0)
        projected = self.project_state(0.0, x_0, y_0)
        envelopes = [block.compute_expected_envelope(part) for block, part in self._split(y_0)]
        x_1 = self.apply_bass_map(1.0, self.sample_endpoint(y_0, generator))
        cost = (self.beta or 1) * torch.stack(envelopes).sum(0)
        cost = cost - self._compute_envelope_at(0.0, projected, y_0)
        return x_1 + self.compute_residual_fraction(1.0) * (x_0 - projected), cost

    def _compute_envelope_at(self, t: float, x: Tensor, y: Tensor) -> Tensor:
        psi = torch.stack([block(t, columns).value for block, columns in self._split(y)]).sum(0)
        return (self.beta or 1) * (psi + (x * (x / 2 - y)).sum(1))

    def _split(self, z: Tensor) -> Iterator[tuple[LatticePotential, Tensor]]:
        return zip(self.blocks, z.split(self.sizes, 1), strict=True)


def _concatenate(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
