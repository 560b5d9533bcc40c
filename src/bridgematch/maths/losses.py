"""Regression losses for `Fields`, on points of conditional paths.

    flow              v against the path's velocity
    flow_and_score    that, and s against −(ε/2) z/σ_t
    drift             each direction's drift against that of the conditional bridge
    reversal          each direction's drift against the other's reversed step (DSB)
    endpoint          a paired model's terminal state against the true one

On a stochastic path, the noise z in the targets grows without bound towards one end of the
interval. By default, batches hold each pair twice, with z and −z, so that this noise cancels in the
gradient and no time needs a lower weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from bridgematch.errors import UnsupportedError
from bridgematch.maths.fields import Fields
from bridgematch.maths.loss_whitening import whiten_errors
from bridgematch.maths.paths import (
    PathSample,
    broadcast_time,
    compute_drift_target,
    compute_score_target,
)

REVERSAL_STEP_SIZE = 2e-3
MIN_REMAINING_TIME = 0.02  # bounds the weight of the endpoint loss at the end of the interval


@dataclass(frozen=True)
class Loss:
    """A training objective.

    Attributes:
        roles: the parameterisation of the `Fields` that it trains.
        value: the function (fields, sample, reverse) → a scalar, or a mapping of named scalar
            terms. Named terms are logged separately, and their sum is minimised.
    """

    roles: str
    value: Callable[[Fields, PathSample, bool], Tensor | Mapping[str, Tensor]]


def _compute_squared_error(output: Tensor, target: Tensor, sample: PathSample) -> Tensor:
    """Return the mean squared error of `output` (n, ...), with the weights of `sample`."""
    if sample.weight is None and sample.whitening is None:
        return mse_loss(output, target)
    errors = whiten_errors(output - target, sample.whitening)
    weight = 1 if sample.weight is None else broadcast_time(sample.weight, errors)
    return (weight * errors.square()).mean()


def _regress_network(fields: Fields, index: int, sample: PathSample, drift: Tensor) -> Tensor:
    """Return the squared error of one network, against `drift` in its predicted quantity."""
    t = sample.t.flatten()
    target = fields.prediction.encode_drift(drift, sample.x_t, t, reverse=index == 1)
    output = fields.networks[index](sample.x_t, t).to(target.dtype)
    return _compute_squared_error(output, target, sample)


def _compute_flow_loss(fields: Fields, sample: PathSample, reverse: bool) -> Tensor:
    return _regress_network(fields, 0, sample, sample.velocity)


def _compute_flow_and_score_loss(
    fields: Fields, sample: PathSample, reverse: bool
) -> dict[str, Tensor]:
    score_target = compute_score_target(sample, fields.eps)
    return {
        "flow": _compute_flow_loss(fields, sample, reverse),
        "score": _regress_network(fields, 1, sample, score_target),
    }


def _compute_drift_loss(fields: Fields, sample: PathSample, reverse: bool) -> Tensor:
    target = compute_drift_target(sample, fields.eps, reverse)
    return _regress_network(fields, reverse, sample, target)


def _compute_reversal_loss(fields: Fields, sample: PathSample, reverse: bool) -> Tensor:
    if fields.prediction.name != "velocity":
        raise UnsupportedError(
            f"loss='reversal' does not support prediction={fields.prediction.name!r}. Use dsbm_ipf."
        )
    return _regress_network(fields, reverse, sample, sample.velocity)


def _compute_endpoint_loss(fields: Fields, sample: PathSample, reverse: bool) -> Tensor:
    endpoints = sample.x_0, sample.x_0 + sample.displacement
    predicted = fields.endpoint(sample.t.flatten(), sample.x_t, endpoints[reverse], reverse)
    # An error near the end has more weight, since later steps cannot correct it.
    remaining_time = (sample.t if reverse else 1 - sample.t).flatten() + MIN_REMAINING_TIME
    weight = (1 if sample.weight is None else sample.weight) / remaining_time
    return _compute_squared_error(predicted, endpoints[not reverse], replace(sample, weight=weight))


FLOW = Loss("flow", _compute_flow_loss)
FLOW_AND_SCORE = Loss("flow_score", _compute_flow_and_score_loss)
DRIFT = Loss("two_way", _compute_drift_loss)
REVERSAL = Loss("two_way", _compute_reversal_loss)
ENDPOINT = Loss("paired", _compute_endpoint_loss)
LOSSES = {
    "flow": FLOW,
    "flow_and_score": FLOW_AND_SCORE,
    "drift": DRIFT,
    "reversal": REVERSAL,
    "endpoint": ENDPOINT,
}


@torch.no_grad()
def sample_reversed_step(
    drift: Callable[[Tensor], Tensor], eps: float, x: Tensor, t: Tensor, noise: Tensor
) -> PathSample:
    """Take one short step of an SDE, and compute DSB's mean-matching target for its reversal.

    For the step x′ = F(x) + noise with F(x) = x + h drift(x), the reversed step has the mean
    x′ + F(x) − F(x′).

    Args:
        drift: the drift of the simulated direction, at the times `t`.
        eps: the noise's variance per unit time.
        x: simulated states, (n, ...).
        t: their times, (n,).
        noise: standard normal draws, (n, ...).

    Returns:
        The states x′, with the target drift of the opposite direction as `velocity`.
    """
    step_size = REVERSAL_STEP_SIZE
    next_x = x + step_size * drift(x) + (eps * step_size) ** 0.5 * noise
    target = -drift(next_x) - (eps / step_size) ** 0.5 * noise
    return PathSample(t, next_x, target, next_x - x, noise, x)
