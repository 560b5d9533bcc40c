"""Gaussian-process regression of noisy means y (M, D) on their conditions p.

    y_m = mean + f(p_m) + N(0, I / precision_m),     f · axis_j ~ GP(0, amplitude_j k_θ)

Each principal axis of the means has its own amplitude, so an effect along a few axes is kept while
noise along the others is dropped. θ and the amplitudes maximise the marginal likelihood.

Many points are split into blocks, by the value of the factor that has the most values, so the cost
is linear in M. A value that is in no block gets the blocks' average. One amplitude would shrink a
few strong effects among many null ones, so large residuals are fitted again in further blocks.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bridgematch.conditioning.effects.kernel import CLASS, EMBEDDING, WARP, ConditionSpace
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, subsample

BLOCK_SIZE, CLASS_BLOCK_SIZE, SEARCH_BLOCK_SIZE = 1200, 300, 300  # points
MAX_SEARCH_AXES, MAX_SEARCH_EVALUATIONS = 12, 30
# Under this prior on θ, an effect that the data cannot determine, as with two doses, is linear.
PRIOR_MEAN, PRIOR_STD = (0.0, 1.0, -3.0, 0.0, -4.0), (4.0, 4.0, 4.0, 1.0, 2.0)
THETA_BOUNDS = (-9, 9), (-9, 9), (-9, 9), (-3.5, 3), (-6, 12)
MIN_LOG_BAYES_FACTOR = 2.0  # in nats, for an axis to have any effect
MAX_LOG_SPACED_MEDIAN = 0.25  # of a covariate's range; a lower median suggests log-spaced values
OUTLIER_FALSE_POSITIVE_RATE = 0.1  # per fit
MAX_KERNEL_NUMEL = 2**20


@dataclass(frozen=True)
class Regression:
    """A fitted posterior mean.

    Attributes:
        theta: the kernel's hyperparameters, (F, 5).
        mean: the constant term, (D,).
        point_indices: the points that have coefficients, (R,).
        block_indices: the block of each of those, (R,).
        coefficients: the kernel expansion's weights, (R, D).
        block_weights: each block's weight in the prediction for an unseen value, (B,).
        block_factor: the factor by whose values the points are split into blocks.
    """

    theta: Tensor
    mean: Tensor
    point_indices: Tensor
    block_indices: Tensor
    coefficients: Tensor
    block_weights: Tensor
    block_factor: Tensor

    @classmethod
    def from_constant(cls, space: ConditionSpace, mean: Tensor) -> "Regression":
        """Return the regression that predicts `mean` (D,) everywhere in `space`."""
        theta = mean.new_tensor(PRIOR_MEAN).repeat(len(space.factor_types), 1)
        empty = torch.arange(0)
        return cls(theta, mean, empty, empty, mean[None][:0], mean[:0], torch.tensor(0))

    @classmethod
    def fit(
        cls, space: ConditionSpace, points: Tensor, y: Tensor, precision: Tensor
    ) -> "Regression":
        """Fit the hyperparameters and the posterior mean.

        Args:
            space: the factors of the conditions.
            points: distinct conditions, (M, C).
            y: the observed means, (M, D).
            precision: their inverse noise variances, (M,). A point with 0 is ignored.

        Returns:
            The fitted regression.
        """
        observed = (precision > 0).nonzero()[:, 0]
        mean = precision[observed] @ y[observed] / precision.sum().clamp_min(1e-300)
        model = cls.from_constant(space, mean)
        if len(observed) < 2:
            return model
        factor_keys, y, theta = space.hash_factors(points), y - mean, model.theta
        block_factor = torch.tensor([len(k.unique()) for k in factor_keys[observed].T]).argmax()
        keys, has_only_classes = factor_keys[:, block_factor], (space.factor_types == CLASS).all()
        block_size = CLASS_BLOCK_SIZE if has_only_classes else BLOCK_SIZE
        problem = _Problem(space, points, y, precision)
        if len(space.factor_types) > 1 or not has_only_classes:
            theta = problem.optimise_theta(
                _split_blocks(observed, keys, SEARCH_BLOCK_SIZE)[0], theta
            )
        model, residuals = replace(model, theta=theta, block_factor=block_factor), y.clone()
        for block in _split_blocks(observed, keys, block_size):
            coefficients, residuals[block] = problem.solve_block(block, theta)
            model = model._append_block(block, coefficients, len(block) / len(observed))
        is_outlier = _find_outliers(residuals[observed], precision[observed])
        outliers = observed[torch.isin(keys[observed], keys[observed][is_outlier])]
        for block in _split_blocks(outliers, keys, block_size):
            coefficients, _ = replace(problem, y=residuals).solve_block(block, theta)
            model = model._append_block(block, coefficients, 0.0)
        return model

    @property
    def is_constant(self) -> bool:
        """Whether the prediction is the same for every condition."""
        return not self.coefficients.any()

    def predict(self, space: ConditionSpace, points: Tensor, queries: Tensor) -> Tensor:
        """Evaluate the posterior mean.

        Args:
            space: the space that was passed to `fit`.
            points: the points that were passed to `fit`.
            queries: conditions, (n, C).

        Returns:
            Predictions, (n, D).
        """
        predictions = self.mean.repeat(len(queries), 1)
        if self.is_constant:
            return predictions
        support = points[self.point_indices]
        query_keys, keys = (space.hash_factors(p)[:, self.block_factor] for p in (queries, support))
        is_unseen = ~torch.isin(query_keys, keys)
        for block, block_weight in enumerate(self.block_weights.tolist()):
            in_block = self.block_indices == block
            weight = torch.isin(query_keys, keys[in_block]) + block_weight * is_unseen.double()
            for rows in weight.nonzero()[:, 0].split(MAX_KERNEL_NUMEL // int(in_block.sum()) + 1):
                kernel = space.compute_kernel(queries[rows], support[in_block], self.theta)
                predictions[rows] += weight[rows, None] * (kernel @ self.coefficients[in_block])
        return predictions

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields, by stored key."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Regression":
        """Return the regression whose `get_tensors` gave `tensors`."""
        return cls(**{name: tensors[key] for name, key in _STORED_KEYS.items()})

    def _append_block(self, indices: Tensor, coefficients: Tensor, weight: float) -> "Regression":
        if not coefficients.any() and not weight:
            return self
        block = torch.full_like(indices, len(self.block_weights))
        return replace(
            self,
            point_indices=torch.cat([self.point_indices, indices]),
            block_indices=torch.cat([self.block_indices, block]),
            coefficients=torch.cat([self.coefficients, coefficients]),
            block_weights=torch.cat([self.block_weights, self.block_weights.new_tensor([weight])]),
        )


_STORED_KEYS = {
    "theta": "theta",
    "mean": "mean",
    "point_indices": "rows",
    "block_indices": "blocks",
    "coefficients": "coefficients",
    "block_weights": "shares",
    "block_factor": "key",
}


@dataclass(frozen=True)
class _Problem:
    """Centred observations y (M, D) at `points`, with their precisions."""

    space: ConditionSpace
    points: Tensor
    y: Tensor
    precision: Tensor

    def solve_block(self, block: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients and the residuals of the points at the indices `block`."""
        root_precision, y, axes, shrinkage = self._whiten_block(block)
        eigenvalues, eigenvectors = _decompose_kernel(self._compute_kernel(block, theta))
        projections = eigenvectors.T @ y
        amplitude, _, log_bayes_factor = _fit_amplitudes(eigenvalues, projections * shrinkage)
        amplitude = amplitude * (log_bayes_factor > MIN_LOG_BAYES_FACTOR)
        solution = eigenvectors @ (projections / (1 + eigenvalues[:, None] * amplitude))
        return (root_precision * solution * amplitude) @ axes, (solution / root_precision) @ axes

    def optimise_theta(self, block: Tensor, initial: Tensor) -> Tensor:
        """Return the most probable θ, from an unwarped start and possibly a warped one."""
        from scipy.optimize import minimize  # It is slow to import.

        _, y, _, shrinkage = self._whiten_block(block)
        y, prior_std = (y * shrinkage)[:, :MAX_SEARCH_AXES], initial.new_tensor(PRIOR_STD)
        y = y[:, y.square().sum(0) > len(block) + math.sqrt(2 * len(block))]
        if not y.numel():
            return initial

        def compute_loss(flat_theta: np.ndarray, prior_mean: Tensor) -> tuple[float, np.ndarray]:
            theta = torch.tensor(flat_theta).view_as(initial).requires_grad_()
            kernel = self._compute_kernel(block, theta)
            eigenvalues, eigenvectors = _decompose_kernel(kernel.detach())
            projections = eigenvectors.T @ y
            amplitude, losses, _ = _fit_amplitudes(eigenvalues, projections)
            inverse = 1 / (1 + eigenvalues[:, None] * amplitude)
            solution = eigenvectors @ (projections * inverse)
            trace_term = (eigenvectors * (inverse @ amplitude)) @ eigenvectors.T
            kernel_gradient = trace_term - solution * amplitude @ solution.T
            prior = ((theta - prior_mean) / prior_std).square().sum() / 2
            (gradient,) = torch.autograd.grad((kernel * kernel_gradient).sum() / 2 + prior, theta)
            return float(losses.sum() + prior.detach()), gradient.flatten().numpy()

        warped = self._warp_log_spaced_factors(initial)
        evaluations = MAX_SEARCH_EVALUATIONS
        options = {"maxfun": evaluations, "maxiter": evaluations, "ftol": 1e-5, "maxls": 6}
        with torch.enable_grad():
            results = [
                minimize(
                    compute_loss,
                    start.flatten().numpy(),
                    (start,),
                    jac=True,
                    bounds=THETA_BOUNDS * len(start),
                    options=options,
                )
                for start in ([initial] if warped.equal(initial) else [initial, warped])
            ]
        return torch.tensor(min(results, key=lambda result: result.fun).x).view_as(initial)

    def _warp_log_spaced_factors(self, theta: Tensor) -> Tensor:
        theta = theta.clone()
        for f, (factor_type, columns) in enumerate(self.space.factor_columns):
            if factor_type not in (CLASS, EMBEDDING):
                low, high = self.space.statistics[:2, columns]
                median = float((self.points[:, columns].unique().median() - low) / (high - low))
                if 0 < median < MAX_LOG_SPACED_MEDIAN:
                    theta[f, WARP] = min(-2 * math.log(median), 10)
        return theta

    def _compute_kernel(self, block: Tensor, theta: Tensor) -> Tensor:
        points, root = self.points[block], self.precision[block].sqrt()
        return self.space.compute_kernel(points, points, theta) * root[:, None] * root

    def _whiten_block(self, block: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return √precision, y at unit noise on its principal axes, those axes, and a shrinkage.

        The leading axes of pure noise have a squared singular value of up to (√M + √(D − 1))², not
        M. The shrinkage removes that selection bias before an axis is tested for an effect.
        """
        root_precision = self.precision[block, None].sqrt()
        u, singular, axes = torch.linalg.svd(root_precision * self.y[block], full_matrices=False)
        dim = self.y.shape[1]
        bias = (dim - 1) + 2 * math.sqrt(len(block) * (dim - 1))
        shrinkage = (1 - bias / singular.square().clamp_min(1e-300)).clamp_min(0).sqrt()
        return root_precision, u * singular, axes, shrinkage


def _decompose_kernel(kernel: Tensor) -> tuple[Tensor, Tensor]:
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    return eigenvalues.where(eigenvalues > 1e-13 * eigenvalues[-1], 0), eigenvectors


def _fit_amplitudes(eigenvalues: Tensor, projections: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each axis's best amplitude, its negative log-likelihood and its log Bayes factor."""
    grid = torch.arange(-4, 30, 0.1, dtype=eigenvalues.dtype).exp() / eigenvalues[-1]
    variances, squares = 1 + grid[:, None] * eigenvalues, projections.square()
    losses = (variances.log().sum(1, keepdim=True) + variances.reciprocal() @ squares) / 2
    min_losses, best = losses.min(0)
    return grid[best], min_losses, squares.sum(0) / 2 - min_losses


def _find_outliers(residuals: Tensor, precision: Tensor) -> Tensor:
    """Return a mask (M,) of the residuals (M, D) that fail a Bonferroni-corrected χ² test."""
    from scipy.stats import chi2  # It is slow to import.

    threshold = chi2.isf(OUTLIER_FALSE_POSITIVE_RATE / len(residuals), residuals.shape[1])
    return precision * residuals.square().sum(1) > threshold


def _split_blocks(indices: Tensor, keys: Tensor, size: int) -> list[Tensor]:
    """Split `indices` at random into blocks of about `size`, keeping equal `keys` together."""
    if not len(indices):
        return []
    unique_keys, inverse = keys[indices].unique(return_inverse=True)
    block_count = min(-(-len(indices) // size), len(unique_keys))
    order = sample_balanced_indices(unique_keys, len(unique_keys), create_generator(0, "blocks"))
    blocks = order[inverse] % block_count
    return [
        subsample(indices[blocks == b], 2 * size, create_generator(0, "block"))
        for b in range(block_count)
    ]
