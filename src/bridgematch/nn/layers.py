"""Layers that the image networks share. All take channels-last tensors (n, c, height, width)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.errors import InputError

HEAD_WIDTH = 32  # channels in one attention head


class PointwiseConv(nn.Linear):
    """A 1 × 1 convolution as one matrix product, which is faster on a CPU at small batch sizes."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and an MLP, on tokens (n, length, width)."""

    def __init__(self, width: int, mlp_ratio: int) -> None:
        super().__init__()
        self.head_count = max(width // HEAD_WIDTH, 1) if width % HEAD_WIDTH == 0 else 1
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        hidden_width = mlp_ratio * width
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, width)
        )

    def forward(self, tokens: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`modulation` (n, 6 × width) has each branch's shift, scale and gate, as in adaLN."""
        branches: list[Callable[[Tensor], Tensor]] = [self._attend, self.mlp]
        for index, branch in enumerate(branches):
            normalised = functional.layer_norm(tokens, tokens.shape[-1:])
            if modulation is None:
                tokens = tokens + branch(normalised)
            else:
                shift, scale, gate = modulation[:, None].chunk(6, 2)[3 * index : 3 * index + 3]
                tokens = tokens + (1 + gate) * branch(torch.addcmul(shift, normalised, 1 + scale))
        return tokens

    def _attend(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v)
        return self.projection(attended.transpose(1, 2).flatten(2))


def patchify(x: Tensor, patch_size: int, multiple: int) -> Tensor:
    """Fold each patch of x (n, c, height, width) into channels, after padding to a `multiple`."""
    padding = 0, -x.shape[3] % multiple, 0, -x.shape[2] % multiple
    x = functional.pad(x, padding, "replicate") if any(padding) else x
    return functional.pixel_unshuffle(x, patch_size).contiguous(memory_format=torch.channels_last)


def combine_with_input(patches: Tensor, x: Tensor, patch_size: int) -> Tensor:
    """Return offset + gain × x / 2, from patches that hold an offset and a gain for each pixel.

    The gain lets a narrow network remove fine detail and noise without having to encode them.
    """
    pixels = functional.pixel_shuffle(patches, patch_size)[..., : x.shape[2], : x.shape[3]]
    offset, gain = pixels.chunk(2, 1)
    return torch.addcmul(offset, gain, x, value=0.5).contiguous()


def require_image_shape(shape: tuple[int, ...], network_name: str) -> None:
    """Raise an `InputError` unless a sample's `shape` is (channels, height, width)."""
    if len(shape) != 3:
        raise InputError(
            f"network={network_name} needs samples of shape (channels, height, width), not "
            f"{shape}. Use network=mlp."
        )


def select_patch_size(shape: tuple[int, ...], max_grid_side: float) -> int:
    """Return the smallest power of 2, from 2 up, that gives at most `max_grid_side` patches."""
    patch_size = 2
    while (shape[1] * shape[2]) ** 0.5 > patch_size * max_grid_side:
        patch_size *= 2
    return patch_size


def keep_channels_last(network: nn.Module) -> None:
    """Store the kernels channels-last, now and after loading a file's contiguous weights."""
    _convert_to_channels_last(network)
    network.register_load_state_dict_post_hook(_convert_to_channels_last)


def _convert_to_channels_last(network: Any, *_: object) -> None:
    network.to(memory_format=torch.channels_last)


def initialise_to_zero[M: nn.Module](layer: M) -> M:
    """Return `layer`, with all of its parameters set to zero."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
