"""The Lightning module of the optimal map. In the variables of a `BrenierMap`, it minimises

    J = E f(u) + E f*(v)    and    E |g(v) − u*|² / 2,

where u* maximises ⟨u, v⟩ − f(u). By the envelope theorem, the gradient of J is that of
E f(u) − E f(u*) with u* held fixed. The inverse map g initialises the search for u*, and is
regressed on its result.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.optimal_map import OptimalMapModel
from bridgematch.data.samplers import PairSampler
from bridgematch.maths.pairs import Pairs
from bridgematch.potentials.brenier import BrenierMap
from bridgematch.potentials.conjugate import compute_inner_products, solve_conjugate
from bridgematch.runtime.precision import use_full_precision
from bridgematch.training.network_module import NetworkModule
from bridgematch.training.optimisation import Optimisation
from bridgematch.training.soap import Soap

VALIDATION_CONJUGATE_STEPS = 30  # A search that has not converged underestimates J.


class SemiDualModule(NetworkModule):
    """Trains a `BrenierMap` on the semi-dual objective, by default with SOAP.

    Args:
        brenier: the initial map. The fitted model is its moving average, `average`.
        data: samples of both distributions, or a sampler of them. None requires a loader.
        optimisation: the number of steps, the batch size and the optimiser.
        conjugate_steps: the ascent steps that refine each estimate of u*.
        seed: the seed of all random draws.
        validation: held-out samples, on which `val/loss` is J.
        average_window: the length of the weight average, as a fraction of the steps so far.
    """

    def __init__(
        self,
        brenier: BrenierMap,
        data: Pairs | PairSampler | None,
        optimisation: Optimisation,
        conjugate_steps: int = 7,
        seed: int = 0,
        validation: Pairs | None = None,
        *,
        average_window: float = 0.1,
    ) -> None:
        super().__init__(data, optimisation, seed, validation=validation)
        self.brenier, self.conjugate_steps = brenier, conjugate_steps
        self.average = deepcopy(brenier).requires_grad_(False)
        self.average_window = average_window

    def arguments(self) -> dict[str, Any]:
        arguments = {"conjugate_steps": self.conjugate_steps, "average_window": self.average_window}
        return super().arguments() | arguments

    @classmethod
    def rebuilt(cls, model: OptimalMapModel) -> dict[str, Any]:
        return {"brenier": model.copy_trainable_network()}

    def model(self) -> OptimalMapModel:
        return OptimalMapModel(deepcopy(self.average).requires_grad_())

    def get_default_optimiser(self) -> type[Soap]:
        return Soap

    def get_averaged_networks(self, reverse: bool) -> tuple[nn.Module, nn.Module]:
        return self.average, self.brenier

    def compute_average_fraction(self, step: int) -> float:
        return 1 / (1 + self.average_window * step)

    def draw_loss_inputs(self, batch: Pairs, reverse: bool, generator: Generator) -> tuple[Pairs]:
        return (batch,)  # The loss has no time and no noise.

    def compute_loss(self, batch: Pairs) -> dict[str, Tensor]:
        """Return the terms "dual", which is J, and "inverse", which is the loss of g."""
        return compute_semi_dual_losses(self.brenier, batch, self.conjugate_steps)

    def held_out_loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        return compute_semi_dual_losses(self.average, batch, VALIDATION_CONJUGATE_STEPS)["dual"]


def compute_semi_dual_losses(
    brenier: BrenierMap, batch: Pairs, conjugate_steps: int
) -> dict[str, Tensor]:
    """Evaluate both objectives on one batch.

    Args:
        brenier: the potential f and the inverse map g.
        batch: samples of the source and of the target, (n, ...). Their pairing is ignored.
        conjugate_steps: the ascent steps of the search for u*.

    Returns:
        The scalars "dual", which is J, and "inverse", which is the loss of g.
    """
    with use_full_precision(batch.x_0.device):  # The search compares nearly equal values.
        u = batch.x_0.flatten(1).to(brenier.w_0) @ brenier.w_0
        v = batch.x_1.flatten(1).to(brenier.w_1) @ brenier.w_1
        f_u, predicted = brenier.f(u), brenier.g(v)
        with torch.no_grad():
            # Starting at least as high as the batch's best u bounds J below by the discrete dual.
            # Otherwise f diverges, toward potentials on which the search fails.
            best_value, best_index = torch.addmm(-f_u.T, v, u.T).max(1, keepdim=True)
            predicted_value = compute_inner_products(predicted, v) - brenier.f(predicted)
            initial = torch.where(best_value > predicted_value, u[best_index[:, 0]], predicted)
        u_star = solve_conjugate(brenier.compute_f_and_gradient, v, initial, conjugate_steps)
        conjugate = compute_inner_products(u_star, v) - brenier.f(u_star)
        inverse_loss = (predicted - u_star).square().sum(1).mean() / 2
        return {"dual": f_u.mean() + conjugate.mean(), "inverse": inverse_loss}
