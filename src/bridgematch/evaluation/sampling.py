"""Selection of the inputs on which a bridge is evaluated, and sampling of its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Generator, Tensor

from bridgematch.bridges.bridge import Bridge
from bridgematch.conditioning.matched_samples import sample_with_matching_conditions
from bridgematch.data.snapshots import Marginals, Snapshot
from bridgematch.data.weights import apply_growth
from bridgematch.maths.pairs import Pairs
from bridgematch.methods.populations import apply_log_growth
from bridgematch.runtime.randomness import create_generator

MIN_SUBSAMPLE_COUNT, MAX_SUBSAMPLE_NUMEL = 32, 2**16


def subsample_pairs(pairs: Pairs, seed: int, max_count: int = 1000) -> Pairs:
    """Draw a subsample that is quick to transport.

    Args:
        pairs: the samples, which are drawn by their weights. Given pairs stay together.
        seed: the seed of the selection.
        max_count: the largest number of samples. Large samples get fewer.

    Returns:
        The subsample. Unpaired source samples repeat if there are too few.
    """
    count = min(max_count, max(MIN_SUBSAMPLE_COUNT, MAX_SUBSAMPLE_NUMEL // pairs.x_0[0].numel()))
    source_generator, target_generator = (create_generator(seed, "few", side) for side in (0, 1))
    target_indices = pairs.sample_indices(True, min(count, len(pairs.x_1)), target_generator)
    source_indices = target_indices
    if not pairs.paired and pairs.condition is None:  # A condition applies to both sides of a pair.
        source_indices = pairs.sample_indices(False, count, source_generator)
    return replace(pairs.select(source_indices, target_indices), weight_0=None, weight_1=None)


def select_initial_samples(
    bridge: Bridge,
    origin: Snapshot,
    like: Snapshot,
    generator: Generator,
    span: Sequence[float] | None = None,
) -> Snapshot:
    """Draw inputs whose outputs should be distributed like a reference sample.

    Args:
        bridge: the fitted bridge.
        origin: the samples to draw from, in proportion to their weights and their growth.
        like: the reference, whose size and, as far as possible, mix of conditions are matched.
        generator: the source of the selection.
        span: the first and last time of the growth; by default, those of the bridge.

    Returns:
        `len(like)` samples of `origin`.
    """
    start, end = span or (bridge.times[0], bridge.times[-1])

    def compute_weights(samples: Snapshot) -> Tensor | None:
        weights = apply_growth(samples.weight, samples.growth, end - start)
        if not bridge.growth_models:
            return weights
        growth = bridge.growth(samples.x, end, start=start, condition=samples.condition, seed=0)
        return apply_log_growth(weights, growth.double().log())

    conditions = bridge.piecewise_model.conditions
    if conditions is None or origin.condition is None or like.condition is None:
        return origin.draw_samples(len(like), generator, compute_weights(origin))
    return sample_with_matching_conditions(conditions, origin, like, compute_weights, generator)


def sample_outputs(bridge: Bridge, inputs: Snapshot, seed: int, **options: Any) -> Tensor:
    """Sample one output for each input, under that input's condition.

    Args:
        bridge: the fitted bridge. With a noise source, new noise replaces the inputs' values.
        inputs: the initial samples.
        seed: the seed of the noise.
        **options: options of `Bridge.transport`.

    Returns:
        The outputs, (len(inputs), ...).
    """
    if inputs.condition is not None:
        options["condition"] = inputs.condition
    if bridge.noise_source:
        options = {k: v for k, v in options.items() if k not in ("start", "t", "check_range")}
        return bridge.generate_tensor(len(inputs), seed=seed, **options)
    # A `RangeWarning` about held-out samples would tell the user nothing.
    options.setdefault("check_range", bridge.input_ranges is None)
    outputs: Tensor = bridge.transport(inputs.x, seed=seed, **options)
    return outputs


def is_weighted(bridge: Bridge, marginals: Marginals) -> bool:
    """Return whether samples are drawn by weight, so that a classifier could memorise repeats."""
    weights = (values for s in marginals.snapshots for values in (s.weight, s.growth))
    return bool(bridge.growth_models) or any(values is not None for values in weights)


def get_column_name(bridge: Bridge, index: int) -> str:
    """Return the name of the feature at `index`, or "column <index>" if it has none."""
    names = bridge.layout.columns or bridge.layout.feature_names
    return names[index] if names else f"column {index}"
