"""Deep and shallow copies of modules.

`weight_norm`, `spectral_norm` and pruning keep tensors with autograd history as plain attributes,
and `copy.deepcopy` rejects such tensors.
"""

from copy import copy, deepcopy
from typing import Any

from torch import Tensor, nn


def detach_cached_tensors(module: nn.Module) -> dict[int, Any]:
    """Return a `deepcopy` memo that maps each non-leaf attribute in `module` to a detached copy."""
    return {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }


def copy_module[M: nn.Module](module: M) -> M:
    """Return a deep copy of `module`, in which any non-leaf tensor attribute is detached."""
    return deepcopy(module, detach_cached_tensors(module))


def replace_submodule[M: nn.Module](module: M, name: str, replacement: nn.Module) -> M:
    """Create a shallow copy of a module with one child replaced.

    Args:
        module: a module without parameters, buffers or hooks of its own that the copy needs.
        name: the attribute name of the child to replace.
        replacement: the new child.

    Returns:
        A module that shares the attributes and the other children of `module`.
    """
    view = copy(module)
    nn.Module.__init__(view)  # This gives the copy its own, empty table of children.
    view.training = module.training
    for child_name, child in module.named_children():
        view.add_module(child_name, replacement if child_name == name else child)
    return view
