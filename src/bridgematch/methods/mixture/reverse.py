"""Fit the reverse process of a trained mixture potential.

Y is a Schrödinger bridge, so its time reversal is the Schrödinger bridge between the swapped
endpoints. A second mixture is fitted to those by moment matching alone.
"""

import math

import torch
from torch import Tensor

from bridgematch.bridges.mixture import ReverseProcess
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.mixture.fitter import MixtureFitter, Structure, select_dtype
from bridgematch.methods.mixture.selection import StructureSearch
from bridgematch.potentials.mixture.initialisation import find_anonymous_components
from bridgematch.runtime.randomness import CPU
from bridgematch.transforms.scaling import Scaling


def fit_reverse_process(
    y_0: Tensor, y_1: Tensor, forward: MixtureFitter, forward_structure: Structure
) -> ReverseProcess:
    """Fit the bridge from `y_1` to `y_0`.

    Args:
        y_0: samples (n, d) of Y_0, in the forward model's coordinates.
        y_1: samples (m, d) of Y_1, likewise.
        forward: the forward model's fitter.
        forward_structure: the forward model's structure.

    Returns:
        The reverse process.
    """
    eps = forward.eps / forward.scaling.scale**2
    pairs = Pairs(y_1, y_0, paired=False)
    fitter = MixtureFitter(pairs, Scaling.fit(y_1, y_0), eps, forward.settings, forward.seed)
    structure = _select_structure(fitter, forward, forward_structure)
    scaling = fitter.fit_scaling(structure)
    dtype = select_dtype(pairs, scaling, eps)
    initial = fitter.initialise(structure, scaling, math.inf, dtype, is_final=True)
    potential = initial.potential.to(torch.float64)
    indices = find_anonymous_components(potential.to(CPU), scaling.normalise(y_0, 1.0).cpu())
    return ReverseProcess(potential.select_components(indices), scaling)


def _select_structure(
    fitter: MixtureFitter, forward: MixtureFitter, forward_structure: Structure
) -> Structure:
    """Return the reverse structure, without a search where the forward one settles it."""
    if forward_structure.covariance != "full":
        return StructureSearch(fitter).select(None, None)
    # Both directions describe one coupling. If it needed every component forward, it does again.
    needs_maximum = forward_structure.components >= forward.count_max_components("full") > 1
    components = None
    if needs_maximum and not (fitter.is_low_dimensional or fitter.concentric_structure):
        components = fitter.count_max_components("full")
    return StructureSearch(fitter).select("full", components)
