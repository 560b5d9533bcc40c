"""Checking that the bridge of `start_from` matches the new data."""

from collections.abc import Sequence

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.segment import Segment
from bridgematch.conditioning.base import Conditions
from bridgematch.data.layout import Layout
from bridgematch.errors import InputError


def check_initial_layout(initial_bridge: Bridge, layout: Layout) -> None:
    """Raise `InputError` unless `layout` has the shape and the columns of `initial_bridge`."""
    fitted = initial_bridge.layout
    has_other_columns = fitted.columns and layout.columns and fitted.columns != layout.columns
    if fitted.shape != layout.shape or has_other_columns:
        expected = fitted.columns or f"samples of shape {fitted.shape}"
        raise InputError(f"start_from was fitted on {expected}. Give the same, in that order.")


def get_initial_segments(
    initial_bridge: Bridge, times: Sequence[float], conditions: Conditions | None
) -> list[Segment]:
    """Match the segments of `start_from` to those of the new fit.

    Args:
        initial_bridge: The bridge to fine-tune.
        times: The observed times of the new data.
        conditions: The conditions of the new data.

    Returns:
        The segments, by group and then by interval.
    """
    model = initial_bridge.piecewise_model
    has_same_groups = _describe_groups(model.conditions) == _describe_groups(conditions)
    if list(model.times) != list(times) or not has_same_groups:
        raise InputError(
            "start_from was fitted with other times or conditions than these. Give the same ones, "
            "or fit without start_from."
        )
    return list(model.iterate_segments())


def _describe_groups(conditions: Conditions | None) -> object:
    """Return the classes if each is a group, and otherwise the number of groups."""
    return conditions and (conditions.classes or len(conditions.group_names))
