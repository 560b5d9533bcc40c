"""One fitted model with its transform, which processes latents in chunks of bounded size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bridgematch.bridges.model import LogDensity, Model
from bridgematch.bridges.option_transforms import select_option_samples, transform_options
from bridgematch.bridges.sampling_options import SamplingOptions
from bridgematch.potentials.optimality import Optimality
from bridgematch.runtime.devices import compute_chunk_size
from bridgematch.runtime.randomness import create_generator
from bridgematch.transforms.base import ComposedTransform, Time, Transform
from bridgematch.transforms.quantile import QuantileTransform
from bridgematch.transforms.scaling import Scaling

MAX_VOLATILITY_ELEMENT_COUNT = 2**22


@dataclass(frozen=True)
class Segment:
    """The transport between two consecutive snapshots, on times in [0, 1].

    The methods take latents: the data after its codecs, if it has any. Results have the device and
    the type of the input.

    Attributes:
        model: The fitted model, in normalised coordinates.
        scaling: The affine normalisation.
        optimality: The duality diagnostics of a finished mixture fit.
        quantiles: The quantile transform of a table, which is applied before `scaling`.
    """

    model: Model
    scaling: Scaling
    _: KW_ONLY
    optimality: Optimality | None = None
    quantiles: QuantileTransform | None = None

    @property
    def transform(self) -> Transform:
        """The map from latents to the model's coordinates."""
        return ComposedTransform([self.quantiles, self.scaling]) if self.quantiles else self.scaling

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one latent."""
        return tuple(self.scaling.source_mean.shape)

    def sample(
        self, x: Tensor, times: Sequence[float], options: SamplingOptions, seed: int | None
    ) -> Tensor:
        """Sample one path from each input.

        Args:
            x: The initial states, (n, ...).
            times: Times in [0, 1], in any order.
            options: The sampling options, in the coordinates of `x`.
            seed: The seed, or None for new noise.

        Returns:
            The states at `times`, (len(times), n, ...).
        """
        model, transform = self.model, self.transform
        model.check_options(options)
        sorted_times = sorted(set(times), reverse=options.reverse)
        start_time = float(options.reverse) if options.start_time is None else options.start_time
        # Y = X − drift / β, and that drift includes the velocity of the moving shift.
        offset = None
        if options.underlying and 0 < model.beta < math.inf:
            offset = self.scaling.normalise_vector(self._compute_shift_velocity()) / model.beta

        def sample_chunk(chunk: Tensor, rows: slice, index: int) -> Tensor:
            generator = create_generator(seed, "transport", index, device=model.device)
            z = transform.forward(chunk, start_time).to(model.dtype)
            path = model.sample(z, sorted_times, self._convert_options(options, rows), generator)
            states = dict(zip(sorted_times, path if offset is None else path - offset, strict=True))
            outputs = [
                chunk if t == start_time and offset is None else transform.inverse(states[t], t)
                for t in times
            ]
            return outputs[0][:, None] if len(times) == 1 else torch.stack(outputs, 1)

        # A guidance function may refer to the whole batch, so that batch is not split.
        multiple = max(len(x), 1) if options.guidance_fn else options.mean or 1
        return self._map_chunks(sample_chunk, x, (len(times), *x.shape[1:]), multiple).movedim(1, 0)

    def drift(self, x: Tensor, t: Time, reverse: bool, condition: Tensor | None = None) -> Tensor:
        """Evaluate the drift along the direction of travel.

        Args:
            x: The states, (n, ...).
            t: The time. It may be a tensor (n,) if the model has the capability "per_sample_time".
            reverse: Whether to use the reverse process.
            condition: The network's condition for each state, (n, ...).

        Returns:
            The drift (n, ...).
        """

        def evaluate_chunk(chunk: Tensor, rows: slice, _: int) -> Tensor:
            chunk_time = t[rows].to(chunk.device) if isinstance(t, Tensor) else t
            chunk_condition = None if condition is None else condition[rows].to(chunk.device)
            return self.compute_chunk_drift(chunk, chunk_time, reverse, chunk_condition)

        return self._map_chunks(evaluate_chunk, x, x.shape[1:])

    def compute_chunk_drift(
        self, x: Tensor, t: Time, reverse: bool, condition: Tensor | None = None
    ) -> Tensor:
        """Evaluate `drift` in one traceable call on the model's device, and return float64."""
        scores = self.quantiles.forward(x.double(), t) if self.quantiles else x
        z = self.scaling.forward(scores, t).to(self.model.dtype)
        model_time: Any = t.to(z.dtype) if isinstance(t, Tensor) else t
        conditions: Any = () if condition is None else (condition,)
        drift = self.model.drift(model_time, z, reverse, *conditions)
        shift_velocity = self._compute_shift_velocity() * (-1 if reverse else 1)
        drift = self.scaling.denormalise_vector(drift) + shift_velocity
        if self.quantiles is None:
            return drift
        variance = self._compute_variance(z, model_time)
        return self.quantiles.denormalise_drift(scores, t, drift, variance, reverse)

    def volatility(self, x: Tensor, t: float) -> Tensor:
        """Return the volatility σ (n, d, d) at states `x` (n, ...) of d elements and time `t`."""

        def evaluate_chunk(chunk: Tensor, *_: object) -> Tensor:
            scores = self.quantiles.forward(chunk, t) if self.quantiles else chunk
            sigma = self._compute_score_volatility(self.scaling.forward(scores, t), t)
            if self.quantiles is None:
                return sigma
            return self.quantiles.compute_slope(scores, t)[:, :, None] * sigma

        dim = math.prod(x.shape[1:])
        return self._map_chunks(evaluate_chunk, x, (dim, dim))

    def log_prob(
        self,
        x: Tensor,
        source_log_prob: LogDensity,
        options: SamplingOptions,
        seed: int | None = None,
    ) -> Tensor:
        """Compute the log-density of the probability-flow ODE at time 1.

        Args:
            x: Samples at time 1, (n, ...).
            source_log_prob: The log-density at time 0, in the coordinates of `x`.
            options: The solver and the divergence estimator.
            seed: The seed of a stochastic estimator, or None for new noise.

        Returns:
            The log-densities (n,).
        """
        transform = self.transform
        normalised_log_prob = transform_density(lambda x_0: source_log_prob(x_0.to(x)), transform)

        def evaluate_chunk(chunk: Tensor, rows: slice, index: int) -> Tensor:
            z = transform.forward(chunk, 1.0)
            generator = create_generator(seed, "log_prob", index, device=self.model.device)
            chunk_options = self._convert_options(options, rows)
            log_density = self.model.log_prob(
                z.to(self.model.dtype), normalised_log_prob, chunk_options, generator
            )
            return log_density + transform.log_abs_det_jacobian(z, 1.0)

        return self._map_chunks(evaluate_chunk, x, ())

    def conditional_log_prob(self, x_1: Tensor, x_0: Tensor) -> Tensor:
        """Return the transition log-densities (n,) of `x_1` given `x_0`, both (n, ...)."""
        transform, dtype = self.transform, self.model.dtype

        def evaluate_chunk(chunk: Tensor, rows: slice, _: int) -> Tensor:
            z_0, z_1 = transform.forward(x_0[rows].to(chunk), 0.0), transform.forward(chunk, 1.0)
            log_density = self.model.conditional_log_prob(z_1.to(dtype), z_0.to(dtype))
            return log_density + transform.log_abs_det_jacobian(z_1, 1.0)

        return self._map_chunks(evaluate_chunk, x_1, ())

    def has_exact_mean(self, options: SamplingOptions) -> bool:
        """Return whether one call of `sample` can give the exact conditional mean."""
        return self.quantiles is None and self.model.has_exact_mean(options)

    def _convert_options(self, options: SamplingOptions, rows: slice) -> SamplingOptions:
        """Return the options of one chunk, in the model's coordinates and on its device."""
        options = select_option_samples(options, rows, self.model.device)
        options = transform_options(options, self.transform)
        if options.observed is None:
            return options
        return replace(options, observed=options.observed.to(self.model.dtype))

    def _compute_shift_velocity(self) -> Tensor:
        """Return d shift_t / dt, (1, ...), on the model's device."""
        return (self.scaling.target_mean - self.scaling.source_mean)[None].to(self.model.device)

    def _compute_score_volatility(self, z: Tensor, t: float) -> Tensor:
        """Return σ (n, d, d) at normalised states `z`, in the input coordinates of `scaling`."""
        sigma = self.model.volatility(t, z.to(self.model.dtype))
        denormalise = self.scaling.denormalise_vector
        return denormalise(denormalise(sigma).mT) / self.scaling.scale

    def _compute_variance(self, z: Tensor, t: float) -> Tensor | float:
        """Return diag(σσᵀ) at normalised states `z` (n, d), in the coordinates of the scores."""
        if (variance := self.model.constant_variance) is not None:
            return variance * self.scaling.scale**2
        blocks = z.detach().split(max(1, MAX_VOLATILITY_ELEMENT_COUNT // z.shape[1] ** 2))
        return torch.cat([self._compute_score_volatility(b, t).square().sum(2) for b in blocks])

    def _map_chunks(
        self,
        function: Callable[[Tensor, slice, int], Tensor],
        x: Tensor,
        output_shape: Sequence[int],
        size_multiple: int = 1,
    ) -> Tensor:
        """Fill a result (n, *output_shape) with `function(chunk, its rows, its index)`.

        Each chunk is on the model's device, and its size is a multiple of `size_multiple`.
        """
        device = self.model.device
        size = compute_chunk_size(self.model.elements_per_sample + math.prod(x.shape[1:]), device)
        size = math.ceil(size / size_multiple) * size_multiple
        result = x.new_empty(len(x), *output_shape)
        with torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()):
            for index, start in enumerate(range(0, len(x), size)):
                rows = slice(start, start + size)
                result[rows] = function(x[rows].to(device), rows, index)
        return result


def transform_density(source_log_prob: LogDensity, transform: Transform) -> LogDensity:
    """Apply the change-of-variables formula to a density at time 0.

    Args:
        source_log_prob: The log-density of x.
        transform: The map from x to z.

    Returns:
        The log-density of z.
    """

    def compute_log_prob(z: Tensor) -> Tensor:
        log_density = source_log_prob(transform.inverse(z, 0.0)).to(z.device)
        return (log_density - transform.log_abs_det_jacobian(z, 0.0)).to(z.dtype)

    return compute_log_prob
