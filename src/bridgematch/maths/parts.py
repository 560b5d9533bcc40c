"""Construction of a method's parts (paths, couplings, time samplers, loss weights) from settings.

A part is specified by a name, by a mapping `{"name": ..., **parameters}`, or as an object. Each
built-in part is a frozen dataclass in a registry, which maps its name to its class.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from numbers import Real
from typing import Any

from bridgematch.errors import InputError, build_unknown_name_error, lookup_option


def create_part(
    setting: str, specification: Any, registry: Mapping[str, Any], **defaults: Any
) -> Any:
    """Create the part that `specification` names, or return it unchanged if it is an object.

    Args:
        setting: the name of the setting, for error messages.
        specification: a name, a mapping with a "name" and parameters, or an object.
        registry: the built-in dataclasses by name.
        **defaults: values for those parameters that the class has and `specification` omits.

    Returns:
        The part.
    """
    if not isinstance(specification, str | Mapping):
        return specification
    parameters = {"name": specification} if isinstance(specification, str) else dict(specification)
    name = parameters.pop("name", None)
    part_class = lookup_option(setting, name, registry)
    field_names = [field.name for field in fields(part_class)]
    for key in parameters.keys() - field_names:
        if not field_names:
            raise InputError(f"{setting}={name!r} has no parameters, but got {key!r}. Remove it.")
        raise build_unknown_name_error(f"parameter of {setting}={name!r}:", key, field_names)
    applicable_defaults = {key: value for key, value in defaults.items() if key in field_names}
    return part_class(**applicable_defaults | parameters)


def describe_part(part: object, registry: Mapping[str, Any]) -> dict[str, Any] | None:
    """Describe a part in plain values.

    Args:
        part: a built-in or custom part.
        registry: the built-in dataclasses by name.

    Returns:
        The mapping from which `create_part` rebuilds `part`, or None for a custom part.
    """
    for name, part_class in registry.items():
        if type(part) is part_class:
            return {"name": name} | asdict(part)  # type: ignore[call-overload]
    return None


def require_in_range(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> None:
    """Raise an `InputError` unless `value` is a number strictly between `low` and `high`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        bounds = [f" above {low:g}"] * (low > -math.inf) + [f" below {high:g}"] * (high < math.inf)
        raise InputError(f"{name} must be a finite number{' and'.join(bounds)}, not {value!r}.")
