"""A diffusion transformer (Peebles and Xie 2023): attention between patches, modulated by time."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.nn.inputs import BuiltInNetwork, Condition, Shapes, build_context
from bridgematch.nn.layers import (
    TransformerBlock,
    combine_with_input,
    initialise_to_zero,
    keep_channels_last,
    patchify,
    require_image_shape,
    select_patch_size,
)

EMBEDDING_WIDTH, MLP_RATIO = 64, 4
MIN_GRID_SIDE, GRID_SIDE_PER_CHANNEL = 10, 1 / 16  # A wider network works on smaller patches.


class DiT(BuiltInNetwork):
    """`network=dit`. Its output starts at zero.

    Args:
        shape: (channels, height, width) of a sample.
        width: the size of a token.
        depth: the number of transformer blocks.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int = 128,
        depth: int = 3,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        require_image_shape(shape, "dit")
        super().__init__(shape, {"width": width, "depth": depth}, paired, condition_shapes)
        max_grid_side = max(MIN_GRID_SIDE, GRID_SIDE_PER_CHANNEL * width)
        self.patch_size = select_patch_size(shape, max_grid_side)
        patch_dim = shape[0] * self.patch_size**2
        token_count = -(-shape[1] // self.patch_size) * -(-shape[2] // self.patch_size)
        self.embedding = nn.Linear(self.context_size, EMBEDDING_WIDTH)
        self.modulation = initialise_to_zero(nn.Linear(EMBEDDING_WIDTH, 6 * width * depth))
        # Convolutions at both ends let neighbouring patches agree along their common edge.
        self.stem = nn.Conv2d(self.channel_count * self.patch_size**2, width, 3, padding=1)
        self.positions = nn.Parameter(0.1 * torch.randn(1, token_count, width))
        self.blocks = nn.ModuleList(TransformerBlock(width, MLP_RATIO) for _ in range(depth))
        self.head = initialise_to_zero(nn.Conv2d(width, 2 * patch_dim, 3, padding=1))
        keep_channels_last(self)

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return a tensor like x (n, channels, height, width), for times t (n,)."""
        images, vectors = self.split_inputs(x, condition)
        embedding = functional.silu(self.embedding(build_context(t, vectors)))
        modulations = self.modulation(embedding).chunk(len(self.blocks), 1)
        h = self.stem(patchify(torch.cat(images, 1), self.patch_size, self.patch_size))
        tokens = h.flatten(2).mT + self.positions
        for block, modulation in zip(self.blocks, modulations, strict=True):
            tokens = block(tokens, modulation)
        tokens = functional.layer_norm(tokens, tokens.shape[-1:])
        patches = self.head(tokens.unflatten(1, h.shape[2:]).movedim(-1, 1))
        return combine_with_input(patches, x, self.patch_size)
