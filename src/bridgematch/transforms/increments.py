"""The map between a time series and its standardised residuals, channel by channel.

    z_t = log x_t or x_t,     r_t = (z_t − a z_(t−1) − b) / s

A strictly positive channel is taken in logarithms. The coefficient a is 1 unless the Dickey–Fuller
test rejects a unit root, and is then the least-squares estimate. So prices become log-returns,
returns stay almost as they are, and a mean-reverting level keeps its mean reversion. The first
value of a series has no predecessor, and is standardised by the moments of all first values.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bridgematch.errors import InputError

UNIT_ROOT_CRITICAL_VALUE = -4.5  # A random walk falls below it less than once in 1,000 times.
MIN_PERSISTENCE = 0.5  # Above this a, a channel is a level, whose changes are its returns.
STORED_KEYS = ("is_logarithmic", "persistence", "step_moments", "first_moments", "level_moments")


@dataclass(frozen=True)
class IncrementTransform:
    """The fitted map. Each `*_moments` holds a mean and a standard deviation, as float64 (2, d).

    Attributes:
        is_logarithmic: Whether each channel is taken in logarithms, (d,).
        persistence: a, (d,).
        step_moments: b and s. A deterministic channel has s = 0.
        first_moments: The moments of the first z of a series.
        level_moments: The moments of all z.
    """

    is_logarithmic: Tensor
    persistence: Tensor
    step_moments: Tensor
    first_moments: Tensor
    level_moments: Tensor

    @classmethod
    def fit(cls, series: Tensor, first_values: Tensor, logarithm: bool | None = None) -> Self:
        """Fit the map.

        Args:
            series: The series, as float64 (n, length, d).
            first_values: The values at which training paths start, (m, d).
            logarithm: Whether to take logarithms. By default, of each strictly positive channel.

        Returns:
            The transform.
        """
        is_positive = series.amin((0, 1)) > 0
        is_logarithmic = (
            is_positive if logarithm is None else torch.full_like(is_positive, logarithm)
        )
        z, first = (_take_logarithms(x, is_logarithmic) for x in (series, first_values))
        previous, change = z[:, :-1].flatten(0, 1), z.diff(dim=1).flatten(0, 1)
        centred = previous - previous.mean(0)
        slope = (centred * change).sum(0) / centred.square().sum(0)
        standard_error = (change - slope * centred).std(0) / centred.norm(dim=0)
        is_stationary = slope / standard_error < UNIT_ROOT_CRITICAL_VALUE
        persistence = (1 + slope).clamp_min(-1).where(is_stationary, 1)
        samples = change + (1 - persistence) * previous, first, z.flatten(0, 1)
        rounding = 1e-13 * z.abs().amax((0, 1))
        return cls(is_logarithmic, persistence, *(_compute_moments(x, rounding) for x in samples))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild a stored transform from its `tensors`."""
        transform = cls(*(tensors[key] for key in STORED_KEYS))
        d = len(transform.persistence)
        if [x.shape for x in transform.tensors.values()] != [(d,)] * 2 + [(2, d)] * 3:
            raise ValueError("the shapes of its transform disagree")
        return transform

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, under their keys in a model file."""
        moments = self.step_moments, self.first_moments, self.level_moments
        values = self.is_logarithmic, self.persistence, *moments
        return dict(zip(STORED_KEYS, values, strict=True))

    @property
    def is_level(self) -> Tensor:
        """Whether each channel is a level, such as a price, as opposed to a return, (d,)."""
        return self.persistence > MIN_PERSISTENCE

    def describe_channels(self, names: Sequence[str] | None) -> str:
        """Return one line for each way in which channels are modelled, with their `names`."""
        groups = defaultdict(list)
        for index, persistence in enumerate(self.persistence.tolist()):
            dynamics = "Random walks" if persistence == 1 else "Stationary"
            title = dynamics + " in logarithms" * bool(self.is_logarithmic[index])
            groups[title].append(names[index] if names else str(index + 1))
        return "\n".join(f"{title}: {', '.join(members):.200}" for title, members in groups.items())

    def to(self, device: torch.device) -> Self:
        """Return this transform on `device`."""
        return type(self)(*(x.to(device) for x in self.tensors.values()))

    def compute_levels(self, x: Tensor) -> Tensor:
        """Return z for the values `x`, (..., d)."""
        return _take_logarithms(x.double(), self.is_logarithmic)

    def restore_values(self, z: Tensor) -> Tensor:
        """Invert `compute_levels`."""
        return z.exp().where(self.is_logarithmic, z)

    def compute_residuals(self, z: Tensor) -> Tensor:
        """Return r for whole series `z`, (n, length, d). It is NaN for a deterministic step."""
        steps = z[:, 1:] - self.persistence * z[:, :-1]
        parts = _standardise(z[:, :1], self.first_moments), _standardise(steps, self.step_moments)
        return torch.cat(parts, 1).float()

    def advance_levels(self, previous: Tensor | None, residuals: Tensor, t: float = 1.0) -> Tensor:
        """Return z within or after a step.

        Args:
            previous: z before the step (n, d), or None for the first value of a series.
            residuals: The part of r that has accrued by time `t`, (..., n, d).
            t: The elapsed fraction of the step.

        Returns:
            z, with the shape of `residuals`.
        """
        if previous is None:
            return self.first_moments[0] + self.first_moments[1] * residuals
        trend = (self.persistence - 1) * previous + self.step_moments[0]
        return previous + t * trend + self.step_moments[1] * residuals

    def compute_encoder_inputs(
        self, z: Tensor, residuals: Tensor, is_start: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the residuals and the levels that a `SequenceEncoder` may depend on.

        The level of a random walk is hidden, because its future lies outside its training range.

        Args:
            z: The levels, (n, length, d).
            residuals: Their residuals, (n, length, d).
            is_start: Whether index 0 is the first value of the series.

        Returns:
            Two float32 tensors, (n, length, d).
        """
        levels = _standardise(z, self.level_moments).where(self.persistence < 1, 0)
        residuals = residuals.nan_to_num().where(self.step_moments[1] > 0, 0)
        if is_start:
            residuals[:, 0] *= ~self.is_level & (self.first_moments[1] > 0)
        return residuals, levels.nan_to_num().float()

    def compute_returns(self, x: Tensor) -> Tensor:
        """Return the changes of z for a level, and `x` otherwise, for series (n, length, d).

        If any channel is a level, the result is one step shorter than `x`.
        """
        if not self.is_level.any():
            return x.double()
        return self.compute_levels(x).diff(dim=1).where(self.is_level, x[:, 1:])


def _take_logarithms(x: Tensor, is_logarithmic: Tensor) -> Tensor:
    if (is_invalid := (x <= 0) & is_logarithmic).any():
        index = tuple(is_invalid.nonzero()[0].tolist())
        raise InputError(
            f"Channel {index[-1] + 1} is modelled in logarithms, but has the value "
            f"{float(x[index]):g}. Give positive values, or fit with logarithm=False."
        )
    return x.log().where(is_logarithmic, x)


def _compute_moments(x: Tensor, rounding: Tensor) -> Tensor:
    std, mean = torch.std_mean(x, 0, correction=0)
    return torch.stack([mean, std.where(std > rounding, 0)])


def _standardise(x: Tensor, moments: Tensor) -> Tensor:
    return (x - moments[0]) / moments[1].where(moments[1] > 0, torch.nan)
