"""Conditional dynamics, and classifier-free guidance (Ho and Salimans 2022).

A conditional network is called as `network(x, t, condition)`, and a condition of zeros means
none. Training replaces a fraction of the conditions by zeros, so one network learns both fields.
Guidance w then extrapolates from the unconditional field to the conditional one:

    v_w(x, t, c) = v(x, t, 0) + w (v(x, t, c) − v(x, t, 0))
"""

from typing import Any, cast

import torch
from torch import Generator, Tensor, nn


def get_condition_shape(network: nn.Module) -> tuple[int, ...] | None:
    """Return the shape of one sample's condition, or None if `network` is unconditional."""
    shapes = getattr(network, "condition_shapes", ())
    return tuple(shapes[-1]) if shapes else None


def get_class_count(network: nn.Module) -> int:
    """Return the length of the one-hot vector that `network` takes, or 0 if it takes no vector."""
    shape = get_condition_shape(network) or ()
    return shape[0] if len(shape) == 1 else 0


def encode_class(label: int, network: nn.Module, device: torch.device) -> Tensor:
    """Return the one-hot condition (1, class_count) of class `label`, for `network`."""
    return (torch.arange(get_class_count(network), device=device) == label).float()[None]


def drop_condition(condition: Tensor, probability: float, generator: Generator | None) -> Tensor:
    """Replace each sample's condition by zeros, with the given probability.

    Args:
        condition: conditions, (n, ...).
        probability: the dropout probability.
        generator: the source of randomness, on the device of `condition`.

    Returns:
        Conditions, (n, ...).
    """
    draws = torch.rand(len(condition), generator=generator, device=condition.device)
    return condition * (draws >= probability).view(-1, *[1] * (condition.ndim - 1))


def bind_condition[M: nn.Module](dynamics: M, condition: Tensor | None, guidance: float = 1.0) -> M:
    """Return a view of `dynamics` whose networks receive `condition` at every call.

    Args:
        dynamics: a module with `wrap_networks`, such as `Fields`. It is not modified.
        condition: one condition for each sample (n, ...), or one for all (1, ...). With None,
            `dynamics` is returned as it is.
        guidance: the guidance weight w. Any value but 1 doubles the network evaluations.

    Returns:
        A shallow copy that shares its parameters with `dynamics`.
    """
    if condition is None:
        return dynamics
    view: M = cast(Any, dynamics).wrap_networks(
        lambda network: _BoundNetwork(network, condition, guidance)
    )
    return view


class _BoundNetwork(nn.Module):
    """Appends a fixed condition to the caller's own, such as a paired SDE's start point."""

    def __init__(self, network: nn.Module, condition: Tensor, guidance: float) -> None:
        super().__init__()
        self.network, self.condition, self.guidance = network, condition, guidance

    def forward(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        def evaluate(bound: Tensor) -> Tensor:
            output: Tensor = self.network(x, t, bound if condition is None else (condition, bound))
            return output

        bound = self.condition.to(x).expand(x.shape[0], *self.condition.shape[1:])
        if self.guidance == 1:
            return evaluate(bound)
        return torch.lerp(evaluate(torch.zeros_like(bound)), evaluate(bound), self.guidance)
