"""CPU kernels for quadratics with full matrices in many dimensions.

Two changes from `Quadratics` reduce the cost. The features hold each product y_i y_j once, in
circulant order: y_i y_(i+s mod d) for s = 0, ..., ⌊d/2⌋. And where few components have weight at a
point, only those components' matrices multiply it, so that a gradient costs O(d²), not O(K d²).
"""

import torch
from torch import Tensor

from bridgematch.potentials.mixture.quadratics import LinearOperator, Quadratics

MIN_SPARSE_DIM = 7  # In fewer dimensions, the kernels of `Quadratics` are faster.
NEGLIGIBLE_WEIGHT = {torch.float32: 1e-7, torch.float64: 1e-9}
NEWTON_WEIGHT_RATIO = 1e-2  # of a point's largest weight
# The measured costs of the sparse kernel and of a gather, in multiply-adds of the dense kernel.
SPARSE_PAIR_COST_RATIO, GATHER_COST_RATIO = 6, 40
SPARSE_COMPONENT_OVERHEAD = 200_000


def compute_circulant_features(y: Tensor) -> Tensor:
    """Compute the features (products, y, 1), with the products in circulant order.

    Args:
        y: points (d, n).

    Returns:
        The features, ((⌊d/2⌋ + 2) d + 1, n).
    """
    dim, point_count = y.shape
    shift_count = dim // 2 + 1
    doubled = torch.cat([y, y]).contiguous()
    y, shifted = doubled[:dim], doubled.unfold(0, dim, 1)[:shift_count].mT
    if y.requires_grad:
        return torch.cat([(shifted * y).flatten(0, 1), y, torch.ones_like(y[:1])])
    features = y.new_empty((shift_count + 1) * dim + 1, point_count)
    torch.mul(shifted, y, out=features[: -dim - 1].view(shifted.shape))
    features[-dim - 1 : -1], features[-1] = y, 1
    return features


