"""When a lattice potential replaces a mixture, and its coordinates, blocks and initial state."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, StrictBool, model_validator
from torch import Tensor

from bridgematch.data.samplers import PairSampler
from bridgematch.data.weights import repeat_by_weight
from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.anonymity import count_distinct_samples
from bridgematch.maths.gaussian import is_gaussian
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.base import Task
from bridgematch.methods.settings import MethodSettings
from bridgematch.potentials.lattice.convex_order import check_convex_order
from bridgematch.potentials.lattice.factorisation import Factorisation
from bridgematch.potentials.lattice.forward_curve import ForwardGrowth
from bridgematch.potentials.lattice.lattice import MAX_BLOCK_DIM, compute_max_extent
from bridgematch.potentials.lattice.weighted_grid import compute_grid_quantiles
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.runtime.state_dicts import add_prefix
from bridgematch.schema import Count, Finite, NonNegative, Number, Positive, SampleCount
from bridgematch.training.lattice import LatticeModule, get_solver_class
from bridgematch.transforms.scaling import Scaling

MAX_DIM, MAX_FACTORISATION_SAMPLE_COUNT = 32, 50_000
MIN_STEPS, MAX_STEPS = 20, 100


class LatticeSettings(MethodSettings):
    """The keys of the mixture family that a lattice potential reads."""

    beta: Annotated[Number, Field(ge=0)]
    small_beta: NonNegative
    forward: StrictBool | dict[Finite, Positive] | Callable[[float], float] | None = None
    lattice_beta: NonNegative
    lattice_min_blur: NonNegative
    lattice_samples_per_dim: Count
    lattice_max_samples: SampleCount
    lattice_line_steps: Count
    lattice_plane_steps: Count

    @model_validator(mode="after")
    def _check_forward(self) -> Self:
        if self.forward and self.beta:
            raise InputError(
                f"forward needs beta=0, but beta is {self.beta:g}, which has a drift of its own."
            )
        return self

    @property
    def accepts_weights(self) -> bool:
        """A martingale takes weights, since repeated samples would misprice a grid of strikes."""
        return self.beta == 0


def resample_weighted_pairs(pairs: Pairs, seed: int) -> Pairs:
    """Replace each weighted endpoint by unweighted samples.

    Args:
        pairs: Unpaired samples, with or without weights.
        seed: The seed of the resampling.

    Returns:
        Quantiles for a one-dimensional grid of values, and otherwise samples repeated by weight.
    """

    def resample(x: Tensor, weight: Tensor | None, name: str) -> Tensor:
        if weight is None:
            return x
        quantiles = compute_grid_quantiles(x.flatten(), weight) if x[0].numel() == 1 else None
        if quantiles is not None:
            return quantiles.view(-1, *x.shape[1:])
        return x[repeat_by_weight(weight.double(), create_generator(seed, "weights", name))]

    if pairs.weight_0 is None and pairs.weight_1 is None:
        return pairs
    x_0 = resample(pairs.x_0, pairs.weight_0, "source")
    return Pairs(x_0, resample(pairs.x_1, pairs.weight_1, "target"), paired=False)


@dataclass(frozen=True)
class LatticeFitter:
    """Prepares the lattice potential of one segment.

    Attributes:
        pairs: The unweighted samples, before normalisation.
        scaling: Their normalisation. Its rotation is ignored.
        eps: The reference variance ε, in normalised coordinates.
        settings: The method's settings.
        task: The segment's seed and times.
    """

    pairs: Pairs
    scaling: Scaling
    eps: float
    settings: LatticeSettings
    task: Task

    @property
    def is_preferred(self) -> bool:
        """Whether a lattice is feasible, and would be more accurate than a mixture."""
        settings, beta = self.settings, self.settings.beta
        if beta >= settings.small_beta or self._dim > MAX_DIM:
            return False
        # A mixture blurs a gap over a variance of about ε/β.
        if beta > settings.lattice_beta and self.eps / beta <= settings.lattice_min_blur:
            return False
        if self._distinct_counts[1] < settings.lattice_samples_per_dim * self._dim:
            return False
        return not all(map(is_gaussian, self._samples)) and self._find_obstacle() is None

    @property
    def min_steps(self) -> int:
        """The number of steps that the solvers need. A martingale's converges within one."""
        return 1 if self.settings.beta == 0 and max(self._factorisation.sizes) == 1 else MIN_STEPS

    def check_feasible(self) -> None:
        """Raise an error unless a lattice potential can be fitted to the samples."""
        beta = self.settings.beta
        if self.task.stream:
            raise UnsupportedError(
                "A lattice potential, which beta=0 also needs, is solved on all samples at once. "
                "Give arrays in place of a stream."
            )
        if not beta:
            scaling = replace(self.scaling, rotation=None)
            x_0, x_1 = (
                scaling.inverse(z.view(-1, *self.pairs.x_0.shape[1:]), t).flatten(1)
                for t, z in enumerate(self._centred_samples)
            )
            check_convex_order(x_0, x_1 / self._forward_ratio, self._distinct_counts)
        if obstacle := self._find_obstacle():
            request = "A lattice potential" if beta else "beta=0"
            advice = "potential=mixture" if beta else "beta above 0, or fewer columns"
            raise UnsupportedError(f"{request} {obstacle}. Give {advice}.")

    def build_scaling(self) -> Scaling:
        """Return the normalisation in the blocks' axes. That of a martingale does not move."""
        axes, sizes = self._factorisation.axes, self._factorisation.sizes
        scaling = replace(self.scaling, rotation=axes if len(sizes) > 1 else None)
        return scaling if self.settings.beta else replace(scaling, target_mean=scaling.source_mean)

    def resolve_steps(self) -> int:
        """Return the number of solver steps."""
        settings, has_line = self.settings, min(self._factorisation.sizes) == 1
        default = settings.lattice_line_steps if has_line else settings.lattice_plane_steps
        return min(settings.steps or (1 if self.min_steps == 1 else default), MAX_STEPS)

    def build_module(self, sampler: PairSampler, settings: MethodSettings) -> LatticeModule:
        """Return a module with initialised solvers, for `sampler` and the resolved `settings`."""
        beta, sizes = self.settings.beta, self._factorisation.sizes
        state: dict[str, Tensor] = {}
        x_0, x_1 = ((x @ self._factorisation.axes).split(sizes, 1) for x in self._samples)
        for index, dim in enumerate(sizes):
            solver_class = get_solver_class(dim, beta)
            block_state = solver_class.create_initial_state(x_0[index], x_1[index], self.eps, beta)
            state |= add_prefix(f"{index}.", block_state)
        growth = None
        if self._forward_ratio != 1:
            origin = self.build_scaling().forward(torch.zeros_like(self.pairs.x_0[:1]), 0.0)
            growth = ForwardGrowth(math.log(self._forward_ratio), origin.flatten().cpu())
        optimisation, seed = settings.build_optimisation(), self.task.seed
        return LatticeModule(state, self.eps, beta, sampler, optimisation, seed, growth=growth)

    def _find_obstacle(self) -> str | None:
        """Return the reason why no lattice fits the samples, or None."""
        if self._dim > MAX_DIM:
            return f"takes at most {MAX_DIM} dimensions, and the data has {self._dim}"
        beta, axes, sizes = self.settings.beta, self._factorisation.axes, self._factorisation.sizes
        if max(sizes) > MAX_BLOCK_DIM:
            return (
                f"needs data that splits into independent blocks of at most {MAX_BLOCK_DIM} "
                f"dimensions, and the data has a block of {max(sizes)}"
            )
        for x in self._samples if beta else ():
            blocks = (x[:MAX_FACTORISATION_SAMPLE_COUNT] @ axes).abs().split(sizes, 1)
            for dim, block in zip(sizes, blocks, strict=True):
                if block.quantile(0.99, 0).max() > compute_max_extent(dim, self.eps, beta):
                    return "cannot resolve so small an eps across the data's range"
        return None

    @property
    def _dim(self) -> int:
        return self.pairs.x_0[0].numel()

    @cached_property
    def _factorisation(self) -> Factorisation:
        if self._dim == 1:
            return Factorisation.create_single_block(1)
        x_0, x_1 = (x[:MAX_FACTORISATION_SAMPLE_COUNT] for x in self._samples)
        generator = create_generator(self.task.seed, "factors")
        return Factorisation.fit(x_0, x_1, self._distinct_counts, generator)

    @cached_property
    def _forward_ratio(self) -> float:
        """F_1 / F_0 over this segment."""
        forward = self.settings.forward
        if not forward:
            return 1.0
        if forward is not True:
            start, end = (_evaluate_forward(forward, t) for t in self.task.times)
            return end / start
        means = self.scaling.source_mean, self.scaling.target_mean
        if self._dim > 1 or min(map(float, means)) <= 0:
            raise InputError(
                "forward=True needs one column with a positive mean. Give the curve as a mapping "
                "from time to forward price."
            )
        return float(means[1] / means[0])

    @cached_property
    def _centred_samples(self) -> list[Tensor]:
        """Shuffled subsamples (n, d) of both endpoints, normalised without a rotation."""
        scaling, count = replace(self.scaling, rotation=None), self.settings.lattice_max_samples
        samples = [
            subsample(x.cpu(), count, create_generator(self.task.seed, "lattice"))
            for x in (self.pairs.x_0, self.pairs.x_1)
        ]
        return [scaling.normalise(x, t).flatten(1) for t, x in enumerate(samples)]

    @cached_property
    def _samples(self) -> list[Tensor]:
        """`_centred_samples`, with the target discounted by the forward curve."""
        x_0, x_1 = self._centred_samples
        return [x_0, x_1 / self._forward_ratio]

    @cached_property
    def _distinct_counts(self) -> list[int]:
        return list(map(count_distinct_samples, self._centred_samples))


def _evaluate_forward(curve: dict[float, float] | Callable[[float], Any], t: float) -> float:
    """Return the forward price at time `t`. A mapping is interpolated log-linearly."""
    if callable(curve):
        if not 0 < (value := float(curve(t))) < math.inf:
            raise InputError(f"forward({t:g}) must be positive and finite, not {value}.")
        return value
    times, prices = zip(*sorted(curve.items()), strict=True)
    if not times[0] <= t <= times[-1]:
        raise InputError(
            f"forward covers the times {times[0]:g} to {times[-1]:g}, but the data has the time "
            f"{t:g}. Add a forward price for it."
        )
    return math.exp(np.interp(t, times, np.log(prices)))
