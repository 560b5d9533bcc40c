"""Learn a growth factor by unbalanced entropic optimal transport.

The source constraint is replaced by the penalty τ KL(π_0 ‖ μ_0), and the target constraint is kept.
With the target's dual potential ψ and the cost c = |x − y|² / 2, the growth factor is

    g(x) = Z(x)^(ε / (τ + ε)),      Z(x) = E_y exp((ψ(y) − c(x, y)) / ε).

The unbalanced plan equals the balanced plan from g μ_0, so any method can fit it to reweighted
samples. The target is represented by the moments of small clusters, so no sample is stored.

No single τ suits well-separated clusters: a high one transports mass between them, and a low one
explains their movement as growth. Unless τ is given, each lineage therefore gets a log-growth
offset that matches its fraction of the target, and τ penalises only the remainder.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bridgematch.maths.anonymity import MIN_GROUP_SIZE
from bridgematch.maths.clustering import (
    assign_anonymous_groups,
    compute_group_means,
    find_nearest_centres,
    fit_k_means,
)
from bridgematch.runtime.randomness import create_generator, subsample
from bridgematch.schema import Count, Positive, Settings
from bridgematch.singlecell.lineages import Lineages, find_lineages

MAX_SOURCE_COUNT = 4000
MAX_TARGET_COUNT = 20_000
MAX_CENTROIDS_PER_LINEAGE = 8
MIN_SAMPLES_PER_CENTROID = 60
SAMPLES_PER_BLOCK = 2048


class GrowthSettings(Settings):
    """The tuned values of a growth model.

    Attributes:
        eps_fraction: The default ε, as a fraction of the variance per coordinate.
        penalty_ratio: The default τ, as a multiple of the total variance. At 2, growth explains
            at most a third of a shift.
        cluster_count: The largest number of clusters that represent the target.
    """

    eps_fraction: Positive = 0.1
    penalty_ratio: Positive = 2.0
    cluster_count: Count = 200


@dataclass(frozen=True)
class GrowthModel:
    """The growth factor g over one time interval, in the coordinates z = (x − mean) / scale.

    Attributes:
        support: The points that represent the target, of shape (K, d).
        log_weights: ψ / ε plus the log-mass of each of those points, of shape (K,).
        centroids: The points of shape (L, d) that assign a sample to the nearest one's lineage.
        lineage_offsets: The log-growth offset of each centroid's lineage, of shape (L,).
        mean: The origin of the coordinates, of shape (d,).
        scale: Their unit, of shape (d,).
        eps: The entropic regularisation ε.
        penalty_weight: The weight τ of the KL penalty.
        log_normaliser: A constant that is added to the log-growth.
        min_log_growth: The smallest log-growth among the training samples.
        max_log_growth: The largest.
    """

    support: Tensor
    log_weights: Tensor
    centroids: Tensor
    lineage_offsets: Tensor
    mean: Tensor
    scale: Tensor
    eps: float
    penalty_weight: float
    log_normaliser: float
    min_log_growth: float
    max_log_growth: float

    @classmethod
    def fit(
        cls,
        x_0: Tensor,
        x_1: Tensor,
        scale: Tensor,
        eps: float | None,
        penalty_weight: float | None,
        settings: GrowthSettings,
    ) -> "GrowthModel":
        """Solve the unbalanced problem between two samples.

        Args:
            x_0: The source samples, of shape (n, d).
            x_1: The target samples, of shape (m, d).
            scale: The unit of each feature, of shape (d,), in which ε and τ are given.
            eps: ε, or None for the default.
            penalty_weight: τ, or None for the default with an offset for each lineage.
            settings: The defaults, and the size of the model.

        Returns:
            A model whose growth factor has a mean of 1 over `x_0`.
        """
        mean = x_1.double().mean(0)
        z_0, z_1 = (
            (subsample(x, max_count, create_generator(0, "growth")).double() - mean) / scale
            for x, max_count in ((x_0, MAX_SOURCE_COUNT), (x_1, MAX_TARGET_COUNT))
        )
        cluster_count = min(settings.cluster_count, len(z_1) // MIN_GROUP_SIZE)
        support, masses = _compute_sigma_points(z_1, cluster_count)
        variance = float(sum(z.var(0, correction=0).sum() for z in (z_0, z_1))) / 2 or 1.0
        eps = eps or settings.eps_fraction * variance / len(mean)
        tau = penalty_weight or settings.penalty_ratio * variance
        lineages = None if penalty_weight else find_lineages(z_0, z_1)
        centroids, lineage_offsets = _compute_lineage_offsets(z_0, lineages)

        offsets, exponent = lineage_offsets[find_nearest_centres(z_0, centroids)], eps / (tau + eps)
        costs = torch.cdist(z_0, support).square() / 2 / eps
        log_weights = _solve_semi_dual(costs, offsets, masses, exponent)
        log_growth = offsets + exponent * (log_weights - costs).logsumexp(1)
        log_normaliser = math.log(len(z_0)) - float(log_growth.logsumexp(0))
        return cls(
            support,
            log_weights,
            centroids,
            lineage_offsets,
            mean,
            scale,
            eps,
            tau,
            log_normaliser,
            min_log_growth=float(log_growth.min()) + log_normaliser,
            max_log_growth=float(log_growth.max()) + log_normaliser,
        )

    def scale_population(self, size_ratio: float) -> "GrowthModel":
        """Return the model whose growth factor is `size_ratio` times this one's everywhere."""
        shift = math.log(size_ratio)
        return replace(
            self,
            log_normaliser=self.log_normaliser + shift,
            min_log_growth=self.min_log_growth + shift,
            max_log_growth=self.max_log_growth + shift,
        )

    def compute_log_growth(self, x: Tensor) -> Tensor:
        """Evaluate log g, clamped to its range over the training samples.

        Args:
            x: The samples, of shape (n, ...).

        Returns:
            A float64 tensor of shape (n,), on the device of `x`.
        """
        eps, blocks = self.eps, []
        biases = self.log_weights - self.support.square().sum(1) / 2 / eps
        for block in x.flatten(1).split(SAMPLES_PER_BLOCK):
            z = (block.to(self.mean) - self.mean) / self.scale
            logits = torch.addmm(biases, z, self.support.T, alpha=1 / eps)
            log_partition = logits.logsumexp(1) - z.square().sum(1) / 2 / eps
            offsets = self.lineage_offsets[find_nearest_centres(z, self.centroids)]
            blocks.append(offsets + eps / (self.penalty_weight + eps) * log_partition)
        log_growth = torch.cat(blocks) + self.log_normaliser
        return log_growth.clamp(self.min_log_growth, self.max_log_growth).to(x.device)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensors under their keys in a model file."""
        bounds = self.min_log_growth, self.max_log_growth
        scalars = [self.eps, self.penalty_weight, self.log_normaliser, *bounds]
        return {
            "centres": self.support,
            "offsets": self.log_weights,
            "homes": self.centroids,
            "lifts": self.lineage_offsets,
            "frame": torch.stack([self.mean, self.scale]),
            "numbers": self.mean.new_tensor(scalars),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], dim: int) -> "GrowthModel":
        """Invert `get_tensors`, and check the shapes against the number of features, `dim`."""
        point_count, centroid_count = len(tensors["offsets"]), len(tensors["lifts"])
        expected_shapes = {
            "centres": (point_count, dim),
            "offsets": (point_count,),
            "homes": (centroid_count, dim),
            "lifts": (centroid_count,),
            "frame": (2, dim),
            "numbers": (5,),
        }
        if {key: tuple(tensor.shape) for key, tensor in tensors.items()} != expected_shapes:
            raise ValueError(f"its growth model does not match its {dim} features")
        mean, scale = tensors["frame"]
        return cls(
            tensors["centres"],
            tensors["offsets"],
            tensors["homes"],
            tensors["lifts"],
            mean,
            scale,
            *tensors["numbers"].tolist(),
        )


def _cluster_samples(z: Tensor, max_count: int) -> Tensor:
    """Return the memberships (K, n) of up to `max_count` clusters large enough to be stored."""
    centres = fit_k_means(z[:MAX_SOURCE_COUNT], max(1, max_count), create_generator(0, "centres"))
    return assign_anonymous_groups(z, centres)


def _compute_sigma_points(z: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Return two points for each cluster, with its mean and largest variance, and their masses.

    A cluster in a tail has a large variance, so its mean alone would understate the target's range.
    """
    memberships, points = _cluster_samples(z, cluster_count), []
    for membership, mean in zip(memberships, compute_group_means(z, memberships), strict=True):
        deviations = z[membership > 0] - mean
        _, singular_values, directions = torch.linalg.svd(deviations, full_matrices=False)
        offset = directions[0] * singular_values[0] / math.sqrt(len(deviations))
        points += [mean - offset, mean + offset]
    return torch.stack(points), memberships.mean(1).repeat_interleave(2) / 2


