"""An MLP for flow matching in high dimension, where the signal lies near a linear subspace.

Let z = x W be coordinates in the leading principal subspace, in which the source and the target
have diagonal covariances a and b. For independent pairs on the linear path, z_t has the variance
s = (1 − t)² a + t² b, and the exact velocity between Gaussians is G z, with

    G = (t b − (1 − t) a) / s.

The hidden layers see z / √s, and learn only the non-Gaussian remainder, whose scale is √(a b / s):

    dz/dt = G z + √(a b / s) MLP(z / √s, t)

The residual outside the subspace has the same Gaussian velocity in each coordinate, plus a learned
gain and a linear function of the last hidden layer.
"""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.nn.inputs import BuiltInNetwork, Condition, Shapes, build_context
from bridgematch.nn.layers import initialise_to_zero

MIN_VARIANCE = 1e-4  # for data of unit scale. It bounds G where one distribution is degenerate.


class SubspaceMLP(BuiltInNetwork):
    """`network=mlp` with a `subspace_dim`. After `fit_gaussians`, it is the Gaussian velocity.

    Args:
        shape: the shape of one sample.
        width: the number of units in a hidden layer.
        depth: the number of hidden layers.
        subspace_dim: the dimension of the subspace that the hidden layers see.
        reach: the hidden layers see z / √s clamped to ±`reach`.
        paired: must be False, since the pairs are independent.
        condition_shapes: the per-sample shape of each condition. All are flattened.
    """

    projection: Tensor  # W, (d, k)
    reconstruction: Tensor  # its pseudo-inverse, (k, d)
    variances: Tensor  # a and b, (2, k)
    residual_variances: Tensor  # (2, d)

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int,
        depth: int,
        subspace_dim: int,
        reach: float = 8.0,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        config = {"width": width, "depth": depth, "subspace_dim": subspace_dim, "reach": reach}
        super().__init__(shape, config, paired, condition_shapes, is_spatial=False)
        dim = math.prod(shape)
        self.register_buffer("projection", torch.eye(dim, subspace_dim))
        self.register_buffer("reconstruction", torch.eye(subspace_dim, dim))
        self.register_buffer("variances", torch.ones(2, subspace_dim))
        self.register_buffer("residual_variances", torch.ones(2, dim))
        sizes = [subspace_dim + self.context_size] + [width] * (depth - 1)
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in sizes)
        self.output = initialise_to_zero(nn.Linear(width, subspace_dim))
        self.residual_output = initialise_to_zero(nn.Linear(width, dim, bias=False))
        self.gain = initialise_to_zero(nn.Linear(self.context_size, dim, bias=False))

    def fit_gaussians(self, covariances: Tensor) -> Self:
        """Set the subspace and the variances from the source's and the target's (2, d, d)."""
        subspace_dim, identity = self.variances.shape[1], torch.eye(len(covariances[0]))
        covariances = covariances.double() + MIN_VARIANCE * identity
        eigenvalues, basis = torch.linalg.eigh(covariances.mean(0))
        whitening = basis[:, -subspace_dim:] * eigenvalues[-subspace_dim:].rsqrt()
        rotation = torch.linalg.eigh(whitening.T @ covariances[0] @ whitening).eigenvectors
        projection = whitening @ rotation
        reconstruction = torch.linalg.pinv(projection)
        complement = identity - projection @ reconstruction
        self.projection.copy_(projection)
        self.reconstruction.copy_(reconstruction)
        self.variances.copy_((covariances @ projection * projection).sum(1))
        residual_variances = (covariances @ complement * complement).sum(1)
        self.residual_variances.copy_(residual_variances.clamp_min(MIN_VARIANCE))
        return self

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return the velocity, shaped like x (n, ...), for times t (n,)."""
        context = build_context(t, self.split_inputs(x, condition)[1])
        z = x.flatten(1) @ self.projection
        residual = torch.addmm(x.flatten(1), z, self.reconstruction, alpha=-1)
        gain, variance = _compute_gaussian_gain(t, self.variances)
        inverse_std, reach = variance.rsqrt(), self.config["reach"]
        h = torch.cat([(z * inverse_std).clamp(-reach, reach), context], 1)
        for layer in self.hidden:
            h = functional.silu(layer(h))
        velocity = gain * z + self.variances.prod(0).sqrt() * inverse_std * self.output(h)
        residual_gain = _compute_gaussian_gain(t, self.residual_variances)[0] + self.gain(context)
        output = torch.addcmul(self.residual_output(h), residual_gain, residual)
        return torch.addmm(output, velocity, self.reconstruction).view(x.shape)


def _compute_gaussian_gain(t: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return G and s, each (n, k), for times (n,) and the variances a and b, (2, k)."""
    variance = torch.stack([(1 - t).square(), t.square()], 1) @ variances
    return torch.stack([t - 1, t], 1) @ variances / variance, variance
