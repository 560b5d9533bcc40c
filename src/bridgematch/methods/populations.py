"""The settings of a learned growth, and the population sizes that scale it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.common_scale import compute_common_scale
from bridgematch.maths.pairs import Pairs
from bridgematch.schema import Finite, Positive
from bridgematch.singlecell.growth import GrowthModel, GrowthSettings

type PopulationSizes = Literal["rows"] | Mapping[Finite, Positive] | Sequence[Positive] | None


@dataclass(frozen=True)
class PopulationSettings:
    """Whether and how growth is learned.

    Attributes:
        unbalanced: Whether to learn a growth model. A number is its KL penalty weight τ.
        sizes: The population size at each time: "rows" for the sample counts, a list, or a
            mapping from times. None makes the sizes equal.
        growth_model: The settings of the growth model.
    """

    unbalanced: bool | float = False
    sizes: PopulationSizes = None
    growth_model: GrowthSettings = field(default_factory=GrowthSettings)

    def validate(self, marginals: Marginals) -> None:
        """Raise `InputError` if these settings do not apply to `marginals`."""
        if self.sizes is not None and not self.unbalanced:
            raise InputError("sizes requires unbalanced=True. Add that, or remove sizes.")
        if self.unbalanced and any(s.growth is not None for s in marginals.snapshots):
            raise InputError("Give the growth, or learn it with unbalanced=True, but not both.")
        if self.unbalanced and (marginals.paired or marginals.noise_source or marginals.stream):
            raise UnsupportedError(
                "unbalanced=True needs unpaired samples in memory at every time, and no noise "
                "source. Set unbalanced=False."
            )
        if self.sizes is None or self.sizes == "rows":
            return
        times = list(marginals.times)
        is_mapping = isinstance(self.sizes, Mapping)
        if (sum(t in self.sizes for t in times) if is_mapping else len(self.sizes)) != len(times):
            raise InputError(
                f"sizes must have one size for each of the times {times}, but is {self.sizes}."
            )

    def bind_times(self, times: Sequence[float]) -> "PopulationSettings":
        """Return a copy with a list of sizes keyed by `times`, so that it applies to any subset."""
        if not isinstance(self.sizes, list | tuple):
            return self
        return replace(self, sizes=dict(zip(times, self.sizes, strict=True)))

    def compute_size_ratio(
        self, times: Sequence[float], interval: int, source: Snapshot, target: Snapshot
    ) -> float:
        """Compute the factor by which one condition group's population grows over one interval.

        Args:
            times: All observed times.
            interval: The index of the interval.
            source: The group's samples at its start.
            target: The group's samples at its end.

        Returns:
            The population size at the end, over that at the start.
        """
        if isinstance(self.sizes, str):
            return _estimate_population_size(target) / _estimate_population_size(source)
        if isinstance(self.sizes, Mapping):
            return self.sizes[times[interval + 1]] / self.sizes[times[interval]]
        return self.sizes[interval + 1] / self.sizes[interval] if self.sizes else 1.0

    def fit_growth(self, pairs: Pairs, standardise: bool, eps: float | None) -> GrowthModel:
        """Fit the growth model of one interval.

        Args:
            pairs: The equally weighted samples at the interval's first and last times.
            standardise: Whether to fit on features of unit variance. A fit with a quantile
                transform uses this, because that transform would hide the growth.
            eps: The method's ε over the interval, if it has one. It is ignored if `standardise`.

        Returns:
            A model whose growth factor has a mean of 1.
        """
        x_0, x_1 = pairs.x_0.flatten(1), pairs.x_1.flatten(1)
        scale = compute_common_scale(x_0, x_1, standardise)
        penalty_weight = None if self.unbalanced is True else float(self.unbalanced)
        eps = None if standardise else eps
        return GrowthModel.fit(x_0, x_1, scale, eps, penalty_weight, self.growth_model)


def apply_log_growth(weight: Tensor | None, log_growth: Tensor) -> Tensor:
    """Return `weight` (n,), which is 1 if None, times the exponential of `log_growth` (n,)."""
    return torch.exp(log_growth) * (1 if weight is None else weight)


def _estimate_population_size(snapshot: Snapshot) -> float:
    """Return the total weight of `snapshot`, corrected for the samples that were held out."""
    total_weight = len(snapshot) if snapshot.weight is None else float(snapshot.weight.sum())
    return total_weight / snapshot.retained_fraction
