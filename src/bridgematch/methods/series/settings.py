"""The settings of `method=series`. conf/method/series.yaml has their defaults."""

from typing import Annotated

from pydantic import Field, StrictBool

from bridgematch.methods.settings import MethodSettings
from bridgematch.schema import (
    Count,
    FractionBelowOne,
    NonNegative,
    NonNegativeInt,
    Number,
    Positive,
    SampleCount,
    create_max_validator,
)

MAX_SIZE = 1024  # of each dimension of the network


class SeriesSettings(MethodSettings):
    """The keys of the encoder, of the step's distribution and of its bridge."""

    beta: Annotated[Number, Field(ge=0)]
    eps: Positive
    window: SampleCount | None
    logarithm: StrictBool | None
    lags: Annotated[Count, create_max_validator(MAX_SIZE)] | None
    factors: NonNegativeInt
    components: Annotated[Count, create_max_validator(MAX_SIZE)]
    width: Annotated[Count, create_max_validator(MAX_SIZE)]
    weight_decay: NonNegative
    clip: Positive | None
    ema: FractionBelowOne
    holdout: Annotated[FractionBelowOne, Field(le=0.5)]
    max_window: SampleCount
    max_lags: Count
    min_lag_coefficient: NonNegative
    max_overlap: Count
    max_feature_elements: Count
