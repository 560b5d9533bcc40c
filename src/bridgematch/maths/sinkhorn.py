"""Sinkhorn's algorithm: offsets a (m,) for which softmax((values + a)/ε) has given column masses.

The offsets are kept in the log domain, so nothing underflows at small ε. Each round takes one
log-domain step, followed by cheap scaling steps on the resulting kernel. The regularisation is
annealed down to ε.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bridgematch.errors import NumericalError

DEFAULT_SCALING_STEPS = 25
ANNEALING_FACTOR = 3
CONVERGENCE_TEST_INTERVAL = 3  # scaling steps
MIN_PROBABILITY = 1e-20  # keeps the kernel positive, and clear of slow subnormal numbers


def iterate_sinkhorn(
    values: Tensor,
    mass: Tensor,
    eps: float,
    temperature: float,
    offset: Tensor | None = None,
    scaling_steps: int = DEFAULT_SCALING_STEPS,
    tolerance: float = 0.0,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Iterate Sinkhorn rounds indefinitely.

    Args:
        values: negated costs (n, m), or a batch of independent problems (b, n, m).
        mass: the column masses, (m,).
        eps: the regularisation ε.
        temperature: the first round's regularisation, which decreases to `eps`.
        offset: the initial offsets, (m,) or (b, m).
        scaling_steps: the number of scaling steps in each round.
        tolerance: if positive, a round ends early once the column masses' absolute errors sum to
            less. That test is the only host synchronisation.

    Yields:
        For each round at ε, its plan, shaped like `values`, and the offsets for the next round.
    """
    if not math.isfinite(temperature):
        raise NumericalError("Cannot run Sinkhorn's algorithm on NaN or infinite costs.")
    offset = -values.mean(-2) if offset is None else offset
    row_count = values.shape[-2]
    demand = row_count * mass
    while True:
        temperature = max(temperature, eps)
        plan = (values + offset[..., None, :]).div_(temperature).softmax(-1)
        plan = plan.clamp_min_(MIN_PROBABILITY).div_(row_count)
        scaling, transposed_plan = torch.ones_like(offset), plan.mT
        for step in range(1, scaling_steps + 1):
            row_scaling = _multiply_vectors(scaling, transposed_plan).reciprocal()
            previous, scaling = scaling, demand / _multiply_vectors(row_scaling, plan)
            is_tested = tolerance > 0 and step % CONVERGENCE_TEST_INTERVAL == 0
            if is_tested and ((previous / scaling - 1).abs() @ mass).max() < tolerance:
                break
        offset = offset + temperature * scaling.log()
        if temperature == eps:
            yield plan, offset
        temperature /= ANNEALING_FACTOR


def _multiply_vectors(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Return the vector-matrix product, of one pair or of each pair in a batch."""
    if matrices.ndim == 2:
        return matrices.mT @ vectors
    return torch.bmm(vectors[:, None], matrices)[:, 0]
