"""A U-Net on patches of pixels, with self-attention at its lowest resolution."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.errors import InputError
from bridgematch.nn.inputs import BuiltInNetwork, Condition, Shapes, build_context
from bridgematch.nn.layers import (
    PointwiseConv,
    TransformerBlock,
    combine_with_input,
    initialise_to_zero,
    keep_channels_last,
    patchify,
    require_image_shape,
    select_patch_size,
)

GROUP_COUNT, EMBEDDING_WIDTH = 8, 64
MIN_GRID_SIDE, GRID_SIDE_PER_CHANNEL = 20, 0.5  # A wider network works on smaller patches.
CHANNELS_PER_BLOCK = 48  # A wider network also has more blocks at each resolution.


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GROUP_COUNT, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.second.weight.data.mul_(0.3)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.second(functional.silu(self.first(functional.silu(self.norm(h)))))


class _Stage(nn.Module):
    """A scale and shift from the time embedding, and then residual blocks."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.modulation = initialise_to_zero(nn.Linear(EMBEDDING_WIDTH, 2 * width))
        self.blocks = nn.Sequential(*(_ResidualBlock(width) for _ in range(block_count)))

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        return self.blocks(torch.addcmul(shift, h, 1 + scale))


class PatchUNet(BuiltInNetwork):
    """`network=patch_unet`. Its output starts at zero.

    Args:
        shape: (channels, height, width) of a sample.
        width: channels at the finest resolution, a multiple of 8. Lower ones have up to 4 times as
            many.
        depth: the number of resolutions.
        paired: whether the first condition is a paired SDE's start point.
        condition_shapes: the per-sample shape of each further condition.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int = 32,
        depth: int = 3,
        paired: bool = False,
        condition_shapes: Shapes = (),
    ) -> None:
        require_image_shape(shape, "patch_unet")
        super().__init__(shape, {"width": width, "depth": depth}, paired, condition_shapes)
        if width % GROUP_COUNT:
            raise InputError(f"network=patch_unet needs a width that 8 divides, not width={width}.")
        max_grid_side = max(MIN_GRID_SIDE, GRID_SIDE_PER_CHANNEL * width)
        self.patch_size = select_patch_size(shape, max_grid_side)
        self.stride = self.patch_size * 2 ** (depth - 1)
        widths = [width * min(2**level, 4) for level in range(depth)]
        patch_dim, block_count = shape[0] * self.patch_size**2, -(-width // CHANNELS_PER_BLOCK)
        self.embedding = nn.Linear(self.context_size, EMBEDDING_WIDTH)
        self.stem = nn.Conv2d(self.channel_count * self.patch_size**2, width, 3, padding=1)
        self.encoder = nn.ModuleList(_Stage(w, block_count) for w in widths)
        self.downsample = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(widths))
        token_count = -(-shape[1] // self.stride) * -(-shape[2] // self.stride)
        self.positions = nn.Parameter(torch.zeros(1, token_count, widths[-1]))
        self.attention = nn.Sequential(
            *(TransformerBlock(widths[-1], 2) for _ in range(block_count))
        )
        self.upsample = nn.ModuleList(PointwiseConv(b, 4 * a) for a, b in pairwise(widths))
        self.decoder = nn.ModuleList(_Stage(w, block_count) for w in widths[:-1])
        self.head = initialise_to_zero(nn.Conv2d(width, 2 * patch_dim, 3, padding=1))
        keep_channels_last(self)

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        """Return a tensor like x (n, channels, height, width), for times t (n,)."""
        images, vectors = self.split_inputs(x, condition)
        embedding = functional.silu(self.embedding(build_context(t, vectors)))
        h = self.stem(patchify(torch.cat(images, 1), self.patch_size, self.stride))
        skips = [self.encoder[0](h, embedding)]
        for level, downsample in enumerate(self.downsample):
            skips.append(self.encoder[level + 1](downsample(skips[-1]), embedding))
        h = skips.pop()
        tokens = self.attention(h.flatten(2).mT + self.positions)
        h = tokens.unflatten(1, h.shape[2:]).movedim(-1, 1)
        for level in reversed(range(len(skips))):
            upsampled = functional.pixel_shuffle(self.upsample[level](h), 2)
            h = self.decoder[level](skips[level] + upsampled, embedding)
        return combine_with_input(self.head(functional.silu(h)), x, self.patch_size)
