"""The adapter that lets a user's `forward(x, t, condition)` be called like a built-in network."""

import inspect

import torch
from torch import Tensor, nn

from bridgematch.nn.inputs import Condition, Shapes, complete_condition


class CustomConditionalNetwork(nn.Module):
    """Fills in an omitted condition with zeros, and can pass a class as its index.

    Args:
        network: the user's network.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
        takes_class_indices: whether `network` takes indices (n,), as `nn.Embedding` does, instead
            of one-hot vectors (n, class_count). The index `class_count` then means no class.
    """

    def __init__(
        self,
        network: nn.Module,
        paired: bool,
        condition_shapes: Shapes,
        takes_class_indices: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.paired = network, paired
        self.condition_shapes = [tuple(shape) for shape in condition_shapes]
        self.takes_class_indices = takes_class_indices
        self.training = network.training

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return `network(x, t, condition)`, with a tuple only if there are several conditions."""
        parts = complete_condition(
            x, condition, [x.shape[1:]] * self.paired + self.condition_shapes
        )
        if self.takes_class_indices:
            one_hot = parts[-1]
            parts[-1] = torch.where(one_hot.any(1), one_hot.argmax(1), one_hot.shape[1])
        output: Tensor = self.network(x, t, parts[0] if len(parts) == 1 else tuple(parts))
        return output


def accepts_condition(network: nn.Module, has_extra_input: bool = False) -> bool:
    """Return whether `network.forward` has a third positional parameter for a condition.

    Args:
        network: a user's network.
        has_extra_input: whether the method always passes a third argument, such as a paired SDE's
            start point. The parameter must then be named `condition`.

    Returns:
        False also if that parameter is named `start`.
    """
    try:
        arguments = inspect.signature(network.forward).bind("x", "t", "condition").arguments
    except (TypeError, ValueError):
        return False
    return "condition" in arguments if has_extra_input else "start" not in arguments
