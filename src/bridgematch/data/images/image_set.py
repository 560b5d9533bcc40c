"""A lazily decoded set of images, in the shape and the intensity range that a model takes."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from bridgematch.data.images.intensity import UINT8_RANGE, IntensityRange, Pixels
from bridgematch.data.images.items import (
    Item,
    get_name,
    read_header,
    read_raster,
    require_channels,
    split_alpha,
)
from bridgematch.data.images.pixels import compute_extremes, convert_to_opaque, crop_image
from bridgematch.data.layout import Framing, Layout
from bridgematch.errors import InputError
from bridgematch.io.images.raster import ImageHeader

DEFAULT_SIDE = 64
# An isolated pixel is a sensor fault if it lies this many intensity ranges beyond all others.
HOT_PIXEL_DISTANCE = 4
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow's conversion to grey


@dataclass(frozen=True)
class ImageSet:
    """Named images that load as `(n, channels, height, width)`, with black at 0 and white at 1.

    Attributes:
        names: Each image's path, relative to the set's directory.
        items: Each image's file or pixel array.
        shape: The model's `(channels, height, width)`.
        intensity_range: The stored values of black and white. None uses each dtype's full range.
        framing: How an image gets to `shape`: a scaled centre crop ("centre"), a resize ("whole"),
            or unscaled crops ("crops").
        flip: Whether training mirrors the images at random.
        converts_bands: Whether images are converted to grey or RGB even if that discards a band.
    """

    names: Sequence[str]
    items: Sequence[Item]
    shape: tuple[int, ...] = (3, DEFAULT_SIDE, DEFAULT_SIDE)
    intensity_range: IntensityRange | None = None
    framing: Framing = "centre"
    flip: bool = False
    converts_bands: bool = False

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: Tensor) -> "ImageSet":
        selected = indices.tolist()
        return replace(
            self, names=[self.names[i] for i in selected], items=[self.items[i] for i in selected]
        )

    def iterate_subsets(self, size: int = 256) -> Iterator["ImageSet"]:
        """Yield consecutive subsets of at most `size` images, without decoding them."""
        return (self[indices] for indices in torch.arange(len(self)).split(size) if len(indices))

    def load(self) -> Tensor:
        """Decode all images to `(n, *shape)`. With `framing="crops"`, take each one's centre."""
        x = torch.empty(len(self), *self.shape)
        for output, item in zip(x, self.items, strict=True):
            if self.framing == "crops":
                output.copy_(crop_image(self.read(item), self.shape[1:]))
            else:
                output.copy_(self._decode(item, resize=True))
        return x

    def read(self, item: Item) -> Tensor:
        """Decode one image at its original size, or at `shape` if `framing` is "centre"."""
        return self._decode(item, resize=self.framing == "centre")

    def iterate_batches(self, max_batch_size: int, max_numel: int = 2**24) -> Iterator[Tensor]:
        """Decode the images in order with `read`, and batch consecutive ones of equal size.

        Args:
            max_batch_size: The maximum number of images in a batch.
            max_numel: The maximum number of elements in a batch of more than one image.

        Yields:
            Tensors `(n, channels, height, width)`.
        """
        for shape, images in groupby(map(self.read, self.items), Tensor.size):
            for batch in batched(images, max(1, min(max_batch_size, max_numel // shape.numel()))):
                yield torch.stack(batch) if len(batch) > 1 else batch[0][None]

    def read_headers(self) -> list[ImageHeader]:
        """Return each image's dtype, bands and size, without decoding it."""
        return [read_header(item, self.converts_bands) for item in self.items]

    def read_opacity(self, item: Item, header: ImageHeader) -> Tensor | None:
        """Return the alpha band `(1, height, width)` that `read` removes, if there is one."""
        if self.converts_bands or not header.has_alpha or header.band_count == self.shape[0]:
            return None
        alpha = read_raster(item).pixels[..., -1]
        opacity = IntensityRange.from_dtype(alpha.dtype).normalise(alpha).astype("float32")
        opacity = self._resize(Image.fromarray(opacity)) if self.framing == "centre" else opacity
        return torch.from_numpy(opacity).clamp_(0, 1)[None]

    def measure_intensity_range(self, headers: Sequence[ImageHeader]) -> IntensityRange:
        """Find the stored values of black and white.

        Args:
            headers: The result of `read_headers`.

        Returns:
            [0, 255] for 8-bit images. Otherwise, the set's minimum and maximum, ignoring hot and
            dead pixels.
        """
        examples = {header.dtype: item for item, header in zip(self.items, headers, strict=True)}
        if len(examples) > 1:
            dtypes = ", but ".join(f"{get_name(i)} is {dtype}" for dtype, i in examples.items())
            raise InputError(f"{dtypes}, so their units may differ. Convert them to one bit depth.")
        if (dtype := headers[0].dtype) == UINT8_RANGE.dtype:
            return UINT8_RANGE
        rasters = (read_raster(item, self.converts_bands) for item in self.items)
        extremes = [compute_extremes(split_alpha(raster, self.shape[0])[0]) for raster in rasters]
        minima, low_quantiles, high_quantiles, maxima = zip(*extremes, strict=True)
        black, white = min(low_quantiles), max(high_quantiles)
        margin = HOT_PIXEL_DISTANCE * (white - black) or math.inf
        black = min(value for value in (black, *minima) if value >= black - margin)
        white = max(value for value in (white, *maxima) if value <= white + margin)
        return IntensityRange(dtype, black, white if white > black else black + 1)

    def adapt_to_layout(self, layout: Layout, endpoint_index: int) -> "ImageSet":
        """Check that a fitted model can read these images, and adopt its shape and units.

        Args:
            layout: The model's layout.
            endpoint_index: 0 if these are source images, and 1 if they are target images.

        Returns:
            The same images, which now load as that model's input.
        """
        adapted = replace(
            self, shape=layout.shape, framing=layout.framing, converts_bands=layout.converts_bands
        )
        headers = adapted.read_headers()
        for item, header in zip(self.items, headers, strict=True):
            require_channels(item, header, layout.shape[0], layout.converts_bands)
        if not layout.depths:
            if any(header.dtype != UINT8_RANGE.dtype for header in headers):
                warnings.warn(
                    "This model reads only the top 8 bits of these images. To use all of their "
                    "bits, train with data.keep_depth=true.",
                    stacklevel=2,
                )
            return replace(adapted, intensity_range=UINT8_RANGE)
        expected, actual = layout.depths[endpoint_index], adapted.measure_intensity_range(headers)
        if actual.dtype != expected.dtype:
            raise InputError(
                f"{get_name(self.items[0])}: is {actual.dtype}, but the model was fitted on "
                f"{expected.dtype}, whose units may differ. Convert it to {expected.dtype}, or "
                f"train on {actual.dtype} images."
            )
        if actual.white - expected.black > 2 * (expected.white - expected.black):
            warnings.warn(
                f"The maximum intensity of these images is {actual.white:g}, but that of the "
                f"training images was {expected.white:g}. Check their units and the outputs.",
                stacklevel=2,
            )
        return replace(adapted, intensity_range=expected)

    def compute_digests(self) -> list[bytes]:
        """Return a hash of each image's content and decoding settings, ignoring file times."""
        # Run directories store these digests, so this text is part of their format.
        settings = str(self.shape)
        if self.intensity_range and self.intensity_range != UINT8_RANGE:
            dtype, black, white = self.intensity_range
            settings = f"({settings}, Depth(dtype={dtype!r}, black={black!r}, white={white!r}))"
        contents = (i.read_bytes() if isinstance(i, Path) else i.tobytes() for i in self.items)
        return [hashlib.sha256(settings.encode() + data).digest()[:16] for data in contents]

    def _decode(self, item: Item, resize: bool) -> Tensor:
        def get_pixels(image: Image.Image) -> NDArray[Any]:
            return self._resize(image) if resize else np.array(image)

        channels, min_size = self.shape[0], 2 * max(self.shape[1:]) if resize else None
        raster = read_raster(item, self.converts_bands, min_size)
        if self.intensity_range == UINT8_RANGE:
            raster = raster._replace(pixels=_truncate_to_eight_bits(raster.pixels, item))
        if raster.pixels.dtype == np.uint8 and channels in (1, 3):
            image = convert_to_opaque(raster.pixels, channels)
            return torch.from_numpy(np.atleast_3d(get_pixels(image))).permute(2, 0, 1) / 255
        planes = self._normalise_planes(*split_alpha(raster, channels))
        x = torch.from_numpy(np.stack([get_pixels(Image.fromarray(plane)) for plane in planes]))
        x = x.clamp_(float(planes.min()), float(planes.max()))  # Lanczos resampling overshoots.
        return x.expand(channels, -1, -1)

    def _normalise_planes(self, bands: Pixels, alpha: Pixels | None) -> NDArray[np.float32]:
        """Return `(channels, height, width)`, over white and with hot pixels clipped."""
        x = (self.intensity_range or IntensityRange.from_dtype(bands.dtype)).normalise(bands)
        _, low, high, _ = compute_extremes(x)
        x.clip(min(low, 0) - HOT_PIXEL_DISTANCE, max(high, 1) + HOT_PIXEL_DISTANCE, out=x)
        if alpha is not None:
            opacity = IntensityRange.from_dtype(alpha.dtype).normalise(alpha)
            x *= opacity
            x += 1 - opacity
        if x.shape[2] > self.shape[0]:
            x = np.average(x, axis=2, weights=LUMA_WEIGHTS, keepdims=True)
        return np.moveaxis(x, 2, 0).astype("float32")

    def _resize(self, image: Image.Image) -> NDArray[Any]:
        resize = ImageOps.fit if self.framing == "centre" else Image.Image.resize
        return np.array(resize(image, (self.shape[2], self.shape[1]), Image.Resampling.LANCZOS))


def pair_by_name(source: ImageSet, target: ImageSet) -> list[ImageSet]:
    """Reorder two sets so that files of the same name, ignoring suffixes, have the same index.

    Raises:
        InputError: If an image has no counterpart in the other set.
    """
    image_sets = source, target
    stem_indices = [
        {PurePosixPath(name).with_suffix(""): i for i, name in enumerate(images.names)}
        for images in image_sets
    ]
    shared_stems = sorted(stem_indices[0].keys() & stem_indices[1].keys())
    paired_sets = []
    for images, indices, other in zip(image_sets, stem_indices, ("target", "source"), strict=True):
        paired_indices = [indices[stem] for stem in shared_stems]
        if unpaired := sorted(set(range(len(images))) - set(paired_indices)):
            raise InputError(
                f"data.paired=true, but {images.names[unpaired[0]]} has no file of the same name "
                f"in the {other} ({len(unpaired):,} unpaired in all). Add or remove those files."
            )
        paired_sets.append(images[torch.tensor(paired_indices, dtype=torch.long)])
    return paired_sets


def _truncate_to_eight_bits(pixels: Pixels, item: Item) -> Pixels:
    if pixels.dtype.name not in ("uint8", "uint16"):
        raise InputError(
            f"{get_name(item)}: is {pixels.dtype}, which has no fixed range to truncate to 8 bits. "
            "Train with data.keep_depth=true."
        )
    return pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)
