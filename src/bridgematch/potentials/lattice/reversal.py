"""The reverse process of a lattice potential.

Given Y_1 = z, the density of Y_0 is proportional to ν_0(y) N(z; y, ε) / h_0(y). If the density ν_0
of Y_0 is a narrow Gaussian around each of the source's atoms, that is a mixture potential.
"""

import math

import torch

from bridgematch.potentials.lattice.atoms import Atoms
from bridgematch.potentials.lattice.potential import LatticePotential
from bridgematch.potentials.mixture.potential import MixturePotential

VARIANCE_INFLATION = 2.0  # of each atom. With less, the density would oscillate between atoms.
MIN_VARIANCE, MAX_VARIANCE = 1e-12, 1.0  # as fractions of ε


def build_reverse_potential(potential: LatticePotential, source: Atoms) -> MixturePotential:
    """Build the Schrödinger bridge from Y_1 to Y_0, whose time is 1 − t.

    Args:
        potential: The forward potential of one block.
        source: The atoms of that block's source distribution.

    Returns:
        A potential with one component for each atom.
    """
    eps, beta = potential.eps, potential.beta
    y = potential.invert_bass_map(0.0, source.points)
    psi, x, hessian = potential(0.0, y)
    stretch = hessian.diagonal(dim1=1, dim2=2).clamp_min(1e-6)
    variance = VARIANCE_INFLATION * source.inertia[:, None] / potential.dim / stretch.square()
    variance = variance.clamp(MIN_VARIANCE * eps, MAX_VARIANCE * eps)
    # Dividing by h_0 = exp(u_0/ε) shifts, narrows and reweights each Gaussian.
    u, alpha = beta * (psi - y.square().sum(1) / 2), beta * (x - y)
    precision_ratio = (1 + variance * beta * (stretch - 1) / eps).clamp_min(0.5)
    variance = variance / precision_ratio
    centre, s = y - variance * alpha / eps, variance / (variance + eps)
    corrections = variance * alpha.square() / eps + eps * ((1 - s) / precision_ratio).log()
    offset = eps * source.mass.log() - u + corrections.sum(1) / 2
    return MixturePotential(centre, centre, s, offset - torch.amax(offset), None, eps, math.inf)
