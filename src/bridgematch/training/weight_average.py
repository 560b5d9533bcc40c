"""A moving average of a network's weights, with a rate that may change at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_swa_multi_avg_fn

from bridgematch.training.execution import EAGER, Execution, Scalar, StaticUpdate

_update_running_mean = get_swa_multi_avg_fn()


class MovingAverage:
    """Updates the parameters and buffers of one network toward those of another, in place.

    `swa_utils.AveragedModel` is not used, because it reads its step count on the host.

    Args:
        average: the network that holds the average, already on its device.
        trained: the network that is being trained, on the same device.
        execution: whether the update is compiled, and whether it is replayed as a CUDA graph.
    """

    def __init__(self, average: nn.Module, trained: nn.Module, execution: Execution = EAGER):
        states = (module.state_dict().values() for module in (average, trained))
        self._tensor_pairs = list(zip(*states, strict=True))
        self._update = StaticUpdate(_interpolate_weights, execution)

    def update(self, fraction: float) -> None:
        """Set average ← average + fraction × (trained − average), for 0 < `fraction` ≤ 1."""
        self._update(self._tensor_pairs, [fraction], self._tensor_pairs[0][0].device)


def _interpolate_weights(pairs: list[tuple[Tensor, Tensor]], scalars: Sequence[Scalar]) -> None:
    """Interpolate the floating-point tensors, and copy the others, such as batch counters."""
    averages, weights = ([pair[i] for pair in pairs if pair[0].is_floating_point()] for i in (0, 1))
    if isinstance(fraction := scalars[0], Tensor):  # swa_utils would read it on the host.
        differences = torch._foreach_sub(weights, averages)
        torch._foreach_mul_(differences, fraction)
        torch._foreach_add_(averages, differences)
    else:  # A mean of n terms moves by 1 / (n + 1).
        _update_running_mean(averages, weights, 1 / fraction - 1)
    for average, counter in pairs:
        if not average.is_floating_point():
            average.copy_(counter)
