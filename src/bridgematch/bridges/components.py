"""The fitted parts of a bridge, on which the functions of this package operate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from bridgematch.bridges.piecewise import PiecewiseModel
from bridgematch.bridges.segment import Segment
from bridgematch.bridges.traits import BridgeTraits
from bridgematch.data.codecs.base import StoredCodec
from bridgematch.data.codecs.transform import compose_data_transform
from bridgematch.data.layout import Layout
from bridgematch.singlecell.growth import GrowthModel
from bridgematch.transforms.base import Transform
from bridgematch.transforms.column_support import ColumnSupport


@dataclass(repr=False, eq=False)
class BridgeComponents:
    """Everything that a fit produces. `Bridge` adds the public methods.

    A sample passes through `layout`, `column_support`, `codecs` and `piecewise_model`, in that
    order, and its result passes back through the first three.

    Attributes:
        piecewise_model: The fitted process between latents.
        layout: The shape and the column names of a sample.
        settings: The record of the settings that the fit used.
        codecs: The codecs, in the order of encoding.
        time_column: The column that holds each row's time.
        noise_source: Whether the source is N(0, I) in the latent space.
        history: The training log, which is not saved.
        column_support: The values that a table's columns can take.
        growth_models: The learned growth, indexed by condition group and then by interval.
        input_ranges: The limits (times, 2, d) beyond which an input gets a `RangeWarning`.
        traits: The typed facts about the fit that control sampling.
    """

    piecewise_model: PiecewiseModel
    layout: Layout
    settings: dict[str, Any]
    codecs: Sequence[StoredCodec] = ()
    time_column: str | None = None
    noise_source: bool = False
    history: list[dict[str, float]] = field(default_factory=list)
    column_support: ColumnSupport | None = None
    growth_models: Sequence[Sequence[GrowthModel]] = ()
    input_ranges: Tensor | None = None
    traits: BridgeTraits = field(default_factory=BridgeTraits)

    @property
    def first_segment(self) -> Segment:
        """The segment of the first condition group and the first interval."""
        return self.piecewise_model.segments[0][0]

    @property
    def codec_transform(self) -> Transform:
        """The map from continuous features to latents."""
        return compose_data_transform(self.codecs)
