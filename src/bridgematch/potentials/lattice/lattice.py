"""Functions that are tabulated on a regular lattice: the heat flow, splines, and sampling.

With the tilt κ = β/ε, the heat flow of variance s turns a function v into

    (1/κ) log E exp(κ v(y + √s Z)),     or E v(y + √s Z) at κ = 0.

The Gaussian kernel factorises, so the flow is applied to one axis at a time. A *table* is a tensor
with the lattice's shape.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from bridgematch.potentials.lattice.convex import Derivatives

BLOCK_SIZE = 16  # The node count of every axis is a multiple of it.
NODE_COUNT_LIMITS = {1: (512, 2048), 2: (192, 384), 3: (48, 64)}  # for each axis, by dimension
MAX_BLOCK_DIM = max(NODE_COUNT_LIMITS)
SPLINE_VARIANCE = 1 / 3  # of the cubic B-spline's kernel, in squared spacings
# Six times the B-spline's coefficients: a row for each power, and a column for each of four nodes
SPLINE_COEFFICIENTS = ((1, 4, 1, 0), (-3, 0, 3, 0), (3, -6, 3, 0), (-1, 3, -3, 1))
MIN_LOG_WEIGHT = -300.0  # The product of two such weights is not yet subnormal.
GOLDEN_RATIOS = {1: 1.6180339887, 2: 1.3247179572, 3: 1.2207440846}  # roots of r^(d + 1) = r + 1


def compute_resolution(eps: float, beta: float) -> float:
    """Return the smallest width that a peak of Y's density can have, since ψ is convex."""
    return math.sqrt(eps / (1 + beta))


def compute_max_extent(dim: int, eps: float, beta: float) -> float:
    """Return how far from the origin a lattice in `dim` dimensions can have that resolution."""
    return 0.35 * NODE_COUNT_LIMITS[dim][1] * compute_resolution(eps, beta)


def expand_box(box: Tensor, margin: float) -> Tensor:
    """Return the corners (2, d) of `box` (2, d), moved outward by `margin`."""
    return torch.stack([box[0] - margin, box[1] + margin])


def compute_quasirandom_point(index: int, dim: int) -> list[float]:
    """Return point `index` of a low-discrepancy sequence in the cube [−½, ½]^`dim`."""
    return [(0.5 + index / GOLDEN_RATIOS[dim] ** (axis + 1)) % 1 - 0.5 for axis in range(dim)]


