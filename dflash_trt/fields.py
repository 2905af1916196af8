"""Typed, bounded reading of JSON objects that somebody else wrote."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from dflash_trt.errors import DFlashError

T = TypeVar("T")
REQUIRED: Any = object()


class Fields:
    """The fields of one object. A null counts as absent, and every error names file and field."""

    def __init__(self, values: object, source: object) -> None:
        if not isinstance(values, Mapping):
            raise DFlashError(f"{source} must be a JSON object, not {values!r:.60}.")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    def error(self, name: str, expected: str) -> DFlashError:
        found = f"is {self.values[name]!r:.60}" if name in self.values else "is missing"
        return DFlashError(f"{self.source}: `{name}` {found}; it must be {expected}.")

    def integer(self, name: str, low: int, high: int, default: int = REQUIRED) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not low <= value <= high:
            raise self.error(name, f"a whole number from {low} to {high:,}")
        return value

    def integers(self, name: str, low: int, high: int) -> tuple[int, ...]:
        value = self.values.get(name)
        if not isinstance(value, list) or not 0 < len(value) <= 256:
            raise self.error(name, "a list of 1 to 256 whole numbers")
        if not all(type(item) is int and low <= item <= high for item in value):
            raise self.error(name, f"a list of whole numbers from {low} to {high:,}")
        return tuple(value)

    def number(self, name: str, low: float, high: float, default: float = REQUIRED) -> float:
        value = self.values.get(name, default)
        if type(value) not in (int, float) or not low <= value <= high:
            raise self.error(name, f"a number from {low:g} to {high:g}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, "true or false")
        return value

    def choice(self, name: str, options: tuple[str, ...], default: str = REQUIRED) -> str:
        value = self.values.get(name, default)
        if value not in options:
            raise self.error(name, " or ".join(options))
        return str(value)

    def child(self, name: str) -> "Fields":
        return Fields(self.values.get(name, {}), f"{self.source}, `{name}`")


def from_json(kind: type[T], value: Any, where: str) -> T:
    """Undo `dataclasses.asdict` and JSON, checking every value against its annotation."""
    return typing.cast(T, _convert(kind, value, where))


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # only `X | None` occurs
        return None if value is None else _convert(arguments[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = typing.get_type_hints(kind)
        needed = {f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING}
        if odd := (needed - value.keys()) | (value.keys() - kinds.keys()):
            raise DFlashError(f"{where}: the field `{min(odd):.60}` is missing or unknown.")
        return kind(**{key: _convert(kinds[key], item, f"{where}.{key}") for key, item in value.items()})
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(arguments[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key:.60}") for key, item in value.items()}
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise DFlashError(f"{where} has the wrong type: {value!r:.60}.")
