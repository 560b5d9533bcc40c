"""The interface through which this package queries a fitted bridge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from bridgematch.data.condition_values import ConditionValues
from bridgematch.data.layout import Layout


@dataclass(frozen=True)
class ObservedSamples:
    """Samples that were each observed at one of a bridge's times.

    Attributes:
        x: The features in the data's units, of shape (n, ...).
        time_indices: The index of each sample's time, of shape (n,).
        conditions: The condition of each sample, of shape (n,), if the bridge is conditional.
    """

    x: Tensor
    time_indices: Tensor
    conditions: ConditionValues | None

    def __getitem__(self, indices: Tensor) -> "ObservedSamples":
        conditions = None if self.conditions is None else self.conditions[indices.numpy()]
        return ObservedSamples(self.x[indices], self.time_indices[indices], conditions)


class PopulationDynamics(Protocol):
    """The movement and the growth of a population between observed times."""

    @property
    def times(self) -> Sequence[float]:
        """The observed times, in increasing order."""

    @property
    def layout(self) -> Layout:
        """Where the features are in the user's containers."""

    @property
    def has_growth(self) -> bool:
        """Whether a growth model was learned."""

    @property
    def has_quantile_transform(self) -> bool:
        """Whether the features were made comparable by their quantiles, so that units differ."""

    def get_position(self, t: float) -> float:
        """Return the time `t` as a fractional index into `times`."""

    def group_samples(self, samples: ObservedSamples) -> Iterable[tuple[Tensor, int, int]]:
        """Partition `samples` into (sample indices, condition group, time index)."""

    def encode(self, x: Tensor) -> Tensor:
        """Return the latent coordinates of `x` (n, ...), in which the bridge was fitted."""

    def sample_paths(
        self,
        samples: ObservedSamples,
        times: Sequence[float],
        time_index: int,
        reverse: bool,
        seed: int | None,
    ) -> Tensor:
        """Return one path (len(times), n, ...) for each of `samples`, all from `time_index`."""

    def compute_log_growth(self, samples: ObservedSamples, group: int, interval: int) -> Tensor:
        """Return the log-growth (n,), on the CPU, of samples at the start of one interval."""

    def compute_drift(self, samples: ObservedSamples, t: float | None, reverse: bool) -> Tensor:
        """Return the drift (n, ...) at `t`, or else at each sample's own time."""
