"""Operations on image patches, for networks whose convolutions use no padding."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import conv2d, pad

LEAKY_RELU_SLOPE = 0.2


class MatrixConv(nn.Linear):
    """An unpadded 2-D convolution whose weight is a matrix, so that SOAP can precondition it."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
    ) -> None:
        super().__init__(kernel_size**2 * in_channels, out_channels)
        self.kernel_size, self.stride = kernel_size, stride

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.view(self.out_features, self.kernel_size, self.kernel_size, -1)
        x = x.contiguous(memory_format=torch.channels_last)
        return conv2d(x, kernel.permute(0, 3, 1, 2), self.bias, self.stride)


def sample_patches(
    images: Sequence[Tensor], count: int, side: int, margin: int, generator: Generator | None
) -> list[Tensor]:
    """Draw random square patches from the same positions of each tensor.

    Args:
        images: Tensors `(n, channels, height, width)` of equal size.
        count: The number of patches, which are spread evenly over the n images.
        side: The side of a patch. It is reduced to the image's side if that is smaller.
        margin: Extra pixels on each side. Outside the image, they repeat its border.
        generator: The source of the positions.

    Returns:
        For each tensor, patches `(count, channels, side + 2 margin, side + 2 margin)`.
    """
    (image_count, _, height, width), device = images[0].shape, images[0].device

    def sample_coordinates(length: int) -> Tensor:
        size = min(side, length)
        overhang = size // 4  # Without it, few patches would touch the image's border.
        starts = torch.randint(
            -overhang, length - size + overhang + 1, (count, 1), generator=generator, device=device
        )
        offsets = torch.arange(-margin, size + margin, device=device)
        return (starts.clamp(0, length - size) + offsets).clamp(0, length - 1)

    indices = torch.arange(count, device=device)[:, None, None] * image_count // count
    rows, columns = sample_coordinates(height)[:, :, None], sample_coordinates(width)[:, None]
    return [x[indices, :, rows, columns].permute(0, 3, 1, 2) for x in images]


def trim_border(x: Tensor, margin: int) -> Tensor:
    """Remove `margin` pixels from each side of images `(..., height, width)`."""
    return x[..., margin:-margin, margin:-margin] if margin else x


def pad_border(x: Tensor, margin: int) -> Tensor:
    """Extend images `(n, channels, height, width)` by repeating their border `margin` times."""
    return pad(x, (margin,) * 4, "replicate") if margin else x
