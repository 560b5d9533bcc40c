"""The Lightning module that trains the built-in image autoencoder.

    loss = cross-entropy(decode(z + noise), x) + rate_weight × rate + distance_weight × distortion

Unit Gaussian noise and the rate, which is the information in z, make the decoder smooth between
training images. The distortion is the mismatch between pairwise latent distances and pairwise pixel
distances, which keeps the transport cost meaningful in the latent space.
"""

import torch
from torch import Generator, Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from bridgematch.data.codecs.autoencoder import Autoencoder
from bridgematch.maths.couplings import compute_squared_distances
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import sample_normal_like
from bridgematch.training.matching import MatchingModule
from bridgematch.training.optimisation import Optimisation


class AutoencoderModule(MatchingModule):
    """Trains `codec` in place.

    Args:
        codec: The autoencoder.
        images: Training images `(n, channels, height, width)` in [0, 1].
        optimisation: The optimiser's settings.
        rate_weight: The weight of a latent's rate in nats, against the cross-entropy per pixel.
        distance_weight: The weight of the distortion of pairwise distances.
        seed: The seed of the batches and the noise.
    """

    def __init__(
        self,
        codec: Autoencoder,
        images: Tensor,
        optimisation: Optimisation,
        rate_weight: float,
        distance_weight: float,
        seed: int = 0,
    ) -> None:
        super().__init__(Pairs(images, images[:, :0]), optimisation, seed)
        self.codec = codec.to(memory_format=torch.channels_last)
        self.rate_weight, self.distance_weight = rate_weight, distance_weight

    def loss(self, batch: Pairs, reverse: bool, generator: Generator) -> Tensor:
        x = _shift_half_batch(batch.x_0.clamp(0, 1), self.global_step)
        z = self.codec.encode_with_grad(x.contiguous(memory_format=torch.channels_last))
        logits = self.codec.decode_logits(z + sample_normal_like(z, generator))
        rate = (1 + z.square().mean(0)).log().sum() / 2  # under the best Gaussian prior
        distortion = (_compute_relative_distances(z) - _compute_relative_distances(x)).square()
        return (
            binary_cross_entropy_with_logits(logits, x)
            + self.rate_weight * rate
            + self.distance_weight * distortion.mean()
        )


def _compute_relative_distances(x: Tensor) -> Tensor:
    """Return the pairwise distances `(n, n)`, divided by their root mean square."""
    squares = compute_squared_distances(x.flatten(1), x.flatten(1)) + 1e-6
    return (squares / squares.mean()).sqrt()


def _shift_half_batch(x: Tensor, step: int) -> Tensor:
    """Shift half of the images by up to one pixel, so that a small dataset is not memorised."""
    half_size, (row, column) = len(x) // 2, divmod(step % 9, 3)
    padded = pad(x[:half_size], (1, 1, 1, 1), "replicate")
    shifted = padded[..., row : row + x.shape[2], column : column + x.shape[3]]
    return torch.cat([shifted, x[half_size:]])
