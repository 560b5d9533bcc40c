"""Select the channel count, size and intensity ranges of a model from its training images."""

from collections.abc import Sequence
from dataclasses import replace

from bridgematch.data.images.image_set import DEFAULT_SIDE, ImageSet
from bridgematch.data.images.intensity import UINT8_RANGE
from bridgematch.data.images.items import (
    Item,
    read_raster,
    require_channels,
    select_channel_count,
    select_colour_count,
)
from bridgematch.data.layout import Framing, Layout
from bridgematch.errors import InputError
from bridgematch.io.images.raster import ImageHeader

MAX_SIDE = 1024  # of a model's input


def select_image_layout(
    image_sets: Sequence[ImageSet],
    size: int | None,
    channels: int | None,
    keep_depth: bool,
    framing: Framing = "centre",
    keep_bands: bool = True,
) -> tuple[Layout, list[ImageSet]]:
    """Choose the shape and the units of a model for these images.

    Args:
        image_sets: The source and the target. A single set stands for both.
        size: The side of the model's input. By default, small images of one size keep that size.
        channels: 1 or 3, to convert to grey or RGB. By default, the images' band count.
        keep_depth: If false, 16-bit images are truncated to 8 bits.
        framing: How an image of another size is fitted to the model's.
        keep_bands: If false, images are converted to grey if all are grey, and otherwise to RGB.

    Returns:
        The layout, and the source and target sets adapted to it.
    """
    if size is not None and size > MAX_SIDE:
        raise InputError(
            f"size={size} is above the limit of {MAX_SIDE}. Lower it, or train on crops with "
            "data.crop."
        )
    converts_bands = channels is not None or not keep_bands
    image_sets = [replace(s, framing=framing, converts_bands=converts_bands) for s in image_sets]
    headers_by_set = [images.read_headers() for images in image_sets]
    items = [item for images in image_sets for item in images.items]
    headers = [header for set_headers in headers_by_set for header in set_headers]
    if channels is None:
        channels = (select_channel_count if keep_bands else select_colour_count)(items, headers)
    else:
        for item, header in zip(items, headers, strict=True):
            require_channels(item, header, channels, converts_bands)
    shape = (channels, *((size, size) if size else _select_size(items, headers, channels == 1)))
    image_sets = [replace(images, shape=shape) for images in image_sets]
    ranges = [
        images.measure_intensity_range(set_headers) if keep_depth else UINT8_RANGE
        for images, set_headers in zip(image_sets, headers_by_set, strict=True)
    ]
    layout = Layout(
        shape,
        is_image=True,
        depths=(ranges[0], ranges[-1]) if keep_depth else (),
        framing=framing,
        converts_bands=converts_bands,
    )
    return layout, [replace(image_sets[i], intensity_range=ranges[i]) for i in (0, -1)]


def _select_size(
    items: Sequence[Item], headers: Sequence[ImageHeader], is_grey: bool
) -> tuple[int, ...]:
    """Return the images' size if they are small and all have it, and otherwise a square's."""
    sizes: set[tuple[int, ...]] = set()
    for item, header in zip(items, headers, strict=True):
        # Otherwise an EXIF rotation matters, and the header does not include it.
        header_suffices = header.size[0] == header.size[1] or min(header.size) > DEFAULT_SIDE
        sizes.add(header.size if header_suffices else read_raster(item).pixels.shape[:2])
        # For colour images only the first two sizes count, since stored runs resume with those.
        if max(map(min, sizes)) > DEFAULT_SIDE or (len(sizes) > 1 and not is_grey):
            break
    if len(sizes) == 1 and max(map(max, sizes)) <= DEFAULT_SIDE:
        return sizes.pop()
    return (min(DEFAULT_SIDE, max(map(min, sizes))),) * 2
