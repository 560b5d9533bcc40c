"""Build `Pairs` from snapshots or from a stream's buffers, with their conditions and weights."""

import warnings
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.matched_samples import match_training_samples
from bridgematch.conditioning.network import NetworkConditions
from bridgematch.data.condition_values import build_control_values
from bridgematch.data.snapshots import Snapshot
from bridgematch.data.streams import PairStream, StreamBuffer
from bridgematch.data.weights import repeat_by_weight
from bridgematch.errors import InputError, RowWarning
from bridgematch.maths.pairs import Pairs
from bridgematch.runtime.randomness import create_generator

type Weights = tuple[Tensor | None, Tensor | None]


def build_pairs(
    conditions: Conditions | None,
    source: Snapshot,
    target: Snapshot,
    paired: bool,
    weights: Weights,
    generator: Generator,
    keep_weights: bool = False,
) -> Pairs:
    """Build the training samples of one segment.

    Args:
        conditions: the fitted conditions, if there are any.
        source: the encoded samples at the segment's start.
        target: the encoded samples at its end.
        paired: whether the two are paired by index. Pairs take the source's weights, if it has any.
        weights: the weights of `source` and of `target`, each (n,) or None.
        generator: the source of randomness.
        keep_weights: whether the method takes weights. Otherwise samples are repeated by weight.

    Returns:
        The samples. If the network takes the conditions, both sides are aligned by condition.
    """
    if any(weight is not None and not weight.any() for weight in weights):
        raise InputError("All the weights of one condition, at one time, are zero.")
    weight_0, weight_1 = weights
    if paired:
        weight_0, weight_1 = None, weight_1 if weight_0 is None else weight_0
    is_conditional = isinstance(conditions, NetworkConditions)
    # Aligned sides share one weight, which is the target's.
    if weight_0 is not None and (is_conditional or not keep_weights):
        source, weight_0 = source.select_samples(repeat_by_weight(weight_0, generator)), None
    if weight_1 is not None and not keep_weights:
        indices, weight_1 = repeat_by_weight(weight_1, generator), None
        source = source.select_samples(indices) if paired else source
        target = target.select_samples(indices)
    weight_0, weight_1 = (w if w is None else (w / w.max()).float() for w in (weight_0, weight_1))
    pairs = Pairs(source.x, target.x, paired, weight_0=weight_0, weight_1=weight_1)
    if not isinstance(conditions, NetworkConditions):
        return pairs
    return _align_by_condition(conditions, pairs, source, target, generator)


def attach_conditions(stream: PairStream, conditions: Conditions | None, seed: int) -> PairStream:
    """Return `stream`, with each buffer aligned by condition if the network takes `conditions`."""
    if not isinstance(conditions, NetworkConditions):
        return stream
    return replace(stream, build_pairs=partial(_build_buffer_pairs, conditions, seed))


def _build_buffer_pairs(
    conditions: NetworkConditions, seed: int, buffer: StreamBuffer, key: tuple[int, int]
) -> Pairs:
    assert buffer.target_conditions is not None
    if (conditions.assign_groups(buffer.target_conditions, strict=False) < 0).any():
        warnings.warn(
            "The stream has a class that its first buffers lacked, so its samples are left out. "
            "Raise `buffer`, or shuffle the stream.",
            RowWarning,
            stacklevel=2,
        )
    source = Snapshot(buffer.x_0, buffer.source_conditions)
    target = Snapshot(buffer.x_1, buffer.target_conditions)
    generator = create_generator(seed, "conditions", *key)
    return build_pairs(conditions, source, target, buffer.paired, (None, None), generator)


def _align_by_condition(
    conditions: NetworkConditions,
    pairs: Pairs,
    source: Snapshot,
    target: Snapshot,
    generator: Generator,
) -> Pairs:
    assert target.condition is not None
    target_values = conditions.canonicalise(target.condition, warn=False)
    i = j = torch.arange(len(target))
    labels = None
    if not pairs.paired:
        source_values = build_control_values(target_values[:1], len(source))
        if source.condition is not None:
            source_values = conditions.canonicalise(source.condition, warn=False)
        column_count = conditions.class_column_count
        i, j, labels = match_training_samples(source_values, target_values, column_count, generator)
    is_known = conditions.assign_groups(target_values, strict=False)[j] >= 0
    if not is_known.any():
        raise InputError(
            "The source and the target have no condition in common. Give samples that share their "
            "classes; with a stream, raise `buffer`."
        )
    i, j = i[is_known], j[is_known]
    return replace(
        pairs.select(i, j),
        labels=None if labels is None else labels[is_known],
        condition=conditions.encode(target_values[j.numpy()]),
    )
