"""The base class of the solvers that fit ψ_1 for one block of coordinates.

Each step applies the heat flow to ψ_1, inverts the Bass map at the source's atoms, and propagates
their mass to Y_1. It then updates ψ_1, so that ∇ψ_1 maps this distribution closer to the target.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from bridgematch.maths.gaussian import solve_bridge_excess
from bridgematch.potentials.lattice.atoms import Atoms
from bridgematch.potentials.lattice.knots import Knots
from bridgematch.potentials.lattice.lattice import compute_max_extent, expand_box
from bridgematch.potentials.lattice.planes import Planes
from bridgematch.potentials.lattice.potential import LatticePotential
from bridgematch.runtime.stored_keys import KeyedModule

MIN_RELATIVE_CURVATURE = 1e-4  # of ψ_1, over that of the Gaussian approximation
MIN_VARIANCE_GAIN = 0.005  # that a martingale's approximation assumes, over the target's variance
MARTINGALE_BOUND = 5.0  # on |Y_0|, in standard deviations of the approximation's Y_1


class GaussianApproximation(NamedTuple):
    """The bridge between Gaussians, in which X_t = stretch_t Y_t along each axis.

    Attributes:
        initial_stretch: The stretch at time 0, (d,).
        terminal_stretch: The stretch at time 1, (d,).
        terminal_std: The standard deviation of Y_1, (d,).
    """

    initial_stretch: Tensor
    terminal_stretch: Tensor
    terminal_std: Tensor

    @classmethod
    def from_variances(cls, source: Tensor, target: Tensor, eps: float, beta: float) -> Self:
        """Solve the bridge between the variances `source` and `target`, both (d,)."""
        target = target.clamp_min(1e-14)
        if beta < 1e-4:
            gain = (target - source).maximum(MIN_VARIANCE_GAIN * target)
            initial = terminal = (gain / eps).sqrt()
        else:
            excess = solve_bridge_excess(source, target, eps, beta)
            initial = excess / beta + beta / (1 + beta)
            terminal = (1 + 1 / beta) * excess / (excess + 1 / (1 + beta))
        return cls(initial, terminal, target.sqrt() / terminal)


class LatticeSolver(KeyedModule, ABC):
    """A solver whose whole state is in its `state_dict`.

    Args:
        state: The tensors under their stored keys, as `create_initial_state` returns them.
        eps: The reference variance ε.
        beta: The penalty β.

    Attributes:
        unknowns: The parameters of ψ_1 that the solver updates.
        source_points: With `source_mass` and `source_inertia`, the source's `Atoms`.
        y_0: The inverse Bass map of each atom, (N, d).
        initial_bound: The bound on |Y_0|, (d,).
        box: The corners of the region in which Y moves, (2, d).
        current_eps: The ε that is being solved for. It is annealed from a larger, easier value.
    """

    stored_keys: ClassVar[Mapping[str, str]] = {
        "unknowns": "unknown",
        "source_points": "source",
        "source_inertia": "source_spread",
        "initial_bound": "limit",
        "current_eps": "noise",
    }
    unknowns: nn.Parameter
    source_points: Tensor
    source_mass: Tensor
    source_inertia: Tensor
    y_0: Tensor
    initial_bound: Tensor
    box: Tensor
    current_eps: Tensor

    def __init__(self, state: Mapping[str, Tensor], eps: float, beta: float) -> None:
        super().__init__()
        self.eps, self.beta = eps, beta
        self.unknowns = nn.Parameter(state["unknown"].clone())
        names = {key: name for name, key in self.stored_keys.items()}
        for key in sorted(state.keys() - {"unknown"}):
            self.register_buffer(names.get(key, key), state[key].clone())

    @classmethod
    @abstractmethod
    def create_initial_state(
        cls, x_0: Tensor, x_1: Tensor, eps: float, beta: float
    ) -> dict[str, Tensor]:
        """Summarise the samples, and initialise ψ_1 from their Gaussian approximation.

        Args:
            x_0: Centred and shuffled source samples, (n, d).
            x_1: Target samples of the same form, (m, d).
            eps: The reference variance ε.
            beta: The penalty β.

        Returns:
            The constructor's `state`.
        """

    @abstractmethod
    def build_terminal_potential(self) -> Knots | Planes:
        """Return the current ψ_1."""

    @abstractmethod
    def compute_update(self, step: int, step_count: int) -> tuple[Tensor, Tensor]:
        """Compute one update, and advance the solver's buffers.

        Args:
            step: The index of this step.
            step_count: The number of steps in the fit, which sets the annealing schedule.

        Returns:
            The change to add to `unknowns`, and the fraction of the target's mass that was
            misplaced before it.
        """

    def build_potential(self) -> LatticePotential:
        """Return a copy of the current potential."""
        bounds = self.box.clone(), self.initial_bound.clone()
        return LatticePotential(self.build_terminal_potential(), *bounds, self.eps, self.beta)

    def build_source_atoms(self) -> Atoms:
        """Return a copy of the source's atoms."""
        tensors = self.source_points, self.source_mass, self.source_inertia
        return Atoms(*(x.clone() for x in tensors))

    @staticmethod
    def _create_common_state(
        source: Atoms,
        approximation: GaussianApproximation,
        unknowns: Tensor,
        terminal_box: Tensor,
        initial_eps: float,
        eps: float,
        beta: float,
    ) -> dict[str, Tensor]:
        """Return the state of this class. `terminal_box` (2, d) estimates the range of Y_1."""
        # Where sampling noise violates convex order, as it may in the tails, Y_0 would diverge.
        bound = (math.inf if beta else MARTINGALE_BOUND) * approximation.terminal_std
        bound = bound.clamp_max(compute_max_extent(len(bound), eps, beta))
        y_0 = (source.points / approximation.initial_stretch).clamp(-bound, bound)
        return {
            "source": source.points,
            "source_mass": source.mass,
            "source_spread": source.inertia,
            "limit": bound,
            "y_0": y_0,
            "box": _compute_box(terminal_box, y_0, initial_eps),
            "unknown": unknowns,
            "noise": unknowns.new_tensor(initial_eps),
        }

    def _anneal_eps(self, remaining_steps: float, factor: float) -> None:
        """Multiply `current_eps` by `factor`, or by less if it must to reach ε in time."""
        required_factor = (self.eps / self.current_eps) ** (1 / max(1, remaining_steps))
        self.current_eps.mul_(required_factor.clamp_max(factor)).clamp_min_(self.eps)

    def _update_box(self, terminal_box: Tensor) -> None:
        """Make `box` cover `y_0`, and the range `terminal_box` (2, d) of Y_1."""
        self.box.copy_(_compute_box(terminal_box, self.y_0, float(self.current_eps)))


def _compute_box(terminal_box: Tensor, y_0: Tensor, eps: float) -> Tensor:
    terminal = expand_box(terminal_box, math.sqrt(eps))
    initial = expand_box(torch.stack(y_0.aminmax(dim=0)), 4.5 * math.sqrt(eps))
    return torch.stack([terminal[0].minimum(initial[0]), terminal[1].maximum(initial[1])])
