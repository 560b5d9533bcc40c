"""Conversion of paths and costs from the data's units to a fit's normalised coordinates."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bridgematch.errors import InputError, UnsupportedError
from bridgematch.maths.couplings import Cost
from bridgematch.maths.losses import DRIFT, ENDPOINT, FLOW_AND_SCORE, REVERSAL, Loss
from bridgematch.maths.pairs import Pairs
from bridgematch.maths.paths import (
    BrownianBridgePath,
    CosinePath,
    GaussianSourcePath,
    LinearPath,
    OrnsteinUhlenbeckBridgePath,
    Path,
    PathSample,
    VariancePreservingPath,
    broadcast_time,
)
from bridgematch.runtime.randomness import (
    create_generator,
    sample_balanced_indices,
    sample_normal_like,
)
from bridgematch.transforms.scaling import Scaling

MAX_FLOAT32_OFFSET = 100  # in standard deviations, which float32 then resolves to 1e-5
PROBE_SAMPLE_COUNT, PROBE_TOLERANCE = 64, 1e-2


class NormalisedPath(nn.Module):
    """A custom path, evaluated in the data's units. As a module, its means follow the device.

    Args:
        path: the path in the data's units.
        scaling: the map to normalised coordinates.
    """

    source_mean: Tensor
    target_mean: Tensor

    def __init__(self, path: Path, scaling: Scaling) -> None:
        super().__init__()
        self.path, self.scale, self.eps = path, scaling.scale, path.eps / scaling.scale**2
        means = torch.stack([scaling.source_mean, scaling.target_mean])
        if means.abs().max() <= MAX_FLOAT32_OFFSET * self.scale:
            means = means.float()
        self.register_buffer("source_mean", means[0].clone(), persistent=False)
        self.register_buffer("target_mean", means[1].clone(), persistent=False)

    def sample(self, x_0: Tensor, x_1: Tensor, t: Tensor, noise: Tensor) -> PathSample:
        """See `Path.sample`. The arguments and the result are in normalised coordinates."""
        t, dtype = broadcast_time(t, x_0), self.source_mean.dtype
        source = self.source_mean + self.scale * x_0.to(dtype)
        target = self.target_mean + self.scale * x_1.to(dtype)
        time, z = t.to(dtype), noise.to(dtype)
        sample = self.path.sample(source, target, time, z)
        mean_velocity = self.target_mean - self.source_mean

        def normalise(value: Tensor, shift: Tensor) -> Tensor:
            return ((value - shift) / self.scale).to(x_0.dtype)

        std = None
        if self.eps:  # A Gaussian path is affine in its noise, so one difference gives the slope.
            std = normalise(self.path.sample(source, target, time, z + 1).x_t, sample.x_t)
        return PathSample(
            t,
            normalise(sample.x_t, self.source_mean + time * mean_velocity),
            normalise(sample.velocity, mean_velocity),
            normalise(sample.displacement, mean_velocity),
            sample.noise.to(x_0.dtype),
            normalise(sample.x_0, self.source_mean),
            std,
        )


def normalise_path(path: Path, scaling: Scaling) -> Path:
    """Convert a path to normalised coordinates.

    Args:
        path: a built-in or custom path in the data's units.
        scaling: the map to normalised coordinates.

    Returns:
        The path between normalised samples. A built-in path keeps its class, so that a checkpoint
        can store it; `maths.normalisation` restores the offset of its mean.
    """
    scale = scaling.scale
    if type(path) is BrownianBridgePath or type(path) is OrnsteinUhlenbeckBridgePath:
        return replace(path, eps=path.eps / scale**2)
    if type(path) is LinearPath:
        return LinearPath(path.smoothing / scale)
    if type(path) is GaussianSourcePath:
        return GaussianSourcePath(path.smoothing / scale, path.std / scale)
    if type(path) in (CosinePath, VariancePreservingPath):
        return path
    return NormalisedPath(path, scaling)


def normalise_cost(cost: Cost, scaling: Scaling) -> Cost:
    """Convert a cost function to normalised coordinates.

    Args:
        cost: a function of source and target samples in the data's units.
        scaling: the map to normalised coordinates.

    Returns:
        A function of normalised samples. Like ε, its values are divided by the squared scale.
    """

    def compute_cost(z_0: Tensor, z_1: Tensor) -> Tensor:
        x_0, x_1 = scaling.inverse(z_0, 0.0).to(z_0), scaling.inverse(z_1, 1.0).to(z_1)
        return torch.as_tensor(cost(x_0, x_1)) / scaling.scale**2

    return compute_cost


@torch.no_grad()
def validate_path(path: Path, loss: Loss, pairs: Pairs) -> Tensor:
    """Check that `loss` has valid regression targets on `path`.

    Args:
        path: the path, in normalised coordinates.
        loss: the loss that will be trained on it.
        pairs: normalised training samples.

    Returns:
        The points x_t that were checked, which span the whole time interval.
    """
    generator = create_generator(0, "path probe")
    x_0, x_1 = (
        x[sample_balanced_indices(range(len(x)), PROBE_SAMPLE_COUNT, generator)].cpu()
        for x in (pairs.x_0, pairs.x_1)
    )
    t = torch.linspace(0.05, 0.95, PROBE_SAMPLE_COUNT, dtype=x_0.dtype)
    noise = sample_normal_like(x_0, generator)
    sample = path.sample(x_0, x_1, t, noise)
    if not (sample.x_t.isfinite().all() and sample.velocity.isfinite().all()):
        raise InputError("path.sample returned NaN or infinite values for t in [0.05, 0.95].")
    if loss == REVERSAL and isinstance(path, OrnsteinUhlenbeckBridgePath):
        return sample.x_t  # DSB uses only the path's reference process.
    if loss in (ENDPOINT, REVERSAL):
        if not _is_close(sample.x_t, BrownianBridgePath(path.eps).sample(x_0, x_1, t, noise).x_t):
            raise UnsupportedError(
                "loss=endpoint and loss=reversal (dsb) are defined only for the Brownian bridge, "
                "and this path is not one. Use path='brownian', or dsbm_imf or icfm."
            )
    elif sample.std is not None and loss in (DRIFT, FLOW_AND_SCORE):
        mean = path.sample(x_0, x_1, t, torch.zeros_like(noise)).x_t
        if not (sample.std.all() and _is_close(sample.x_t - mean, sample.std * noise)):
            raise UnsupportedError(
                "path.eps is above 0, so the SDE's targets need x_t = mean_t + std_t × noise "
                "elementwise, with std_t ≠ 0, and this path has another form. Set its eps to 0."
            )
    return sample.x_t


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= PROBE_TOLERANCE * expected.norm())
