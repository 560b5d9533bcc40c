"""The Gaussian process's kernel between conditions.

A condition is a point: its class indices, followed by its covariates. The kernel is a product over
factors f, so it contains each factor's main effect and every interaction:

    k(p, q) = Π_f (1 + a_f [p_f = q_f] + b_f p_f·q_f + c_f Matérn₅ᐟ₂(|p_f − q_f| / ℓ_f))

A class has only the first term. A covariate is clamped to the fitted range, and may be warped
toward its logarithm, as doses need. Columns that only vary together are one factor, an embedding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bridgematch.conditioning.base import find_outside_range
from bridgematch.runtime.randomness import create_generator

# Factor types, as stored. An identifier is a number whose many repeated values may be classes.
CLASS, NUMBER, IDENTIFIER, EMBEDDING = range(4)
# The columns of θ: log a, log b, log c, log ℓ, and the logarithm of the warp's strength.
EQUALITY, LINEAR, SMOOTH, LENGTH_SCALE, WARP = range(5)
MIN_IDENTIFIER_LEVELS = 21
MIN_REPEAT_COUNT = 2  # samples per distinct value, for values to count as repeated
MAX_SCALAR_FACTORS = 3  # Further covariates join the embedding.
MAX_REDUNDANT_FRACTION = 0.9  # of distinct points that remain without an independent covariate
MAX_RELATIVE_RADIUS = 1.5  # of an embedding, relative to the farthest fitted one
CLASS_COORDINATE_COUNT = 16


@dataclass(frozen=True)
class ConditionSpace:
    """The factors of one snapshot's conditions. Columns that are constant in it are ignored.

    Attributes:
        factors: each column's factor, or −1, (C,).
        factor_types: each factor's type, (F,).
        statistics: each column's minimum, maximum, mean and standard deviation, (4, C).
        radius: the largest norm of a standardised embedding.
    """

    factors: Tensor
    factor_types: Tensor
    statistics: Tensor
    radius: Tensor

    @classmethod
    def fit(cls, points: Tensor, sample_count: int, class_count: int) -> "ConditionSpace":
        """Group the columns into factors.

        Args:
            points: the distinct conditions, (M, C).
            sample_count: the number of samples that have them.
            class_count: the number of leading columns that are classes.

        Returns:
            The space of those conditions.
        """
        points = points.nan_to_num()
        low, high = points.aminmax(dim=0)
        varying = (low < high).nonzero()[:, 0].tolist()
        covariates = [column for column in varying if column >= class_count]
        is_repeated = sample_count >= MIN_REPEAT_COUNT * len(points)
        embedded = _find_embedding_columns(points, covariates, is_repeated)
        factors, types = torch.full((points.shape[1],), -1), list[int]()
        for column in (column for column in varying if column not in embedded):
            level_count = len(points[:, column].unique())
            is_identifier = MIN_IDENTIFIER_LEVELS <= level_count <= sample_count / MIN_REPEAT_COUNT
            factors[column] = len(types)
            types.append(CLASS if column < class_count else IDENTIFIER if is_identifier else NUMBER)
        factors[embedded] = len(types)
        types += [EMBEDDING] * bool(embedded)
        mean, std = points.mean(0), points.std(0, correction=0)
        radius = ((points - mean) / std)[:, embedded].norm(dim=1).max()
        statistics = torch.stack([low, high, mean, std])
        return cls(factors, torch.tensor(types, dtype=torch.long), statistics, radius)

    @cached_property
    def factor_columns(self) -> list[tuple[int, Tensor]]:
        """Each factor's type and column indices."""
        types = enumerate(self.factor_types.tolist())
        return [(factor_type, (self.factors == f).nonzero()[:, 0]) for f, factor_type in types]

    def hash_factors(self, points: Tensor) -> Tensor:
        """Return integers (n, F) that are equal where two points share a factor's value."""
        keys = [_hash_elements(points[:, columns]).sum(1) for _, columns in self.factor_columns]
        return torch.stack(keys, 1) if keys else points.new_zeros(len(points), 0, dtype=torch.long)

    def find_outside(self, points: Tensor) -> Tensor:
        """Return a mask (n, C) of the values that lie outside the fitted range."""
        low, high, mean, std = self.statistics
        is_outside = find_outside_range(points, low, high)
        for factor_type, columns in self.factor_columns:
            if factor_type == EMBEDDING:
                norm = ((points - mean) / std)[:, columns].norm(dim=1, keepdim=True)
                is_outside[:, columns] = norm > MAX_RELATIVE_RADIUS * self.radius
        return is_outside

    def compute_kernel(self, p: Tensor, q: Tensor, theta: Tensor) -> Tensor:
        """Return k (n, m) between points p (n, C) and q (m, C), for hyperparameters θ (F, 5)."""
        kernel = p.new_ones(len(p), len(q))
        is_equal = self.hash_factors(p).T[:, :, None] == self.hash_factors(q).T[:, None]
        coordinates = zip(self._warp_points(p, theta), self._warp_points(q, theta), strict=True)
        for f, (u, v) in enumerate(coordinates):
            factor_type, weight = self.factor_columns[f][0], theta[f].exp()
            factor = 1 + weight[EQUALITY] * (is_equal[f] & (factor_type != NUMBER))
            if factor_type != CLASS:
                inner = u @ v.T
                squared = u.square().sum(1, keepdim=True) + v.square().sum(1) - 2 * inner
                r = (5 * squared).clamp_min(1e-20).sqrt() / weight[LENGTH_SCALE]
                matern = (1 + r + r.square() / 3) * (-r).exp()
                factor = factor + weight[LINEAR] * inner + weight[SMOOTH] * matern
            kernel = kernel * factor
        return kernel

    def embed_points(self, points: Tensor) -> Tensor:
        """Return Euclidean coordinates (n, k), in which classes are farther apart than doses."""
        unwarped = self._warp_points(points, points.new_full((len(self.factor_types), 5), -10.0))
        parts = [points.new_zeros(len(points), 1)]
        for (factor_type, columns), x in zip(self.factor_columns, unwarped, strict=True):
            if factor_type == CLASS:
                count = int(self.statistics[1, columns]) + 2  # The last is for an unseen class.
                generator = create_generator(0, "corners", int(columns))
                vectors = torch.randn(count, CLASS_COORDINATE_COUNT, generator=generator).to(x)
                x = vectors[x[:, 0].long().clamp(-1, count - 1)]
            parts.append(x)
        return torch.cat(parts, 1)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields, by stored key."""
        return {
            "factors": self.factors,
            "kinds": self.factor_types,
            "frame": self.statistics,
            "radius": self.radius,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ConditionSpace":
        """Return the space whose `get_tensors` gave `tensors`."""
        return cls(tensors["factors"], tensors["kinds"], tensors["frame"], tensors["radius"])

    def _warp_points(self, points: Tensor, theta: Tensor) -> list[Tensor]:
        """Return each factor's coordinates (n, width), at about unit scale."""
        coordinates = []
        for (factor_type, columns), warp in zip(self.factor_columns, theta[:, WARP], strict=True):
            x, (low, high, mean, std) = points[:, columns], self.statistics[:, columns]
            if factor_type == EMBEDDING:  # The warp goes from standardised columns to raw ones.
                z, weight = (x - mean) / std, (std / std.max()) ** warp.sigmoid()
                max_norm = MAX_RELATIVE_RADIUS * self.radius
                shrinkage = (max_norm / z.norm(dim=1, keepdim=True)).clamp_max(1)
                x = z * shrinkage * weight / weight.norm()
            elif factor_type != CLASS:
                fraction = ((x - low) / (high - low)).clamp(0, 1)
                x = (warp.exp() * fraction).log1p() / warp.exp().log1p()
            coordinates.append(x)
        return coordinates


