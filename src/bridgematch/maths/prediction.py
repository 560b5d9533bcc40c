"""The quantity that a network predicts, and its conversion to and from the drift v.

On the path x_t = α x_0 + β x_1, with W = α β′ − α′ β, each quantity is a x_t + b v:

    velocity    v           a = 0         b = 1
    endpoint    x_1         a = −α′/W     b = α/W
    noise       x_0         a = β′/W      b = −β/W

The endpoint's formula also holds for the drift of a Brownian or Ornstein–Uhlenbeck bridge. In
reverse, x_0 and x_1 swap roles. The gain b vanishes at one end of the interval, where recovering v
would divide by zero. So |b| is bounded below, in the training target and in the sampler alike,
which keeps the conversion exact.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bridgematch.errors import build_unknown_name_error
from bridgematch.maths.paths import TIME_MARGIN, AffinePath, LinearPath, broadcast_time

PREDICTIONS = ("velocity", "endpoint", "noise")
MIN_DRIFT_GAIN = 0.05  # A network's error is amplified at most 20 times in the drift.


@dataclass(frozen=True)
class Prediction:
    """The predicted quantity `name`, one of `PREDICTIONS`, on the conditional path `path`."""

    name: str = "velocity"
    path: AffinePath = field(default_factory=LinearPath)

    def __post_init__(self) -> None:
        if self.name not in PREDICTIONS:
            raise build_unknown_name_error("prediction", self.name, PREDICTIONS)

    def compute_gains(self, t: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        """Compute the gains in prediction = a x_t + b v.

        Args:
            t: times, of any shape.
            reverse: whether v is the drift from t = 1 towards t = 0.

        Returns:
            a and b, each shaped like `t`.
        """
        if self.name == "velocity":
            return torch.zeros_like(t), torch.ones_like(t)
        coefficients = self.path.compute_coefficients(t.clamp(TIME_MARGIN, 1 - TIME_MARGIN))
        coefficients = coefficients.reverse_time() if reverse else coefficients
        alpha, beta, alpha_derivative, beta_derivative = coefficients
        wronskian = coefficients.wronskian
        if self.name == "endpoint":
            return -alpha_derivative / wronskian, (alpha / wronskian).clamp_min(MIN_DRIFT_GAIN)
        return beta_derivative / wronskian, -(beta / wronskian).clamp_min(MIN_DRIFT_GAIN)

    def encode_drift(self, drift: Tensor, x: Tensor, t: Tensor, reverse: bool = False) -> Tensor:
        """Convert a drift to the predicted quantity.

        Args:
            drift: the drift along the direction of integration, (n, ...).
            x: the states, (n, ...).
            t: their times, (n,).
            reverse: whether the process runs from t = 1 to t = 0.

        Returns:
            The network's regression target, (n, ...).
        """
        if self.name == "velocity":
            return drift
        state_gain, drift_gain = self.compute_gains(broadcast_time(t, x), reverse)
        return state_gain * x + drift_gain * drift

    def decode_drift(self, output: Tensor, x: Tensor, t: Tensor, reverse: bool = False) -> Tensor:
        """Convert a network's `output` to the drift. This is the inverse of `encode_drift`."""
        if self.name == "velocity":
            return output
        state_gain, drift_gain = self.compute_gains(broadcast_time(t, x), reverse)
        return (output - state_gain * x) / drift_gain
