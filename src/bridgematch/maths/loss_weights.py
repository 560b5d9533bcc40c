"""Weights w(t) of the squared error of the predicted quantity.

With the prediction a x_t + b v (see `maths.prediction`) and SNR = β_t²/(α_t² + σ_t²):

    uniform     1
    velocity    1/b², so that the loss is the squared error of the drift
    min_snr     min(SNR, γ) on the squared error of the endpoint (Hang et al. 2023)

A weight changes how errors at different times are traded off, and not the loss's minimiser.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.fields import Fields
from bridgematch.maths.parts import create_part, require_in_range


class BuiltInLossWeight:
    """A weight that may depend on the path and on the predicted quantity."""

    def compute_weights(self, t: Tensor, fields: Fields, reverse: bool) -> Tensor | None:
        """See `compute_loss_weights`."""
        raise NotImplementedError


@dataclass(frozen=True)
class UniformLossWeight(BuiltInLossWeight):
    """Equal weights at all times."""

    def compute_weights(self, t: Tensor, fields: Fields, reverse: bool) -> None:
        return None


@dataclass(frozen=True)
class VelocityLossWeight(BuiltInLossWeight):
    """The weights under which every prediction has the loss of velocity prediction."""

    def compute_weights(self, t: Tensor, fields: Fields, reverse: bool) -> Tensor:
        return fields.prediction.compute_gains(t, reverse)[1] ** -2


@dataclass(frozen=True)
class MinSnrLossWeight(BuiltInLossWeight):
    """The signal-to-noise ratio, clipped at `gamma`, as the weight of the endpoint's error."""

    gamma: float = 5.0

    def __post_init__(self) -> None:
        require_in_range("loss_weight.gamma", self.gamma)

    def compute_weights(self, t: Tensor, fields: Fields, reverse: bool) -> Tensor:
        if fields.path is None or fields.roles == "paired":
            raise UnsupportedError(
                "loss_weight='min_snr' needs a built-in path and a loss on the velocity or drift. "
                "Give loss_weight a function of t instead."
            )
        coefficients = fields.path.compute_coefficients(t)
        coefficients = coefficients.reverse_time() if reverse else coefficients
        noise_variance = coefficients.alpha.square() + fields.path.compute_std(t).square()
        snr = coefficients.beta.square() / noise_variance
        endpoint_gain = coefficients.alpha / coefficients.wronskian
        prediction_gain = fields.prediction.compute_gains(t, reverse)[1]
        return snr.clamp_max(self.gamma) * (endpoint_gain / prediction_gain).square()


LossWeight = BuiltInLossWeight | Callable[[Tensor], Tensor]

LOSS_WEIGHTS: dict[str, type] = {
    "uniform": UniformLossWeight,
    "velocity": VelocityLossWeight,
    "min_snr": MinSnrLossWeight,
}


def create_loss_weight(specification: Any) -> LossWeight:
    """Create a loss weight.

    Args:
        specification: a name in `LOSS_WEIGHTS`, a mapping with a "name" and parameters, or a
            function from times (n,) to weights (n,).

    Returns:
        The loss weight, for `compute_loss_weights`.
    """
    loss_weight: LossWeight = create_part("loss_weight", specification, LOSS_WEIGHTS)
    if not (isinstance(loss_weight, BuiltInLossWeight) or callable(loss_weight)):
        raise InputError(f"loss_weight must be a name or a function of t, not {specification!r}.")
    return loss_weight


def compute_loss_weights(
    loss_weight: LossWeight, t: Tensor, fields: Fields, reverse: bool = False
) -> Tensor | None:
    """Evaluate a loss weight.

    Args:
        loss_weight: a built-in weight, or a function of the times.
        t: the time of each sample, (n,) or (n, 1, ...).
        fields: the model, whose path and predicted quantity the built-in weights depend on.
        reverse: the direction that is trained.

    Returns:
        The weights (n,), or None if they are all 1.
    """
    t = t.flatten()
    if isinstance(loss_weight, BuiltInLossWeight):
        return loss_weight.compute_weights(t, fields, reverse)
    weights = loss_weight(t)
    if not isinstance(weights, Tensor) or weights.shape != t.shape:
        actual = tuple(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
        raise InputError(
            f"loss_weight(t) must return a tensor of t's shape {tuple(t.shape)}, not {actual}."
        )
    return weights
