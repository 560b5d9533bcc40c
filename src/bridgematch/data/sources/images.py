"""Data sources for images: directories and array files, synthetic shapes, and stored latents."""

from dataclasses import replace
from typing import Any, Literal, Self, cast

import numpy as np
import torch

from bridgematch.data.condition_columns import read_conditions
from bridgematch.data.condition_values import ConditionValues
from bridgematch.data.images.image_set import ImageSet, pair_by_name
from bridgematch.data.images.layout_selection import select_image_layout
from bridgematch.data.images.listing import open_images, read_image_labels
from bridgematch.data.layout import Framing, Layout, read_named_features
from bridgematch.data.outliers import apply_outlier_policy
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.sources.base import DataSource, HoldoutSource
from bridgematch.data.splits import DataSplit, build_data_split
from bridgematch.data.toys import draw_shapes
from bridgematch.errors import InputError
from bridgematch.io.tables.files import read_samples
from bridgematch.limits import check_element_count
from bridgematch.schema import Count, ExpandedPath, SampleCount


class ImageSource(HoldoutSource):
    """`data=images`. conf/data/images.yaml explains each key."""

    source: Literal["noise"] | ExpandedPath
    target: ExpandedPath
    source_label: str | None = None
    target_label: str | None = None
    attribute: str = "labels"
    condition: str | None = None
    size: Count | None = None
    crop: Count | None = None
    framing: Framing | Literal["auto"] = "centre"  # for stored runs that lack this key
    flip: bool = False
    channels: Literal[1, 3] | None = None
    keep_depth: bool = True
    keep_bands: bool = False  # for stored runs that lack this key
    aligned: bool = False

    def open_image_sets(self) -> list[ImageSet]:
        """List the source images, unless the source is noise, and the target images."""
        endpoints = [(self.source, self.source_label), (self.target, self.target_label)]
        image_sets = [
            replace(open_images(path, label, self.attribute), flip=self.flip)
            for path, label in endpoints
            if path != "noise"
        ]
        if self.paired and len(image_sets) == 1:
            raise InputError("data.source=noise has no pairs. Remove data.paired.")
        return pair_by_name(*image_sets) if self.paired else image_sets

    def resolve_framing(self, is_local: bool) -> Self:
        """Replace `framing=auto`. A method that `is_local` takes any size, so trains on crops."""
        if self.framing != "auto":
            return self
        uses_crops = self.crop or (is_local and self.size is None)
        return self.replace_values(framing="crops" if uses_crops else "whole")

    def read_marginals(self, seed: int) -> Marginals:
        image_sets = self.open_image_sets()
        framing = cast(Framing, self.resolve_framing(False).framing)
        size, conflicting_size = (
            (self.crop, self.size) if framing == "crops" else (self.size, self.crop)
        )
        if conflicting_size:
            raise InputError(
                "data.size scales whole images, and data.crop crops them without scaling, with "
                "data.framing=crops. Give one of the two."
            )
        layout, image_sets = select_image_layout(
            image_sets, size, self.channels, self.keep_depth, framing, self.keep_bands
        )
        snapshots = list(map(Snapshot, image_sets, self._read_classes(image_sets)))
        return Marginals(layout, snapshots, noise_source=self.source == "noise")

    def _read_classes(self, image_sets: list[ImageSet]) -> list[ConditionValues | None]:
        """Return the source's and the target's classes, or None for each without `condition`."""
        if self.condition is None:
            return [None, None]
        labels = [
            None if path == "noise" else read_image_labels(path, images.names, self.condition)
            for path, images in zip((self.source, self.target), image_sets, strict=True)
        ]
        named_sets: Any = list(zip(("source", "target"), image_sets, strict=True))
        return read_conditions(named_sets, list(map(len, image_sets)), labels, None)[0]


class ShapeSource(HoldoutSource):
    """`data=shapes`: `rows` synthetic images each of discs and of crosses."""

    rows: SampleCount

    def read_marginals(self, seed: int) -> Marginals:
        check_element_count("data.rows", 8 * 256 * self.rows, "Lower data.rows.")
        names = [f"{index:05}.png" for index in range(self.rows)]
        image_sets = [
            ImageSet(names, list(draw_shapes(name, self.rows))) for name in ("discs", "crosses")
        ]
        layout, image_sets = select_image_layout(image_sets, None, None, True, "whole")
        return Marginals(layout, [Snapshot(images) for images in image_sets])


class LatentSource(DataSource):
    """Precomputed latents, split into source and target by ranges [low, high) of an attribute.

    The first `train_rows` samples are for training, and the remainder are held out.
    """

    folder: ExpandedPath
    latents: str
    attribute: str
    train_rows: Count
    source_range: tuple[float, float] | None
    target_range: tuple[float, float]
    only: str | None
    only_file: str
    keep_wild_rows: bool | None = None

    def load(self, seed: int) -> DataSplit:
        named_samples = [
            (str(self.folder / self.latents), read_samples(self.folder / self.latents))
        ]
        layout = Layout.infer(named_samples)
        (x,) = read_named_features(layout, named_samples)
        attribute, is_selected = self._read_column(self.attribute, len(x)), np.ones(len(x), bool)
        if self.only is not None:
            is_selected = self._read_column(self.only_file, len(x)).astype(str) == self.only

        def select_split(name: str, is_in_split: np.ndarray) -> Marginals:
            snapshots = []
            for low, high in (self.source_range or self.target_range, self.target_range):
                is_in_range = (attribute >= low) & (attribute < high)
                indices = np.flatnonzero(is_in_split & is_selected & is_in_range)
                if len(indices) < 2:
                    raise InputError(
                        f"{self.folder}: too few {name} rows have {self.attribute} "
                        f"in [{low:g}, {high:g}). Widen that range."
                    )
                snapshots.append(Snapshot(x[torch.from_numpy(indices)]))
            split = Marginals(layout, snapshots, noise_source=self.source_range is None)
            return apply_outlier_policy(split, self.keep_wild_rows)

        is_training = np.arange(len(x)) < self.train_rows
        train, test = select_split("training", is_training), select_split("held-out", ~is_training)
        return build_data_split(train, test, seed)

    def _read_column(self, name: str, count: int) -> np.ndarray:
        values = np.asarray(read_samples(self.folder / name)).ravel()
        if len(values) != count:
            raise InputError(
                f"{self.folder / name}: has {len(values)} values, but there are {count} latents."
            )
        return values
