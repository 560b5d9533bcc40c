"""Select the data source that the `data` config names."""

from collections.abc import Mapping
from typing import Any

from bridgematch.data.sources import images, objects, series, synthetic, tables
from bridgematch.data.sources.base import DataSource
from bridgematch.errors import lookup_option

SOURCE_TYPES: dict[str, type[DataSource]] = {
    "toys": synthetic.ToySource,
    "gaussians": synthetic.GaussianSource,
    "files": tables.FilePairSource,
    "table": tables.SplitTableSource,
    "course": tables.SnapshotSource,
    "series": series.SeriesSource,
    "images": images.ImageSource,
    "drawn": images.ShapeSource,
    "latents": images.LatentSource,
    "own": objects.ObjectSource,
}


def build_data_source(config: Any) -> DataSource:
    """Validate the `data` config.

    Args:
        config: A mapping of settings, whose `kind` is a key of `SOURCE_TYPES`; or what a `_target_`
            built in its place: a (source, target) tuple, or one data set of pairs.

    Returns:
        The data source.
    """
    if isinstance(config, tuple | list):
        config = dict(zip(("source", "target"), config, strict=False))
    elif not isinstance(config, Mapping):
        config = {"source": config, "paired": True}
    source_type = lookup_option("data.kind", config.get("kind", "own"), SOURCE_TYPES)
    return source_type.from_values(config, "data.")
