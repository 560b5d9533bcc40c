"""MeanFlow (Geng et al. 2025): a network for the mean velocity, which transports in one call.

The mean velocity over the interval from t to s = t + h gives the exact step x_s = x_t + h u:

    u(x_t, t, h) = (1/h) ∫_t^s v(x_τ, τ) dτ

Differentiating with respect to t along the flow, at fixed s, gives the regression target

    u = v + h du/dt,        du/dt = ∂_t u + v · ∇u − ∂_h u.

At h = 0 this is flow matching on the path's velocity. For other h, v is the network's own output
at h = 0. That target has no sampling noise, so the adaptive weight on its error adds no bias.
Training covers both signs of h, so the reverse map is one call too.
The network is called as `network(x, t, h)`, with h of shape (n, 1).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bridgematch.maths.fields import Fields
from bridgematch.maths.loss_whitening import whiten_errors
from bridgematch.maths.losses import Loss
from bridgematch.maths.paths import PathSample, broadcast_time
from bridgematch.maths.solver_options import SolverOptions
from bridgematch.maths.solvers import DEFAULT_SOLVER_STEPS, Step

INTERVAL_SHAPE = (1,)
MEAN_VELOCITY_SOLVER, INSTANTANEOUS_SOLVER = "euler", "midpoint"
DIFFERENCE_STEP = 5e-3
ZERO_INTERVAL_FRACTION = 0.5
ADAPTIVE_WEIGHT_OFFSET = 1.0  # for data of unit variance
ENDPOINT_MARGIN = 0.25  # s is uniform on [−margin, 1 + margin], and is then clamped to [0, 1].


class MeanFlowFields(Fields):
    """`Fields` whose Euler step follows the mean velocity. Other solvers integrate u at h = 0."""

    def compute_mean_velocity(self, x: Tensor, t: float | Tensor, interval: float) -> Tensor:
        """Evaluate u.

        Args:
            x: the states, (n, ...).
            t: one time, or one for each sample, (n,).
            interval: the signed length h of the interval that starts at `t`.

        Returns:
            The mean velocity, (n, ...).
        """
        times = broadcast_time(t, x).flatten().expand(x.shape[0])
        velocity: Tensor = self.networks[0](x, times, x.new_full((x.shape[0], 1), interval))
        return velocity.to(x.dtype)

    def resolve_options[O: SolverOptions](self, options: O) -> O:
        """See `Fields.resolve_options`. Guidance functions and inpainting need small steps."""
        if options.solver not in (None, MEAN_VELOCITY_SOLVER) or _corrects_states(options):
            options = replace(options, solver=options.solver or INSTANTANEOUS_SOLVER)
            if options.solver_steps is None and not isinstance(options.time_grid, tuple):
                options = replace(options, solver_steps=DEFAULT_SOLVER_STEPS)
        return super().resolve_options(options)

    def create_step(self, x: Tensor, reverse: bool, options: SolverOptions) -> Step:
        """See `Fields.create_step`."""
        if options.solver != MEAN_VELOCITY_SOLVER or _corrects_states(options):
            return super().create_step(x, reverse, options)
        return lambda x, t, dt, noise: x + dt * self.compute_mean_velocity(x, t, dt)

    def _combine_networks(
        self, coefficients: Sequence[float], x: Tensor, t: float | Tensor
    ) -> Tensor:
        return coefficients[0] * self.compute_mean_velocity(x, t, 0.0)


def _corrects_states(options: SolverOptions) -> bool:
    return options.guidance_fn is not None or options.observed is not None


def compute_mean_flow_loss(fields: Fields, sample: PathSample, reverse: bool) -> dict[str, Tensor]:
    """Compute the squared error of u against v + h du/dt, with no gradient through the target.

    Args:
        fields: the model, with one network.
        sample: points on a path that does not use its noise, which therefore can select h.
        reverse: unused, since one network serves both directions.

    Returns:
        The scalar terms "flow", of the samples with h = 0, and "consistency", of the others.
    """
    network, x, t = fields.networks[0], sample.x_t, sample.t.flatten()
    uniform = torch.special.ndtr(sample.noise.flatten(1)[:, 0])
    quantile = (uniform - ZERO_INTERVAL_FRACTION) / (1 - ZERO_INTERVAL_FRACTION)
    end_time = ((1 + 2 * ENDPOINT_MARGIN) * quantile - ENDPOINT_MARGIN).clamp(0, 1)
    is_instantaneous = quantile < 0
    interval = torch.where(is_instantaneous, 0.0, end_time - t)
    target = _compute_consistency_target(network, x, t, interval)
    target = torch.where(is_instantaneous.view(-1, *[1] * (x.ndim - 1)), sample.velocity, target)
    errors = network(x, t, interval[:, None]).to(x.dtype) - target
    errors = whiten_errors(errors, sample.whitening).square().flatten(1).mean(1)
    weight = 1.0 if sample.weight is None else sample.weight
    # du/dt is unbounded where trajectories separate, and a plain square then diverges.
    robust_errors = errors / (errors.detach() + ADAPTIVE_WEIGHT_OFFSET)
    return {
        "flow": (weight * errors * is_instantaneous).mean(),
        "consistency": (weight * robust_errors * ~is_instantaneous).mean(),
    }


@torch.no_grad()
def _compute_consistency_target(
    network: nn.Module, x: Tensor, t: Tensor, interval: Tensor
) -> Tensor:
    """Return v + h du/dt. A central difference, unlike forward-mode autograd, suits any network."""
    # Dropout and reduced precision would give errors that the small step then amplifies.
    with _use_evaluation_mode(network), torch.autocast(x.device.type, enabled=False):
        velocity: Tensor = network(x, t, torch.zeros_like(t)[:, None])
        times = [(t + step).clamp(0, 1) for step in (-DIFFERENCE_STEP, DIFFERENCE_STEP)]
        earlier, later = (
            network(x + broadcast_time(s - t, x) * velocity, s, (t + interval - s)[:, None])
            for s in times
        )
    return velocity + broadcast_time(interval / (times[1] - times[0]), x) * (later - earlier)


@contextmanager
def _use_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Switch `network` to evaluation mode, and then restore the mode of each submodule."""
    training_modules = [module for module in network.modules() if module.training]
    network.eval()
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


MEAN_FLOW = Loss("flow", compute_mean_flow_loss)
