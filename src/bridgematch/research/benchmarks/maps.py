"""Pairs whose optimal map T* is known (Korotin et al. 2021).

L2-UVP = 100 E |T(x) − T*(x)|² / Var(target), and the same for the inverse on the source.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bridgematch.errors import InputError, add_error_context
from bridgematch.maths.gaussian import compute_bridge_matrix, compute_moments
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    run_timed_fit,
)

ARRAY_NAMES = "source", "target", "test_source", "test_mapped"


def _build_cases(suite: SuiteSettings) -> list[Case]:
    files = {dim: (suite.maps or Path()).absolute() / f"w2_{dim}.npz" for dim in suite.dims}
    if suite.maps is None or not all(file.is_file() for file in files.values()):
        raise InputError(f"Give maps=DIRECTORY, with {', '.join(f.name for f in files.values())}.")
    cases = build_case_grid(suite, dim=suite.dims)
    settings = suite.shared or {}
    return [case | {"file": str(files[case["dim"]]), "settings": settings} for case in cases]


def run_case(case: Case) -> Row:
    """Fit one pair, and return the L2-UVP of the map, its mean, its inverse and a linear map."""
    with add_error_context(case["file"]), np.load(case["file"]) as file:
        source, target, x, y = (torch.from_numpy(file[name]).double() for name in ARRAY_NAMES)
    (mean_0, cov_0), (mean_1, cov_1) = compute_moments(source), compute_moments(target)
    bridge, seconds = run_timed_fit(source, target, case, **case.get("settings", {}))

    def compute_uvp(outputs: Tensor, expected: Tensor, covariance: Tensor) -> float:
        return float(100 * (outputs - expected).square().sum(1).mean() / covariance.trace())

    return {
        "l2_uvp": compute_uvp(bridge.transport(x, seed=case["seed"]), y, cov_1),
        "mean_l2_uvp": compute_uvp(bridge.transport(x, mean=True, seed=case["seed"]), y, cov_1),
        "inverse_l2_uvp": compute_uvp(
            bridge.transport(y, reverse=True, seed=case["seed"]), x, cov_0
        ),
        "linear_l2_uvp": compute_uvp(
            (x - mean_0) @ compute_bridge_matrix(cov_0, cov_1, 0.0) + mean_1, y, cov_1
        ),
        "fit_seconds": seconds,
    }


MAPS = Suite(_build_cases, run_case, ("dim", "method"))
