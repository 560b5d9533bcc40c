"""A module that exposes its current bridge, and that can be rebuilt from its checkpoint alone.

The checkpoint stores the constructor's arguments as tensors and plain values. A stored class name
only selects among built-in classes, so a custom network, path, coupling or loss is passed again.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from bridgematch.bridges.bridge import Bridge
from bridgematch.bridges.model import Model
from bridgematch.data.codecs.base import Codec
from bridgematch.errors import InputError, add_error_context, lookup_option

# The callbacks whose state holds copies of the module's weights
CALLBACKS_WITH_WEIGHTS = "IterativeMatching", "DriftGuard"


class StoredClass(NamedTuple):
    """How a checkpoint stores a dataclass, independently of its class and field names.

    Attributes:
        name: the stored name of the class.
        dataclass: the class.
        keys: the stored key of each field, in the order of the fields. A field whose key is None
            or missing is not stored, and takes its default when the checkpoint is loaded.
    """

    name: str
    dataclass: type
    keys: tuple[str | None, ...] = ()

    def get_field_names(self) -> dict[str, str]:
        """Return the name of the field that each stored key holds."""
        pairs = zip(self.keys, fields(self.dataclass), strict=False)
        return {key: field.name for key, field in pairs if key}


class StoredModule(LightningModule):
    """The base class of modules whose checkpoints hold a bridge and the constructor's arguments.

    Attributes:
        template: a bridge with the units, columns and codecs of the fit. `bridge` returns it with
            the current model. Without a template, the bridge applies no preprocessing.
        sample_shape: the shape of one training sample.
        stored_classes: the dataclasses that may occur in `arguments`.
    """

    stored_classes: ClassVar[tuple[StoredClass, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.template: Bridge | None = None
        self.sample_shape: Sequence[int] = ()

    @property
    def has_trainer(self) -> bool:
        """Whether a `Trainer` is attached, which is not so during `load_from_checkpoint`."""
        try:
            return self.trainer is not None
        except RuntimeError:
            return False

    def set_template(self, bridge: Bridge | None) -> None:
        """Make `bridge()` use the preprocessing of `bridge`, which has a single segment."""
        self.template = bridge

    def model(self) -> Model | None:
        """Return a copy of the model as fitted so far, or None if the module fits no transport."""
        return None

    def arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, except for those that `rebuilt` returns."""
        raise NotImplementedError

    @classmethod
    def rebuilt(cls, model: Any) -> dict[str, Any]:
        """Return the constructor's arguments that are recovered from a checkpoint's `model`."""
        return {}

    def bridge(self) -> Bridge:
        """Return the current bridge, in the data's types and units. A callback may call this."""
        if (model := self.model()) is None:
            raise InputError(f"{type(self).__name__} fits no transport, so it has no bridge.")
        if self.template is None:
            return Bridge.from_model(model, tuple(self.sample_shape))
        return self.template.replace_model(model)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).model is not StoredModule.model:
            checkpoint["bridge"] = self.bridge().state()
        checkpoint["arguments"] = {
            name: self._serialise_argument(value) for name, value in self.arguments().items()
        }
        _deduplicate_tensors(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        expected, saved = (
            {name: x.shape for name, x in state.items()}
            for state in (self.state_dict(), checkpoint["state_dict"])
        )
        if self.has_trainer and saved != expected:
            raise ValueError("The checkpoint's weights do not have this module's names and shapes.")

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        network: nn.Module | None = None,
        codec: Codec | None = None,
        **overrides: Any,
    ) -> Self:
        """Rebuild a module from a checkpoint, as Lightning's method does.

        Args:
            checkpoint_path: the checkpoint file.
            map_location: the device of the loaded tensors, as for `torch.load`.
            network: a network of the same architecture, if the fit used a custom one.
            codec: the codec, if the fit used a custom one.
            **overrides: constructor arguments that replace the stored ones.

        Returns:
            The module, without training data.
        """
        checkpoint = torch.load(checkpoint_path, "cpu", weights_only=True)
        arguments: dict[str, Any] = {"weights_only": True} | overrides
        bridge = None
        with add_error_context(checkpoint_path):
            if "bridge" in checkpoint:
                network = overrides["fields"].networks[0] if "fields" in overrides else network
                bridge = Bridge.from_state(checkpoint["bridge"], network, codec)
                arguments = cls.rebuilt(bridge.first_segment.model) | arguments
            for name, stored in checkpoint.get("arguments", {}).items():
                if name not in arguments:
                    arguments[name] = cls._deserialise_argument(name, stored)
        module: Self = super().load_from_checkpoint(checkpoint_path, map_location, **arguments)
        if bridge:
            module.sample_shape = bridge.layout.shape
            module.set_template(bridge if bridge.settings else None)  # Only `fit` adds settings.
        return module

    @classmethod
    def _serialise_argument(cls, value: Any) -> Any:
        """Convert `value` to plain values. A custom object becomes {"part": None}."""
        for stored in cls.stored_classes:
            if type(value) is stored.dataclass:
                values = {k: getattr(value, name) for k, name in stored.get_field_names().items()}
                return cls._serialise_argument(values) | {"part": stored.name}
        if isinstance(value, dict):
            values = {key: cls._serialise_argument(item) for key, item in value.items()}
            return {"part": "dict", "fields": values}
        if isinstance(value, float):
            return float(value)  # `weights_only` rejects a NumPy float.
        return value if isinstance(value, Tensor | int | str | tuple | None) else {"part": None}

    @classmethod
    def _deserialise_argument(cls, name: str, stored: Any) -> Any:
        """Invert `_serialise_argument` for the constructor's argument `name`."""
        if not isinstance(stored, dict):
            return stored
        if stored["part"] is None:
            raise InputError(f"was saved with your own {name}. Pass it again: {name}=...")
        values = {key: cls._deserialise_argument(name, x) for key, x in stored["fields"].items()}
        if stored["part"] == "dict":
            return values
        entry = lookup_option("part", stored["part"], {e.name: e for e in cls.stored_classes})
        names = entry.get_field_names()
        return entry.dataclass(**{names[key]: x for key, x in values.items() if key in names})


def _deduplicate_tensors(checkpoint: dict[str, Any]) -> None:
    """Make equal weight matrices the same object, which `torch.save` then writes only once."""
    tensors_by_prefix: dict[object, list[Tensor]] = defaultdict(list)

    def find_first_equal(x: Tensor) -> Tensor:
        if x.ndim < 2:  # Vectors are small, and are often equal by chance.
            return x
        x = x.cpu()
        candidates = tensors_by_prefix[x.dtype, x.shape, *x.reshape(-1)[:4].tolist()]
        for candidate in candidates:
            if torch.equal(x, candidate):
                return candidate
        candidates.append(x)
        return x

    entries = [(checkpoint, "state_dict"), (checkpoint, "bridge")]
    entries += [(checkpoint.get("callbacks", {}), key) for key in CALLBACKS_WITH_WEIGHTS]
    for container, key in entries:
        if key in container:
            container[key] = apply_to_collection(container[key], Tensor, find_first_equal)
