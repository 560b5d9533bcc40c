"""The polynomial kernel distance of KID."""

import pytest
import torch

from bridgematch.maths.distances import compute_kernel_distance


def test_kernel_distance_matches_its_closed_form():
    x, y = torch.randn(2, 3000, 1, generator=torch.Generator().manual_seed(0))
    assert compute_kernel_distance(x, y) == pytest.approx(0, abs=0.03)
    # In one dimension it is 3 Δm1² + 3 Δm2² + Δm3², over the raw moments.
    assert compute_kernel_distance(x + 1, y) == pytest.approx(3 + 3 + 16, rel=0.2)
