"""The solver in two or three dimensions: Newton's method on the offsets of the planes.

This is semi-discrete optimal transport from Y_1 to the target's atoms, in which the distribution of
Y_1 depends on the solution. The mass of a plane is the expectation of its softmax weight w. The
Jacobian of the masses is the graph Laplacian of the overlaps E[w wᵀ]/τ, plus (β/ε) E Cov(w | Y_0)
for the tilt. The temperature τ is annealed from a value at which every plane has some mass.
"""

import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from bridgematch.maths.gaussian import compute_moments
from bridgematch.potentials.lattice.atoms import Atoms
from bridgematch.potentials.lattice.convex import invert_gradient
from bridgematch.potentials.lattice.lattice import Lattice, compute_quasirandom_point, expand_box
from bridgematch.potentials.lattice.planes import Planes, Tile
from bridgematch.potentials.lattice.potential import EDGE_MARGIN
from bridgematch.potentials.lattice.solver import (
    MIN_RELATIVE_CURVATURE,
    GaussianApproximation,
    LatticeSolver,
)

SAMPLES_PER_PLANE, MIN_PLANE_COUNT, MAX_PLANE_COUNT, SOURCE_ATOM_COUNT = 10, 100, 2000, 1000
PLANES_PER_ASPECT_RATIO = 40_000  # The ratio is the target's width over its length.
MOMENTUM = 0.4
INITIAL_EPS_FRACTION, ANNEALING_FACTOR = 0.1, 0.85  # The fraction is of β times the variance.
TILT_TERM_WEIGHT, SINKHORN_ITERATIONS = 0.9, 4  # of the approximate second moment of E[w | Y_0]
DECAY_FRACTION = 0.3  # of the steps, in which the step size decays to average out lattice errors
INITIAL_TEMPERATURE = 0.15  # times the product of the standard deviations of X_1 and Y_1
COOLING_FACTOR_LIMITS = 0.65, 1.1
# Cooling ends when about this many planes are active at a point, and when the variance that their
# blending removes is at most this multiple of the atoms' inertia.
FINAL_ACTIVE_COUNT, MAX_BLUR_RATIO = 5.0, 12.0


