"""One scale for each feature, shared by two samples so that distances between them are defined."""

from torch import Tensor


def compute_common_scale(x_0: Tensor, x_1: Tensor, standardise: bool) -> Tensor:
    """Compute the pooled standard deviation √((Var x_0 + Var x_1) / 2) of each feature.

    Args:
        x_0: One sample, of shape (n, d).
        x_1: The other, of shape (m, d).
        standardise: If false, every scale is 1, which keeps the data's own units.

    Returns:
        A float64 tensor of shape (d,). A constant feature has the scale 1.
    """
    if not standardise:
        return x_0.new_ones(x_0.shape[1:]).double()
    std = ((x_0.double().var(0, correction=0) + x_1.double().var(0, correction=0)) / 2).sqrt()
    return std.where(std > 0, 1)
