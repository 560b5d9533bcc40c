"""The settings that every family of methods has. Their defaults are in conf/method."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import model_validator

from bridgematch.errors import InputError, UnsupportedError
from bridgematch.schema import (
    Config,
    Count,
    FractionBelowOne,
    Positive,
    PositiveFraction,
    SampleCount,
    Settings,
)
from bridgematch.training.optimisation import Optimisation

CUSTOM_VALUE = "custom"  # In a record, this replaces an object that the caller supplied.


class MethodSettings(Settings):
    """The base of each family's settings.

    A method has only the keys that its YAML file sets, and a null there is chosen from the data.
    The defaults below apply to the methods that lack a key.
    """

    name: str
    family: str
    steps: Count | None
    batch_size: Count | None
    lr: Positive
    optimiser: Callable[..., Any] | None = None
    scheduler: Callable[..., Any] | None = None
    precision: Literal["32", "bf16", 32] = "32"
    eps: Positive | None = None
    nfe: Count | None = None  # network evaluations per sample, recorded when the fit ends
    # Iterative matching
    schedule: str | None = None
    iterations: Count | None = 1
    pairs: SampleCount | None = 10_000
    refresh: Count | None = None
    resample: bool = True
    anchor: str = "none"
    mix: FractionBelowOne = 0.0
    last_lr_share: PositiveFraction = 1.0
    guard: bool = False
    guard_tolerance: Positive = 0.1

    @model_validator(mode="after")
    def _check_refresh(self) -> Self:
        if self.family == "neural" and self.refresh and self.schedule not in (None, "online"):
            raise UnsupportedError("refresh needs schedule=online. To alternate, use dsbm_imf.")
        return self

    def has_key(self, key: str) -> bool:
        """Return whether this method's file, or the caller, set `key`."""
        return key in self.model_fields_set

    @property
    def needs_eps(self) -> bool:
        """Whether the method has a reference variance ε."""
        return self.has_key("eps")

    @property
    def is_martingale(self) -> bool:
        """Whether the fitted process has no drift."""
        return False

    @property
    def accepts_weights(self) -> bool:
        """Whether the method samples by the weights in `Pairs`, and needs no repeated samples."""
        return False

    @property
    def is_convolutional(self) -> bool:
        """Whether the method trains on patches, so that its model takes images of any size."""
        return bool(getattr(self, "patch", None))

    @property
    def has_custom_network(self) -> bool:
        """Whether the network is the caller's own."""
        return self.to_record().get("network") == CUSTOM_VALUE

    def to_record(self) -> Config:
        """Return the method's keys as JSON values, with "custom" in place of any other object."""
        return {key: _convert_to_json(value) for key, value in self if self.has_key(key)}

    def build_optimisation(self, **overrides: Any) -> Optimisation:
        """Build the optimisation of a module from resolved settings.

        Args:
            **overrides: The other arguments of `Optimisation`, such as `clip`.

        Returns:
            The steps, the batch size and the optimiser of these settings.
        """
        if self.steps is None or self.batch_size is None or self.iterations is None:
            raise InputError(
                f"steps, batch_size and iterations cannot be null for {self.name}. Set all three."
            )
        return Optimisation(
            self.steps,
            self.lr,
            self.batch_size,
            last_lr_share=self.last_lr_share,
            optimiser=self.optimiser,
            scheduler=self.scheduler,
            **overrides,
        )


def _convert_to_json(value: object) -> object:
    """Return a scalar, or a mapping of scalars such as a path's parameters, or `CUSTOM_VALUE`."""
    members = value.values() if isinstance(value, dict) else [value]
    is_plain = all(isinstance(member, str | float | int | None) for member in members)
    return value if is_plain else CUSTOM_VALUE