def get_circulant_indices(dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the indices i and j, each ((⌊d/2⌋ + 1) d,), of the products in the features."""
    positions = torch.arange((dim // 2 + 1) * dim, device=device)
    return positions % dim, (positions + positions // dim) % dim


def _multiply_groups(matrices: Tensor, rows: Tensor, counts: list[int]) -> Tensor:
    """Multiply consecutive groups of `counts[k]` of `rows` (n, d) by symmetric matrices (K, d²)."""
    square_matrices = matrices.unflatten(1, (rows.shape[1], -1))
    return torch.cat(list(map(torch.mm, rows.split(counts), square_matrices)))


class SparseQuadratics(Quadratics):
    """`Quadratics` with full matrices, at one time, on the CPU."""

    def compute_features(self, y: Tensor) -> Tensor:
        return compute_circulant_features(y)

    def mix_gradients(self, y: Tensor, weights: Tensor) -> Tensor:
        return self.build_mixed_operator(self.hessians, weights)(y) + self._linear.T @ weights

    def build_mixed_operator(self, matrices: Tensor, weights: Tensor) -> LinearOperator:
        is_active = self._find_sparse_pairs(weights)
        if is_active is None and len(weights) > self.dim:
            # A mixed matrix for each point is then smaller than a vector for each pair.
            return super().build_mixed_operator(matrices, weights)
        pairs = _create_pairs(weights, is_active)
        return lambda v: pairs.sum_components(pairs.multiply(matrices, v))

    def multiply_selected(self, matrices: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        # Gathering a matrix for each row is cheaper than a loop over many small components.
        if GATHER_COST_RATIO * rows.numel() * self.dim < SPARSE_COMPONENT_OVERHEAD * len(matrices):
            return super().multiply_selected(matrices, indices, rows)
        order, counts = indices.argsort(), indices.bincount(minlength=len(matrices)).tolist()
        products = _multiply_groups(matrices, rows.index_select(0, order), counts)
        return torch.empty_like(products).index_copy_(0, order, products)

    def prune_weights(self, weights: Tensor) -> Tensor:
        return weights.where(weights > NEWTON_WEIGHT_RATIO * weights.amax(0), 0)

    def build_hessian_operator(
        self, y: Tensor, weights: Tensor, gradient: Tensor
    ) -> LinearOperator:
        pairs = _create_pairs(weights, self._find_sparse_pairs(weights))
        gradients = pairs.multiply(self.hessians, y) + pairs.gather_components(self._linear)
        deviations = gradients - pairs.gather_points(gradient)

        def apply_hessian(v: Tensor) -> Tensor:
            projections = (deviations * pairs.gather_points(v)).sum(-1, keepdim=True) / self.eps
            terms = pairs.multiply(self.hessians, v).addcmul(projections, deviations)
            return pairs.sum_components(terms)

        return apply_hessian

    @property
    def _linear(self) -> Tensor:
        """The gradients ∇q_k(0), (K, d)."""
        return self.coefficients[:, -self.dim - 1 : -1]

    def _get_quadratic_coefficients(self) -> Tensor:
        i, j = get_circulant_indices(self.dim, self.centre.device)
        # A square has the coefficient H_ii / 2, and a product at shift d/2 is listed twice.
        is_halved = 2 * (i - j) % self.dim == 0
        return self.hessians.index_select(1, i * self.dim + j) / (1 + is_halved)

    def _find_sparse_pairs(self, weights: Tensor) -> Tensor | None:
        """Return which of `weights` (K, n) are not negligible, or None if dense is cheaper."""
        overhead = SPARSE_COMPONENT_OVERHEAD * len(weights) / self.dim**2
        if weights.numel() > overhead + SPARSE_PAIR_COST_RATIO * weights.shape[1]:
            is_active = weights > NEGLIGIBLE_WEIGHT[weights.dtype]
            if weights.numel() > overhead + SPARSE_PAIR_COST_RATIO * is_active.count_nonzero():
                return is_active
        return None


def _create_pairs(weights: Tensor, is_active: Tensor | None) -> "_DensePairs | _SparsePairs":
    return _DensePairs(weights) if is_active is None else _SparsePairs(weights, is_active)


class _DensePairs:
    """Every (component, point) pair. A vector for each pair has the shape (n, K, d)."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights.T.contiguous().unsqueeze(1)

    def gather_points(self, v: Tensor) -> Tensor:
        """Return, for each pair, its point's column of `v` (d, n)."""
        return v.T.contiguous().unsqueeze(1)

    def gather_components(self, vectors: Tensor) -> Tensor:
        """Return, for each pair, its component's row of `vectors` (K, d)."""
        return vectors

    def multiply(self, matrices: Tensor, v: Tensor) -> Tensor:
        """Return, for each pair, its component's matrix (K, d²) times its column of `v`."""
        return (v.T @ matrices.reshape(-1, len(v)).T).unflatten(1, (-1, len(v)))

    def sum_components(self, vectors: Tensor) -> Tensor:
        """Return the weighted sum of each point's `vectors`, as columns (d, n)."""
        return torch.bmm(self.weights, vectors)[:, 0].T


class _SparsePairs:
    """The P pairs that have weight, sorted by component. A vector for each has the shape (P, d).

    The methods are those of `_DensePairs`.
    """

    def __init__(self, weights: Tensor, is_active: Tensor) -> None:
        self.components, self.points = is_active.nonzero(as_tuple=True)
        self.weights = weights[self.components, self.points].unsqueeze(1)
        self.pair_counts = self.components.bincount(minlength=len(weights)).tolist()
        self.point_count = weights.shape[1]

    def gather_points(self, v: Tensor) -> Tensor:
        return v.T.contiguous().index_select(0, self.points)

    def gather_components(self, vectors: Tensor) -> Tensor:
        return vectors.index_select(0, self.components)

    def multiply(self, matrices: Tensor, v: Tensor) -> Tensor:
        return _multiply_groups(matrices, self.gather_points(v), self.pair_counts)

    def sum_components(self, vectors: Tensor) -> Tensor:
        sums = vectors.new_zeros(self.point_count, vectors.shape[1])
        return sums.index_add_(0, self.points, vectors * self.weights).T
