"""A projected discriminator (Sauer et al. 2021): small heads on the stages of a frozen network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bridgematch.nn.layers import keep_channels_last

MAX_LOGIT_SIDE = 8  # A head on a larger feature map halves it.
VARIANCE_FLOOR = 0.1  # of the mean variance, so that a constant channel is not amplified


class _NormalisedConv(nn.Conv2d):
    """Each filter has unit norm, which bounds the head's gradients without a penalty."""

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, size, stride, (size - 1) // 2)
        if out_channels > 1:
            nn.init.orthogonal_(self.weight)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        assert self.bias is not None
        weight = self.weight / self.weight.square().sum((1, 2, 3), keepdim=True).sqrt()
        weight, bias = (weight.detach(), self.bias.detach()) if frozen else (weight, self.bias)
        return functional.conv2d(x, weight, bias, self.stride, self.padding)


class _Head(nn.Module):
    """Maps one feature map to a map of logits, after standardising it by real images' moments."""

    mean: Tensor
    std: Tensor

    def __init__(self, real_features: Tensor, layers: Sequence[_NormalisedConv]) -> None:
        super().__init__()
        variance, mean = torch.var_mean(real_features, (0, 2, 3), correction=0, keepdim=True)
        self.register_buffer("mean", mean)
        self.register_buffer("std", (variance + VARIANCE_FLOOR * variance.mean() + 1e-8).sqrt())
        self.layers = nn.ModuleList(layers)
        self.logits = _NormalisedConv(layers[-1].out_channels, 1, 1)

    def forward(self, features: Tensor, frozen: bool = False) -> Tensor:
        h = (features - self.mean) / self.std
        for layer in self.layers:
            h = functional.leaky_relu(layer(h, frozen), 0.2)
        return self.logits(h, frozen).float()


class ImageDiscriminator(nn.Module):
    """For each direction, one head on the pixels, and one on each feature map of `extractor`.

    Args:
        real_samples: for each direction, images (n, channels, height, width) of its destination.
        extractor: maps images like those to a list of feature maps. It is not trained.
        width: channels of each head.
    """

    def __init__(
        self, real_samples: Sequence[Tensor], extractor: nn.Module | None, width: int
    ) -> None:
        super().__init__()
        self.extractor = extractor
        self.heads = nn.ModuleList(self._create_heads(real, width) for real in real_samples)
        keep_channels_last(self.heads)

    def forward(self, generated: Tensor, real: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
        """Return the generator's and the discriminator's hinge losses, averaged over the heads.

        Neither loss has a gradient in the other network's weights, so one backward pass of their
        sum trains both, and the extractor sees each image once.
        """
        generator_terms, discriminator_terms = [], []
        heads = self.heads[reverse].children()
        for head, fake_input, real_input in zip(
            heads, self._extract(generated), self._extract(real), strict=True
        ):
            generator_terms.append(-head(fake_input, frozen=True).mean())
            fake_logits, real_logits = head(torch.cat([fake_input.detach(), real_input])).chunk(2)
            discriminator_terms.append(((1 + fake_logits).relu() + (1 - real_logits).relu()).mean())
        return torch.stack(generator_terms).mean(), torch.stack(discriminator_terms).mean()

    def _extract(self, images: Tensor) -> list[Tensor]:
        return [images, *(self.extractor(images) if self.extractor else ())]

    def _create_heads(self, real: Tensor, width: int) -> nn.ModuleList:
        pixels, *feature_maps = self._extract(real)
        sizes = [(pixels.shape[1], width // 2), (width // 2, width), (width, width)]
        heads = [_Head(pixels, [_NormalisedConv(*size, 3, 2) for size in sizes])]
        for features in feature_maps:
            stride = 2 if max(features.shape[2:]) > MAX_LOGIT_SIDE else 1
            projection = _NormalisedConv(features.shape[1], width, 1)
            heads.append(_Head(features, [projection, _NormalisedConv(width, width, 3, stride)]))
        return nn.ModuleList(heads)
