"""Coupling error against bridges that are known exactly.

A mixture potential transports a source to a target whose bridge is that potential. The metric is
cBW²-UVP (Gushchin et al. 2023): the squared Bures–Wasserstein distance between the learned and the
true distribution of X_1 given x, averaged over x, as a percentage of the target's total variance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Generator, Tensor

from bridgematch.errors import lookup_option
from bridgematch.maths.gaussian import compute_moments, compute_squared_bures_distance
from bridgematch.potentials.mixture.potential import MixturePotential
from bridgematch.research.batch import Case
from bridgematch.research.benchmarks.suite import (
    Row,
    Suite,
    SuiteSettings,
    build_case_grid,
    create_panels,
    get_method_defaults,
    run_timed_fit,
)
from bridgematch.runtime.randomness import create_generator

NUMEL_PER_START = 2**17  # draws times dimensions
MIN_DRAW_COUNT, MAX_DRAW_COUNT = 1000, 8192
# The component count, and whether the data is rotated away from the components' axes
PAIRS = {"gaussian": (1, True), "mixture": (5, False), "turned_mixture": (5, True)}


@dataclass(frozen=True)
class KnownPair:
    """N(0, I) and its image under a mixture potential, whose bridge is that potential."""

    potential: MixturePotential
    rotation: Tensor
    generator: Generator

    @classmethod
    def from_case(cls, case: Case) -> "KnownPair":
        """Draw a random potential with the `pair`, `dim`, `eps`, `beta` and `seed` of `case`."""
        (components, is_rotated), dim = lookup_option("pair", case["pair"], PAIRS), case["dim"]
        generator = create_generator(case["seed"], "known bridge", dim)
        directions, widths, *matrix = (
            torch.randn(count, dim, generator=generator, dtype=torch.float64)
            for count in (components, components, dim)
        )
        end, excess = 2 * torch.nn.functional.normalize(directions), 0.5 * (0.3 * widths).exp()
        potential = MixturePotential(
            0 * end, end, excess, end.new_zeros(components), None, case["eps"], case["beta"]
        )
        axes = torch.linalg.qr(*matrix)[0] if is_rotated else torch.eye(dim, dtype=torch.float64)
        return cls(potential, axes, generator)

    def sample_source(self, rows: int) -> Tensor:
        """Return source samples (rows, dim)."""
        return torch.randn(rows, len(self.rotation), generator=self.generator, dtype=torch.float64)

    def transport(self, x: Tensor) -> Tensor:
        """Sample the true bridge's endpoint for each row of `x`."""
        return self._sample_endpoints(self.potential.invert_bass_map(0.0, x @ self.rotation.T))

    def _sample_endpoints(self, y_0: Tensor) -> Tensor:
        """Return X_1 (n, dim) in the data's axes, given Y_0 (n, dim) in the potential's."""
        y_1 = self.potential.sample_endpoint(y_0, self.generator)
        return self.potential.apply_bass_map(1.0, y_1) @ self.rotation

    def estimate_error(
        self, draw: Callable[[Tensor], Tensor], target: Tensor, starts: int = 100
    ) -> Row:
        """Estimate the cBW²-UVP of a sampler.

        Args:
            draw: Maps initial points (n, dim) to terminal samples.
            target: Target samples, whose total variance normalises the metric.
            starts: The number of initial points to average over.

        Returns:
            The metric, its value between two true samples, and their difference, `excess`.
        """
        draw_count = min(max(NUMEL_PER_START // len(self.rotation), MIN_DRAW_COUNT), MAX_DRAW_COUNT)
        distances = []
        for x in self.sample_source(starts):
            y_0 = self.potential.invert_bass_map(0.0, x[None] @ self.rotation.T)
            learned = compute_moments(draw(x.expand(draw_count, -1)))
            baseline, expected = (
                compute_moments(self._sample_endpoints(y_0.expand(draw_count, -1)))
                for _ in range(2)
            )
            distances.append(
                [
                    float(compute_squared_bures_distance(*moments, *expected))
                    for moments in (learned, baseline)
                ]
            )
        raw, floor = (100 * torch.tensor(distances).mean(0) / target.var(0).sum()).tolist()
        return {"cbw_uvp": raw, "cbw_uvp_floor": floor, "excess": raw - floor}


def select_true_beta(case: Case, beta: float) -> float:
    """Return `beta`, or infinity if the case's method supports no finite β."""
    has_finite_beta = math.isfinite(get_method_defaults(case).get("beta", math.inf))
    return beta if has_finite_beta else math.inf


def _build_cases(suite: SuiteSettings) -> list[Case]:
    cases = build_case_grid(suite, pair=suite.targets, dim=suite.dims, eps=suite.noise_levels)
    return [
        case
        | {
            "beta": select_true_beta(case, suite.beta),
            "rows": suite.rows,
            "starts": suite.starts,
            "settings": suite.shared or {},
        }
        for case in cases
    ]


def run_case(case: Case) -> Row:
    """Fit one known pair, and return its cBW²-UVP and the seconds of fitting."""
    pair = KnownPair.from_case(case)
    source, target = (
        pair.sample_source(case["rows"]),
        pair.transport(pair.sample_source(case["rows"])),
    )
    settings = {"beta": case["beta"]} if math.isfinite(case["beta"]) else {}
    bridge, seconds = run_timed_fit(
        source, target, case, eps=case["eps"], **settings | case.get("settings", {})
    )
    seeds = iter(range(case["starts"]))
    error = pair.estimate_error(
        lambda x: bridge.transport(x, seed=next(seeds)), target, case["starts"]
    )
    return error | {"fit_seconds": seconds}


def _plot_error_by_dimension(results: pd.DataFrame) -> Figure:
    figure, panels = create_panels(results, "pair")
    for axes, rows in panels:
        for (method, eps), runs in rows.groupby(["method", "eps"]):
            means = runs.groupby("dim").excess.mean()
            axes.plot(means.index.astype(str), means, "o-", label=f"{method}, ε = {eps:g}")
        axes.set(xlabel="dimensions", ylabel="cBW²-UVP over its floor (%)")
    panels[0][0].legend(fontsize=7)
    return figure


TRUTH = Suite(
    _build_cases, run_case, ("pair", "dim", "eps", "method", "beta"), _plot_error_by_dimension
)
