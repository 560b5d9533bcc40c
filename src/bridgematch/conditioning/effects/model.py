"""The effects of conditions on one snapshot: a shift and a scale of each column, in each cluster k.

    x = m_k(c) + s_k(c) (z − m̄_k) / s̄_k

m and log s are regressed on the condition c. The bars are their averages over the conditions whose
distributions have one shape. So z has about the same distribution under all of those conditions,
and one bridge serves them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from bridgematch.conditioning.base import AffineEffect
from bridgematch.conditioning.effects.bins import (
    BinnedSamples,
    anonymise_ranges,
    assign_bins,
    compute_group_means,
    compute_within_group_std,
)
from bridgematch.conditioning.effects.clusters import find_common_clusters
from bridgematch.conditioning.effects.kernel import ConditionSpace, find_unique_rows
from bridgematch.conditioning.effects.regression import Regression
from bridgematch.conditioning.effects.shapes import group_by_shape
from bridgematch.runtime.state_dicts import add_prefix, extract_prefixed

# Another shape corrects the cluster fractions only if it differs enough, in the right direction.
MIN_CORRECTION_COSINE, MIN_CORRECTION_NORM = 0.7, 0.1
MAX_DISTANCE_NUMEL = 2**22

_STORED_KEYS = {
    "bin_points": "points",
    "bin_shapes": "labels",
    "units": "units",
    "shape_averages": "homes",
    "shape_fractions": "shares",
    "log_scale_bounds": "limits",
}


@dataclass(frozen=True)
class Effects:
    """The fitted effects, for M bins of conditions, K clusters, S shapes and d columns.

    Attributes:
        space: the factors of the conditions.
        common_mean: the part of m that all clusters share, in units of `units[0]`.
        cluster_means: the rest of m, for each cluster.
        log_scales: log s, for each cluster.
        cluster_fractions: the fraction of samples in each cluster.
        bin_points: the fitted conditions, with continuous covariates quantised, (M, C).
        bin_shapes: the shape index of each, (M,).
        units: each column's unit in the regressions, and in distances to a cluster, (2, d).
        shape_averages: m̄ and log s̄, (2, S, K, d).
        shape_fractions: the fraction of each shape's samples in each cluster, (S, K).
        log_scale_bounds: the minimum and maximum of log s, (2, K, d).
    """

    space: ConditionSpace
    common_mean: Regression
    cluster_means: list[Regression]
    log_scales: list[Regression]
    cluster_fractions: Regression
    bin_points: Tensor
    bin_shapes: Tensor
    units: Tensor
    shape_averages: Tensor
    shape_fractions: Tensor
    log_scale_bounds: Tensor

    @classmethod
    def fit(
        cls,
        x: Tensor,
        points: Tensor,
        class_count: int,
        weight: Tensor | None,
        distance_scale: Tensor | None,
        previous: "Effects | None",
    ) -> "Effects":
        """Fit the regressions, with all conditions in one shape.

        Args:
            x: samples, (n, ...).
            points: their conditions, (n, C).
            class_count: the number of leading columns of `points` that are classes.
            weight: sample weights, (n,).
            distance_scale: each column's unit in distances, (d,). With None, there is one cluster,
                and conditions only shift the samples.
            previous: the effects of the previous snapshot, whose clusters are tried too.

        Returns:
            The fitted effects.
        """
        x, weight = x.flatten(1).double(), torch.ones(len(x)) if weight is None else weight
        weight = (weight / weight.mean()).double()
        space = ConditionSpace.fit(find_unique_rows(points)[0], len(points), class_count)
        space = anonymise_ranges(space, points)
        bin_points, bins = assign_bins(space, points, x)
        clusters = torch.zeros_like(bins)
        if distance_scale is not None:
            centres = previous.shape_averages[0].mean(0) / distance_scale if previous else None
            clusters = find_common_clusters(x / distance_scale, bins, centres)
        count = int(clusters.max()) + 1
        cells = (bins * count + clusters).unique(return_inverse=True)[1]
        std = compute_within_group_std(x, cells, weight)
        samples = BinnedSamples(space, bin_points, points, bins, x / std, weight)
        centroids = compute_group_means(samples.x, clusters, count, weight)
        common_mean = replace(samples, x=samples.x - centroids[clusters]).fit_mean()
        samples = samples.subtract_prediction(common_mean)
        fit_mean = BinnedSamples.fit_mean if count > 1 else BinnedSamples.fit_constant
        parts = [samples.select_samples(clusters == k) for k in range(count)]
        means = [fit_mean(part) for part in parts]
        log_scales = [
            Regression.from_constant(space, 0 * std)
            if distance_scale is None
            else part.subtract_prediction(mean).fit_log_scale()
            for part, mean in zip(parts, means, strict=True)
        ]
        fractions = fit_mean(replace(samples, x=torch.nn.functional.one_hot(clusters).double()))
        fitted = torch.stack([m.predict(space, bin_points, bin_points) for m in log_scales], 1)
        units = torch.stack(
            [std, torch.ones_like(std) if distance_scale is None else distance_scale]
        )
        shapes, unset = bins.new_zeros(len(bin_points)), torch.empty(0)
        bounds = torch.stack(fitted.aminmax(dim=0))
        regressions = common_mean, means, log_scales, fractions
        effects = cls(space, *regressions, bin_points, shapes, units, unset, unset, bounds)
        return effects.with_shapes(shapes, x, points)

    @property
    def depends_on_cluster(self) -> bool:
        """Whether any condition affects the clusters differently."""
        models = self.cluster_means + self.log_scales
        return len(self.cluster_means) > 1 and not all(model.is_constant for model in models)

    def find_shapes(self, z: Tensor, points: Tensor, max_count: int) -> Tensor:
        """Group the bins by the shape of their distributions.

        Args:
            z: samples with their effects removed (n, d), or (n, 2d) beside their partners.
            points: their conditions, (n, C).
            max_count: the largest number of shapes.

        Returns:
            Shape indices (M,), for `with_shapes`.
        """
        z = z / self.units[1].repeat(z.shape[1] // self.units.shape[1])
        return group_by_shape(z, self.find_nearest_bins(points)[0], len(self.bin_points), max_count)

    def with_shapes(self, bin_shapes: Tensor, x: Tensor, points: Tensor) -> "Effects":
        """Return the effects with `bin_shapes` (M,), averaged over samples x at `points`."""
        predictions, bins = self._predict(self.bin_points), self.find_nearest_bins(points)[0]
        clusters = self._assign_clusters(x.flatten(1), predictions[0], bins)
        sizes = torch.zeros(predictions.shape[1:3], dtype=predictions.dtype)
        sizes = sizes.index_put_((bins, clusters), sizes.new_ones(()), accumulate=True) + 1e-9
        is_member = bin_shapes == torch.arange(int(bin_shapes.max()) + 1)[:, None]
        weights = is_member[..., None] * sizes + 1e-18
        normalised = weights / weights.sum(1, keepdim=True)
        return replace(
            self,
            bin_shapes=bin_shapes,
            shape_averages=torch.einsum("smk,amkd->askd", normalised, predictions),
            shape_fractions=weights.sum(1) / weights.sum((1, 2))[:, None],
        )

    def compute_effect(
        self, points: Tensor, shape: int, samples: Tensor, inside: bool
    ) -> AffineEffect:
        """Compute each sample's effect, from its condition and its cluster.

        Args:
            points: conditions, (n, C).
            shape: the index of the shape whose averages define z.
            samples: z if `inside`, and otherwise x, (n, ...).
            inside: whether the effect has already been removed from `samples`.

        Returns:
            An effect whose tensors have the shape of `samples`.
        """
        flat = samples.detach().flatten(1).cpu()
        average_mean, average_log_scale = self.shape_averages[:, shape]
        unique_points, inverse = find_unique_rows(points)
        mean, log_scale = self._predict(unique_points)
        centres, rows = (average_mean[None], 0 * inverse) if inside else (mean, inverse)
        clusters = self._assign_clusters(flat, centres, rows)
        scale = (log_scale - average_log_scale).exp()
        parts = scale, mean - scale * average_mean
        return AffineEffect(*(p[inverse, clusters].view(samples.shape).to(samples) for p in parts))

    def compute_centre(self, points: Tensor) -> Tensor:
        """Return the average of the clusters' means (n, d), at conditions `points` (n, C)."""
        unique_points, inverse = find_unique_rows(points)
        return self._predict(unique_points)[0].mean(1)[inverse]

    def assign_shapes(self, points: Tensor, generator: Generator | None = None) -> Tensor:
        """Find each sample's shape.

        Args:
            points: conditions, (n, C).
            generator: if given, a condition between two fitted ones draws the shape of either.
                Otherwise it gets that of the nearer.

        Returns:
            Shape indices, (n,).
        """
        if not self.bin_shapes.any():
            return torch.zeros(len(points), dtype=torch.long)
        nearest, opposite, opposite_weight = self.find_nearest_bins(points)
        first, second = self.bin_shapes[nearest], self.bin_shapes[opposite]
        if generator is None:
            return first
        draws = torch.rand(2, len(points), generator=generator)
        shapes = second.where(draws[0] < opposite_weight, first)
        if len(self.cluster_means) == 1:
            return shapes
        # Some samples take the nearest other shape, so that the cluster fractions are as predicted.
        unique_points, inverse = find_unique_rows(points)
        predicted = self.cluster_fractions.predict(self.space, self.bin_points, unique_points)
        fractions = self.shape_fractions
        current = fractions[first].lerp(fractions[second], opposite_weight[:, None])
        deficit, corrections = predicted[inverse] - current, fractions - current[:, None]
        norms = corrections.norm(dim=2).clamp_min(1e-12)
        projections = (corrections @ deficit[..., None])[..., 0] / norms
        is_aligned = projections > MIN_CORRECTION_COSINE * deficit.norm(dim=1, keepdim=True)
        norm, other = norms.where(is_aligned & (norms > MIN_CORRECTION_NORM), math.inf).min(1)
        return other.where(draws[1] < projections.gather(1, other[:, None])[:, 0] / norm, shapes)

    def find_nearest_bins(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Find the two bins between which each condition is interpolated.

        Args:
            points: conditions, (n, C).

        Returns:
            The nearest bin, the nearest bin in the opposite half-space, and the interpolation
            weight of the latter, each (n,).
        """
        unique_points, inverse = find_unique_rows(points)
        queries, fitted = map(self.space.embed_points, (unique_points, self.bin_points))
        results = []
        for block in queries.split(MAX_DISTANCE_NUMEL // len(fitted) + 1):
            distances = torch.cdist(block, fitted)
            near_distance, nearest = distances.min(1)
            direction = fitted[nearest] - block
            is_opposite = direction @ fitted.T < (direction * block).sum(1, keepdim=True)
            far_distance, opposite = distances.masked_fill_(~is_opposite, math.inf).min(1)
            weight = (near_distance / (near_distance + far_distance)).where(near_distance > 1e-5, 0)
            results.append((nearest, opposite, weight))
        nearest, opposite, weight = (torch.cat(p)[inverse] for p in zip(*results, strict=True))
        return nearest, opposite, weight

    def get_tensors(self) -> dict[str, Tensor]:
        """Return every tensor, by stored key."""
        tensors = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        tensors |= add_prefix("space.", self.space.get_tensors())
        models = {"common.": self.common_mean, "mix.": self.cluster_fractions}
        models |= {f"means.{k}.": model for k, model in enumerate(self.cluster_means)}
        models |= {f"scales.{k}.": model for k, model in enumerate(self.log_scales)}
        for prefix, model in models.items():
            tensors |= add_prefix(prefix, model.get_tensors())
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Effects":
        """Return the effects whose `get_tensors` gave `tensors`."""

        def read_regression(prefix: str) -> Regression:
            return Regression.from_tensors(extract_prefixed(prefix, tensors))

        clusters = range(tensors["homes"].shape[2])
        return cls(
            ConditionSpace.from_tensors(extract_prefixed("space.", tensors)),
            read_regression("common."),
            [read_regression(f"means.{k}.") for k in clusters],
            [read_regression(f"scales.{k}.") for k in clusters],
            read_regression("mix."),
            **{name: tensors[key] for name, key in _STORED_KEYS.items()},
        )

    def _predict(self, points: Tensor) -> Tensor:
        """Return m and log s, (2, n, K, d)."""
        mean, log_scale = (
            torch.stack([model.predict(self.space, self.bin_points, points) for model in models], 1)
            for models in (self.cluster_means, self.log_scales)
        )
        mean = mean + self.common_mean.predict(self.space, self.bin_points, points)[:, None]
        return torch.stack([mean * self.units[0], log_scale.clamp(*self.log_scale_bounds)])

    def _assign_clusters(self, x: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        """Return the nearest of `centres[rows[i]]` (K, d) for each sample x[i]."""
        if centres.shape[1] == 1:
            return torch.zeros_like(rows)
        distances = [((x - c[rows]) / self.units[1]).norm(dim=1) for c in centres.unbind(1)]
        return torch.stack(distances).argmin(0)