class PlaneSolver(LatticeSolver):
    """Fits `Planes`, whose offsets are the unknowns.

    Attributes:
        target_points: The target's atoms, (K, d).
        target_mass: Their masses, (K,).
        slopes: The planes' slopes, which lie slightly outside the atoms, (K, d).
        velocity: The momentum of the offsets, (K,).
        temperature: τ.
        curvature: λ.
        max_blur: The largest variance that the blending of planes may remove.
        potential_scale: The typical magnitude of ψ.
        active_count: The effective number of planes that were active at a point, in the last step.
    """

    stored_keys: ClassVar[Mapping[str, str]] = {
        **LatticeSolver.stored_keys,
        "target_points": "target",
        "target_mass": "mass",
        "slopes": "slope",
        "max_blur": "most_blur",
        "potential_scale": "unit",
        "active_count": "blended",
    }
    target_points: Tensor
    target_mass: Tensor
    slopes: Tensor
    velocity: Tensor
    temperature: Tensor
    curvature: Tensor
    max_blur: Tensor
    potential_scale: Tensor
    active_count: Tensor

    @classmethod
    def create_initial_state(
        cls, x_0: Tensor, x_1: Tensor, eps: float, beta: float
    ) -> dict[str, Tensor]:
        # The planes of an elongated target are nearly parallel, and too many would miss every node.
        stds = torch.linalg.eigvalsh(compute_moments(x_1)[1]).clamp_min(1e-30).sqrt()
        max_count = min(MAX_PLANE_COUNT, int(PLANES_PER_ASPECT_RATIO * stds[-2] / stds[-1]))
        count = max(min(len(x_1) // SAMPLES_PER_PLANE, max_count), MIN_PLANE_COUNT)
        source, target = (
            Atoms.from_clusters(x_0, SOURCE_ATOM_COUNT),
            Atoms.from_clusters(x_1, count),
        )
        variance = float((source.variance + target.variance).mean()) / 2
        initial_eps = max(eps, INITIAL_EPS_FRACTION * beta * variance)
        approximation = GaussianApproximation.from_variances(
            source.variance, target.variance, initial_eps, beta
        )
        stretch, std = approximation.terminal_stretch, approximation.terminal_std
        scale = (stretch * std.square()).mean()
        temperature = INITIAL_TEMPERATURE * scale
        conjugates = (target.points.square() / stretch).sum(1) / 2
        offsets = temperature * target.mass.log() - 0.8 * conjugates  # Blending adds the rest.
        state = cls._create_common_state(
            source, approximation, offsets, 4.5 * torch.stack([-std, std]), initial_eps, eps, beta
        )
        inertia = target.mass @ target.inertia + 1e-5 * target.variance.sum()
        return state | {
            "target": target.points,
            "mass": target.mass,
            "slope": target.points,
            "temperature": temperature,
            "curvature": MIN_RELATIVE_CURVATURE * stretch.min(),
            "velocity": torch.zeros_like(offsets),
            "most_blur": MAX_BLUR_RATIO * inertia + 1e-14,
            "unit": scale,
            "blended": scale.new_tensor(count),
        }

    def build_terminal_potential(self) -> Planes:
        tensors = self.slopes, self.unknowns, self.temperature, self.curvature
        return Planes(*(x.detach().clone() for x in tensors))

    @torch.no_grad()
    def compute_update(self, step: int, step_count: int) -> tuple[Tensor, Tensor]:
        tau, slopes, target_mass = float(self.temperature), self.slopes, self.target_mass
        lattice = self._create_lattice(step, step_count)
        psi, tiles = self.build_terminal_potential().tabulate_by_tile(lattice)
        node_mass = self._propagate_source(lattice, psi)
        overlaps, centres, highest = _compute_overlaps(lattice, tiles, node_mass, len(slopes))
        mass = overlaps.sum(1)
        blended_slopes = overlaps @ slopes / mass[:, None].clamp_min(1e-30)
        blur = mass @ (slopes * (slopes - blended_slopes)).sum(1)
        self.active_count.copy_(1 / overlaps.trace())

        couplings = overlaps.div_(tau)
        _add_kink_couplings(couplings, lattice, node_mass, highest, slopes, tau)
        newton_step = self._solve_newton_step(couplings, centres, mass)
        self.velocity.mul_(MOMENTUM).add_(newton_step - target_mass @ newton_step)
        change = min(1, (1 - step / step_count) / DECAY_FRACTION) * self.velocity
        # Both marginals have mean 0, so Y has too. At small β, Newton would reach that slowly.
        shift = self.source_mass @ self.y_0 / 2
        change += slopes @ shift
        self.y_0 -= shift
        self._update_box(_compute_quantile_box(lattice, node_mass, target_mass.min() / 20) - shift)
        self._anneal_eps(0.5 * step_count - step, ANNEALING_FACTOR)

        if step < (1 - DECAY_FRACTION) * step_count:
            blur_ratio = self.max_blur / blur.clamp_min(1e-30)
            cooling = (FINAL_ACTIVE_COUNT / self.active_count).minimum(blur_ratio)
            cooling = cooling.clamp(*COOLING_FACTOR_LIMITS)
            change += (cooling - 1) * tau * target_mass.log()
            self.temperature *= cooling
            # Blending contracts the outputs by half as much as each plane's mean slope, so the
            # slopes move outward by that amount. Each plane pivots about its own centre.
            slope_change = (self.target_points - slopes + (slopes - blended_slopes) / 2) / 2
            slope_change *= ((mass > target_mass / 2) & (cooling > 0.8))[:, None]
            change -= (slope_change * centres).sum(1)
            self.slopes += slope_change
        return change, (target_mass - mass).abs().sum() / 2

    def _create_lattice(self, step: int, step_count: int) -> Lattice:
        """Return this step's lattice, which is coarse while the temperature is high."""
        dim, refinement = self.slopes.shape[1], 1.0
        if 3 * step < step_count:
            density = min(1, 2 * FINAL_ACTIVE_COUNT / float(self.active_count))
            refinement = max(1 / 3, density ** (1 / dim))
        lattice = Lattice.from_box(self.box, float(self.current_eps), self.beta, refinement)
        # On a fixed lattice, a kink of ψ along an axis would gain or lose whole rows of nodes.
        return lattice.shift_origin(compute_quasirandom_point(step, dim))

    def _propagate_source(self, lattice: Lattice, psi: Tensor) -> Tensor:
        """Update `y_0`, and return the mass of Y_1 at each node, as the heat flow's derivative."""
        eps = float(self.current_eps)
        box = expand_box(self.box, -EDGE_MARGIN * math.sqrt(eps))
        box = box.clamp(-self.initial_bound, self.initial_bound)
        with torch.enable_grad():
            v_1 = (psi - lattice.nodes.square().sum(-1) / 2).requires_grad_()
            v_0 = lattice.apply_heat_flow(v_1, eps, self.beta / eps)
            y_0 = invert_gradient(
                lambda y: lattice.evaluate_spline(v_0, y).add_quadratic(y, 1.0),
                *(self.source_points, self.y_0, box, math.sqrt(eps), 1e-5),
            )
            mean_value = self.source_mass @ lattice.evaluate_spline(v_0, y_0).value
            (node_mass,) = torch.autograd.grad(mean_value, v_1)
        self.y_0.copy_(y_0)
        return node_mass.clamp_min(0)

    def _solve_newton_step(self, couplings: Tensor, centres: Tensor, mass: Tensor) -> Tensor:
        """Return the change (K,) of the offsets. This overwrites `couplings`, (K, K)."""
        eps, tau, deficit = (
            float(self.current_eps),
            float(self.temperature),
            self.target_mass - mass,
        )
        jacobian = couplings.neg_()
        if self.beta:
            moments = self._estimate_conditional_moments(centres, mass)
            jacobian.sub_(moments, alpha=TILT_TERM_WEIGHT * self.beta / eps)
        # The mass of an empty plane grows exponentially, so a linear step would overshoot.
        damping = deficit.clamp_min(0).square() / self.target_mass / (2 * tau)
        diagonal = (1 - TILT_TERM_WEIGHT) * self.beta / eps * mass + damping
        diagonal = diagonal + 1e-4 * self.target_mass / self.potential_scale
        jacobian.diagonal().add_(diagonal - jacobian.sum(1))
        return torch.cholesky_solve(deficit[:, None], torch.linalg.cholesky_ex(jacobian)[0])[:, 0]

    def _estimate_conditional_moments(self, centres: Tensor, mass: Tensor) -> Tensor:
        """Return the second moment (K, K) of E[w | Y_0], with each plane's mass at its centre."""
        logits = (
            torch.cdist(self.y_0.float(), centres.float()).square_().div_(-2 * self.current_eps)
        )
        plan = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(-30).exp_()
        source_mass, mass = self.source_mass.float(), mass.float()
        for _ in range(SINKHORN_ITERATIONS):
            plan *= (source_mass / plan.sum(1))[:, None]
            plan *= mass / plan.sum(0).clamp_min(1e-30)
        plan = plan.div_(plan.sum(1, keepdim=True).clamp_min(1e-30).sqrt()).clamp_min_(1e-15)
        return plan.T @ plan


def _compute_overlaps(
    lattice: Lattice, tiles: list[Tile], node_mass: Tensor, plane_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return E[w wᵀ] (K, K), the mean of Y_1 under each plane (K, d), and each node's top plane."""
    nodes = lattice.split_into_tiles(lattice.nodes).float()
    nodes = torch.cat([nodes, torch.ones_like(nodes[..., :1])], 2)
    overlaps, sums = nodes.new_zeros(plane_count**2), nodes.new_zeros(plane_count, nodes.shape[2])
    masses = lattice.split_into_tiles(node_mass).float().clamp_min(1e-11)  # Subnormals are slow.
    highest = []
    for (indices, weights), tile_mass, tile_nodes in zip(tiles, masses, nodes, strict=True):
        joint_mass = weights * tile_mass
        sums.index_add_(0, indices, joint_mass @ tile_nodes)
        entries = (indices[:, None] * plane_count + indices).flatten()
        overlaps.index_add_(0, entries, (joint_mass @ weights.T).flatten())
        highest.append(indices[weights.max(0).indices])
    centres = sums[:, :-1] / sums[:, -1:].clamp_min(1e-30)
    overlaps = overlaps.view(plane_count, plane_count).double()
    symmetric = (overlaps + overlaps.T).div_(2)
    return symmetric, centres.double(), lattice.merge_tiles(torch.stack(highest))


def _add_kink_couplings(
    couplings: Tensor,
    lattice: Lattice,
    node_mass: Tensor,
    highest: Tensor,
    slopes: Tensor,
    tau: float,
) -> None:
    """Add to `couplings` (K, K) the flux across each boundary that is too sharp to hold a node."""
    for axis, (spacing, count) in enumerate(zip(lattice.spacing, lattice.shape, strict=True)):
        i, j, mass_i, mass_j = (
            table.narrow(axis, start, count - 1).flatten()
            for table in (highest, node_mass)
            for start in (0, 1)
        )
        jump = slopes[j] - slopes[i]
        flux = (mass_i + mass_j) / (2 * spacing) * jump[:, axis] / jump.square().sum(1)
        sharp = (jump[:, axis] * spacing > 4 * tau).nonzero()[:, 0]
        for entries in ((i[sharp], j[sharp]), (j[sharp], i[sharp])):
            couplings.index_put_(entries, flux[sharp], accumulate=True)


def _compute_quantile_box(lattice: Lattice, node_mass: Tensor, tail_mass: Tensor) -> Tensor:
    """Return the corners (2, d) of the box that leaves `tail_mass` beyond each face."""
    bounds = []
    for axis, nodes in enumerate(lattice.axes):
        cumulative = node_mass.movedim(axis, 0).flatten(1).sum(1).cumsum(0)
        levels = torch.stack([tail_mass, cumulative[-1] - tail_mass])
        bounds.append(nodes[torch.searchsorted(cumulative, levels).clamp_max(len(nodes) - 1)])
    return torch.stack(bounds, 1)
