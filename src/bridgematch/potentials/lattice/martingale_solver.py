"""The Bass martingale in one dimension, by the fixed point of Conze and Henry-Labordère (2021).

At β = 0, Y is a Brownian motion. With the heat kernel K and the target's quantile function Q_1,

    ψ_1′ = Q_1 ∘ CDF(Y_1),     ψ_0′ = K ∗ ψ_1′,     Y_0 = (ψ_0′)⁻¹(X_0),     Y_1 = Y_0 + √ε Z.

One iteration evaluates these in turn, with two convolutions on a uniform grid.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri
from torch import Tensor

from bridgematch.potentials.lattice.knot_solver import MIN_GAP, KnotSolver

type Array = NDArray[np.float64]

NODES_PER_STD, KERNEL_RADIUS, MAX_NODE_COUNT = 48, 7, 8192  # The std is that of the noise, √ε.
MAX_ITERATIONS = 1000
TOLERANCE = 2e-5  # on the root mean square error of the normal scores of Y_1
MOMENTUM = 0.5


class MartingaleSolver(KnotSolver):
    """Iterates to convergence within each step, in NumPy, whose calls are faster at this size."""

    @torch.no_grad()
    def compute_update(self, step: int, step_count: int) -> tuple[Tensor, Tensor]:
        positions, quantiles, probabilities, points, mass = (
            x.detach().cpu().numpy()
            for x in (
                self.unknowns,
                self.quantiles,
                self.probabilities,
                self.source_points[:, 0],
                self.source_mass,
            )
        )
        std, bound = math.sqrt(self.eps), float(self.initial_bound)
        spacing = max(std / NODES_PER_STD, 2 * bound / MAX_NODE_COUNT)
        radius, half_count = (math.ceil(x / spacing) for x in (KERNEL_RADIUS * std, bound))
        nodes = spacing * np.arange(-half_count - radius, half_count + radius + 1)
        offsets = spacing * np.arange(-radius, radius + 1)
        # Linear interpolation between the nodes adds a variance of spacing² / 6.
        kernel = np.exp(-(offsets**2) / (2 * (self.eps - spacing**2 / 6)))
        kernel /= kernel.sum()
        scores, weights = ndtri(probabilities), np.gradient(probabilities)
        change = np.zeros_like(positions)
        for _ in range(MAX_ITERATIONS):
            terminal_map = self._tabulate_terminal_map(positions, quantiles, nodes)
            initial_map = np.maximum.accumulate(np.convolve(terminal_map, kernel, "valid"))
            y_0 = np.interp(points, initial_map, nodes[radius:-radius])
            # A translation of Y changes nothing, so the mean of Y_0 is held at 0.
            centred = (y_0 - mass @ y_0).clip(-bound, bound)
            node_scores = _compute_normal_scores(centred, mass, nodes, kernel)
            errors = np.interp(positions, nodes + spacing / 2, node_scores) - scores
            residual = np.interp(scores, node_scores, nodes + spacing / 2) - positions
            if weights @ errors**2 < TOLERANCE**2:
                break
            change = residual + MOMENTUM * change
            gaps = np.maximum(np.diff(positions + change), np.diff(positions + residual) / 2)
            spaced = np.append(0, gaps.clip(MIN_GAP).cumsum())
            moved = spaced + weights @ (positions + change - spaced) / weights.sum()
            change, positions = moved - positions, moved
        result = torch.from_numpy(positions).to(self.unknowns)
        self.y_0.copy_(torch.from_numpy(y_0[:, None]))
        self._update_box(result[[0, -1], None])
        misplaced_mass = abs(ndtr(scores + errors) - probabilities).max()
        return result - self.unknowns, result.new_tensor(misplaced_mass)

    def _tabulate_terminal_map(self, positions: Array, quantiles: Array, nodes: Array) -> Array:
        """Return the mean of ψ_1′ over the cell of each node, so that a jump is placed exactly."""
        offset = min(4, len(positions) - 1)
        outer, inner = [0, -1], [offset, -1 - offset]
        slopes = (quantiles[outer] - quantiles[inner]) / (positions[outer] - positions[inner])
        extensions = (nodes[-1] + abs(positions).max()) * np.array([-2, 2])
        y = np.insert(positions, [0, len(positions)], positions[outer] + extensions)
        x = np.insert(quantiles, [0, len(positions)], quantiles[outer] + extensions * slopes)
        spacing = nodes[1] - nodes[0]
        edges = np.append(nodes, nodes[-1] + spacing) - spacing / 2
        integrals = np.append(0, (np.diff(y) * (x[1:] + x[:-1]) / 2).cumsum())
        k = np.searchsorted(y, edges) - 1
        psi = integrals[k] + (edges - y[k]) * (x[k] + np.interp(edges, y, x)) / 2
        return np.asarray(np.diff(psi) / spacing + float(self.curvature) * nodes)


def _compute_normal_scores(y_0: Array, mass: Array, nodes: Array, kernel: Array) -> Array:
    """Return Φ⁻¹(P(Y_1 < y)) at the upper edge y of each node's cell."""
    cells, fractions = np.divmod((y_0 - nodes[0]) / (nodes[1] - nodes[0]), 1)
    cells = cells.astype(int)
    node_mass = np.bincount(cells, mass * (1 - fractions), len(nodes))
    node_mass += np.bincount(cells + 1, mass * fractions, len(nodes))
    cumulative = np.convolve(node_mass, kernel, "same").cumsum()
    return np.asarray(ndtri(cumulative.clip(1e-14, 1 - 1e-14)))
