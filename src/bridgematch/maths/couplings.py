"""Couplings: ways to pair two batches. Each returns indices, so labels can follow their samples.

    i, j = coupling(x_0, x_1, generator)        # The pairs are (x_0[i], x_1[j]).

The exact plan minimises E c(x, y), and the entropic plan E c(x, y) + ε KL(π | μ ⊗ ν). With the
default cost c = |x − y|²/2, the latter couples the endpoints of the Schrödinger bridge whose
reference process is dX = √ε dW.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError, NumericalError
from bridgematch.limits import MAX_PLAN_SAMPLE_COUNT
from bridgematch.maths.parts import create_part
from bridgematch.maths.sinkhorn import iterate_sinkhorn
from bridgematch.runtime.precision import use_full_precision
from bridgematch.runtime.randomness import sample_balanced_indices

Cost = Callable[[Tensor, Tensor], Tensor]  # x_0 (n, ...), x_1 (m, ...) → costs (n, m)

CHECK_INTERVAL_GROWTH = 1.5  # Off the CPU, convergence is read at rounds 1, 2, 3, 5, 8, 12, ...
MAX_FLOAT32_COST_RATIO = 1e3  # Above this mean cost over ε, Sinkhorn's logits need float64.
MIN_WARM_START_SIZE = 200  # A smaller assignment problem is solved faster than its warm start.


class Coupling(Protocol):
    """The interface of a coupling. Any function with this signature is accepted."""

    def __call__(
        self, x_0: Tensor, x_1: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Pair source and target samples.

        Args:
            x_0: source samples, (n, ...).
            x_1: target samples, (m, ...).
            generator: the source of any random choice.

        Returns:
            Indices into `x_0` and indices into `x_1`, of equal length.
        """


