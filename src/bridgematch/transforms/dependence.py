"""Joint structure that per-column normal scores would hide from a model: gaps and joint tails."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.special import ndtr

MIN_INTERVAL_SIZE = 10  # rows in one density estimate
SCORE_STEP = 0.1  # between density estimates, in normal scores
MIN_DENSITY_RATIO = 10  # between the modes on both sides of a gap, and the gap
TAIL_DEGREES = (3.0, 4.0, 6.0)  # the degrees of freedom of the candidate t copulas
NEAR_NORMAL_DEGREES = 12.0
MIN_ROWS_PER_COLUMN, MIN_COPULA_ROWS, MAX_COPULA_ROWS, MAX_COPULA_COLUMNS = 100, 1000, 4000, 128


def find_gaps(sorted_x: Tensor) -> Tensor:
    """Find the low-density intervals between the modes of one column.

    Args:
        sorted_x: The column's values (n,), in increasing order.

    Returns:
        The midpoints (k,) of the gaps, in increasing order.
    """
    count = len(sorted_x)
    scores = torch.arange(-5, 5, SCORE_STEP, dtype=torch.float64)
    ranks = [0]
    for rank in (ndtr(scores) * count).long().tolist():
        if ranks[-1] + MIN_INTERVAL_SIZE <= rank < count - MIN_INTERVAL_SIZE:
            ranks.append(rank)
    ranks.append(count - 1)
    edges = sorted_x[ranks]
    spacings = edges.diff() / sorted_x.new_tensor(ranks).diff()  # inversely related to the density
    min_left, min_right = spacings.cummin(0).values, spacings.flip(0).cummin(0).values.flip(0)
    is_gap = spacings > MIN_DENSITY_RATIO * min_left.maximum(min_right)
    changes = torch.nn.functional.pad(is_gap.long(), (1, 1)).diff()
    return (edges[changes > 0] + edges[changes < 0]) / 2


def estimate_tail_degrees(x: Tensor) -> float:
    """Select the degrees of freedom of a Student-t copula by maximum likelihood.

    Args:
        x: Rows (n, d).

    Returns:
        One of `TAIL_DEGREES`. It is inf if the copula is nearly normal, or if there are too few
        rows for a model to learn joint tails.
    """
    dim = x.shape[1]
    has_enough_rows = len(x) >= max(MIN_COPULA_ROWS, MIN_ROWS_PER_COLUMN * dim)
    if not (has_enough_rows and 1 < dim <= MAX_COPULA_COLUMNS):
        return math.inf
    ranks = x[:: len(x) // MAX_COPULA_ROWS + 1].argsort(0).argsort(0).cpu().numpy()
    probabilities = (np.arange(len(ranks)) + 0.5) / len(ranks)

    def compute_log_likelihood(degrees: float) -> float:
        def compute_log_density(squared_norms: np.ndarray, dim: int) -> np.ndarray:
            constant = special.gammaln((degrees + dim) / 2) - special.gammaln(degrees / 2)
            return constant - (degrees + dim) / 2 * np.log1p(squared_norms / degrees)

        z = special.stdtrit(degrees, probabilities)[ranks]
        correlation = np.corrcoef(z.T) * (1 - 1e-6) + 1e-6 * np.eye(dim)
        squared_norms = (np.linalg.solve(correlation, z.T).T * z).sum(1)
        joint = compute_log_density(squared_norms, dim) - np.linalg.slogdet(correlation)[1] / 2
        return float((joint - compute_log_density(z**2, 1).sum(1)).mean())

    best = max((*TAIL_DEGREES, NEAR_NORMAL_DEGREES), key=compute_log_likelihood)
    return best if best in TAIL_DEGREES else math.inf


def convert_to_normal_scores(z: Tensor, degrees: float) -> Tensor:
    """Convert values of a unit-variance Student-t distribution to normal scores.

    Args:
        z: The values, of any shape.
        degrees: The degrees of freedom, above 2.

    Returns:
        The standard normal values at the same quantiles, with the shape of `z`.
    """
    lower_tail = -z.abs().cpu().numpy() * math.sqrt(degrees / (degrees - 2))
    return -z.sign() * torch.from_numpy(special.ndtri(special.stdtr(degrees, lower_tail))).to(z)
