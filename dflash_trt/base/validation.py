"""Checking JSON against pydantic models, with messages that name the field and say what it should be."""

import reprlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from dflash_trt.base.errors import DFlashError, RequestError

Model = TypeVar("Model", bound=BaseModel)


class Foreign(BaseModel):
    """An object that somebody else wrote. Types must be exact, and other fields are kept in `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        return without_nulls(values) if isinstance(values, dict) else values


class Record(BaseModel):
    """An object that we wrote ourselves, so it has no other fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def expecting(description: str) -> WrapValidator:
    """Make a validator that describes a field with several forms once, in place of a complaint about each form."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {description}") from None

    return WrapValidator(validate)


def one_of(choices: Collection[str]) -> AfterValidator:
    """Make a validator that works like `Literal`, for choices that come from a table."""

    def validate(value: str) -> str:
        if value not in choices:
            raise ValueError(f"Input should be one of {', '.join(choices)}")
        return value

    return AfterValidator(validate)


def checked(kind: type[Model], values: object, source: object) -> Model:
    """Validate `values` as that model. `source` names the file that they came from."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise DFlashError(f"{source}: {_first_fault(error)}") from None


def checked_request(kind: type[Model], values: object, field: str | None = None) -> Model:
    """Validate `values`, which are a request or else a part of its `field`, as that model."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        path = error.errors()[0]["loc"]
        field = field or (str(path[0]) if path else None)
        raise RequestError(_first_fault(error), field) from None


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"]))[:80]
    problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    if fault["type"] == "missing":
        return f"`{field}` is missing. Add it."
    if fault["type"] == "extra_forbidden":
        return f"`{field}` is not supported. Leave it out."
    if fault["type"] == "too_long":  # which is not shown, since that alone could take seconds
        return f"`{field}` is over the limit of {fault['ctx']['max_length']:,} items. Send fewer."
    if fault["type"] == "model_type":
        problem = "It should be a JSON object"
    value = reprlib.repr(fault["input"])[:60]
    return f"`{field}` is {value}. {problem}." if field else f"{problem}."