@dataclass(frozen=True)
class IndependentCoupling:
    """Random pairs. Each source sample is used once."""

    def __call__(
        self, x_0: Tensor, x_1: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        source_indices = torch.arange(len(x_0), device=x_0.device)
        return source_indices, sample_balanced_indices(x_1, len(x_0), generator)


@dataclass(frozen=True)
class ExactCoupling:
    """Exact optimal transport. Batches of equal size give a permutation.

    Attributes:
        cost: a function from (n, ...) and (m, ...) to costs (n, m); by default |x − y|²/2.
    """

    cost: Cost | None = None

    def __call__(
        self, x_0: Tensor, x_1: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        source_indices, target_indices, mass = solve_exact_plan(x_0, x_1, cost=self.cost)
        if len(x_0) == len(x_1):
            return source_indices, target_indices
        entries = torch.multinomial(mass, max(len(x_0), len(x_1)), True, generator=generator)
        return source_indices[entries], target_indices[entries]


@dataclass(frozen=True)
class EntropicCoupling:
    """Entropic optimal transport, solved on the data's device.

    Attributes:
        eps: the regularisation ε, in the units of the cost.
        draws: the number of partners that are drawn for each source sample.
        cost: a function from (n, ...) and (m, ...) to costs (n, m); by default |x − y|²/2.
    """

    eps: float
    draws: int = 1
    cost: Cost | None = None

    def __call__(
        self, x_0: Tensor, x_1: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        source_indices, target_indices = self.pair_blocks(x_0[None], x_1[None], generator)
        return source_indices[0], target_indices[0]

    def pair_blocks(
        self, x_0: Tensor, x_1: Tensor, generator: Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Pair several independent blocks in one batched Sinkhorn solve.

        Args:
            x_0: source blocks, (b, n, ...).
            x_1: target blocks, (b, m, ...).
            generator: draws the partners from the plans.

        Returns:
            Source and target indices within each block, both (b, n × draws).
        """
        with use_full_precision(x_0.device):
            plans = solve_entropic_plans(x_0, x_1, self.eps, cost=self.cost)
        partners = torch.multinomial(plans.flatten(0, 1), self.draws, True, generator=generator)
        target_indices = partners.view(len(x_0), -1)
        source_indices = torch.arange(target_indices.shape[1], device=x_0.device) // self.draws
        return source_indices.expand_as(target_indices), target_indices


COUPLINGS: dict[str, type] = {
    "independent": IndependentCoupling,
    "exact": ExactCoupling,
    "entropic": EntropicCoupling,
}


def create_coupling(
    specification: Any, eps: float = 0.0, draws: int = 1, cost: Cost | None = None
) -> Coupling:
    """Create a coupling.

    Args:
        specification: a name in `COUPLINGS`, a mapping with a "name" and parameters, or a
            `Coupling`.
        eps: the regularisation of the entropic coupling.
        draws: the entropic coupling's number of partners for each source sample.
        cost: the cost function of the exact or entropic coupling.

    Returns:
        The coupling.
    """
    coupling: Coupling = create_part(
        "coupling", specification, COUPLINGS, eps=eps, draws=draws, cost=cost
    )
    if not callable(coupling):
        raise InputError(f"coupling must be a name or a function, not {specification!r}.")
    if cost is not None and getattr(coupling, "cost", None) is not cost:
        raise InputError(
            f"cost has no effect with coupling={specification!r}. Use 'exact' or 'entropic'."
        )
    return coupling


def pair_within(
    coupling: Coupling,
    x_0: Tensor,
    x_1: Tensor,
    labels_0: Tensor,
    labels_1: Tensor,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply a coupling separately to the samples of each label.

    Args:
        coupling: the coupling to apply.
        x_0: source samples, (n, ...).
        x_1: target samples, (m, ...).
        labels_0: the source's labels, (n,). Each must occur in `labels_1`.
        labels_1: the target's labels, (m,).
        generator: the source of any random choice.

    Returns:
        Indices into `x_0` and indices into `x_1`, of equal length, ordered by label.
    """
    pairs = []
    for label in labels_0.unique():
        sources, targets = (labels_0 == label).nonzero()[:, 0], (labels_1 == label).nonzero()[:, 0]
        if len(targets) == 0:
            raise InputError(
                f"The label {label.item()} is in the source but not in the target. Remove those "
                "source samples, or add target samples with that label."
            )
        i, j = coupling(x_0[sources], x_1[targets], generator)
        pairs.append(torch.stack([sources[i], targets[j]]))
    source_indices, target_indices = torch.cat(pairs, 1)
    return source_indices, target_indices


def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Return |x_i − y_j|², (n, m), for x (n, d) and y (m, d). Centre them first, for precision."""
    norms = x.square().sum(1, keepdim=True) + y.square().sum(1)
    return norms.addmm_(x, y.T, alpha=-2).clamp_min_(0)


def solve_exact_plan(
    x_0: Tensor, x_1: Tensor, max_iterations: int = 10**9, cost: Cost | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve optimal transport between uniform weights, on the CPU in float64.

    Args:
        x_0: source samples, (n, ...).
        x_1: target samples, (m, ...).
        max_iterations: the limit of the network simplex, which is used if n ≠ m.
        cost: the cost function; by default |x − y|²/2.

    Returns:
        The source index, the target index and the mass of each nonzero entry of the plan.
    """
    costs, _ = _compute_costs(x_0[None], x_1.to(x_0.device)[None], cost, torch.float64)
    matrix = costs[0].cpu()
    matrix /= float(matrix.max()) or 1.0
    is_square = len(x_0) == len(x_1)
    plan = _solve_assignment(matrix) if is_square else _run_network_simplex(matrix, max_iterations)
    source_indices, target_indices, mass = (values.to(x_0.device) for values in plan)
    return source_indices, target_indices, mass


def _solve_assignment(costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the optimal permutation's entries, for square `costs` in [0, 1]."""
    from scipy.optimize import linear_sum_assignment  # Imported late: sampling does not need it.

    # Subtracting approximate dual potentials leaves the optimum unchanged, and shortens the
    # solver's augmenting paths, which makes it up to eight times faster.
    mass = costs.new_full(costs.shape[:1], 1 / len(costs))
    if len(costs) >= MIN_WARM_START_SIZE and (mean_cost := float(costs.mean())) > 0:
        with use_full_precision(costs.device):
            rounds = iterate_sinkhorn(
                -costs.float(), mass.float(), mean_cost / 800, mean_cost / 10, scaling_steps=10
            )
            costs = costs.sub_(next(rounds)[1].nan_to_num(0, 0, 0))
    source_indices, target_indices = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
    return source_indices, target_indices, mass


def _run_network_simplex(costs: Tensor, max_iterations: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the optimal plan's nonzero entries, for rectangular `costs`."""
    import ot  # Imported late, since it is slow to import.

    source_count, target_count = costs.shape
    # Integer masses keep the simplex exact.
    supply = costs.new_full((source_count,), target_count).numpy()
    demand = costs.new_full((target_count,), source_count).numpy()
    flows, log = ot.emd(supply, demand, costs.numpy(), numItermax=max_iterations, log=True)
    if log["result_code"] != 1:
        raise NumericalError(f"Exact optimal transport failed: {log['warning']}")
    plan = torch.from_numpy(flows)
    source_indices, target_indices = (plan > 0.5).nonzero().T
    return source_indices, target_indices, plan[source_indices, target_indices] / costs.numel()


def solve_entropic_plan(
    x_0: Tensor, x_1: Tensor, eps: float, tolerance: float = 1e-3, max_rounds: int = 2000
) -> Tensor:
    """Return the plan (n, m) of one problem. See `solve_entropic_plans` for the arguments."""
    return solve_entropic_plans(x_0[None], x_1[None], eps, tolerance, max_rounds)[0]


def solve_entropic_plans(
    x_0: Tensor,
    x_1: Tensor,
    eps: float,
    tolerance: float = 1e-3,
    max_rounds: int = 2000,
    cost: Cost | None = None,
) -> Tensor:
    """Solve a batch of entropic transport problems on the data's device.

    Args:
        x_0: source blocks, (b, n, ...).
        x_1: target blocks, (b, m, ...).
        eps: the regularisation ε.
        tolerance: the largest total variation between a plan's marginals and the uniform ones.
        max_rounds: the number of Sinkhorn rounds at ε before a `NumericalError`.
        cost: the cost function; by default |x − y|²/2.

    Returns:
        The plans, (b, n, m).
    """
    if not eps > 0:
        raise InputError(f"The entropic coupling needs eps > 0, not {eps!r}. Or use 'exact'.")
    costs, mean_cost = _compute_costs(x_0, x_1, cost, x_0.dtype)
    if mean_cost > MAX_FLOAT32_COST_RATIO * eps:
        costs, _ = _compute_costs(x_0, x_1, cost, torch.float64)
    mass = costs.new_full(costs.shape[2:], 1 / costs.shape[2])
    # A single matrix takes the faster matrix-vector kernels.
    rounds = iterate_sinkhorn(costs.neg_().squeeze(0), mass, eps, mean_cost / 3)
    next_check = 1
    for round_number, (plans, _) in enumerate(islice(rounds, max_rounds), 1):
        if costs.is_cpu or round_number in (next_check, max_rounds):
            if (error := float((plans.sum(-2) - mass).abs().sum(-1).max()) / 2) < tolerance:
                return plans.view_as(costs)
            next_check = math.ceil(CHECK_INTERVAL_GROWTH * round_number)
    raise NumericalError(
        f"Entropic optimal transport did not converge: its marginal error is {error:.2g}, above "
        f"the tolerance {tolerance:g}. Increase eps, or use coupling='exact'."
    )


def _compute_costs(
    x_0: Tensor, x_1: Tensor, cost: Cost | None, dtype: torch.dtype
) -> tuple[Tensor, float]:
    """Return each block's non-negative costs (b, n, m), and the largest mean cost of a block."""
    source_count, target_count = x_0.shape[1], x_1.shape[1]
    if source_count * target_count > MAX_PLAN_SAMPLE_COUNT**2:
        raise InputError(
            f"Optimal transport between {source_count:,} and {target_count:,} samples exceeds the "
            f"limit of {MAX_PLAN_SAMPLE_COUNT:,} on each side. Use a subsample, smaller blocks, "
            "or the energy distance."
        )
    if cost is None:
        # Centring each side changes no plan, and keeps the costs precise.
        a, b = (x.detach().reshape(*x.shape[:2], -1).to(dtype, copy=True) for x in (x_0, x_1))
        a, b = (x.sub_(x.mean(1, keepdim=True)) for x in (a, b))
        a_norms, b_norms = (torch.linalg.vector_norm(x, dim=2).square() for x in (a, b))
        costs = a_norms[:, :, None] + b_norms[:, None]
        costs = costs.baddbmm_(a, b.mT, alpha=-2).clamp_min_(0).div_(2)
    else:
        costs = torch.stack([_evaluate_cost(cost, *block) for block in zip(x_0, x_1, strict=True)])
        costs = (costs - costs.amin((1, 2), keepdim=True)).to(dtype)
    if not math.isfinite(mean_cost := float(costs.mean((1, 2)).max())):
        raise NumericalError("Cannot pair samples whose costs hold NaN or infinite values.")
    return costs, mean_cost


@torch.no_grad()
def _evaluate_cost(cost: Cost, x_0: Tensor, x_1: Tensor) -> Tensor:
    costs, expected_shape = torch.as_tensor(cost(x_0, x_1), device=x_0.device), (len(x_0), len(x_1))
    if costs.shape != expected_shape:
        raise InputError(
            f"cost(x_0, x_1) must return the cost of every pair, with shape {expected_shape}, "
            f"not {tuple(costs.shape)}."
        )
    return costs