def find_unique_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of x (n, C), and each row's index (n,) among them.

    It compares hashes, which is far faster than `torch.unique(dim=0)`.
    """
    hashes = torch.cat([_hash_elements(block).sum(1) for block in x.split(4096)])
    unique_hashes, inverse = hashes.unique(return_inverse=True)
    rows = torch.arange(len(x))
    return x[rows.new_zeros(len(unique_hashes)).scatter_reduce(0, inverse, rows, "amax")], inverse


def _hash_elements(x: Tensor) -> Tensor:
    """Apply SplitMix64's mixing function to each value's bits and its column index."""
    bits = (x.double().nan_to_num() + 0.0).contiguous().view(torch.long)
    bits = bits + torch.arange(1, x.shape[1] + 1) * 0x1E3779B97F4A7C15
    for shift, multiplier in (30, 0x3F58476D1CE4E5B9), (27, 0x14D049BB133111EB), (31, 1):
        bits = (bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))) * multiplier
    return bits


def _find_embedding_columns(points: Tensor, covariates: list[int], is_repeated: bool) -> list[int]:
    """Return the covariates that distinguish no points which the other covariates would not."""
    if len(covariates) <= (1 if is_repeated else MAX_SCALAR_FACTORS):
        return []
    hashes = _hash_elements(points[:, covariates])
    row_hashes = hashes.sum(1)
    max_count = MAX_REDUNDANT_FRACTION * len(row_hashes.unique())
    count_without = {c: len((row_hashes - hashes[:, i]).unique()) for i, c in enumerate(covariates)}
    independent = [c for c in covariates if count_without[c] < max_count]
    scalars = sorted(independent, key=count_without.__getitem__)[:MAX_SCALAR_FACTORS]
    embedded = [c for c in covariates if c not in scalars]
    return embedded if len(embedded) > 1 else []