@dataclass(frozen=True)
class Lattice:
    """A regular grid of nodes.

    Attributes:
        origin: The coordinates of the first node.
        spacing: The distance between adjacent nodes, along each axis.
        shape: The number of nodes along each axis.
        device: The device of its tensors.
    """

    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    device: torch.device

    @classmethod
    def from_box(cls, box: Tensor, eps: float, beta: float, refinement: float = 1.0) -> Self:
        """Create the lattice that spans a box.

        Args:
            box: The lower and upper corner, (2, d).
            eps: The reference variance ε.
            beta: The penalty β. With `eps`, it sets the resolution that is needed.
            refinement: A factor on the limits of the node counts.

        Returns:
            The lattice.
        """
        origin, widths = box[0].tolist(), (box[1] - box[0]).tolist()
        low, high = (refinement * count for count in NODE_COUNT_LIMITS[len(origin)])
        counts = [min(max(2 * w / compute_resolution(eps, beta), low), high) for w in widths]
        shape = [BLOCK_SIZE * math.ceil(count / BLOCK_SIZE) for count in counts]
        spacing = [width / (count - 1) for width, count in zip(widths, shape, strict=True)]
        return cls(tuple(origin), tuple(spacing), tuple(shape), box.device)

    @cached_property
    def axes(self) -> list[Tensor]:
        """The coordinates of the nodes along each axis."""
        return [
            start + spacing * torch.arange(count, dtype=torch.float64, device=self.device)
            for start, spacing, count in zip(self.origin, self.spacing, self.shape, strict=True)
        ]

    @cached_property
    def nodes(self) -> Tensor:
        """The coordinates of all nodes, (*shape, d)."""
        return torch.stack(torch.meshgrid(*self.axes, indexing="ij"), -1)

    @property
    def tile_side(self) -> int:
        """The number of nodes along each edge of a tile."""
        return BLOCK_SIZE if len(self.shape) < 3 else BLOCK_SIZE // 2

    def shift_origin(self, fractions: Sequence[float]) -> Self:
        """Return the lattice that is translated by `fractions` of a spacing, along each axis."""
        triples = zip(self.origin, self.spacing, fractions, strict=True)
        return replace(self, origin=tuple(start + h * fraction for start, h, fraction in triples))

    def split_into_tiles(self, table: Tensor) -> Tensor:
        """Rearrange `table` (*shape, ...) into cubes of adjacent nodes, (tiles, nodes, ...)."""
        dim, side = len(self.shape), self.tile_side
        split = table.reshape(*(n for count in self.shape for n in (count // side, side)), -1)
        order = *range(0, 2 * dim, 2), *range(1, 2 * dim, 2), 2 * dim
        return split.permute(order).reshape(-1, side**dim, *table.shape[dim:])

    def merge_tiles(self, tiles: Tensor) -> Tensor:
        """Invert `split_into_tiles`, for `tiles` of shape (tiles, nodes)."""
        dim, side = len(self.shape), self.tile_side
        split = tiles.reshape(*(count // side for count in self.shape), *[side] * dim)
        order = [axis + offset for axis in range(dim) for offset in (0, dim)]
        return split.permute(order).reshape(self.shape)

    def apply_heat_flow(self, table: Tensor, variance: float, tilt: float) -> Tensor:
        """Return the table whose spline is the heat flow of `table`, with `variance` and `tilt`."""
        for axis, spacing in enumerate(self.spacing):
            # The spline supplies part of the smoothing. Under a tilt, that would lose some drift.
            spline_variance = 0 if tilt else SPLINE_VARIANCE * spacing**2
            table = self._apply_flow_along(table, axis, variance - spline_variance, tilt)
        return table

    def evaluate_spline(self, table: Tensor, y: Tensor) -> Derivatives:
        """Evaluate the cubic B-spline whose coefficients are `table`.

        Args:
            table: The coefficients.
            y: Points (n, d), at least one spacing inside the lattice.

        Returns:
            The spline's derivatives at `y`.
        """
        coefficients, dim = y.new_tensor(SPLINE_COEFFICIENTS) / 6, len(self.shape)
        offsets = torch.arange(-1, 3, device=y.device)
        indices, bases = offsets.new_zeros(len(y), 1), []
        for axis, (h, count) in enumerate(zip(self.spacing, self.shape, strict=True)):
            position = (y[:, axis] - self.origin[axis]) / h
            node = position.detach().nan_to_num().floor().clamp(1, count - 3)
            taps = node.long()[:, None, None] + offsets
            indices = (indices[:, :, None] * count + taps).flatten(1)
            f, one = position - node, torch.ones_like(position)
            powers = [one, f, f * f, f * f * f]  # These are followed by their two derivatives.
            powers += [0 * one, one / h, 2 / h * f, 3 / h * powers[2]]
            powers += [0 * one, 0 * one, 2 / h**2 * one, 6 / h**2 * f]
            bases.append((torch.stack(powers, 1).view(-1, 4) @ coefficients).view(-1, 3, 4))
        values = table.flatten()[indices]
        for basis in bases:  # Each axis of four taps becomes one of three orders of derivative.
            values = (basis @ values.unflatten(1, (4, -1))).mT.flatten(1)
        strides = 3 ** torch.arange(dim - 1, -1, -1, device=y.device)
        return Derivatives(values[:, 0], values[:, strides], values[:, strides[:, None] + strides])

    def compute_conditionals(self, table: Tensor, variance: float, tilt: float) -> list[Tensor]:
        """Return the log-weights of each axis for `sample_tilted`, with later axes summed out."""
        tables = [table]
        for axis in range(len(self.shape) - 1, 0, -1):
            tables.insert(0, self._apply_flow_along(tables[0], axis, variance, tilt))
        return [tilt * part.movedim(axis, -1).contiguous() for axis, part in enumerate(tables)]

    def sample_tilted(
        self, conditionals: list[Tensor], y: Tensor, variance: float, generator: Generator | None
    ) -> Tensor:
        """Sample z with density ∝ exp(κ v(z)) N(z; y, variance), one coordinate at a time.

        Args:
            conditionals: The result of `compute_conditionals` for v, `variance` and κ.
            y: The Gaussians' means, (n, d).
            variance: Their variance.
            generator: The source of randomness.

        Returns:
            The samples, (n, d).
        """
        spacing, origin = y.new_tensor(self.spacing), y.new_tensor(self.origin)
        rounding, uniform, jitter = y.new_empty(3, *y.shape).uniform_(generator=generator)
        nearest = ((y - origin) / spacing + rounding).nan_to_num().long().unbind(1)
        nodes = [i.clamp(0, count - 1) for i, count in zip(nearest, self.shape, strict=True)]
        for axis, log_weights in enumerate(conditionals):
            logits = (self.axes[axis] - y[:, axis, None]).square_().mul_(-0.5 / variance)
            logits += log_weights[(*nodes[:axis], *nodes[axis + 1 :])]
            logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(-60)
            cumulative = logits.float().exp_().cumsum_(1)
            thresholds = uniform[:, axis, None].float() * cumulative[:, -1:]
            indices = torch.searchsorted(cumulative, thresholds)[:, 0]
            nodes[axis] = indices.clamp_max(self.shape[axis] - 1)
        return origin + spacing * (torch.stack(nodes, 1) + jitter - 0.5)

    def _apply_flow_along(self, table: Tensor, axis: int, variance: float, tilt: float) -> Tensor:
        nodes, count = self.axes[axis], self.shape[axis]
        if variance < 0.02 * self.spacing[axis] ** 2:
            return table
        log_kernel = (nodes - nodes[0]).square() / (-2 * variance)
        log_kernel = torch.cat([log_kernel[1:].flip(0), log_kernel])
        log_kernel, lines = log_kernel - log_kernel.logsumexp(0), table.movedim(axis, -1)
        if not tilt:
            kernel = log_kernel.clamp_min(MIN_LOG_WEIGHT).exp().unfold(0, count, 1)
            return (lines.flip(-1) @ kernel).movedim(-1, axis)
        # A line of zeros measures the mass lost beyond the edges, which a small tilt would magnify.
        padded = pad(tilt * lines.reshape(-1, count), (0, 0, 0, 1))
        convolved = _convolve_in_log_space(padded, log_kernel)
        return ((convolved[:-1] - convolved[-1]) / tilt).view(lines.shape).movedim(-1, axis)


def _convolve_in_log_space(lines: Tensor, log_kernel: Tensor) -> Tensor:
    """Return log Σ_i exp(lines[:, i] + log_kernel[n − 1 − i + j]), for each j below n.

    Each block of terms is one matrix product with its own scale, so that no term underflows.
    """
    count = lines.shape[1]
    blocks = lines.flip(1).unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1)
    windows = log_kernel.unfold(0, BLOCK_SIZE, 1)
    block_maxima, window_maxima = blocks.detach().amax(2, keepdim=True), windows.amax(1)
    kernel = (windows - window_maxima[:, None]).clamp_min(MIN_LOG_WEIGHT).exp()
    weights = (blocks - block_maxima).clamp_min(MIN_LOG_WEIGHT).exp()
    sums = weights @ kernel.unfold(0, count, BLOCK_SIZE)
    scales = block_maxima + window_maxima.unfold(0, count, BLOCK_SIZE)[:, None]
    maxima = scales.amax(0)
    return (sums * scales.sub_(maxima).clamp_min_(MIN_LOG_WEIGHT).exp_()).sum(0).log() + maxima
