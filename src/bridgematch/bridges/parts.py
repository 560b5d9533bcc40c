"""Extracting the bridge of one condition and one interval, between latents."""

from typing import Any

from bridgematch.bridges.components import BridgeComponents
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.segment_conditions import bind_effects, bind_network_condition
from bridgematch.conditioning.inputs import read_input_conditions
from bridgematch.conditioning.shared import SharedConditions
from bridgematch.errors import InputError


def extract_segment(
    bridge: BridgeComponents, condition: Any, start: float | None, covariates: Any
) -> Segment:
    """Select one segment, and fix its condition.

    Args:
        bridge: The bridge.
        condition: One class, if the bridge was fitted with classes.
        start: The observed time at which the interval starts. By default, the first.
        covariates: One value of the covariates, if the bridge was fitted with any.

    Returns:
        A segment that needs no condition.
    """
    model = bridge.piecewise_model
    interval = 0 if start is None else model.get_time_index(start)
    if interval == len(model.times) - 1:
        raise InputError(
            f"No interval starts at the last time, {start:g}. Set start to an earlier one."
        )
    values = read_input_conditions(model.conditions, None, 1, condition, covariates)
    if model.conditions is None or values is None:
        return model.segments[0][interval]
    group = int(model.conditions.assign_groups(values))
    segment = model.segments[group][interval]
    if (network_condition := model.encode_condition(values)) is not None:
        return bind_network_condition(segment, network_condition)
    if isinstance(model.conditions, SharedConditions):
        mean = segment.scaling.source_mean[None]
        effects = model.conditions.compute_fixed_effects(values, group, interval, mean)
        return bind_effects(segment, effects)
    return segment
