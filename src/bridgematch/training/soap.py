"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each weight matrix's gradient statistics.

    L = E[G Gᵀ],    R = E[Gᵀ G],    step = Q_L adam(Q_Lᵀ G Q_R) Q_Rᵀ

G is the gradient. The eigenvectors Q track L and R by power iteration, which needs no host
synchronisation. Its cost is cubic in the size of a dimension, so large dimensions can be excluded.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bridgematch.training.execution import Scalar
from bridgematch.training.optimisers import ParameterGroup, StaticOptimiser

EIGENVECTOR_INTERVAL = 10  # steps
# After the eigenvectors change, a coordinate can have momentum but a second moment of zero.
MAX_NORMALISED_STEP = 2.0
MIN_STD = 1e-9


class Soap(StaticOptimiser):
    """The SOAP optimiser. Its other arguments are those of `StaticOptimiser`.

    Args:
        max_dims: the largest output and input dimensions of a matrix that are preconditioned.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        max_dims: tuple[float, float] = (math.inf, math.inf),
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)
        self.max_dims = max_dims

    def create_state(self, weight: Tensor) -> dict[str, Any]:
        """Return the initial state. A parameter that is not a matrix is updated as by Adam."""
        limits = zip(weight.shape, self.max_dims, strict=True) if weight.ndim == 2 else ()
        sizes = {dim: size for dim, (size, limit) in enumerate(limits) if size <= limit}
        return {
            "step": 0,
            "mean": torch.zeros_like(weight),
            "square": torch.zeros_like(weight),
            "grams": {dim: weight.new_zeros(size, size) for dim, size in sizes.items()},
            "axes": {dim: weight.new_ones(size).diag() for dim, size in sizes.items()},
        }

    def prepare_group(self, group: ParameterGroup) -> None:
        for gradient, state in zip(group.gradients, group.states, strict=True):
            if state["step"] < EIGENVECTOR_INTERVAL or state["step"] % EIGENVECTOR_INTERVAL == 0:
                for dim, eigenvectors in state["axes"].items():
                    gram = _update_gram(
                        state["grams"][dim].clone(), gradient, dim, group.options["betas"][1]
                    )
                    eigenvectors.copy_(torch.linalg.qr(gram @ eigenvectors).Q)

    @classmethod
    def update_group(cls, group: ParameterGroup, lr: Scalar, bias_correction: Scalar) -> None:
        directions = _compute_directions(group, bias_correction)
        if isinstance(lr, Tensor):  # `alpha` takes no tensor.
            torch._foreach_sub_(group.weights, torch._foreach_mul(directions, lr))
        else:
            torch._foreach_sub_(group.weights, directions, alpha=lr)
        if decay := group.options["weight_decay"]:  # Division is stable at any decay.
            torch._foreach_div_(group.weights, 1 + lr * decay)


def _update_gram(gram: Tensor, gradient: Tensor, dim: int, beta: float) -> Tensor:
    """Update L (`dim` 0) or R (`dim` 1) in place, as a moving average with decay `beta`."""
    factor = gradient.T if dim else gradient
    return gram.addmm_(factor, factor.T, beta=beta, alpha=1 - beta)


def _compute_directions(group: ParameterGroup, bias_correction: Scalar) -> list[Tensor]:
    """Update the states of `group` with its gradients, and return the steps at a rate of 1."""
    (beta_1, beta_2), states = group.options["betas"], group.states
    means, squares = ([state[key] for state in states] for key in ("mean", "square"))
    torch._foreach_lerp_(means, group.gradients, 1 - beta_1)
    for gradient, state in zip(group.gradients, states, strict=True):
        for dim, gram in state["grams"].items():
            _update_gram(gram, gradient, dim, beta_2)
    gradients = list(map(_rotate, group.gradients, states))
    torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - beta_2)
    stds = torch._foreach_sqrt(squares)
    torch._foreach_clamp_min_(stds, MIN_STD)
    ratios = torch._foreach_div(list(map(_rotate, means, states)), stds)
    torch._foreach_mul_(ratios, bias_correction)
    return [
        _rotate(ratio.clamp_(-MAX_NORMALISED_STEP, MAX_NORMALISED_STEP), state, inverse=True)
        for ratio, state in zip(ratios, states, strict=True)
    ]


def _rotate(x: Tensor, state: dict[str, Any], inverse: bool = False) -> Tensor:
    """Return Q_Lᵀ x Q_R, or its inverse Q_L x Q_Rᵀ, with the eigenvectors that `state` has."""
    for dim, q in state["axes"].items():
        x = x.mm(q.t() if inverse else q) if dim else (q if inverse else q.t()).mm(x)
    return x
