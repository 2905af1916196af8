"""A call's values as models write them: JSON with its usual slips, Python's spelling, Gemma's, or bare text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from dflash_trt.base.files import MAX_NESTING
from dflash_trt.text.chat.tools import Json, listed_values, type_of, types_of

# Stands inside a control token that the model has only spelt out. No decoded text holds a lone surrogate.
SPELT_OUT = "\udfff"
GEMMAS_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w./+-]+")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_SINGLY_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'", re.DOTALL)
# It may hold a colon too, so it ends at the first one that a value follows.
_BARE_KEY = re.compile(r"""((?:(?!<\|"\|>)[^{},])+?)\s*(?=:\s*(?:<\|"\|>|["'\[{]|[\w./+-]+\s*[,}]))""")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_DECODER = json.JSONDecoder(strict=False)  # which lets a string hold a line break


class UnreadableError(ValueError):
    """The text has no reading, or more than one."""


class Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past any space and that pattern, if it comes next."""
        if found := pattern.match(self.text, self._after_space()):
            self.at = found.end()
        return found

    def skip(self, *markers: str) -> bool:
        """Move past any space and one of those, if one comes next."""
        start = self._after_space()
        marker = next((option for option in markers if option and self.text.startswith(option, start)), None)
        self.at = start + len(marker) if marker else self.at
        return marker is not None

    def sees(self, *markers: str) -> bool:
        return self.text.startswith(markers, self._after_space())

    def _after_space(self) -> int:
        found = _SPACE.match(self.text, self.at)
        return found.end() if found else self.at

    def value(self, depth: int = 0) -> Any:
        if depth >= MAX_NESTING // 2:  # the client will send it back, within a request
            raise UnreadableError
        if self.skip("{"):
            return as_arguments(self._items("}", lambda: (self._key(), self.value(depth + 1))))
        if self.skip("["):
            return self._items("]", lambda: self.value(depth + 1))
        if self.sees(GEMMAS_QUOTE, '"', "'"):
            return self._quoted().replace(SPELT_OUT, "")
        if word := self.take(_WORD):
            return _number(word[0]) if _NUMBER.fullmatch(word[0]) else _CONSTANTS.get(word[0], word[0])
        raise UnreadableError

    def _items(self, closing: str, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self.skip(closing):
            items.append(read())
            if not (self.skip(",") or self.sees(closing)):
                raise UnreadableError
        return items

    def _key(self) -> str:
        if self.sees(GEMMAS_QUOTE, '"', "'"):
            key = self._quoted()
        elif bare := self.take(_BARE_KEY):
            key = bare[1]
        else:
            raise UnreadableError
        if not self.skip(":"):
            raise UnreadableError
        return key.replace(SPELT_OUT, "")

    def _quoted(self) -> str:
        try:
            if self.skip(GEMMAS_QUOTE):
                start, end = self.at, self.text.index(GEMMAS_QUOTE, self.at)
                self.at = end + len(GEMMAS_QUOTE)
                return self.text[start:end]
            if quoted := self.take(_SINGLY_QUOTED):
                return _python_text(quoted[0])
            text, self.at = _DECODER.raw_decode(self.text, self._after_space())
        except (ValueError, SyntaxError):
            raise UnreadableError from None
        return text


def _python_text(quoted: str) -> str:
    with warnings.catch_warnings():  # of an escape that Python keeps as it is
        warnings.simplefilter("ignore")
        return ast.literal_eval(quoted.replace(SPELT_OUT, "").replace("\n", r"\n").replace("\r", r"\r"))


def _number(text: str) -> int | float:
    if not math.isfinite(float(text)):  # JSON cannot carry it
        raise UnreadableError
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def as_arguments(pairs: list[tuple[str, Any]]) -> Json:
    """Turn pairs into arguments. Two values for one key are refused, since nobody knows which was meant."""
    arguments = dict(pairs)
    if any(arguments[key] != value for key, value in pairs):
        raise UnreadableError
    return arguments


def whole_value(text: str) -> Any:
    value = (cursor := Cursor(text)).value()
    if text[cursor.at :].strip():
        raise UnreadableError
    return value


def takes_text(forms: list[Json]) -> bool:
    return any("string" in types_of(form) for form in forms)


def cast(text: str, forms: list[Json]) -> Any:
    """Convert bare text to the type that its parameter's forms allow. What fits none stays as it was written."""
    try:
        value = whole_value(text)
    except UnreadableError:
        return text
    kinds = {type_of(value), "number"} if type(value) is int else {type_of(value)}
    if isinstance(value, float) and value.is_integer():
        kinds.add("integer")
    if isinstance(value, str) or not any(kinds & types_of(form) for form in forms):
        return text
    may_be_text = any("string" in types_of(form) and text in (listed_values(form) or [text]) for form in forms)
    # Where both would do, `007` and `None` are text, since JSON does not write them so.
    return text if may_be_text and not isinstance(value, dict | list) and json.dumps(value) != text else value
