"""The typed settings of `asbm`. conf/method/asbm.yaml has their defaults and meanings."""

from typing import Annotated, Literal

from torch import nn

from bridgematch.bridges.adversarial import MAX_CALLS
from bridgematch.limits import MAX_NETWORK_DEPTH
from bridgematch.methods.settings import MethodSettings
from bridgematch.schema import Count, NonNegative, Positive, create_max_validator


class AdversarialSettings(MethodSettings):
    """The keys of conf/method/asbm.yaml."""

    network: nn.Module | str
    width: Annotated[Count, create_max_validator(2048)] | None
    depth: Annotated[Count, create_max_validator(MAX_NETWORK_DEPTH)]
    calls: Annotated[Count, create_max_validator(MAX_CALLS, "For more, use method='dsbm_imf'.")]
    backward: bool
    schedule: Literal["forward", "two_chains"] | None = None  # follows from `backward`
    cost: NonNegative
    extractor: str | None
    extractor_size: Annotated[Count, create_max_validator(1024)] | None
    discriminator_width: Annotated[Count, create_max_validator(1024)] | None
    discriminator_lr: Positive
    average_window: NonNegative
    augment: bool | None
    flip: bool
    compile: bool
    cuda_graphs: bool

    @property
    def needs_eps(self) -> bool:
        return False  # `resolve` chooses it.
