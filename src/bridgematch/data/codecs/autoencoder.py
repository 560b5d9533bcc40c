"""The built-in image codec: a small convolutional autoencoder, trained on the user's images."""

import math
from itertools import pairwise

from torch import Tensor, nn

from bridgematch.data.codecs.base import StoredCodec
from bridgematch.nn.patch_map import PatchMap

# The model file does not record these, so they are part of its format.
MAX_BOTTLENECK_SIDE = 8
REFINER_WIDTH, REFINER_DEPTH = 32, 2


class Autoencoder(StoredCodec):
    """Strided convolutions down to at most 8 × 8 pixels, followed by two dense layers.

    Args:
        shape: The images' `(channels, height, width)`.
        latents: The dimension of the latent space.
        width: The first convolution's channel count.
        finished: Whether the decoder ends in a refinement network.
    """

    kind = "autoencoder"

    def __init__(
        self, shape: tuple[int, ...], latents: int, width: int, finished: bool = False
    ) -> None:
        super().__init__(shape, latents=latents, width=width)
        channels, *sides = shape
        level_count = max(1, math.ceil(math.log2(max(sides) / MAX_BOTTLENECK_SIDE)))
        self.padding = [-side % 2**level_count for side in sides]
        widths = [channels] + [width * min(2**level, 4) for level in range(level_count)]
        bottleneck_shape = (widths[-1], *(math.ceil(side / 2**level_count) for side in sides))
        down_layers: list[nn.Module] = []
        up_layers: list[nn.Module] = []
        for outer_width, inner_width in pairwise(widths):
            down_layers += [nn.Conv2d(outer_width, inner_width, 4, 2, 1), nn.SiLU()]
            upsampling = nn.Conv2d(inner_width, 4 * outer_width, 3, padding=1)
            up_layers = [nn.SiLU(), upsampling, nn.PixelShuffle(2), *up_layers]
        hidden_width = 8 * width
        self.encoder = nn.Sequential(
            *down_layers,
            nn.Flatten(),
            nn.Linear(math.prod(bottleneck_shape), hidden_width),
            nn.SiLU(),
            nn.Linear(hidden_width, latents),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latents, hidden_width),
            nn.SiLU(),
            nn.Linear(hidden_width, math.prod(bottleneck_shape)),
            nn.Unflatten(1, bottleneck_shape),
            *up_layers,
        )
        self.finish: PatchMap | None = None
        if finished:
            self.attach_refiner(self.create_refiner())

    def create_refiner(self) -> PatchMap:
        """Return an untrained refinement network, which takes the result of `centre_pixels`."""
        refiner = PatchMap(self.shape[0], REFINER_WIDTH, REFINER_DEPTH, paired=False)
        refiner.set_bounds(*centre_pixels(refiner.bounds.clamp(0, 1).flatten(1)))
        return refiner

    def attach_refiner(self, refiner: PatchMap) -> None:
        """Apply `refiner` to all decoded images, to restore their edges and texture."""
        self.finish, self.config["finished"] = refiner.requires_grad_(False), True

    def encode_with_grad(self, x: Tensor) -> Tensor:
        """Map one batch of images in [0, 1] to latents `(n, latents)`, for training."""
        padded = nn.functional.pad(x, (0, self.padding[1], 0, self.padding[0]), "replicate")
        z: Tensor = self.encoder(2 * padded - 1)
        return z

    def decode_logits(self, z: Tensor) -> Tensor:
        """Map latents `(n, latents)` to pixel logits `(n, *shape)`, without refinement."""
        logits: Tensor = self.decoder(z)
        return logits[..., : self.shape[1], : self.shape[2]]

    def _encode(self, x: Tensor) -> Tensor:
        return self.encode_with_grad(x)

    def _decode(self, z: Tensor) -> Tensor:
        x = self.decode_logits(z).sigmoid()
        return x if self.finish is None else self.finish(centre_pixels(x)) / 4 + 0.5


def centre_pixels(x: Tensor) -> Tensor:
    """Map pixels from [0, 1] to [−2, 2], which gives typical images about unit variance."""
    return 4 * x - 2
