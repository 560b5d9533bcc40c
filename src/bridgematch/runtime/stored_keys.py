"""Explicit `state_dict` keys, so that renaming an attribute does not change a stored file."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn


class KeyedModule(nn.Module):
    """A module whose parameters, buffers and submodules are stored under declared keys.

    >>> class Scaler(KeyedModule):
    ...     stored_keys = {"projection": "linear"}
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.projection = nn.Linear(1, 1, bias=False)
    >>> list(Scaler().state_dict())
    ['linear.weight']
    """

    stored_keys: ClassVar[Mapping[str, str]] = {}  # attribute name → key in stored files

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_write_stored_keys)
        self.register_load_state_dict_pre_hook(_read_stored_keys)


def _write_stored_keys(module: KeyedModule, state: dict[str, Any], prefix: str, _: object) -> None:
    _rename_keys(state, prefix, module.stored_keys)


def _read_stored_keys(module: KeyedModule, state: dict[str, Any], prefix: str, *_: object) -> None:
    _rename_keys(state, prefix, {key: name for name, key in module.stored_keys.items()})


def _rename_keys(state: dict[str, Any], prefix: str, names: Mapping[str, str]) -> None:
    """Replace the first component after `prefix` in each key of `state`, in place."""
    renamed = {}
    for key in [key for key in state if key.startswith(prefix)]:
        name, separator, remainder = key.removeprefix(prefix).partition(".")
        renamed[prefix + names.get(name, name) + separator + remainder] = state.pop(key)
    state.update(renamed)
