"""A PatchGAN discriminator with the least-squares loss of Mao et al. (2017).

discriminator:  E D(generated)² + E (D(real) − 1)²
generator:      E (D(generated) − 1)²
"""

import torch
from torch import Tensor, nn

from bridgematch.nn.patches import LEAKY_RELU_SLOPE, MatrixConv, pad_border

RECEPTIVE_FIELD = 8  # pixels


class PatchDiscriminator(nn.Sequential):
    """Gives one logit for each square of `RECEPTIVE_FIELD` pixels.

    Args:
        channels: The images' channel count.
        width: The first layer's channel count.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            *(MatrixConv(channels, width, 4, 2), nn.LeakyReLU(LEAKY_RELU_SLOPE)),
            *(MatrixConv(width, 2 * width, 3, 2), nn.LeakyReLU(LEAKY_RELU_SLOPE)),
            *(MatrixConv(2 * width, 2 * width, 1), nn.LeakyReLU(LEAKY_RELU_SLOPE)),
            MatrixConv(2 * width, 1, 1),
        )

    def compute_adversarial_loss(self, generated: Tensor, real: Tensor) -> Tensor:
        """Return the sum of the discriminator's and the generator's losses.

        Each term has a gradient only in its own network, so one backward pass trains both.

        Args:
            generated: Patches `(n, channels, height, width)`.
            real: Patches `(m, channels, height, width)`.
        """
        margin = max(0, RECEPTIVE_FIELD + 1 - min(real.shape[2:])) // 2
        patches = pad_border(torch.cat([generated, real]), margin)
        fake_logits, real_logits = self(patches.detach()).float().split([len(generated), len(real)])
        frozen = {name: weight.detach() for name, weight in self.named_parameters()}
        logits = torch.func.functional_call(self, frozen, patches[: len(generated)]).float()
        discriminator_loss: Tensor = fake_logits.square().mean() + (real_logits - 1).square().mean()
        return discriminator_loss + (logits - 1).square().mean()
