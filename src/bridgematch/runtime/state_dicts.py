"""Key prefixes, by which one flat state dictionary holds the tensors of several components."""

from collections.abc import Mapping

from torch import Tensor


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with `prefix` prepended to every key."""
    return {prefix + key: tensor for key, tensor in tensors.items()}


def extract_prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `tensors` whose keys start with `prefix`, with that prefix removed."""
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }
