"""A small convolutional network, whose receptive field does not depend on the image's size."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.nn.inputs import BuiltInNetwork, Condition, Shapes, add_gated_inputs, build_context
from bridgematch.nn.layers import initialise_to_zero, require_image_shape


class LocalNet(BuiltInNetwork):
    """`network=local`: `depth` + 1 convolutions of size 3 × 3, with no normalisation.

    Each output pixel depends only on its neighbourhood, so a network that is trained on patches
    applies to whole images of any size.

    Args:
        shape: (channels, height, width) of a sample.
        width: the number of channels in a hidden layer.
        depth: the number of hidden layers.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
    """

    stored_keys = {"output": "out"}

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int = 32,
        depth: int = 3,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        require_image_shape(shape, "local")
        super().__init__(shape, {"width": width, "depth": depth}, paired, condition_shapes)
        stem = nn.Conv2d(self.channel_count, width, 3, padding=1, padding_mode="replicate")
        inner_layers = (nn.Conv2d(width, width, 3, padding=1) for _ in range(depth - 1))
        self.hidden = nn.ModuleList([stem, *inner_layers])
        self.biases = nn.Linear(self.context_size, width * depth)
        self.output = nn.Conv2d(width, shape[0], 3, padding=1)
        gain_count = shape[0] * (1 + paired)
        self.gain = initialise_to_zero(nn.Linear(self.context_size, gain_count, bias=False))

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return a tensor like x (n, channels, height, width), for times t (n,)."""
        images, vectors = self.split_inputs(x, condition)
        context = build_context(t, vectors)
        biases = self.biases(context)[..., None, None].chunk(len(self.hidden), 1)
        h = torch.cat(images, 1).contiguous(memory_format=torch.channels_last)
        for layer, bias in zip(self.hidden, biases, strict=True):
            h = functional.silu(layer(h) + bias)
        gains = self.gain(context)[..., None, None]
        return add_gated_inputs(
            self.output(h), gains, images[: 2 if self.paired else 1]
        ).contiguous()
