"""A fitted time-series process, on tensors: encode the past, draw a step, and repeat."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.maths.paths import sample_brownian_bridge
from bridgematch.maths.step_distribution import StepDistribution
from bridgematch.nn.sequence_encoder import EncoderState, SequenceEncoder
from bridgematch.nn.step_network import StepNetwork
from bridgematch.runtime.devices import compute_chunk_size
from bridgematch.runtime.randomness import create_generator, derive_seed, fork_global_rng
from bridgematch.transforms.increments import IncrementTransform

MAX_ENCODED_ELEMENT_COUNT = 2**23


def encode_past(
    encoder: SequenceEncoder, transform: IncrementTransform, levels: Tensor
) -> tuple[Tensor, EncoderState]:
    """Encode every prefix of some series, from the empty one to the whole.

    Args:
        encoder: The encoder.
        transform: The transform that gave `levels`.
        levels: The series, (n, length, d). The length may be 0.

    Returns:
        Features (n, length + 1, tokens, features), of which index t depends on the values before
        t; and the encoder's state after the last value.
    """
    start = levels.new_zeros(len(levels), 1, levels.shape[2], dtype=torch.float32)
    if not levels.shape[1]:
        return encoder.forward(start, start)
    inputs = transform.compute_encoder_inputs(levels, transform.compute_residuals(levels), True)
    residuals, scaled_levels = (torch.cat([start, x], 1) for x in inputs)
    return encoder.forward(residuals, scaled_levels)


@dataclass(frozen=True)
class SeriesProcess:
    """The process, with all tensors on the network's device. Series are levels z, in float64.

    Attributes:
        transform: The map between levels and residuals.
        network: The encoder, and the distribution of a step given the encoded past.
        eps: The reference variance of one step's residual.
        beta: The Schrödinger–Bass β of each step.
        innovation_bridge: A bridge to the standardised innovations, from noise or from the point 0.
            It replaces the network's mixture, and keeps its drift and volatility.
    """

    transform: IncrementTransform
    network: StepNetwork
    eps: float
    beta: float
    innovation_bridge: Bridge | None = None

    @property
    def device(self) -> torch.device:
        """The device that the process computes on."""
        return self.network.embeddings.device

    @torch.no_grad()
    def sample_paths(
        self, history: Tensor, count: int, times: Sequence[float], seed: int
    ) -> Tensor:
        """Continue series.

        Args:
            history: The past of all paths (1, length, d), or of each (count, length, d).
            count: The number of paths.
            times: Distinct, increasing times. The last value of `history` is at time 0.
            seed: The seed of all noise.

        Returns:
            The levels at `times`, (count, len(times), d).
        """
        fractions: dict[int, list[float]] = defaultdict(list)
        for t in times:
            fractions[math.ceil(t)].append(t - math.ceil(t) + 1)
        result = history.new_empty(count, len(times), history.shape[2])
        size = min(
            self._get_chunk_size(), self._count_encodable(history) if len(history) > 1 else count
        )
        for start in range(0, count, max(size, 1)):
            chunk = result[start : start + size]
            past = history if len(history) == 1 else history[start : start + size]
            with fork_global_rng(seed, "series", start, device=self.device):
                states = self._iterate_states(past, len(chunk), fractions, derive_seed(seed, start))
                for index, levels in enumerate(states):
                    chunk[:, index] = levels
        return result

    @torch.no_grad()
    def sample_next(self, series: Tensor, count: int, seed: int, first_step: int = 0) -> Tensor:
        """Draw successors of the values of some series, each given the values up to it.

        Args:
            series: The levels, (n, length, d).
            count: The number of draws.
            seed: The seed of the noise.
            first_step: The index of the first value whose successor is drawn.

        Returns:
            The levels, (count, n, length − first_step, d).
        """
        draws = []
        for index, features in enumerate(self._iterate_features(series, first_step)):
            distribution = self.network(features)
            with fork_global_rng(seed, "next", index, device=self.device):
                seeds = (derive_seed(seed, index, draw) for draw in range(count))
                steps = [self._sample_step(distribution, features, [], s) for s in seeds]
            draws.append(torch.cat(steps))
        residuals = torch.cat(draws, 1).unflatten(1, (len(series), -1))
        return self.transform.advance_levels(series[:, first_step:], residuals)

    @torch.no_grad()
    def compute_volatility(self, series: Tensor) -> Tensor:
        """Return the standard deviation of the step after each value of `series` (n, length, d)."""
        stds = [self.network(features).compute_std() for features in self._iterate_features(series)]
        return torch.cat(stds).view(series.shape) * self.transform.step_moments[1]

    @torch.no_grad()
    def compute_innovations(self, residuals: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the training data of an `innovation_bridge`.

        Args:
            residuals: Steps, (n, d).
            features: Their encoded pasts, (n, tokens, features).

        Returns:
            The innovations (n, d), with conditional mean 0 and variance 1; and their conditions.
        """
        parts, size = [], self._get_chunk_size()
        for r, x in zip(residuals.split(size), features.split(size), strict=True):
            distribution = self.network(x := x.to(self.device))
            mean, std = distribution.compute_innovation_moments()
            innovations = (distribution.compute_innovations(r.to(self.device)) - mean) / std
            parts.append((innovations, self._summarise_past(distribution, x)))
        innovations, conditions = (torch.cat(x).cpu() for x in zip(*parts, strict=True))
        return innovations, conditions

    def _iterate_states(
        self, history: Tensor, count: int, fractions: dict[int, list[float]], seed: int
    ) -> Iterator[Tensor]:
        """Yield the levels (count, d) at each step's `fractions`, where 1 is the step's end."""
        encoder, transform = self.network.encoder, self.transform
        features, state = encode_past(encoder, transform, history)
        features, state = features[:, -1].expand(count, -1, -1), state.expand(count)
        previous = history[:, -1].expand(count, -1) if history.shape[1] else None
        if previous is not None and 0 in fractions:
            yield previous
        for step in range(1, max(fractions, default=0) + 1):
            times = fractions.get(step, [])
            inner_times, step_seed = [t for t in times if t < 1], derive_seed(seed, step)
            path = self._sample_step(self.network(features), features, inner_times, step_seed)
            for t, residuals in zip(inner_times, path, strict=False):
                yield transform.advance_levels(previous, residuals, t)
            levels = transform.advance_levels(previous, path[-1])
            if 1 in times:
                yield levels
            inputs = transform.compute_encoder_inputs(
                levels[:, None], path[-1][:, None], previous is None
            )
            features, state = encoder(*inputs, state)
            features, previous = features[:, 0], levels

    def _sample_step(
        self, distribution: StepDistribution, features: Tensor, times: list[float], seed: int
    ) -> Tensor:
        """Return the residuals (len(times) + 1, n, d) at the inner `times` and at time 1."""
        bridge, generator = self.innovation_bridge, create_generator(seed, device=self.device)
        if bridge is None:
            regime = distribution.sample_regime()
            innovations = regime.mean + regime.std * torch.randn_like(regime.std)
            end = distribution.drift + distribution.apply_volatility(innovations)
            if not times:
                return end[None]
            path = distribution.sample_bridge(regime, end, times, self.eps, self.beta, generator)
            return torch.cat([path, end[None]])
        origin, all_times = torch.zeros_like(distribution.drift), [*times, 1.0]
        if bridge.noise_source:
            covariates = None
            if bridge.piecewise_model.conditions:
                covariates = self._summarise_past(distribution, features).cpu()
            end = bridge.generate_tensor(len(origin), seed=seed, covariates=covariates).to(origin)
            path = sample_brownian_bridge(origin, end, all_times, self.eps, generator)
        else:
            path = bridge.trajectory(origin, all_times, seed=seed, check_range=False)
        mean, std = distribution.compute_innovation_moments()
        t = origin.new_tensor(all_times)[:, None, None]
        return t * distribution.drift + distribution.apply_volatility(t * mean + std * path)

    def _summarise_past(self, distribution: StepDistribution, features: Tensor) -> Tensor:
        """Return the condition (n, width + 2 d) of a neural `innovation_bridge`."""
        hidden = self.network.compute_hidden(features)[1].mean(1)
        return torch.cat([hidden, distribution.drift, distribution.log_scale], 1)

    def _iterate_features(self, series: Tensor, first_step: int = 0) -> Iterator[Tensor]:
        """Yield the features after each value of `series` from `first_step` on, in chunks."""
        for chunk in series.split(self._count_encodable(series)):
            features = encode_past(self.network.encoder, self.transform, chunk)[0]
            yield from features[:, 1 + first_step :].flatten(0, 1).split(self._get_chunk_size())

    def _count_encodable(self, series: Tensor) -> int:
        """Return how many of `series` can be encoded at once."""
        encoder = self.network.encoder
        numel = (series.shape[1] + 1) * encoder.token_count * encoder.feature_count
        return max(1, MAX_ENCODED_ELEMENT_COUNT // numel)

    def _get_chunk_size(self) -> int:
        return compute_chunk_size(self.network.embeddings.numel() // 2, self.device)
