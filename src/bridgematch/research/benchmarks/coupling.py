"""The coupling at small β, from N(0, I) to a product of 1-D distributions, against a grid solver.

A task is one of those distributions, or `product`, which uses each twice and is randomly rotated.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from scipy.stats import special_ortho_group

from bridgematch.errors import lookup_option
from bridgematch.maths.distances import compute_ks_distances
from bridgematch.potentials.line_bridge import Array, LineBridge
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    run_timed_fit,
)

EPS, TOLERANCE = 1.0, 2e-3
# Each has mean 0, so that a translation adds nothing to its cost.
TARGET_SAMPLERS: dict[str, Callable[[int, Generator], Array]] = {
    "two_bumps": lambda n, rng: rng.choice([-2, 2], n) + 0.3 * rng.normal(size=n),
    "three_blocks": lambda n, rng: (
        rng.choice([-3, 0, 4], n, p=[0.2, 0.5, 0.3]) - 1.1 + rng.random(n)
    ),
    "exponential": lambda n, rng: 1.5 * (rng.exponential(size=n) - 1),
    "lognormal": lambda n, rng: 2 * (rng.lognormal(0, 0.6, n) - np.exp(0.18)),
    "student": lambda n, rng: 1.5 * rng.standard_t(5, n),
}
TASKS = {name: [name] for name in TARGET_SAMPLERS} | {"product": 2 * list(TARGET_SAMPLERS)}


def _build_cases(suite: SuiteSettings) -> list[Case]:
    cases = build_case_grid(suite, task=suite.tasks, beta=suite.betas)
    return [case | {"rows": suite.rows} for case in cases]


def run_case(case: Case) -> Row:
    """Fit one case, and return each error's maximum over the product's unrotated axes."""
    marginal_names, rng = (
        lookup_option("task", case["task"], TASKS),
        np.random.default_rng(case["seed"]),
    )
    rotation = (
        special_ortho_group.rvs(len(marginal_names), random_state=rng)
        if len(marginal_names) > 1
        else np.eye(1)
    )
    source, test_source = rng.normal(size=(2, case["rows"], len(marginal_names)))
    target, test_target = (
        np.stack([TARGET_SAMPLERS[name](len(source), rng) for name in marginal_names], 1)
        for _ in range(2)
    )
    bridge, seconds = run_timed_fit(
        source @ rotation, target @ rotation, case, eps=EPS, beta=case["beta"]
    )
    references = [
        LineBridge.solve(x_0, x_1, EPS, case["beta"], TOLERANCE)
        for x_0, x_1 in zip(source.T, target.T, strict=True)
    ]
    mean_inputs = test_source[:10_000]
    means = np.stack(
        [reference.compute_mean(x) for reference, x in zip(references, mean_inputs.T, strict=True)],
        1,
    )
    mean_errors = bridge.transport(mean_inputs @ rotation, mean=True) @ rotation.T - means
    outputs = bridge.transport(test_source @ rotation, seed=case["seed"]) @ rotation.T
    cost, optimality = sum(reference.cost for reference in references), bridge.optimality
    return {
        "mean_error": float((np.sqrt(np.square(mean_errors).mean(0)) / target.std(0)).max()),
        "cost_error": abs(optimality["cost"] / cost - 1),
        "ks": float(
            compute_ks_distances(torch.from_numpy(outputs), torch.from_numpy(test_target)).max()
        ),
        "true_cost": cost,
        "cost": optimality["cost"],
        "lower_bound": optimality["lower_bound"],
        "fit_seconds": seconds,
    }


COUPLING = Suite(_build_cases, run_case, ("task", "method", "beta"))