def _compute_lineage_offsets(z_0: Tensor, lineages: Lineages | None) -> tuple[Tensor, Tensor]:
    """Return centroids (L, d) that cover the source, and the log-growth offset (L,) of each."""
    if lineages is None:
        return z_0.mean(0, keepdim=True), z_0.new_zeros(1)
    source_fractions, target_fractions = lineages.compute_fractions()
    offsets, centroids = (target_fractions / source_fractions).log().to(z_0), []
    for index in range(len(offsets)):
        members = z_0[lineages.source_labels == index]
        count = min(MAX_CENTROIDS_PER_LINEAGE, len(members) // MIN_SAMPLES_PER_CENTROID)
        centroids.append(compute_group_means(members, _cluster_samples(members, count)))
    return torch.cat(centroids), offsets.repeat_interleave(torch.tensor([*map(len, centroids)]))


def _solve_semi_dual(costs: Tensor, offsets: Tensor, masses: Tensor, exponent: float) -> Tensor:
    """Return the log-weights (K,) that minimise the semi-dual, for `costs` (n, K) in units of ε.

    This uses L-BFGS, since between clusters Sinkhorn would need about 1 / `exponent` iterations.
    """
    preconditioner = masses.sqrt()  # Equalises the Hessian's diagonal.
    variables = (costs.amin(0) + masses.log()) * preconditioner
    optimiser = torch.optim.LBFGS(
        [variables],
        max_iter=400,
        history_size=30,
        tolerance_grad=1e-5,
        line_search_fn="strong_wolfe",
    )

    def evaluate_objective() -> Tensor:
        log_weights = variables / preconditioner
        logits = log_weights - costs
        max_logits = logits.amax(1, keepdim=True)
        kernel = logits.sub_(max_logits).clamp_min_(-60).exp_()  # Subnormal numbers are slow.
        row_sums = kernel.sum(1)
        log_growth = offsets + exponent * (max_logits[:, 0] + row_sums.log())
        variables.grad = ((log_growth.softmax(0) / row_sums) @ kernel - masses) / preconditioner
        return log_growth.logsumexp(0) / exponent - masses @ log_weights

    optimiser.step(evaluate_objective)
    return variables / preconditioner
