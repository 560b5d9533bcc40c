"""The inputs that the built-in networks share: time features and conditions.

Every network is called as `network(x, t, condition=None)`, with x (n, ...) and t (n,), and returns
a tensor like x. `condition` is a tensor, or a tuple of them. A paired SDE's start point is first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridgematch.runtime.stored_keys import KeyedModule

TIME_FEATURE_COUNT = 6

type Condition = Tensor | tuple[Tensor, ...] | None
type Shapes = Sequence[Sequence[int]]


def compute_time_features(t: Tensor) -> Tensor:
    """Return Chebyshev polynomials of t (n,), which resolve both endpoints well: (n, 6)."""
    return ((2 * t[:, None] - 1).acos() * torch.arange(TIME_FEATURE_COUNT, device=t.device)).cos()


def complete_condition(x: Tensor, condition: Condition, shapes: Shapes) -> list[Tensor]:
    """Return one tensor (n, *shape) for each of `shapes`, with zeros for omitted trailing ones."""
    parts = [condition] if isinstance(condition, Tensor) else list(condition or ())
    return parts + [x.new_zeros(x.shape[0], *shape) for shape in shapes[len(parts) :]]


@dataclass(frozen=True)
class _ImageInput:
    """How an image condition becomes channels at the resolution of x."""

    channel_count: int
    fold_factor: int  # A finer image is folded into channels, so that no pixel is lost.

    @classmethod
    def from_shapes(cls, shape: Sequence[int], sample_shape: Sequence[int]) -> "_ImageInput":
        factor = max(1, min(shape[1] // sample_shape[1], shape[2] // sample_shape[2]))
        return cls(shape[0] * factor**2, factor)

    def resize(self, image: Tensor, x: Tensor) -> Tensor:
        size = x.shape[2] * self.fold_factor, x.shape[3] * self.fold_factor
        if image.shape[2:] != size:
            image = functional.interpolate(image, size, mode="bilinear")
        return functional.pixel_unshuffle(image, self.fold_factor)


class BuiltInNetwork(KeyedModule):
    """The base of the built-in networks, which sorts their conditions into images and vectors.

    Args:
        shape: the shape of one sample.
        config: the constructor arguments that a model file stores, by stored key.
        paired: whether the first condition is a paired SDE's start point, shaped like x.
        condition_shapes: the per-sample shape of each further condition.
        is_spatial: whether conditions of shape (channels, height, width) become input channels.
            Every other condition is flattened, and is used like the time.

    Attributes:
        vector_size: the total length of the flattened conditions.
        context_size: the length of the time features and the flattened conditions together.
        channel_count: the number of channels of x, the start point and the image conditions.
    """

    def __init__(
        self,
        shape: Sequence[int],
        config: dict[str, Any],
        paired: bool,
        condition_shapes: Shapes,
        is_spatial: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.paired = config | {"paired": paired}, paired
        self.condition_shapes = [tuple(part) for part in condition_shapes]
        self._image_inputs = [
            _ImageInput.from_shapes(part, shape) if is_spatial and len(part) == 3 else None
            for part in self.condition_shapes
        ]
        inputs = list(zip(self.condition_shapes, self._image_inputs, strict=True))
        self.vector_size = sum(math.prod(part) for part, image in inputs if image is None)
        self.context_size = TIME_FEATURE_COUNT + self.vector_size
        image_channels = sum(image.channel_count for _, image in inputs if image)
        self.channel_count = math.prod(shape[:1]) * (1 + paired) + image_channels

    def split_inputs(self, x: Tensor, condition: Condition) -> tuple[list[Tensor], list[Tensor]]:
        """Sort the inputs of `forward` by how the network uses them.

        Args:
            x: samples, (n, ...).
            condition: the third argument of `forward`.

        Returns:
            The tensors on x's grid (x, any start point, then image conditions), and the flattened
            conditions, each (n, k).
        """
        parts = complete_condition(
            x, condition, [x.shape[1:]] * self.paired + self.condition_shapes
        )
        spatial, vectors = [x, *parts[: self.paired]], []
        for part, image in zip(parts[self.paired :], self._image_inputs, strict=True):
            if image is None:
                vectors.append(part.flatten(1))
            else:
                spatial.append(image.resize(part, x))
        return spatial, vectors


def build_context(t: Tensor, vectors: list[Tensor]) -> Tensor:
    """Return the time features of t (n,), followed by `vectors`: (n, context_size)."""
    features = compute_time_features(t)
    return torch.cat([features, *vectors], 1) if vectors else features


def add_gated_inputs(output: Tensor, gains: Tensor, inputs: list[Tensor]) -> Tensor:
    """Return `output` plus each of one or two `inputs` times its part of `gains`, along axis 1."""
    if len(inputs) == 1:
        return torch.addcmul(output, gains, inputs[0])
    sample_gain, start_gain = gains.chunk(2, 1)
    return output + sample_gain * inputs[0] + start_gain * inputs[1]
