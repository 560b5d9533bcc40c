"""The terminal potential in two or three dimensions: a soft maximum of planes.

    ψ_1(y) = τ logsumexp_k((x_k·y + a_k)/τ) + (λ/2)|y|²,     ∇ψ_1(y) = Σ w_k x_k + λ y

The slopes x_k are points of the target, so the gradient can jump across a gap. The temperature τ is
just high enough to blend adjacent planes, and is unrelated to ε. A small λ > 0 makes ψ_1 strictly
convex for any offsets a_k.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bridgematch.potentials.lattice.convex import Derivatives
from bridgematch.potentials.lattice.lattice import Lattice

MIN_TILE_LOGIT = -12.0  # A plane with a lower relative logit throughout a tile is omitted from it.
CHUNK_ELEMENT_COUNT = 2**17
STORED_KEYS = ("slope", "offset", "temperature", "curvature")


class Tile(NamedTuple):
    """The indices (k,) of the planes that are active in one tile, and their weights (k, nodes)."""

    indices: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Planes:
    """The parameters of ψ_1.

    Attributes:
        slopes: x_k, (K, d).
        offsets: a_k, (K,).
        temperature: τ, a scalar.
        curvature: λ, a scalar.
    """

    slopes: Tensor
    offsets: Tensor
    temperature: Tensor
    curvature: Tensor

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Invert `tensors`."""
        return cls(*(tensors[key] for key in STORED_KEYS))

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        values = self.slopes, self.offsets, self.temperature, self.curvature
        return dict(zip(STORED_KEYS, values, strict=True))

    def is_valid(self, dim: int) -> bool:
        """Return whether stored planes define a strictly convex function of `dim` variables."""
        shapes, count = [x.shape for x in self.tensors.values()], len(self.slopes)
        is_convex = count > 0 < self.temperature.minimum(self.curvature)
        return shapes == [(count, dim), (count,), (), ()] and bool(is_convex)

    def __call__(self, y: Tensor) -> Derivatives:
        """Evaluate ψ_1 at the points `y`, (n, d)."""
        dim, x = y.shape[1], self.slopes
        powers = torch.cat([x, (x[:, :, None] * x[:, None, :]).flatten(1)], 1)
        biases, matrix = self.offsets / self.temperature, x.T / self.temperature
        values, moments = [], []
        for chunk in y.split(max(1, CHUNK_ELEMENT_COUNT // len(x))):
            logits = torch.addmm(biases, chunk, matrix)
            maxima = logits.detach().amax(1, keepdim=True)
            weights = logits.sub_(maxima).clamp_min_(-60).exp_()  # Subnormal numbers are slow.
            total = weights.sum(1, keepdim=True)
            values.append(self.temperature * (maxima + total.log())[:, 0])
            moments.append(weights @ powers / total)
        mean, second_moment = torch.cat(moments).split([dim, dim**2], 1)
        covariance = second_moment.unflatten(1, (dim, dim)) - mean[:, :, None] * mean[:, None, :]
        soft_maximum = Derivatives(torch.cat(values), mean, covariance / self.temperature)
        return soft_maximum.add_quadratic(y, self.curvature)

    def tabulate(self, lattice: Lattice) -> Tensor:
        """Return ψ_1 at every node of `lattice`."""
        return self.tabulate_by_tile(lattice)[0]

    def tabulate_by_tile(self, lattice: Lattice) -> tuple[Tensor, list[Tile]]:
        """Return ψ_1 at every node of `lattice`, and the active planes of each of its tiles."""
        nodes, tau = lattice.split_into_tiles(lattice.nodes), self.temperature
        centres = nodes.mean(1)
        displacements = nodes[0] - centres[0]
        # Each plane is taken relative to the highest one at a tile's centre, to fit in float32.
        heights = torch.addmm(self.offsets, centres, self.slopes.T)
        max_heights, highest = heights.max(1)
        heights, slopes = heights - max_heights[:, None], self.slopes - self.slopes[highest, None]
        is_candidate = heights + slopes.abs() @ displacements[-1] > MIN_TILE_LOGIT * tau
        coefficients = torch.cat([slopes[is_candidate], heights[is_candidate][:, None]], 1) / tau
        features = torch.cat([displacements, torch.ones_like(displacements[:, :1])], 1).T.float()
        counts, tiles, log_sums = is_candidate.sum(1).tolist(), [], []
        candidates = is_candidate.nonzero()[:, 1].split(counts)
        for matrix, indices in zip(coefficients.float().split(counts), candidates, strict=True):
            logits = matrix @ features
            maxima = logits.amax(0)
            active = (logits.sub_(maxima).amax(1) > MIN_TILE_LOGIT).nonzero()[:, 0]
            weights = logits[active].clamp_min_(-30).exp_()
            total = weights.sum(0)
            log_sums.append(maxima + total.log())
            tiles.append(Tile(indices[active], weights.div_(total)))
        values = max_heights[:, None] + self.slopes[highest] @ displacements.T
        values = values + tau * torch.stack(log_sums).double()
        return lattice.merge_tiles(values + self.curvature / 2 * nodes.square().sum(2)), tiles
