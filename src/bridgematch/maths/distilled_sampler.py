"""A sampler that covers each interval [t_k, t_{k+1}] of its time grid in one network evaluation.

    x_{k+1} = x_k + w_k + h_k S(x_k + w_k/2, t_k),        w_k = √ε (W_{k+1} − W_k)

S is the mean drift over the interval given its noise, and h_k is the interval's length. The last
evaluation receives all of w_k, so that it can reach a sharp target. A paired network predicts the
whole remaining displacement, so its h_k is the interval's fraction of the remaining time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
from torch import Generator, Tensor, nn

from bridgematch.maths.paths import broadcast_time
from bridgematch.maths.prediction import Prediction
from bridgematch.maths.solvers import integrate
from bridgematch.maths.time_grids import create_time_grid
from bridgematch.runtime.module_copy import replace_submodule


class DistilledSampler(nn.Module):
    """The few-step sampler that distillation fits.

    Args:
        networks: the forward network, followed by the backward one if the model has one.
        calls: the number of network evaluations for each sample.
        eps: the noise's variance per unit time.
        paired: whether the networks also take the initial state of the path.
        prediction: the quantity that the networks predict; by default, the drift.
    """

    def __init__(
        self,
        networks: Iterable[nn.Module],
        calls: int,
        eps: float,
        paired: bool = False,
        prediction: Prediction | None = None,
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.calls, self.eps, self.paired = calls, eps, paired
        self.prediction = prediction or Prediction()

    def wrap_networks(self, wrapper: Callable[[nn.Module], nn.Module]) -> Self:
        """Return a view that shares the weights, with `wrapper` applied to each network."""
        return replace_submodule(self, "networks", nn.ModuleList(map(wrapper, self.networks)))

    def get_time_grid(self, reverse: bool) -> list[float]:
        """Return the boundaries of the intervals, in the order of integration."""
        return create_time_grid(self.calls, reverse=reverse)

    def supports_times(self, times: Sequence[float], reverse: bool) -> bool:
        """Return whether that direction has a network, and all of `times` lie on the grid."""
        return reverse < len(self.networks) and set(times) <= set(self.get_time_grid(reverse))

    def advance_states(
        self, x: Tensor, noise: Tensor, start: Tensor, t: Tensor, next_t: Tensor, reverse: bool
    ) -> Tensor:
        """Cross one interval, which may differ between samples.

        Args:
            x: the states at `t`, (n, ...).
            noise: the Brownian increments over the intervals, (n, ...).
            start: the initial states of the paths, (n, ...).
            t: the times at which the intervals begin, (n,).
            next_t: the times at which they end, (n,).
            reverse: whether time decreases.

        Returns:
            The states at `next_t`, (n, ...).
        """
        step_size = (next_t - t).abs()
        if self.paired:
            step_size = step_size / (t if reverse else 1 - t)
        is_last_interval = broadcast_time(next_t, x) == float(not reverse)
        inputs = x + torch.where(is_last_interval, noise, 0.5 * noise)
        output = self.networks[reverse](inputs, t, *[start] * self.paired).to(x.dtype)
        drift = self.prediction.decode_drift(output, inputs, t, reverse)
        return x + noise + broadcast_time(step_size, x) * drift

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        reverse: bool = False,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the states (len(times), n, ...) at supported `times`. See `Fields.sample`."""

        def step(state: Tensor, t: float, dt: float, noise: Tensor) -> Tensor:
            bounds = (x.new_full(x.shape[:1], time) for time in (t, t + dt))
            return self.advance_states(state, noise, x, next(bounds), next(bounds), reverse)

        grid = create_time_grid(self.calls, times, reverse)
        return integrate(step, x, grid, times, self.eps, generator)
