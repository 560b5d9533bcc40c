"""The base class of all typed settings, and the field types that they share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bridgematch.errors import InputError, build_unknown_name_error

type Config = dict[str, Any]  # Plain values, as read from YAML, that are not yet validated.


class Settings(BaseModel):
    """An immutable group of settings that is validated on construction."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @classmethod
    def from_values(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, and raise a one-line `InputError` for the first invalid one.

        Args:
            values: A value for each field, by name. An unknown key is an error.
            prefix: Text that precedes each key in error messages, such as "logger.".

        Returns:
            The validated settings.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as errors:
            error = errors.errors()[0]
        key = prefix + "".join(map(str, error["loc"][:1]))
        if error["type"] == "extra_forbidden":
            known_keys = [prefix + name for name in cls.model_fields]
            raise build_unknown_name_error("setting", key, known_keys)
        if error["type"] == "missing":
            raise InputError(f"{key}=... is required.")
        if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
            raise type(cause)(f"{key} {cause}".strip())
        constraint = error["msg"].removeprefix("Input should ").partition(", unable")[0]
        raise InputError(f"{key} must {constraint}, not {error['input']!r:.60}.")

    @classmethod
    def from_known_keys(cls, values: Mapping[str, Any]) -> Self:
        """Validate the entries of `values` that are fields of this class, and ignore the others."""
        return cls.from_values({key: values[key] for key in cls.model_fields if key in values})

    def replace_values(self, **values: Any) -> Self:
        """Return a validated copy in which `values` replace the current ones."""
        return self.from_values({key: getattr(self, key) for key in self.model_fields_set} | values)

    def fill_nulls(self, **values: Any) -> Self:
        """Return a validated copy in which `values` replace only the fields that are None."""
        return self.replace_values(
            **{key: value for key, value in values.items() if getattr(self, key) is None}
        )


def create_max_validator(maximum: int, advice: str = "") -> AfterValidator:
    """Create an upper bound for an integer field.

    Args:
        maximum: The largest valid value.
        advice: A sentence that tells the user how to stay within the bound.

    Returns:
        A validator to put in the field's `Annotated` type.
    """

    def check_maximum(value: int) -> int:
        if value > maximum:
            raise InputError(f"is limited to {maximum:,}, but is {value:,}. {advice}")
        return value

    return AfterValidator(check_maximum)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise InputError(f"must be a number, not {value}.")
    return value


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


def _expand_path(value: Any) -> Path | None:
    return None if value is None else Path(str(value)).expanduser()


Number = Annotated[float, BeforeValidator(_reject_boolean)]
Finite = Annotated[Number, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0)]
NonNegative = Annotated[Finite, Field(ge=0)]
FractionBelowOne = Annotated[Finite, Field(ge=0, lt=1)]
PositiveFraction = Annotated[Finite, Field(gt=0, le=1)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0)]
Count = Annotated[NonNegativeInt, Field(ge=1)]
SampleCount = Annotated[NonNegativeInt, Field(ge=2)]
Seed = Annotated[NonNegativeInt, Field(lt=2**128)]
ExpandedPath = Annotated[Path, BeforeValidator(_expand_path)]
type OneOrMany[T] = Annotated[list[T], BeforeValidator(_wrap_in_list)]
