"""The settings of the mixture family. conf/method/base/mixture.yaml has their defaults."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from bridgematch.errors import UnsupportedError
from bridgematch.methods.mixture.lattice import LatticeSettings
from bridgematch.schema import (
    Count,
    NonNegative,
    NonNegativeInt,
    Number,
    PositiveFraction,
    SampleCount,
)

type CovarianceType = Literal["full", "shared", "principal", "diagonal"]
type Fraction = Annotated[Number, Field(ge=0, le=1)]


class MixtureSettings(LatticeSettings):
    """The keys of `light_sb`, `light_sbb` and their matching variants.

    A default here applies only to a stored run that lacks the key, and preserves its behaviour.
    """

    loss: Literal["dual", "matching"]
    potential: Literal["mixture", "lattice"] | None = None
    components: Count | None
    covariance: CovarianceType | None
    backward: bool = False
    damping: PositiveFraction = 1.0
    # Preparation of the samples
    calibrate_marginals: StrictBool | None = False
    denoising: Fraction = 0.0
    denoising_max_dim: NonNegativeInt
    # Model selection
    search_min_dim: Count
    search_samples: SampleCount
    search_margin: NonNegative
    overfit_weight: Fraction
    max_components_low_dim: Count
    max_components_diagonal: Count
    max_components_full: Count
    max_matrix_elements: Count
    # Moment matching
    em_rounds: Count
    em_backward_rounds: Count
    em_source_step: Fraction
    em_target_step: Fraction
    shrinkage_min_dim: Count
    shrinkage: Fraction
    whitening: Annotated[Number, Field(ge=0, le=0.5)]
    samples_per_dim: Count
    em_frozen_rounds: Count
    em_frozen_target_step: Fraction
    em_frozen_refinements: NonNegativeInt
    # Gradient training
    large_batch_max_dim: NonNegativeInt

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule not in (None, "forward"):
            raise UnsupportedError(
                f"schedule={self.schedule} alternates with a backward model, which mixture methods "
                "do not train. Use schedule=forward, or method=dsbm_imf."
            )
        return self

    @model_validator(mode="after")
    def _check_potential(self) -> Self:
        if self.needs_lattice and (self.mixture_keys or math.isinf(self.beta)):
            request = "potential=lattice" if self.beta else "beta=0"
            conflicts = " or ".join(self.mixture_keys or ["beta=inf"])
            raise UnsupportedError(
                f"{request} cannot be combined with {conflicts}, which only a mixture potential "
                "supports. Use method=light_sbb without that setting."
            )
        return self

    @property
    def is_martingale(self) -> bool:
        """Whether β = 0, which asks for the Bass martingale."""
        return self.beta == 0

    @property
    def needs_lattice(self) -> bool:
        """Whether only a lattice potential satisfies these settings."""
        return self.potential == "lattice" or self.is_martingale

    @property
    def mixture_keys(self) -> list[str]:
        """The given settings that only a mixture potential supports."""
        keys = ("components", "covariance", "optimiser", "scheduler", "schedule")
        given_keys = [key for key in keys if getattr(self, key)]
        given_keys += ["loss=matching"] * (self.loss == "matching")
        return given_keys + ["potential=mixture"] * (self.potential == "mixture")
