"""The Lightning module for lattice potentials, in which each step is one of a solver's.

The training loss is the fraction of the target's mass that was misplaced before the last step, in
the worst block of coordinates. The held-out loss is the dual objective.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from bridgematch.bridges.lattice import LatticeModel
from bridgematch.data.samplers import PairSampler
from bridgematch.errors import NumericalError
from bridgematch.maths.pairs import Pairs
from bridgematch.potentials.lattice.forward_curve import ForwardGrowth
from bridgematch.potentials.lattice.knot_solver import KnotSolver
from bridgematch.potentials.lattice.martingale_solver import MartingaleSolver
from bridgematch.potentials.lattice.plane_solver import PlaneSolver
from bridgematch.potentials.lattice.product import ProductPotential
from bridgematch.potentials.lattice.solver import LatticeSolver
from bridgematch.runtime.precision import use_full_precision
from bridgematch.runtime.state_dicts import extract_prefixed
from bridgematch.training.matching import MatchingModule
from bridgematch.training.mixture import resize_to_checkpoint
from bridgematch.training.optimisation import Optimisation


def get_solver_class(dim: int, beta: float) -> type[KnotSolver | PlaneSolver]:
    """Return the solver for a block of `dim` coordinates at the penalty `beta`."""
    if dim > 1:
        return PlaneSolver
    return KnotSolver if beta else MartingaleSolver


class SolverOptimiser(Optimizer):
    """Presents `take_step` to Lightning as an optimiser. It uses no gradient, and has no state."""

    def __init__(self, parameters: Any, take_step: Callable[[], None]) -> None:
        super().__init__(parameters, {"lr": 1.0})
        self.take_step = take_step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        self.take_step()
        return loss


class LatticeModule(MatchingModule):
    """Runs one solver for each independent block of coordinates.

    Args:
        start: Each solver's initial state, with the block's index as the prefix of its keys.
        eps: The reference variance ε, in normalised coordinates.
        beta: The penalty β.
        data: The normalised samples. The solvers use only their summaries in `start`.
        optimisation: The number of steps. The learning rate has no effect.
        seed: The seed of the validation batches.
        validation: Held-out samples, on which `val/loss` is computed.
        growth: The fields of a martingale's `ForwardGrowth`, if it has a forward curve.

    Attributes:
        misplaced: The training loss. This name and `blocks` are keys of the checkpoint.
    """

    max_fused_steps = 1
    misplaced: Tensor

    def __init__(
        self,
        start: dict[str, Tensor],
        eps: float,
        beta: float,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        seed: int = 0,
        validation: Pairs | None = None,
        growth: tuple[float, Tensor] | None = None,
    ) -> None:
        super().__init__(data, optimisation, seed, validation=validation)
        self.initial_state, self.eps, self.beta = start, eps, beta
        self.growth = growth and ForwardGrowth(*growth)
        block_count = len({key.partition(".")[0] for key in start})
        states = [extract_prefixed(f"{index}.", start) for index in range(block_count)]
        self.blocks = nn.ModuleList(
            get_solver_class(state["source"].shape[1], beta)(state, eps, beta) for state in states
        )
        self.register_buffer("misplaced", torch.ones((), dtype=torch.float64))

    @property
    def solvers(self) -> list[LatticeSolver]:
        """The solver of each block."""
        return cast(list[LatticeSolver], list(self.blocks))

    def arguments(self) -> dict[str, Any]:
        values = {"start": self.initial_state, "eps": self.eps, "beta": self.beta}
        return super().arguments() | values | {"growth": self.growth and tuple(self.growth)}

    def model(self) -> LatticeModel:
        potential = ProductPotential([solver.build_potential() for solver in self.solvers])
        sources = [solver.build_source_atoms() for solver in self.solvers]
        return LatticeModel(potential, sources, self.growth)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resize_to_checkpoint(self, checkpoint)
        super().on_load_checkpoint(checkpoint)

    def configure_optimizers(self) -> SolverOptimiser:
        return SolverOptimiser(self.parameters(), self._update_solvers)

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        # Lightning and DDP expect a gradient for every parameter.
        return self.misplaced + 0 * sum(solver.unknowns.sum() for solver in self.solvers)

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        model = self.model()
        initial, terminal = (
            model.potential.compute_envelope(t, model.discount_states(x.double(), t))
            for t, x in ((0.0, batch.x_0), (1.0, batch.x_1))
        )
        return initial.mean() - terminal.mean()

    def after_step(self, step: int) -> None:
        self.record(step=step + 1, misplaced=float(self.misplaced))

    @torch.no_grad()
    def _update_solvers(self) -> None:
        self.misplaced.zero_()
        for solver in self.solvers:
            with use_full_precision(self.device):
                change, misplaced_mass = solver.compute_update(self.global_step, self.total_steps)
            if not change.isfinite().all():
                raise NumericalError(
                    f"The lattice solver diverged at step {self.global_step + 1}. "
                    "Increase eps, or give potential=mixture."
                )
            solver.unknowns.add_(change)
            self.misplaced.copy_(self.misplaced.maximum(misplaced_mass))
