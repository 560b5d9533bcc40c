"""Measure how well a bridge predicts a snapshot that it was not fitted to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.splits import MAX_HELD_OUT_COUNT
from bridgematch.data.weights import apply_growth
from bridgematch.evaluation.metrics.held_out import Metrics
from bridgematch.evaluation.sampling import sample_outputs, select_initial_samples
from bridgematch.maths.couplings import solve_exact_plan
from bridgematch.maths.distances import (
    compute_energy_distance,
    compute_wasserstein1,
    sample_mixture_baseline,
)
from bridgematch.runtime.randomness import create_generator, sample_balanced_indices, subsample


class LeaveOneOutTask:
    """The prediction of one intermediate snapshot from its two neighbours.

    Args:
        marginals: All snapshots, including the one that is left out.
        time: The time that is left out.
        seed: The seed of all draws.
        max_sample_count: The largest number of samples of each snapshot that W1 uses.
    """

    def __init__(self, marginals: Marginals, time: float, seed: int, max_sample_count: int) -> None:
        index = list(marginals.times).index(time)
        self.times: Sequence[float] = marginals.times[index - 1 : index + 2]
        self.earlier, self.left_out, self.later = marginals.snapshots[index - 1 : index + 2]
        self.seed, self.max_sample_count = seed, max_sample_count
        self.reference = self._draw_samples(self.left_out, MAX_HELD_OUT_COUNT)

    def compute_metrics(self, bridge: Bridge) -> Metrics:
        """Transport the earlier snapshot to the left-out time, and compare it with the reference.

        Args:
            bridge: A bridge that was fitted without the left-out snapshot.

        Returns:
            The `w1` and `energy_distance` of its draws, and `w1_of_means` of its conditional means.
        """
        (start, time, _), generator = self.times, create_generator(self.seed, "leave out")
        # For a fair comparison, W1 takes as many draws as the exact plan has non-zero entries.
        w1_count = sum(min(len(s), self.max_sample_count) for s in (self.earlier, self.later))
        indices = sample_balanced_indices(
            self.left_out, max(w1_count, len(self.reference)), generator
        )
        inputs = select_initial_samples(
            bridge, self.earlier, self.left_out.select_samples(indices), generator, (start, time)
        )
        draws = sample_outputs(bridge, inputs, self.seed, start=start, t=time).flatten(1)
        inputs = inputs.select_samples(torch.arange(min(len(self.earlier), self.max_sample_count)))
        means = sample_outputs(bridge, inputs, self.seed, start=start, t=time, mean=True).flatten(1)
        w1_reference = self.reference[: self.max_sample_count]
        energy_distance = compute_energy_distance(draws[: len(self.reference)], self.reference)
        return {
            "w1": compute_wasserstein1(draws[:w1_count], w1_reference),
            "w1_of_means": compute_wasserstein1(means, w1_reference),
            "energy_distance": energy_distance,
        }

    def compute_baselines(self) -> Metrics:
        """Evaluate three predictions that need no model.

        Returns:
            `w1_exact_plan`, the W1 of linear interpolation along the exact OT plan; and the energy
            distances `copy_baseline`, of the earlier snapshot, and `mix_baseline`, of a mixture of
            both neighbours.
        """
        (start, time, end), generator = self.times, create_generator(self.seed, "baselines")
        fraction = (time - start) / (end - start)
        weight = apply_growth(self.earlier.weight, self.earlier.growth, end - start)
        x_0 = self._draw_samples(self.earlier, self.max_sample_count, weight)
        x_1 = self._draw_samples(self.later, self.max_sample_count)
        i, j, masses = solve_exact_plan(x_0, x_1)
        interpolated = x_0[i].lerp(x_1[j], fraction)
        w1_reference = self.reference[: self.max_sample_count]

        earlier = self._draw_samples(self.earlier, MAX_HELD_OUT_COUNT)
        later = self._draw_samples(self.later, MAX_HELD_OUT_COUNT)
        mixture = sample_mixture_baseline(earlier, later, fraction, generator)
        mixture = subsample(mixture, MAX_HELD_OUT_COUNT, generator)
        return {
            "w1_exact_plan": compute_wasserstein1(interpolated, w1_reference, masses),
            "copy_baseline": compute_energy_distance(earlier, self.reference),
            "mix_baseline": compute_energy_distance(mixture, self.reference),
        }

    def _draw_samples(
        self, snapshot: Snapshot, max_count: int, weight: Tensor | None = None
    ) -> Tensor:
        """Return up to `max_count` equally weighted samples, flattened and in float64."""
        generator = create_generator(self.seed, "rows", len(snapshot))
        samples = snapshot.draw_samples(min(len(snapshot), max_count), generator, weight)
        return samples.x.flatten(1).double()
