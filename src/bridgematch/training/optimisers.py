"""Optimisers whose update compiles into one graph: AdamW, and Muon.

Muon (Jordan et al. 2024) replaces the momentum M = U S Vᵀ of each weight matrix by U Vᵀ:

    W ← W − lr √max(1, rows / columns) U Vᵀ

Newton–Schulz iteration approximates U Vᵀ with matrix products alone. `torch.optim` has both
optimisers, but their steps break the graph, and its Muon takes no convolution kernels and always
computes in bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from bridgematch.runtime.precision import use_full_precision
from bridgematch.training.execution import EAGER, Execution, Scalar, StaticUpdate

NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
MIN_MUON_DIM = 28  # Smaller matrices are input and output layers, which train better with Adam.
CONSTANT_OPTIONS = "betas", "weight_decay", "orthogonalise"
ADAM_LR_FRACTION = 0.2  # of Muon's learning rate, for the parameters that Adam updates


class ParameterGroup(NamedTuple):
    """The parameters of one group that have a gradient."""

    weights: list[Tensor]
    gradients: list[Tensor]
    states: list[dict[str, Any]]
    options: dict[str, Any]  # those that are constant, such as `betas` and `weight_decay`


class StaticOptimiser(Optimizer):
    """Keeps its step count and learning rate on the host, so `update_group` has no branch on them.

    A subclass implements `create_state` and `update_group`.

    Args:
        params: the parameters, or groups of them.
        lr: the learning rate.
        betas: the decay rates of the first and second moments of the gradient.
        weight_decay: the decoupled weight decay.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        self.set_execution(EAGER)

    def set_execution(self, execution: Execution) -> None:
        """Launch later updates as `execution` specifies, and discard any recorded CUDA graph."""
        self._update = StaticUpdate(type(self).update_groups, execution)

    def create_state(self, weight: Tensor) -> dict[str, Any]:
        """Return the initial state of one parameter, with a `step` of 0."""
        raise NotImplementedError

    def prepare_group(self, group: ParameterGroup) -> None:
        """Do the work that depends on the step count, outside any graph."""

    @classmethod
    def update_group(cls, group: ParameterGroup, lr: Scalar, bias_correction: Scalar) -> None:
        """Update the weights and states of one group in place.

        Args:
            group: the parameters, with their gradients and states.
            lr: the learning rate of this step.
            bias_correction: √(1 − β₂ⁿ) / (1 − β₁ⁿ), at step n.
        """
        raise NotImplementedError

    @classmethod
    def update_groups(cls, groups: list[ParameterGroup], scalars: Sequence[Scalar]) -> None:
        """Update every group. `scalars` holds each one's learning rate and bias correction."""
        for index, group in enumerate(groups):
            cls.update_group(group, scalars[2 * index], scalars[2 * index + 1])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups, scalars = [], []
        for options in self.param_groups:
            if not (weights := [w for w in options["params"] if w.grad is not None]):
                continue
            states = [self._increment_step(weight) for weight in weights]
            (beta_1, beta_2), count = options["betas"], states[0]["step"]
            gradients = [weight.grad for weight in weights]
            constants = {key: options[key] for key in CONSTANT_OPTIONS if key in options}
            groups.append(ParameterGroup(weights, gradients, states, constants))
            self.prepare_group(groups[-1])
            scalars += [options["lr"], (1 - beta_2**count) ** 0.5 / (1 - beta_1**count)]
        if groups:
            with use_full_precision(device := groups[0].weights[0].device):
                self._update(groups, scalars, device)
        return loss

    def _increment_step(self, weight: Tensor) -> dict[str, Any]:
        if not (state := self.state[weight]):
            state.update(self.create_state(weight))
        state["step"] += 1
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Validate the shapes too, since a buffer of the wrong size could broadcast unnoticed."""
        super().load_state_dict(state_dict)
        for weight, state in self.state.items():
            state["step"] = int(state["step"])  # torch's AdamW stores a tensor.
            if _get_shapes(state) != _get_shapes(self.create_state(weight)):
                raise ValueError("The optimiser's state does not have its parameter's shape.")


class Muon(StaticOptimiser):
    """Muon for hidden matrices and convolution kernels, and Adam for all other parameters.

    A parameter group with `orthogonalise=False` is updated by AdamW alone.
    """

    orthogonalises = True

    def create_state(self, weight: Tensor) -> dict[str, Any]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": 0} | moments

    @classmethod
    def update_group(cls, group: ParameterGroup, lr: Scalar, bias_correction: Scalar) -> None:
        if decay := group.options["weight_decay"]:
            torch._foreach_mul_(group.weights, 1 - lr * decay)
        if not group.options.get("orthogonalise", cls.orthogonalises):
            _apply_adam(group, lr * bias_correction)
            return
        adam_indices: list[int] = []
        indices_by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, weight in enumerate(group.weights):
            is_matrix = _is_hidden_matrix(weight)
            (indices_by_shape[tuple(weight.shape)] if is_matrix else adam_indices).append(index)
        if adam_indices:
            _apply_adam(
                _select_parameters(group, adam_indices), ADAM_LR_FRACTION * lr * bias_correction
            )
        for indices in indices_by_shape.values():
            _apply_muon(_select_parameters(group, indices), lr)


class StaticAdamW(Muon):
    """AdamW. Its checkpoints are interchangeable with those of `torch.optim.AdamW`."""

    orthogonalises = False


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return U Vᵀ of each matrix U S Vᵀ in (n, rows, columns), with singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Iterating on the Gram matrix needs only two products with the full matrix.
    gram = x @ x.mT
    transform = identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c) + a * identity
        transform = factor @ transform if step else factor
        if step + 1 < NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return transform @ x


def _apply_muon(group: ParameterGroup, lr: Scalar) -> None:
    """Take a Muon step on weights of one shape, with one batched Newton–Schulz iteration."""
    momenta, beta = [state["exp_avg"] for state in group.states], group.options["betas"][0]
    torch._foreach_lerp_(momenta, group.gradients, 1 - beta)
    nesterov = torch._foreach_lerp(group.gradients, momenta, beta)
    # With the input channels last, flattening a channels-last kernel makes no copy.
    stacked = torch.stack([direction.movedim(1, -1) for direction in nesterov])
    matrices = stacked.flatten(2)
    step_size = lr * max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
    steps = (orthogonalise(matrices) * step_size).reshape(stacked.shape).movedim(-1, 2)
    torch._foreach_sub_(group.weights, list(steps.unbind()))


def _apply_adam(group: ParameterGroup, step_size: Scalar) -> None:
    means, squares = ([state[key] for state in group.states] for key in ("exp_avg", "exp_avg_sq"))
    beta_1, beta_2 = group.options["betas"]
    torch._foreach_lerp_(means, group.gradients, 1 - beta_1)
    torch._foreach_mul_(squares, beta_2)
    torch._foreach_addcmul_(squares, group.gradients, group.gradients, 1 - beta_2)
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, 1e-9)
    steps = torch._foreach_div(means, denominators)
    torch._foreach_mul_(steps, step_size)
    torch._foreach_sub_(group.weights, steps)


def _select_parameters(group: ParameterGroup, indices: list[int]) -> ParameterGroup:
    columns: list[list[Any]] = [group.weights, group.gradients, group.states]
    weights, gradients, states = ([column[i] for i in indices] for column in columns)
    return ParameterGroup(weights, gradients, states, group.options)


def _is_hidden_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight.numel() // len(weight)) >= MIN_MUON_DIM


def _get_shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _get_shapes(value) for key, value in state.items()}
    return getattr(state, "shape", None)
