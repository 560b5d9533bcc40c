"""The typed settings of `patch_map`. conf/method/patch_map.yaml has their defaults and meanings."""

from typing import Annotated, Literal

from bridgematch.methods.settings import MethodSettings
from bridgematch.schema import Count, NonNegative, Positive, create_max_validator

MAX_DEPTH = 16  # In a deeper network, the receptive field would exceed a tile's margin.


class PatchSettings(MethodSettings):
    """The defaults here apply to paired fits, which omit these keys, and to stored runs."""

    patch: Count
    width: Annotated[Count, create_max_validator(256)]
    depth: Annotated[Count, create_max_validator(MAX_DEPTH)]
    cost: NonNegative = 0.0
    edge_weight: NonNegative = 2.0
    average_window: NonNegative = 0.05
    zoom: Positive | Literal["match", False] | None = False
