"""Restore a bridge's conditions from a model file."""

from typing import Any

from torch import Tensor

from bridgematch.conditioning.base import Conditions
from bridgematch.conditioning.classes import BinnedCovariate, ClassConditions
from bridgematch.conditioning.network import NetworkConditions
from bridgematch.conditioning.shared import SharedConditions


def load_conditions(header: dict[str, Any] | None, tensors: dict[str, Tensor]) -> Conditions | None:
    """Return the conditions whose `get_state` gave `header` and `tensors`, if there are any."""
    if not header:
        return None
    if header.get("type") == "network":
        return NetworkConditions.from_state(header, tensors)
    if "levels" in header:
        return SharedConditions.from_state(header, tensors)
    if tensors:
        bins = tensors["edges"], tensors["centres"], tensors["slopes"]
        return BinnedCovariate(header["column"], *bins)
    return ClassConditions(header["column"], header["classes"])
