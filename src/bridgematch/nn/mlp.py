"""The default network for vectors: an MLP with a time-dependent linear skip connection.

    v(x, t, c) = MLP(clamp(x), Fourier(x), T(t), c) + g(T(t), c) ⊙ x

T(t) are Chebyshev features of the time, and g is linear.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.nn.inputs import (
    BuiltInNetwork,
    Condition,
    Shapes,
    add_gated_inputs,
    build_context,
)
from bridgematch.nn.layers import initialise_to_zero

FOURIER_FEATURE_COUNT = 16
MAX_FOURIER_DIM = 6  # Both determine the shapes of stored weights.


class MLP(BuiltInNetwork):
    """`network=mlp`, for data of unit scale. Its output starts at zero.

    Most of a bridge's drift is linear in x, and the skip connection keeps that part from using up
    the hidden units. In up to 6 dimensions, random Fourier features of x join the input, so that
    fine structure is learned early.

    Args:
        shape: the shape of one sample.
        width: the number of units in a hidden layer.
        depth: the number of hidden layers.
        reach: the hidden layers see x clamped to ±`reach`, so that a sample outside the training
            range cannot diverge.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition. All are flattened.
    """

    stored_keys = {"frequencies": "waves", "output": "out"}
    frequencies: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int = 64,
        depth: int = 3,
        reach: float = 8.0,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        config = {"width": width, "depth": depth, "reach": float(reach)}
        super().__init__(shape, config, paired, condition_shapes, is_spatial=False)
        dim = math.prod(shape)
        feature_count = FOURIER_FEATURE_COUNT if dim <= MAX_FOURIER_DIM else 0
        frequencies = torch.randn(dim, feature_count) * (4 / max(dim, 2)) if feature_count else None
        self.register_buffer("frequencies", frequencies)
        input_size = (dim + 2 * feature_count) * (1 + paired) + self.context_size
        sizes = [input_size] + [width] * (depth - 1)
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in sizes)
        self.output = initialise_to_zero(nn.Linear(width, dim))
        self.gain = initialise_to_zero(nn.Linear(self.context_size, dim * (1 + paired), bias=False))

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return a tensor like x (n, ...), for times t (n,)."""
        states, vectors = self.split_inputs(x, condition)
        states, context = [z.flatten(1) for z in states], build_context(t, vectors)
        clamped = [z.clamp(-self.config["reach"], self.config["reach"]) for z in states]
        phases = [] if self.frequencies is None else [z @ self.frequencies for z in clamped]
        fourier_features = [feature for p in phases for feature in (p.sin(), p.cos())]
        h = torch.cat([*clamped, context, *fourier_features], 1)
        for layer in self.hidden:
            h = functional.silu(layer(h), inplace=not torch.is_grad_enabled())
        return add_gated_inputs(self.output(h), self.gain(context), states).view(x.shape)
