"""Valid JSON schemas that llguidance would refuse, respelt so that it takes them."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_WIDEST = 2**63 - 1024  # the largest bound that is still within int64 as a float


def respelt(schema: Any) -> Any:
    """Respell a schema for llguidance. Every value that the result allows is one that `schema` allows."""
    if isinstance(schema, list):
        return list(map(respelt, schema))
    if not isinstance(schema, dict):
        return schema
    return {keyword: _value_of(keyword, value) for keyword, value in schema.items()}


def _value_of(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: respelt(schema) for name, schema in value.items()}
    if keyword in _COUNTS and isinstance(value, float) and value.is_integer():
        return int(value)
    if keyword in ("minimum", "exclusiveMinimum") and type(value) in (int, float):
        return max(value, -_WIDEST)
    if keyword in ("maximum", "exclusiveMaximum") and type(value) in (int, float):
        return min(value, _WIDEST)
    return value if keyword in _DATA else respelt(value)


def pointed_to(schema: Any, reference: object) -> Any:
    """Give the part that a `$ref` names, or None."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    with suppress(LookupError, TypeError, ValueError):  # which llguidance then explains
        for step in unquote(reference).split("/")[1:]:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        return schema
    return None
