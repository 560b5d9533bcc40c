"""Project velocities into an embedding, such as UMAP, that is known only at the samples.

The embedding's Jacobian at each sample is estimated by ridge regression on its nearest neighbours.
With their centred features A (k, d) and embedding coordinates B (k, m), a velocity v maps to

    Bᵀ (A Aᵀ + λ I)⁻¹ A v.
"""

import torch
from torch import Tensor

from bridgematch.maths.neighbours import NeighbourIndex

NEIGHBOUR_COUNT = 40
RIDGE_FRACTION = 0.1  # λ, as a fraction of the mean non-zero eigenvalue of A Aᵀ
ELEMENTS_PER_BLOCK = 2**22


def project_velocity(x: Tensor, velocity: Tensor, embedding: Tensor) -> Tensor:
    """Map each sample's velocity through the local Jacobian of an embedding.

    Args:
        x: The samples, of shape (n, d).
        velocity: Their velocities, of shape (n, d).
        embedding: Their embedding coordinates, of shape (n, m).

    Returns:
        The velocities in the embedding, of shape (n, m), in float32.
    """
    x, velocity, embedding = (x - x.mean(0)).float(), velocity.float(), embedding.float()
    neighbour_count, dim = min(NEIGHBOUR_COUNT, len(x)), x.shape[1]
    block_size = ELEMENTS_PER_BLOCK // (neighbour_count * max(neighbour_count, dim)) + 1
    neighbours = NeighbourIndex(x, neighbour_count)(x)
    blocks = []
    for indices, v in zip(neighbours.split(block_size), velocity.split(block_size), strict=True):
        a, b = (z[indices] - z[indices].mean(1, keepdim=True) for z in (x, embedding))
        gram = a @ a.mT
        diagonal = gram.diagonal(dim1=1, dim2=2)
        ridge = RIDGE_FRACTION * diagonal.sum(1, keepdim=True) / min(neighbour_count, dim)
        diagonal += ridge.clamp(1e-30)
        blocks.append((torch.linalg.solve(gram, a @ v[..., None]) * b).sum(1))
    return torch.cat(blocks)
