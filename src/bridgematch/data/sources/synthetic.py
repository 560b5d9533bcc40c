"""Data sources that sample from known distributions, with independent samples for evaluation."""

from abc import abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from bridgematch.data.layout import Layout
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.sources.base import DataSource
from bridgematch.data.splits import DataSplit
from bridgematch.data.toys import sample_toy
from bridgematch.errors import InputError
from bridgematch.limits import check_element_count
from bridgematch.runtime.randomness import derive_seed
from bridgematch.schema import Count, Finite, Positive, SampleCount

ENDPOINTS = ("source", "target")


class SyntheticSource(DataSource):
    """A source and a target distribution that can be sampled.

    Attributes:
        rows: The number of training samples of each.
        test_rows: The number of test samples of each, and of baseline samples.
        dim: The number of features.
        extent: The half-width of the grid for the grid TV metric.
    """

    rows: SampleCount
    test_rows: SampleCount
    dim: Count = 2
    extent: Positive | None = None

    @abstractmethod
    def sample_endpoint(
        self, endpoint: str, count: int, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        """Return samples of shape (count, dim) from the "source" or the "target"."""

    def load(self, seed: int) -> DataSplit:
        # There are two endpoints, and a float64 takes the memory of two float32 elements.
        element_count = 4 * (self.rows + 2 * self.test_rows) * self.dim
        check_element_count("data.rows, test_rows and dim", element_count, "Use fewer rows.")

        def sample_snapshots(count: int, purpose: str) -> list[Snapshot]:
            rngs = (np.random.default_rng(derive_seed(seed, name, purpose)) for name in ENDPOINTS)
            return [
                Snapshot(torch.from_numpy(self.sample_endpoint(endpoint, count, rng)))
                for endpoint, rng in zip(ENDPOINTS, rngs, strict=True)
            ]

        layout = Layout((self.dim,))
        return DataSplit(
            train=Marginals(layout, sample_snapshots(self.rows, "train")),
            test=Marginals(layout, sample_snapshots(self.test_rows, "test")),
            baselines=sample_snapshots(self.test_rows, "floor"),
            grid_extent=self.extent,
        )


class ToySource(SyntheticSource):
    """Two of the 2-D distributions of `sample_toy`, by name."""

    source: str
    target: str

    def sample_endpoint(
        self, endpoint: str, count: int, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        name = self.source if endpoint == "source" else self.target
        if "." in name:
            raise InputError(
                f"data.{endpoint}={name} is no toy. To train on files, add data=files."
            )
        return sample_toy(name, count, rng)


class GaussianSource(SyntheticSource):
    """Two isotropic Gaussians, each with the same mean in every coordinate."""

    source_mean: Finite
    source_std: Positive
    target_mean: Finite
    target_std: Positive

    def sample_endpoint(
        self, endpoint: str, count: int, rng: np.random.Generator
    ) -> NDArray[np.float64]:
        if endpoint == "source":
            return rng.normal(self.source_mean, self.source_std, (count, self.dim))
        return rng.normal(self.target_mean, self.target_std, (count, self.dim))
