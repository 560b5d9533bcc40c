"""Fit a mixture potential by moment matching, an EM-like iteration with closed-form updates.

The target is clustered, and entropic transport divides the source among the clusters. Each round
then takes three steps:

1. Component k becomes the exact Gaussian bridge between the weighted moments of its source samples
   and those of its target samples.
2. Sinkhorn's algorithm sets the offsets, so that each component has equal mass at both endpoints.
3. The samples' weights move toward the potential's own weights, softmax_k(q_k / ε), at both
   endpoints. Without damping, they would oscillate.

At a fixed point, the gradient of the dual objective is zero. Unlike a gradient step, one round
estimates every entry of every matrix.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from bridgematch.maths.anonymity import MIN_GROUP_SIZE, compute_sample_counts, widen_small_groups
from bridgematch.maths.clustering import assign_anonymous_groups, compute_group_means, fit_k_means
from bridgematch.maths.gaussian import (
    apply_matrix_function,
    compute_bridge_eigenvectors,
    compute_moments,
    solve_bridge_excess,
)
from bridgematch.maths.trimming import trim_outliers
from bridgematch.potentials.mixture.assignment import Assignment, balance_masses, refine_masses
from bridgematch.potentials.mixture.moments import compute_group_moments
from bridgematch.potentials.mixture.potential import MixturePotential

BLOCK_SIZE = 4000  # samples
WHITENING_RIDGE = 0.05
# No component's variance falls below this fraction of the target's along the same axis, plus a
# constant for axes without variance. Below that, rounding errors would dominate the logits.
MIN_VARIANCE_FRACTION, MIN_VARIANCE = 1e-5, 1e-14
MIN_MASS = 1e-9
NEGLIGIBLE_WEIGHT = 1e-4


@dataclass(frozen=True)
class InitialPotential:
    """A potential at the start of gradient training, with the scales of its parameters.

    Attributes:
        potential: the potential.
        source_std: the standard deviations of each component's source samples along its axes,
            (K, d).
        target_std: the same for its target samples, (K, d).
        min_excess: the lower bound on `potential.excess` during training, (K, d).
        freezes_matrices: whether training leaves the matrices S unchanged, because it would undo
            their shrinkage.
    """

    potential: MixturePotential
    source_std: Tensor
    target_std: Tensor
    min_excess: Tensor
    freezes_matrices: bool = False


@dataclass(frozen=True)
class MomentMatching:
    """The options of `initialise_potential`. The defaults give one unregularised round.

    Attributes:
        round_count: the number of rounds.
        source_step: the fraction of the way that the source weights move in a round.
        target_step: the same for the target weights.
        refinement_count: the number of final Newton steps on the source means alone. Above 0,
            Newton's method also refines the offsets in every round.
        shrinkage: as in `compute_group_moments`.
        whitening: k-means sees the target times its covariance to the power −`whitening`. A full
            matrix captures the leading axes by itself, so clusters are more useful on the others.
        clustered_sample_count: the number of leading target samples that k-means sees, or None
            for all.
        is_concentric: whether to cluster by distance from the centre, which suits heavy elliptical
            tails.
    """

    round_count: int = 1
    source_step: float = 0.0
    target_step: float = 0.0
    refinement_count: int = 0
    shrinkage: float = 0.0
    whitening: float = 0.0
    clustered_sample_count: int | None = None
    is_concentric: bool = False


def initialise_potential(
    x_0: Tensor,
    x_1: Tensor,
    component_count: int,
    is_full: bool,
    eps: float,
    beta: float,
    generator: Generator | None = None,
    options: MomentMatching | None = None,
) -> InitialPotential:
    """Fit a potential between two samples by moment matching.

    Args:
        x_0: source samples (n, d), centred, shuffled, and with a standard deviation near 1.
        x_1: target samples (m, d), likewise.
        component_count: the largest K. Clusters that are too small to store are merged.
        is_full: whether the matrices S are full instead of diagonal.
        eps: ε.
        beta: β. Every round but the last uses β = ∞.
        generator: the source of randomness for k-means.
        options: the schedule and the regularisation.

    Returns:
        The potential, with the scales that training needs.
    """
    options, trimmed = options or MomentMatching(), trim_outliers(x_1)
    covariance = compute_moments(trimmed)[1] if is_full else trimmed.var(0, correction=0)
    covariance = covariance.to(x_1.dtype)
    target_weights = _cluster_target(x_1, covariance, component_count, generator, options)
    means = compute_group_means(x_1, target_weights)
    similarities = means @ x_0.T - means.square().sum(1, keepdim=True) / 2
    assignment = balance_masses(similarities, target_weights.mean(1), eps)
    source_weights = assignment.weights
    target_moments = compute_group_moments(x_1, target_weights, is_full, options.shrinkage)

    round_count = options.round_count if len(means) > 1 else 1
    for index in range(round_count):
        is_last = index == round_count - 1
        # The last round's source means are stored, so no single sample may dominate one.
        weights = widen_small_groups(x_0, source_weights) if is_last else source_weights
        source_moments = compute_group_moments(x_0, weights, is_full, options.shrinkage)
        initial = _build_gaussian_bridges(
            source_moments, target_moments, covariance, eps, beta if is_last else math.inf
        )
        values = _evaluate_envelopes(initial.potential, x_0)
        masses = target_weights.mean(1).clamp_min(MIN_MASS)
        # A warm start is faster, but less accurate than a cold one unless Newton's method follows.
        is_warm = index > 0 if options.refinement_count else not is_last
        previous = assignment._replace(weights=source_weights) if is_warm else None
        assignment = balance_masses(values, masses, eps, previous)
        if options.refinement_count:
            assignment = refine_masses(values, masses, eps, assignment)
        potential = replace(initial.potential, offset=assignment.offset)
        if not is_last:
            source_weights.lerp_(assignment.weights, options.source_step)
        if not is_last and options.target_step:
            target_weights.lerp_(_compute_weights(potential, 1.0, x_1), options.target_step)
            target_moments = compute_group_moments(x_1, target_weights, is_full, options.shrinkage)
    if options.refinement_count and len(means) > 1:
        potential = _refine_source_means(
            potential, x_0, source_moments[1], masses, assignment, options.refinement_count
        )
    return replace(initial, potential=potential)


def initialise_from_fitted(
    potential: MixturePotential, x_0: Tensor, shrinkage: float = 0.0
) -> InitialPotential:
    """Prepare a fitted potential for fine-tuning.

    Args:
        potential: the fitted potential.
        x_0: samples (n, d) of the new source, which set the scales of the parameters.
        shrinkage: as in `compute_group_moments`.

    Returns:
        `potential`, with the scales that training needs.
    """
    axes, eigenvalues = potential.axes, potential.eigenvalues
    x_0 = x_0[:BLOCK_SIZE].to(eigenvalues)
    weights = _compute_weights(potential, 0.0, x_0)
    variances = compute_group_moments(x_0, weights, axes is not None, shrinkage)[1]
    variances = _project_covariances(variances, axes).clamp_min(MIN_VARIANCE)
    target_std = (eigenvalues**2 * variances + potential.eps * eigenvalues).sqrt()
    min_excess = MIN_VARIANCE_FRACTION * potential.excess
    return InitialPotential(potential, variances.sqrt(), target_std, min_excess)


def compute_dual_objective(potential: MixturePotential, x_0: Tensor, x_1: Tensor) -> float:
    """Compute (E u_0(x_0) − E u_1(x_1)) / ε, for a potential with β = ∞.

    Args:
        potential: the potential.
        x_0: source samples (n, d).
        x_1: target samples (m, d).

    Returns:
        The KL divergence from the samples' own bridge, in nats, plus a constant.
    """
    first, last = (
        potential.build_quadratics(t).compute_weights_and_value(x.T)[1].double().mean()
        for t, x in ((0.0, x_0), (1.0, x_1))
    )
    return float(first - last) / potential.eps


def compute_log_radii(x: Tensor) -> Tensor:
    """Return the log Mahalanobis distance (n,) of each sample of `x` (n, d) from the centre."""
    mean, covariance = compute_moments(trim_outliers(x))
    whitening = apply_matrix_function(covariance, lambda v: (v + MIN_VARIANCE_FRACTION) ** -0.5)
    return (((x - mean) @ whitening).norm(dim=1) + MIN_VARIANCE_FRACTION).log().to(x.dtype)


def find_anonymous_components(potential: MixturePotential, x_1: Tensor) -> Tensor:
    """Find the components that each explain at least `MIN_GROUP_SIZE` target samples.

    Training can shrink a component onto one sample, which the model file would then reveal. Such
    components are removed one at a time, since each one's samples then count toward the others.

    Args:
        potential: a float64 potential on the CPU.
        x_1: target samples (n, d).

    Returns:
        The indices of the components to keep.
    """
    counts, indices = compute_sample_counts(x_1), torch.arange(len(potential.offset))
    envelopes = potential.build_quadratics(1.0).build_envelopes(potential.beta)
    threshold = MIN_GROUP_SIZE - 0.5  # Memberships are soft.
    sizes, logit_blocks, count_blocks = counts.new_zeros(len(indices)), [], []
    for block, block_counts in zip(x_1.split(BLOCK_SIZE), counts.split(BLOCK_SIZE), strict=True):
        logits = envelopes.compute_logits(block.T)
        weights = logits.softmax(0)
        sizes += weights @ block_counts
        if sizes.min() >= threshold:
            return indices
        # Only the samples of components that are still too small can be reassigned below.
        is_relevant = weights[sizes < threshold].sum(0) > NEGLIGIBLE_WEIGHT
        logit_blocks.append(logits[:, is_relevant])
        count_blocks.append(block_counts[is_relevant])
    logits, counts = torch.cat(logit_blocks, 1), torch.cat(count_blocks)
    fixed_sizes = sizes - logits.softmax(0) @ counts
    while len(indices) > 1:
        sizes = fixed_sizes[indices] + logits[indices].softmax(0) @ counts
        if sizes.min() >= threshold:
            break
        indices = indices[indices != indices[sizes.argmin()]]
    return indices


def _cluster_target(
    x_1: Tensor,
    covariance: Tensor,
    cluster_count: int,
    generator: Generator | None,
    options: MomentMatching,
) -> Tensor:
    """Return the one-hot weights (K, n) of the k-means clusters of `x_1` (n, d)."""
    if options.is_concentric:
        x_1 = compute_log_radii(x_1)[:, None]
    elif options.whitening and covariance.ndim == 2:
        power = -options.whitening
        x_1 = x_1 @ apply_matrix_function(covariance, lambda v: (v + WHITENING_RIDGE) ** power)
    centres = fit_k_means(x_1[: options.clustered_sample_count], cluster_count, generator)
    return assign_anonymous_groups(x_1, centres)


def _build_gaussian_bridges(
    source_moments: tuple[Tensor, Tensor],
    target_moments: tuple[Tensor, Tensor],
    target_covariance: Tensor,
    eps: float,
    beta: float,
) -> InitialPotential:
    """Return the K Gaussian bridges between pairs of means and covariances, with zero offsets.

    `target_covariance` is that of the whole target, and bounds each component's from below.
    """
    (start, covariances_0), (end, covariances_1), axes = source_moments, target_moments, None
    if covariances_0.ndim == 3:
        axes = compute_bridge_eigenvectors(covariances_0.double(), covariances_1.double(), eps)
        axes = axes.to(end.dtype)
    variances_0, variances_1, total_variances = (
        _project_covariances(matrices, axes)
        for matrices in (covariances_0, covariances_1, target_covariance)
    )
    minima = MIN_VARIANCE_FRACTION * total_variances.expand_as(end).clamp_min(0) + MIN_VARIANCE
    variances_0, variances_1 = variances_0.clamp_min(MIN_VARIANCE), variances_1.maximum(minima)
    excess, min_excess = solve_bridge_excess(
        variances_0, torch.stack([variances_1, minima]), eps, beta
    )
    potential = MixturePotential(start, end, excess, end.new_zeros(len(end)), axes, eps, beta)
    return InitialPotential(potential, variances_0.sqrt(), variances_1.sqrt(), min_excess)


def _refine_source_means(
    potential: MixturePotential,
    x_0: Tensor,
    covariances: Tensor,
    masses: Tensor,
    assignment: Assignment,
    step_count: int,
) -> MixturePotential:
    """Move each `start` to the mean of its component's source samples, with the matrices fixed.

    Moving `start` by δ moves that mean by about −C S δ/ε, where C is the component's entry in
    `covariances`. Newton's step is therefore (I + C S/ε)⁻¹ times their difference.
    """
    slopes = potential.build_quadratics(0.0).build_matrices(potential.eigenvalues / potential.eps)
    if potential.axes is None:
        preconditioners = 1 / (1 + covariances * slopes)
    else:
        identity = torch.eye(x_0.shape[1], dtype=x_0.dtype, device=x_0.device)
        preconditioners = (identity + covariances @ slopes.view(covariances.shape)).inverse()
    for _ in range(step_count):
        means = compute_group_means(x_0, widen_small_groups(x_0, assignment.weights))
        errors = means - potential.start
        if potential.axes is None:
            steps = preconditioners * errors
        else:
            steps = (preconditioners * errors[:, None]).sum(2)
        potential = replace(potential, start=potential.start + steps)
        values = _evaluate_envelopes(potential, x_0)
        assignment = balance_masses(values, masses, potential.eps, assignment)
        assignment = refine_masses(values, masses, potential.eps, assignment)
        potential = replace(potential, offset=potential.offset + assignment.offset)
    return potential


def _evaluate_envelopes(potential: MixturePotential, x_0: Tensor) -> Tensor:
    """Return each component's Moreau envelope (K, n) at time 0 and the samples `x_0` (n, d)."""
    envelopes = potential.build_quadratics(0.0).build_envelopes(potential.beta)
    return potential.eps * envelopes.compute_logits(x_0.T)


def _project_covariances(covariances: Tensor, axes: Tensor | None) -> Tensor:
    """Return the variances (K, d) along `axes`. Without axes, `covariances` are variances."""
    return covariances if axes is None else ((covariances @ axes) * axes).sum(1)


def _compute_weights(potential: MixturePotential, t: float, x: Tensor) -> Tensor:
    """Return the components' weights (K, n) at time `t` and the samples `x` (n, d)."""
    return potential.build_quadratics(t).compute_weights(x.T)
