"""Flow-matching targets for a custom training loop, in one call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Generator, Tensor

from bridgematch.errors import InputError
from bridgematch.maths.couplings import (
    Cost,
    Coupling,
    IndependentCoupling,
    create_coupling,
    pair_within,
)
from bridgematch.maths.parts import require_in_range
from bridgematch.maths.paths import (
    STOCHASTIC_PATHS,
    TIME_MARGIN,
    AffinePath,
    CosinePath,
    LinearPath,
    Path,
    VariancePreservingPath,
    create_path,
    get_coupling_eps,
    get_path_name,
)
from bridgematch.maths.time_samplers import TimeSampler, create_time_sampler
from bridgematch.runtime.randomness import sample_normal_like

NOISELESS_PATHS = (CosinePath, VariancePreservingPath)


@dataclass(frozen=True)
class TrainingBatch:
    """Paired samples, with one point on the conditional path of each pair.

    Attributes:
        x_t: the points, (n, ...).
        t: their times, (n,).
        velocity: dx_t/dt, the regression target of flow matching, (n, ...).
        x_0: the paired source samples, which equal the input's `x_0[source_indices]`.
        x_1: the paired target samples, which equal the input's `x_1[target_indices]`.
        source_indices: the index of each pair's source sample, (n,).
        target_indices: the index of each pair's target sample, (n,).
        noise: the path's standard normal draw, (n, ...); None if the path uses none.
        std: the path's standard deviation σ_t, (n,), for a built-in stochastic path; otherwise
            None. The conditional score is −noise/std.
    """

    x_t: Tensor
    t: Tensor
    velocity: Tensor
    x_0: Tensor
    x_1: Tensor
    source_indices: Tensor
    target_indices: Tensor
    noise: Tensor | None
    std: Tensor | None


def sample_training_batch(
    x_0: Tensor,
    x_1: Tensor,
    path: str | Mapping[str, Any] | Path = "linear",
    coupling: str | Mapping[str, Any] | Coupling = "independent",
    *,
    time_sampler: str | Mapping[str, Any] | Callable[[Tensor], Tensor] = "uniform",
    eps: float | None = None,
    smoothing: float = 0.0,
    cost: Cost | None = None,
    labels: tuple[Tensor, Tensor] | None = None,
    t: Tensor | float | None = None,
    noise: Tensor | None = None,
    generator: Generator | None = None,
) -> TrainingBatch:
    """Pair two batches, and sample a point on each pair's conditional path.

    >>> batch = sample_training_batch(torch.zeros(3, 2), torch.ones(3, 2), t=0.25)
    >>> batch.x_t[0], batch.velocity[0], batch.t.shape
    (tensor([0.2500, 0.2500]), tensor([1., 1.]), torch.Size([3]))

    Args:
        x_0: source samples, (n, ...).
        x_1: target samples, (m, ...).
        path: a path's name, a mapping with its "name" and parameters, or a custom `Path`.
        coupling: "independent", "exact", "entropic", or a custom `Coupling`. With "independent",
            batches of equal size are paired in the order given.
        time_sampler: a time sampler's name, a mapping likewise, or a quantile function.
        eps: the variance per unit time of a stochastic path, and the entropic regularisation.
        smoothing: the standard deviation of the noise on the linear path.
        cost: the cost function of an optimal coupling, from (n, ...) and (m, ...) to (n, m).
        labels: the labels (n,) of `x_0` and (m,) of `x_1`, to pair samples within each label.
        t: one time, or one for each pair, instead of drawing them.
        noise: the standard normal draw for each pair, instead of drawing it.
        generator: the source of all draws; by default, torch's global generator.

    Returns:
        The batch, on the device and in the type of the inputs.
    """
    _validate_samples(x_0, x_1)
    specifications: tuple[Any, ...] = path, coupling, time_sampler, eps, smoothing, cost
    is_named = type(path) is type(coupling) is type(time_sampler) is str and cost is None
    create_parts = _create_named_parts if is_named else _create_parts
    conditional_path, pair_samples, compute_times = create_parts(*specifications)
    if labels is None and isinstance(pair_samples, IndependentCoupling) and x_0.shape == x_1.shape:
        source_indices = target_indices = torch.arange(x_0.shape[0], device=x_0.device)
    else:
        source_indices, target_indices = (
            pair_samples(x_0, x_1, generator)
            if labels is None
            else pair_within(pair_samples, x_0, x_1, *labels, generator)
        )
        x_0, x_1 = x_0[source_indices], x_1[target_indices]

    count = x_0.shape[0]
    if t is None:
        quantiles = x_0.new_empty(count).uniform_(generator=generator)
        t = compute_times(quantiles).clamp(TIME_MARGIN, 1 - TIME_MARGIN)
    else:
        t = _expand_times(t, x_0)
    if noise is None and _uses_noise(conditional_path):
        noise = sample_normal_like(x_0, generator)
    time = t.view(-1, *[1] * (x_0.ndim - 1))
    # A path that uses no noise ignores its last argument.
    sample = conditional_path.sample(x_0, x_1, time, x_0 if noise is None else noise)
    std = None
    if conditional_path.eps and isinstance(conditional_path, AffinePath):
        std = conditional_path.compute_std(t)
    return TrainingBatch(
        sample.x_t, t, sample.velocity, x_0, x_1, source_indices, target_indices, noise, std
    )


def _create_parts(
    path: Any, coupling: Any, time_sampler: Any, eps: Any, smoothing: float, cost: Cost | None
) -> tuple[Path, Coupling, TimeSampler]:
    """Return the validated path, coupling and time sampler."""
    if eps is not None:
        require_in_range("eps", eps)
    conditional_path = create_path(path, eps or 0.0, smoothing)
    if get_path_name(path) in STOCHASTIC_PATHS and not conditional_path.eps:
        raise InputError(f"path={path!r} needs eps, its variance per unit time. Give eps > 0.")
    if smoothing and getattr(conditional_path, "smoothing", None) != smoothing:
        raise InputError(f"smoothing={smoothing} has no effect on path={path!r}. Use 'linear'.")
    coupling_eps = get_coupling_eps(conditional_path) or eps or 0.0
    pair_samples = create_coupling(coupling, coupling_eps, cost=cost)
    return conditional_path, pair_samples, create_time_sampler(time_sampler)


# On a small batch, creating the parts takes longer than the arithmetic.
_create_named_parts = lru_cache(_create_parts)


def _validate_samples(x_0: Tensor, x_1: Tensor) -> None:
    for name, x in (("x_0", x_0), ("x_1", x_1)):
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim and x.shape[0]):
            actual = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"{name} must be a non-empty floating-point tensor, not {actual}.")
    if x_0.shape[1:] != x_1.shape[1:] or x_0.dtype != x_1.dtype:
        raise InputError(
            f"x_0 is {x_0.dtype} {tuple(x_0.shape)} and x_1 is {x_1.dtype} {tuple(x_1.shape)}. "
            "They must have the same type, and the same shape after the first axis."
        )


def _expand_times(t: Tensor | float, x: Tensor) -> Tensor:
    """Return the caller's time or times as one time for each sample of `x`, (n,)."""
    times = torch.as_tensor(t, dtype=x.dtype, device=x.device).flatten()
    if len(times) not in (1, len(x)):
        raise InputError(f"t has {len(times)} values. Give one, or one for each of {len(x)} pairs.")
    return times.expand(len(x))


def _uses_noise(path: Path) -> bool:
    """Return False for the built-in paths that ignore their noise, which is costly to draw."""
    if type(path) is LinearPath:
        return path.smoothing != 0
    return type(path) not in NOISELESS_PATHS
