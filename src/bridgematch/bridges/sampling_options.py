"""The options of `Bridge.transport`, `generate` and `log_prob`, and which models support them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from torch import Tensor

from bridgematch.errors import InputError, UnsupportedError, build_unknown_name_error
from bridgematch.maths.solver_options import SolverOptions

# For each capability of a model: the options that need it, and the advice if it is missing.
CAPABILITIES = {
    "underlying": ({"underlying"}, "It has no underlying process Y. Use light_sbb"),
    "solver": (
        {"sampler", "solver", "solver_steps", "time_grid", "atol", "rtol"},
        "It samples exactly, with no solver. Use sf2m",
    ),
    "guidance": (
        {"guidance"},
        "No network of it takes a condition. Use icfm with a condition and one_network=True",
    ),
    "start_time": ({"start_time"}, "It starts only at an observed time. Use sf2m or icfm"),
    "guidance_fn": ({"guidance_fn"}, "It does not integrate a drift. Use sf2m or icfm"),
    "inpainting": ({"observed"}, "It cannot inpaint. Use icfm from 'noise', or sf2m"),
}
INTERNAL_OPTIONS = frozenset({"start_time", "condition"})  # `Bridge` derives these two.
BRIDGE_KEYWORDS = ("seed", "start", "condition", "covariates")  # `Bridge` consumes these itself.


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(SolverOptions):
    """How to sample from a fitted model. See `SolverOptions` for the options of its solver.

    Attributes:
        reverse: whether to sample the reverse process, from the target to the source.
        underlying: whether to return the process Y under a Bass bridge instead of X.
        mean: the number of consecutive samples that the caller will average, or 0. A model that
            knows its conditional mean centres each such group on it.
        guidance: the scale of classifier-free guidance; by default 1, which is no guidance.
        condition: the encoded condition that the network takes, (n, ...).
    """

    reverse: bool = False
    underlying: bool = False
    mean: int = 0
    guidance: float | None = None
    condition: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.guidance_scale, Real) and 0 <= self.guidance_scale < math.inf):
            raise InputError(f"guidance must be a non-negative number, not {self.guidance!r}.")

    @property
    def guidance_scale(self) -> float:
        """The value of `guidance`, or its default."""
        return 1.0 if self.guidance is None else self.guidance

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Create the options from a caller's keyword arguments.

        Args:
            keywords: option names and their values.

        Returns:
            The validated options.
        """
        names = {field.name for field in fields(cls)} - INTERNAL_OPTIONS
        for name in keywords.keys() - names:
            raise build_unknown_name_error("option", name, [*names, *BRIDGE_KEYWORDS])
        return cls(**keywords)

    def check_supported(self, kind: str, capabilities: Collection[str]) -> None:
        """Raise an `UnsupportedError` if an option needs a capability that a model lacks.

        Args:
            kind: the model's kind, for the message.
            capabilities: the keys of `CAPABILITIES` that the model has.
        """
        requested = self.requested - ({"guidance"} if self.guidance_scale == 1 else set())
        for capability, (names, advice) in CAPABILITIES.items():
            if capability not in capabilities and (unsupported := requested & names):
                name = min(unsupported).removesuffix("_time")
                raise UnsupportedError(f"This {kind} model does not support {name}. {advice}.")
