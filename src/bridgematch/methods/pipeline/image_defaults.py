"""The default method for two sets of images, for `fit` and `train` alike.

Sets that differ only in style get a patch map, which keeps every detail at any size. Sets that
differ in content get a bridge between latents if a small latent can represent them, and otherwise
adversarial bridge matching.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bridgematch.conf_files import compose_option
from bridgematch.data.images.image_set import ImageSet
from bridgematch.data.images.layout_selection import select_image_layout
from bridgematch.data.images.pixels import compute_edge_energy
from bridgematch.data.sources.images import ImageSource
from bridgematch.maths.two_sample import (
    DIFFERENT_CONTENT_AUC,
    MAX_SAMPLE_COUNT,
    MIN_SAMPLE_COUNT,
    THUMBNAIL_SIDE,
    compute_content_auc,
)
from bridgematch.methods.pipeline.fit_config import FitConfig
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices
from bridgematch.schema import Config

MAX_WHOLE_SIDE = 512  # Scaling larger images to a model's size would lose most of their detail.
COMPONENT_COUNT = 32
# That many components hold 40 to 90% of the edges of digits or clothes; of photographs, under 20%.
MIN_EDGE_FRACTION = 0.3
# If the caller gives any of these settings, no default is selected.
METHOD_SELECTION_KEYS = frozenset(
    ("method", "codec", "preset", "own_codec", "start_from", "pca", "standardise")
)


@dataclass(frozen=True)
class ImageDefault:
    """A method, its codec and its non-default settings, with the reason for choosing them."""

    method: str
    codec: str
    reason: str
    settings: Config = field(default_factory=dict)

    def __str__(self) -> str:
        options = "".join(f" method.{k}={str(v).lower()}" for k, v in self.settings.items())
        return f"method={self.method}{options} codec={self.codec}, because {self.reason}."


def select_image_default(
    images: ImageSource | Sequence[Tensor], keys: Collection[str] = (), paired: bool = False
) -> ImageDefault | None:
    """Choose a method for two sets of images.

    Args:
        images: their files, or a tensor (n, channels, height, width) for each.
        keys: the method's settings that the caller gave. Those of only one method select it.
        paired: whether tensors hold given pairs.

    Returns:
        None if `keys` belong to no image method, so that the general default applies.
    """
    is_local, is_adversarial, is_mixture = (
        set(keys) <= compose_option("method", name).keys()
        for name in ("patch_map", "asbm", "light_sbb")
    )
    if not is_local:
        is_selected = is_adversarial and not is_mixture
        return _select_asbm("its settings were given") if is_selected else None
    if not is_adversarial:
        return _select_patch_map("its settings were given")
    if not isinstance(images, ImageSource):
        counts = [len(x) for x in images]
        return _select_by_content(paired, counts, lambda: [_subsample(x) for x in images])
    if images.source == "noise" and not images.paired:
        return ImageDefault("light_sbb", "autoencoder", "the images are generated from noise")
    if images.crop or images.framing == "crops":
        return _select_patch_map("it trains on crops")
    image_sets = images.open_image_sets()
    sides = (min(image_set[torch.arange(1)].read_headers()[0].size) for image_set in image_sets)
    if images.size is None and min(sides) > MAX_WHOLE_SIDE:
        return _select_patch_map("the images are large, and no data.size is given")

    def load_samples() -> list[Tensor]:
        subsets = [_subsample(image_set) for image_set in image_sets]
        size = images.size and min(images.size, 64)
        resized_sets = select_image_layout(
            subsets, size, None, images.keep_depth, "whole", images.keep_bands
        )[1]
        return [image_set.load() for image_set in resized_sets]

    return _select_by_content(images.paired, [len(s) for s in image_sets], load_samples)


def is_image_tensor(x: object) -> bool:
    """Return whether x is a tensor of greyscale or RGB images with values in [0, 1]."""
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point() and len(x)):
        return False
    has_image_shape = x.shape[1] in (1, 3) and min(x.shape[2:]) >= THUMBNAIL_SIDE
    return has_image_shape and bool(x.min() >= 0 and x.max() <= 1)


def select_framing(source: ImageSource, fit_config: FitConfig) -> ImageSource:
    """Return `source` with the framing of the bridge to fine-tune, or that suits the method."""
    if fit_config.initial_bridge and source.framing == "auto":
        return source.replace_values(framing=fit_config.initial_bridge.layout.framing)
    return source.resolve_framing(
        bool(getattr(fit_config.method, "patch", None)) and not fit_config.preprocessing.codec
    )


def compute_edge_fraction(x: Tensor) -> float:
    """Return the fraction of edge energy that PCA preserves in a held-out quarter of images `x`."""
    training, held_out = (x - x.mean(0)).flatten(1).tensor_split([3 * len(x) // 4])
    components = torch.linalg.svd(training, full_matrices=False)[2][:COMPONENT_COUNT]
    residual = (held_out - held_out @ components.T @ components).view(-1, *x.shape[1:])
    return float(1 - compute_edge_energy(residual) / compute_edge_energy(x))


def _select_by_content(
    paired: bool, counts: Sequence[int], load_samples: Callable[[], list[Tensor]]
) -> ImageDefault:
    if paired:
        return _select_patch_map("the images are paired")
    if min(counts) < MIN_SAMPLE_COUNT:
        return _select_patch_map("there are too few images to learn more than their style")
    x_0, x_1 = (x[: min(counts)].float() for x in load_samples())
    auc = compute_content_auc(x_0, x_1)
    if not auc > DIFFERENT_CONTENT_AUC:
        return _select_patch_map(f"the sets differ in style, and not in content (AUC {auc:.2f})")
    reason = f"the sets differ in content (AUC {auc:.2f})"
    if (compute_edge_fraction(x_0) + compute_edge_fraction(x_1)) / 2 > MIN_EDGE_FRACTION:
        return ImageDefault("light_sbb", "autoencoder", f"{reason}, and the images are simple")
    return _select_asbm(reason)


def _subsample[T: (Tensor, ImageSet)](images: T) -> T:
    indices = sample_balanced_indices(
        range(len(images)), min(len(images), MAX_SAMPLE_COUNT), create_generator(0)
    )
    return images[indices]


def _select_patch_map(reason: str) -> ImageDefault:
    return ImageDefault("patch_map", "none", reason)


def _select_asbm(reason: str) -> ImageDefault:
    return ImageDefault("asbm", "none", reason, {"backward": False})
