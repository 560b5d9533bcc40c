"""The solver in one dimension: damped Newton on the positions of the knots.

Knot j maps to the target's quantile of probability p_j, so it must satisfy P(Y_1 < knot_j) = p_j.
Moving a knot has three effects, which the Jacobian includes: it crosses some mass, it tilts the
distribution of Y_1 given Y_0, and it moves Y_0. The equations are solved in log-odds, in which a
tail is nearly linear.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bridgematch.maths.anonymity import compute_sample_counts, microaggregate
from bridgematch.potentials.lattice.atoms import Atoms
from bridgematch.potentials.lattice.convex_order import sort_values
from bridgematch.potentials.lattice.knots import Knots, select_knot_ranks
from bridgematch.potentials.lattice.lattice import Lattice, compute_max_extent
from bridgematch.potentials.lattice.potential import LatticePotential
from bridgematch.potentials.lattice.solver import (
    MIN_RELATIVE_CURVATURE,
    GaussianApproximation,
    LatticeSolver,
)

MIN_GAP_RATIO = 0.2  # One step shrinks the gap between two knots by at most this factor.
MIN_GAP = 1e-10
DAMPING_LIMITS = 1e-4, 1e2  # in log-odds for each standard deviation of noise that a knot moves
# Annealing starts at the ε for which the data extends this many resolutions from its centre.
INITIAL_EXTENT = 2.5
ANNEALING_FACTOR, MAX_ANNEALING_ERROR = 0.6, 1.0  # It applies while every error is below this.
MAX_CORRECTED_ERROR = 3.0  # in one step
MAX_TRIALS, LOG_ODDS_TOLERANCE = 4, 1e-3


class _Evaluation(NamedTuple):
    """The distribution of Y_1 under one ψ_1, for N atoms, G nodes and K knots."""

    potential: LatticePotential
    y_0: Tensor  # (N, 1)
    transitions: Tensor  # (N, G), the probability of each node given each atom
    mass_below: Tensor  # (K,)
    mass_above: Tensor  # (K,)
    error: Tensor  # (K,), in log-odds


class KnotSolver(LatticeSolver):
    """Fits `Knots`, whose positions are the unknowns.

    Attributes:
        probabilities: p_j, (K,).
        quantiles: The target's quantiles at those probabilities, (K,).
        curvature: A small constant that is added to ψ_1″.
        damping: The Levenberg–Marquardt parameter.
    """

    stored_keys: ClassVar[Mapping[str, str]] = {
        **LatticeSolver.stored_keys,
        "probabilities": "share",
        "quantiles": "quantile",
    }
    probabilities: Tensor
    quantiles: Tensor
    curvature: Tensor
    damping: Tensor

    @classmethod
    def create_initial_state(
        cls, x_0: Tensor, x_1: Tensor, eps: float, beta: float
    ) -> dict[str, Tensor]:
        x_0, x_1 = (sort_values(x).repeat(1 + (len(x) == 1), 1) for x in (x_0, x_1))
        x_1 = microaggregate(x_1[:, 0], compute_sample_counts(x_1))[:, None]
        source_ranks, target_ranks = (select_knot_ranks(x[:, 0].cpu().numpy()) for x in (x_0, x_1))
        thirds = np.linspace(0, len(source_ranks) - 1, 3 * len(source_ranks) - 2)
        first_ranks = np.ceil(np.interp(thirds, range(len(source_ranks)), source_ranks))
        source = Atoms.from_intervals(x_0, first_ranks.astype(int))
        ranks = torch.as_tensor(target_ranks, device=x_1.device)
        probabilities, quantiles = (ranks.double() + 0.5) / len(x_1), x_1[ranks, 0]
        initial_eps = eps
        if beta:
            bound = compute_max_extent(1, eps, beta)
            quantiles = quantiles.clamp(-bound, bound)
            extent = float(quantiles.abs().max().maximum(x_0.abs().max().clamp_max(bound)))
            initial_eps = max(eps, (extent / INITIAL_EXTENT) ** 2 * beta / (1 + beta))
        approximation = GaussianApproximation.from_variances(
            source.variance, x_1.var(0, correction=0), initial_eps, beta
        )
        positions = torch.special.ndtri(probabilities) * approximation.terminal_std
        # If ψ_1″ exceeded 1 + 1/β, the tilted distribution of Y_1 would diverge along a tail.
        min_gaps = quantiles.diff() * beta / (1 + beta)
        positions = _apply_gaps(positions, positions.diff().maximum(min_gaps))
        state = cls._create_common_state(
            source, approximation, positions, positions[[0, -1], None], initial_eps, eps, beta
        )
        curvature = MIN_RELATIVE_CURVATURE / 100 * approximation.terminal_stretch[0]
        state |= {"share": probabilities, "quantile": quantiles}
        return state | {"curvature": curvature, "damping": torch.ones_like(curvature)}

    def build_terminal_potential(self) -> Knots:
        return self._build_knots(self.unknowns.detach())

    @torch.no_grad()
    def compute_update(self, step: int, step_count: int) -> tuple[Tensor, Tensor]:
        positions = self.unknowns.detach()
        if step < 0.85 * step_count:  # The last steps use the lattice of the final model.
            self._update_box(positions[[0, -1], None])
        current, change = self._evaluate_positions(positions), torch.zeros_like(positions)
        misplaced_mass = (self.probabilities - current.mass_below).abs().max()
        self.y_0.copy_(current.y_0)
        if current.error.abs().max() > LOG_ODDS_TOLERANCE:
            current, change = self._take_newton_step(current, positions)
        is_close = current.error.abs().max() < MAX_ANNEALING_ERROR
        self._anneal_eps(0.7 * step_count - step, ANNEALING_FACTOR if is_close else 1)
        return change, misplaced_mass

    def _take_newton_step(
        self, current: _Evaluation, positions: Tensor
    ) -> tuple[_Evaluation, Tensor]:
        """Return the first trial that raises the dual or lowers the error, and its change."""
        jacobian, identity = (
            self._compute_jacobian(current),
            torch.eye(len(positions)).to(positions),
        )
        quantile_steps = torch.gradient(self.quantiles)[0]
        error = current.error.clamp(-MAX_CORRECTED_ERROR, MAX_CORRECTED_ERROR)
        for _ in range(MAX_TRIALS):
            damped = jacobian + self.damping / self.current_eps.sqrt() * identity
            moved = positions + torch.linalg.solve_ex(damped, error)[0]
            gaps = moved.diff().maximum(MIN_GAP_RATIO * positions.diff()).clamp_min(MIN_GAP)
            moved = _apply_gaps(moved, gaps)
            trial = self._evaluate_positions(moved)
            deficits = 2 * self.probabilities - current.mass_below - trial.mass_below
            dual_gain = (quantile_steps * deficits) @ (moved - positions)
            is_accepted = bool(dual_gain > 0 or trial.error.norm() < 0.8 * current.error.norm())
            self.damping.mul_(1 / 3 if is_accepted else 6).clamp_(*DAMPING_LIMITS)
            if is_accepted:
                self.y_0.copy_(trial.y_0)
                return trial, moved - positions
        return current, torch.zeros_like(positions)

    def _build_knots(self, positions: Tensor) -> Knots:
        """Add one knot beyond each end, which sets the slope of that tail."""
        offset, quantiles = min(4, len(positions) - 1), self.quantiles
        outer, inner = [0, -1], [offset, -1 - offset]
        tail_slopes = (quantiles[outer] - quantiles[inner]) / (positions[outer] - positions[inner])
        extensions = math.sqrt(self.eps) * positions.new_tensor([-1, 1])
        tail_slopes = tail_slopes.clamp_max(1) if self.beta else tail_slopes
        first, last = (positions[outer] + extensions).split(1)
        low, high = (quantiles[outer] + extensions * tail_slopes).split(1)
        positions = torch.cat([first, positions, last])
        return Knots(positions, torch.cat([low, quantiles, high]) + self.curvature * positions)

    def _evaluate_positions(self, positions: Tensor) -> _Evaluation:
        knots, eps = self._build_knots(positions), self.current_eps
        potential = LatticePotential(knots, self.box, self.initial_bound, float(eps), self.beta)
        lattice, y_0 = (
            potential.lattice,
            potential.invert_bass_map(0.0, self.source_points, self.y_0),
        )
        logits = self.beta * potential.terminal_table - (lattice.axes[0] - y_0).square() / 2
        transitions = (logits - logits.amax(1, keepdim=True)).div_(eps).clamp_min_(-600).softmax(1)
        sums = _sum_on_each_side(lattice, positions, (self.source_mass @ transitions)[:, None])
        below, above = (x[:, 0] for x in sums)
        error = self.probabilities.logit() - below.log() + above.log()
        return _Evaluation(potential, y_0, transitions, below, above, error)

    def _compute_jacobian(self, current: _Evaluation) -> Tensor:
        """Return the derivatives (K, K) of the log-odds below each knot by each knot's position."""
        potential, transitions, eps = current.potential, current.transitions, self.current_eps
        lattice, positions, mass = (
            potential.lattice,
            self.unknowns.detach(),
            self.source_mass[:, None],
        )
        nodes, node_mass = lattice.axes[0], self.source_mass @ transitions
        sensitivities = self.build_terminal_potential().compute_sensitivities(nodes)[:, 1:-1]
        expected = transitions.T @ (mass * (transitions @ sensitivities))
        tilt_changes = node_mass[:, None] * sensitivities - expected
        by_y_0 = transitions * (nodes - (transitions @ nodes)[:, None]) / eps
        psi_0 = potential(0.0, current.y_0)
        is_interior = (psi_0.gradient - self.source_points).abs() < 1e-4
        y_0_changes = -(by_y_0 @ sensitivities) * is_interior / psi_0.hessian[:, 0].clamp_min(1e-9)
        mass_changes = self.beta / eps * tilt_changes + by_y_0.T @ (mass * y_0_changes)
        below, above = _sum_on_each_side(lattice, positions, mass_changes)
        # The two sums are opposite, but only that of the side with less mass is accurate.
        jacobian = below.where((current.mass_below < current.mass_above)[:, None], -above)
        jacobian.diagonal().add_(node_mass[_find_cells(lattice, positions)[0]] / lattice.spacing[0])
        return jacobian / (current.mass_below * current.mass_above)[:, None]


def _find_cells(lattice: Lattice, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the node whose cell holds each position, and the fraction of the cell below it."""
    cells = (positions - lattice.origin[0]) / lattice.spacing[0] + 0.5
    nodes = cells.nan_to_num().long().clamp(1, lattice.shape[0] - 2)
    return nodes, (cells - nodes).clamp(0, 1)


def _sum_on_each_side(lattice: Lattice, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums (K, m) of the columns of `table` (G, m) below each position, and above it."""
    nodes, fractions = _find_cells(lattice, positions)
    below = table.cumsum(0)[nodes - 1] + fractions[:, None] * table[nodes]
    above = table.flip(0).cumsum(0).flip(0)[nodes + 1] + (1 - fractions[:, None]) * table[nodes]
    return below, above


def _apply_gaps(positions: Tensor, gaps: Tensor) -> Tensor:
    """Return positions that have these `gaps`, and whose median displacement is 0."""
    spaced = torch.cat([gaps.new_zeros(1), gaps.cumsum(0)])
    return spaced + (positions - spaced).median()
