"""A fitted lattice potential: the Schrödinger–Bass bridge at small β, or the Bass martingale."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Generator, Tensor, nn

from bridgematch.bridges.conditional_mean import centre_draws
from bridgematch.bridges.model import Model, State
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.errors import UnsupportedError
from bridgematch.maths.paths import sample_brownian_bridge
from bridgematch.potentials.lattice.atoms import Atoms
from bridgematch.potentials.lattice.forward_curve import ForwardGrowth
from bridgematch.potentials.lattice.lattice import NODE_COUNT_LIMITS
from bridgematch.potentials.lattice.potential import LatticePotential
from bridgematch.potentials.lattice.product import ProductPotential
from bridgematch.potentials.lattice.reversal import build_reverse_potential
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed

REVERSE_CHUNK_SIZE = 512  # In the reverse process, each sample is compared with every atom.
# ψ_1″ is piecewise constant and noisy, so a martingale's volatility is read no later than this.
MAX_VOLATILITY_TIME = 0.995


class LatticeModel(Model):
    """A product of lattice potentials, which is sampled without an SDE solver.

    Args:
        potential: The potential of the discounted process.
        sources: The source's atoms in each block, which define the reverse process.
        growth: The growth of a martingale's forward curve, if it has one.
    """

    kind, capabilities = "lattice", ("underlying", "start_time")
    dtype = torch.float64

    def __init__(
        self,
        potential: ProductPotential,
        sources: Sequence[Atoms],
        growth: ForwardGrowth | None = None,
    ) -> None:
        self.potential, self.sources, self.growth = potential, sources, growth
        self.beta = potential.beta

    @property
    def device(self) -> torch.device:
        return self.potential.blocks[0].box.device

    @property
    def elements_per_sample(self) -> int:
        return int(4 ** max(self.potential.sizes))

    def to(self, device: torch.device) -> "LatticeModel":
        sources = [atoms.to(device) for atoms in self.sources]
        return LatticeModel(self.potential.to(device), sources, self.growth)

    def check_options(self, options: SamplingOptions) -> None:
        super().check_options(options)
        if options.reverse and options.start_time is not None:
            raise UnsupportedError(
                "With reverse=True, a lattice model does not support a start between the observed "
                "times. Use sf2m."
            )

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        return not options.reverse

    def discount_states(self, x: Tensor, t: float) -> Tensor:
        """Divide states `x` (n, d) by the forward's growth up to `t`. A negative `t` undoes it."""
        return self.growth.apply_growth(x, -t) if self.growth else x

    def sample(
        self,
        x: Tensor,
        times: Sequence[float],
        options: SamplingOptions,
        generator: Generator | None,
    ) -> Tensor:
        potential, reverse = self.potential, options.reverse
        start = float(reverse) if options.start_time is None else options.start_time
        duration = start if reverse else 1 - start
        fractions = [abs(t - start) / duration for t in times]
        x_start = self.discount_states(x.flatten(1), start)
        y = potential.invert_bass_map(start, x_start)
        if reverse:
            draws = [block.sample_endpoint(part, generator) for block, part in self._split(y)]
            y_end = torch.cat(draws, 1)
        else:
            y_end = potential.sample_endpoint(y, generator, start)
        path = [y_end]
        if fractions != [1]:
            variance = potential.eps * duration
            path = list(sample_brownian_bridge(y, y_end, fractions, variance, generator))

        projected = potential.project_state(start, x_start, y)
        residual, means = x_start - projected, []
        for index, (t, fraction) in enumerate(zip(times, fractions, strict=True)):
            weight = 1 - fraction if reverse else potential.compute_residual_fraction(fraction)
            if not options.underlying:
                x_t = torch.add(potential.apply_bass_map(t, path[index]), residual, alpha=weight)
                path[index] = self.discount_states(x_t, -t)
            if options.mean and not reverse:  # The drift is a martingale.
                displacement = (t - start) * self.beta * (projected - y)
                x_mean = self.discount_states(projected + weight * residual + displacement, -t)
                means.append(y + displacement if options.underlying else x_mean)
        states = path[0][None] if len(path) == 1 else torch.stack(path)
        if means:
            states = centre_draws(states, torch.stack(means), options.mean)
        return states.reshape(len(times), *x.shape)

    def drift(self, t: float, x: Tensor, reverse: bool) -> Tensor:
        discounted = self.discount_states(x.flatten(1), t)
        if reverse:
            drift = self._compute_reverse_drift(t, discounted)
        else:
            drift = self.potential.compute_drift(t, discounted)
        if self.growth:
            velocity = self.growth.compute_velocity(x.flatten(1))
            drift = math.exp(self.growth.rate * t) * drift + (-velocity if reverse else velocity)
        return drift.reshape(x.shape)

    def volatility(self, t: float, x: Tensor) -> Tensor:
        scale = math.sqrt(self.potential.eps) * math.exp(self._growth_rate * t)
        discounted = self.discount_states(x.flatten(1), t)
        if not self.beta and self.potential.sizes == [1]:
            t = min(t, MAX_VOLATILITY_TIME)
        return scale * self.potential(t, self.potential.invert_bass_map(t, discounted)).hessian

    def conditional_log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        discounted = self.discount_states(x_1.flatten(1), 1.0)
        log_density = self.potential.log_prob(discounted, x_0.flatten(1))
        return log_density - self._growth_rate * discounted.shape[1]

    def sample_traceable(self, x: Tensor) -> Tensor:
        raise UnsupportedError(
            "A lattice potential cannot be exported. If beta is above 0, fit with "
            "potential=mixture, which can be exported but blurs the target more."
        )

    def get_state(self) -> State:
        potential = self.potential
        tensors: dict[str, Tensor] = {}
        for index, (block, source) in enumerate(zip(potential.blocks, self.sources, strict=True)):
            tensors |= add_prefix(
                f"{index}.", block.tensors | add_prefix("source.", source.tensors)
            )
        header = {"eps": potential.eps, "beta": potential.beta, "sizes": potential.sizes}
        if self.growth:
            return header | {"growth": self.growth.rate}, tensors | {"origin": self.growth.origin}
        return header, tensors

    @classmethod
    def from_state(
        cls, state: State, shape: tuple[int, ...], network: nn.Module | None
    ) -> "LatticeModel":
        header, tensors = state
        tensors = {key: x.to(cls.dtype) for key, x in tensors.items()}
        eps, beta, sizes = header["eps"], header["beta"], header["sizes"]
        if not (0 < eps < math.inf and 0 <= beta < math.inf):
            raise ValueError("its eps or beta is out of range")
        if sum(sizes) != math.prod(shape) or not set(sizes) <= NODE_COUNT_LIMITS.keys():
            raise ValueError("its blocks do not match its columns")
        blocks, sources, growth = [], [], None
        for index, dim in enumerate(sizes):
            block_tensors = extract_prefixed(f"{index}.", tensors)
            blocks.append(LatticePotential.from_tensors(block_tensors, eps, beta))
            sources.append(Atoms.from_tensors(extract_prefixed("source.", block_tensors)))
            if not (blocks[-1].is_valid(dim) and sources[-1].is_valid(dim)):
                raise ValueError("its lattice potential is not convex, or its shapes disagree")
        if "growth" in header:
            growth = ForwardGrowth(float(header["growth"]), tensors["origin"].view(sum(sizes)))
        return cls(ProductPotential(blocks), sources, growth)

    @property
    def _growth_rate(self) -> float:
        return self.growth.rate if self.growth else 0.0

    @cached_property
    def _reverse_potentials(self) -> list[MixturePotential]:
        return list(map(build_reverse_potential, self.potential.blocks, self.sources))

    def _split(self, y: Tensor) -> Iterator[tuple[MixturePotential, Tensor]]:
        """Pair each block's reverse potential with its columns of `y`."""
        return zip(self._reverse_potentials, y.split(self.potential.sizes, 1), strict=True)

    def _compute_reverse_drift(self, t: float, x: Tensor) -> Tensor:
        drifts = []
        for y in self.potential.invert_bass_map(t, x).split(REVERSE_CHUNK_SIZE):
            y_drifts = [block.compute_drift(1 - t, part) for block, part in self._split(y)]
            drifts.append(self.potential.compute_reverse_drift(t, y, torch.cat(y_drifts, 1)))
        return torch.cat(drifts)
