"""The few facts about a fit that decide how its bridge behaves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

type Standardise = bool | Literal["quantiles"]


@dataclass(frozen=True)
class BridgeTraits:
    """Typed values that control a bridge. `Bridge.settings` is only a record, and controls nothing.

    Attributes:
        standardise: The column normalisation that the fit used.
        is_martingale: Whether the process has β = 0, so that clipping must not move its mean.
        is_convolutional: Whether the model was trained on patches, and so takes any image size.
        has_custom_network: Whether the network is the caller's, and may accept other shapes.
    """

    standardise: Standardise = False
    is_martingale: bool = False
    is_convolutional: bool = False
    has_custom_network: bool = False

    def get_header(self) -> dict[str, Any]:
        """Return the traits under their keys in a model file."""
        return {
            "standardise": self.standardise,
            "martingale": self.is_martingale,
            "convolutional": self.is_convolutional,
            "custom_network": self.has_custom_network,
        }

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        """Rebuild the traits from the result of `get_header`."""
        flags = (bool(header[key]) for key in ("martingale", "convolutional", "custom_network"))
        return cls(header["standardise"], *flags)
