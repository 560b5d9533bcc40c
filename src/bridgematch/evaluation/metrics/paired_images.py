"""MSE, PSNR and SSIM between translated images and their ground truth."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.images.pixels import crop_image
from bridgematch.data.images.stream import require_equal_size
from bridgematch.data.snapshots import Marginals
from bridgematch.evaluation.metrics.held_out import Metrics

ImageTriple = Sequence[Tensor]  # inputs, outputs and ground truth, each (n, c, height, width)

SSIM_WINDOW = 11
MAX_SCORED_SIDE = 1024  # A larger image is cropped to its centre.
MIN_SQUARED_ERROR = 1e-12  # keeps a perfect PSNR finite


def translate_whole_images(
    bridge: Bridge, test: Marginals, seed: int, max_numel: float, options: Mapping[str, Any]
) -> Iterator[ImageTriple]:
    """Translate test images at their original size, with a bridge that was fitted on crops.

    Args:
        bridge: A bridge between images.
        test: Paired image sets.
        seed: The sampler's seed.
        max_numel: The element count after which no further image is translated.
        options: Options of `Bridge.transport`.

    Yields:
        The input, the output and the ground truth of one image.
    """
    source, target = (snapshot.samples for snapshot in test.snapshots)
    assert not isinstance(source, Tensor) and not isinstance(target, Tensor)
    numel = 0
    for name, item, paired_item in zip(source.names, source.items, target.items, strict=True):
        x, expected = source.read(item), target.read(paired_item)
        require_equal_size(name, x, expected)
        size = [min(side, MAX_SCORED_SIDE) for side in x.shape[1:]]
        x, expected = (crop_image(image, size)[None].clone() for image in (x, expected))
        yield x, bridge.transport(x, seed=seed, **options).clamp_(0, 1), expected
        if (numel := numel + x.numel()) > max_numel:
            return


class PairedErrors:
    """Accumulates the MSE and the SSIM of the outputs, and of the inputs as a baseline."""

    def __init__(self) -> None:
        self.sums, self.numel = torch.zeros(2, 2, dtype=torch.float64), 0

    def update(self, triples: Iterable[ImageTriple]) -> None:
        """Add batches of inputs, outputs and ground truth, with values in [0, 1]."""
        from torchmetrics.functional.image import structural_similarity_index_measure as ssim

        for triple in triples:
            batch_size = max(1, 2**21 // triple[0][0].numel())  # SSIM makes a dozen copies.
            for x, y, expected in zip(
                *(images.split(batch_size) for images in triple), strict=True
            ):
                self.numel += expected.numel()
                has_window = min(expected.shape[2:]) >= SSIM_WINDOW
                for total, estimate in zip(self.sums, (y, x), strict=True):
                    similarity = (
                        ssim(estimate, expected, data_range=1.0) if has_window else math.nan
                    )
                    total += expected.numel() * torch.tensor(
                        [mse_loss(estimate, expected), similarity]
                    )

    def compute(self) -> Metrics:
        """Return the metrics. PSNR is computed from the pooled MSE, and not for each image."""
        means = self.sums / self.numel
        scores: Metrics = {"squared_error": float(means[0, 0])}
        for suffix, (error, similarity) in zip(("", "_untranslated"), means, strict=True):
            scores[f"psnr{suffix}"] = -10 * math.log10(max(error, MIN_SQUARED_ERROR))
            scores |= {f"ssim{suffix}": float(similarity)} if similarity.isfinite() else {}
        return scores
