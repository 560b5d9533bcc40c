"""The settings of `neural_ot`."""

from typing import Annotated

from bridgematch.limits import MAX_NETWORK_DEPTH, MAX_SOLVER_STEPS
from bridgematch.methods.settings import MethodSettings
from bridgematch.schema import Count, FractionBelowOne, NonNegative, create_max_validator

MAX_MATRIX_DIM = 2048  # The cost of a SOAP step is cubic in each dimension of a weight matrix.


class OptimalMapSettings(MethodSettings):
    """The keys of conf/method/neural_ot.yaml, which describes each of them."""

    width: Annotated[Count, create_max_validator(MAX_MATRIX_DIM)] | None
    depth: Annotated[Count, create_max_validator(MAX_NETWORK_DEPTH)]
    weight_decay: NonNegative | None
    conjugate_steps: Annotated[Count, create_max_validator(MAX_SOLVER_STEPS)]
    momentum: FractionBelowOne = 0.5
    second_moment_decay: FractionBelowOne = 0.95
    average_window: NonNegative = 0.1
