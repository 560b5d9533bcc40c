"""Random mixture potentials, and exact Gaussian bridges, for the tests of the mixture family."""

from typing import NamedTuple

import torch

from bridgematch.potentials.mixture.potential import MixturePotential


class GaussianCase(NamedTuple):
    """A 1-D bridge, with the covariance and cost from a direct solve of the control problem."""

    source_std: float
    target_std: float
    eps: float
    beta: float
    covariance: float
    cost: float


GAUSSIAN_CASES = [
    GaussianCase(1, 2, 1, 0.5, 1.177498, 0.0912),
    GaussianCase(1, 2, 1, 2, 1.399729, 0.1687),
    GaussianCase(1, 2, 1, 10, 1.526705, 0.2056),
    GaussianCase(1, 0.5, 1, 2, 0.343334, 0.4302),
    GaussianCase(2, 0.5, 0.5, 5, 0.881341, 1.398),
]


def create_random_potential(dim=2, beta=3.0, is_full=True, seed=0, count=5, point_count=40):
    """Return a float64 potential with `count` components, and points (point_count, dim)."""
    generator = torch.Generator().manual_seed(seed)

    def draw_normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    axes = torch.linalg.qr(draw_normal(count, dim, dim))[0] if is_full else None
    excess = (draw_normal(count, dim) - 1).exp()
    start, end, offset = draw_normal(count, dim), 2 * draw_normal(count, dim), draw_normal(count)
    potential = MixturePotential(start, end, excess, offset, axes, 0.7, beta)
    return potential, 2 * draw_normal(point_count, dim)
