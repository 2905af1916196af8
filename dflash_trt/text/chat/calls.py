"""The calls at the start of some text. Any family's way of writing one is read within any other's tags."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dflash_trt.text.chat.parameters import MUSES, QWENS, ParameterReader, Tags
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, ToolUse
from dflash_trt.text.chat.values import Cursor, UnreadableError, as_arguments, whole_value

_BODIES = ("{", "[", "<function=", "<atem:invoke", "call:")
_GEMMAS_NAME = re.compile(r"call:([^{\s]+)(?=\s*\{)")
_JSON_OF_A_CALL = re.compile(r'\{\s*"(?:name|type|function|arguments|parameters)"')
_ARGUMENTS_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class CallMarkup:
    openings: tuple[str, ...] = ()
    closing: str = ""
    bare: tuple[str, ...] = ()  # how a call begins whose opening is missing
    tags: tuple[Tags, ...] = (QWENS, MUSES)  # between which values may stand as bare text


def seems_a_call(start: str, markup: CallMarkup, use: ToolUse) -> bool:
    """Whether text seems a call by its first characters, which begin with an opening or as a bare call does."""
    cursor = Cursor(start)
    if _skip_all(cursor, markup.openings):
        return cursor.sees(*_BODIES)
    return any(tool.name in start for tool in use.callable) and (start[0] != "{" or bool(_JSON_OF_A_CALL.match(start)))


def read_calls(text: str, markup: CallMarkup, use: ToolUse, is_cut_off: bool) -> tuple[list[ToolCall], int]:
    """Give one block's calls, and where it ends. There are none if it is not whole, or if it could be prose."""
    cursor = Cursor(text)
    has_opening = _skip_all(cursor, markup.openings)
    try:
        calls = _next_calls(cursor, markup, use, is_cut_off, has_opening)
    except UnreadableError:
        return [], 0
    while True:
        end = cursor.at
        try:
            cursor.skip(";", ",")
            calls += _next_calls(cursor, markup, use, is_cut_off, has_opening)
        except UnreadableError:
            cursor.at = end
            break
    has_closing = _skip_all(cursor, (markup.closing,))
    if not has_opening:
        is_quoted = cursor.sees("`") or (text[0] == "{" and not has_closing and _has_prose(cursor, markup))
        if is_quoted or not all(call.name in use.by_name for call in calls):
            return [], 0
    return calls, cursor.at


def call_to(name: str, arguments: Json, use: ToolUse) -> ToolCall:
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", _tool(name, use).name, arguments)


def _tool(name: str, use: ToolUse) -> Tool:
    """Find a named tool. gpt-oss adds `functions.`, and Muse may double a prefix. The client refuses unknown ones."""
    name = name.strip().strip("\"'")
    plain = name.removeprefix("functions.")
    first, _, rest = plain.partition(".")
    spellings: tuple[str, ...] = (name, plain, rest if rest.partition(".")[0] == first else plain)
    spellings += (re.sub("(commentary|analysis|json)$", "", plain),)  # of a header that lacks a token
    return next((use.by_name[spelling] for spelling in spellings if spelling in use.by_name), Tool(plain))


def _skip_all(cursor: Cursor, markers: tuple[str, ...]) -> bool:
    start = cursor.at
    while cursor.skip(*markers):
        pass
    return cursor.at > start


def _has_prose(cursor: Cursor, markup: CallMarkup) -> bool:
    return bool(cursor.text[cursor.at :].strip()) and not cursor.sees(*markup.openings)


def _next_calls(
    cursor: Cursor, markup: CallMarkup, use: ToolUse, is_cut_off: bool, has_opening: bool
) -> list[ToolCall]:
    for tags in markup.tags:
        if found := cursor.take(re.compile(tags.function)):
            arguments = ParameterReader(cursor, tags, _tool(found["name"], use), is_cut_off).arguments()
            return [call_to(found["name"], arguments, use)]
    if found := cursor.take(_GEMMAS_NAME):
        return [call_to(found[1], cursor.value(), use)]
    if not cursor.sees("{", "[") or not (value := cursor.value()):
        raise UnreadableError
    return [_from_json(item, use, has_opening) for item in (value if isinstance(value, list) else [value])]


def _from_json(value: Any, use: ToolUse, has_opening: bool) -> ToolCall:
    if not isinstance(value, dict):
        raise UnreadableError
    fields = dict(value)
    if fields.get("type") == "function":
        del fields["type"]
    if "name" not in fields:  # Llama may write {"function": NAME, ...}, and OpenAI's form has an object there
        inner = fields.pop("function", None)
        fields |= inner if isinstance(inner, dict) else {"name": inner}
    if not isinstance(name := fields.pop("name", None), str):
        raise UnreadableError
    key = next((spelling for spelling in _ARGUMENTS_KEYS if spelling in fields), None)
    if key is None and not has_opening:
        raise UnreadableError
    pairs = [*_arguments_in(fields.pop(key, None)), *_strays(fields, _tool(name, use), is_flat=key is None)]
    return call_to(name, as_arguments(pairs), use)


def _arguments_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a call's arguments as pairs. Some models write them as a string of JSON."""
    value = whole_value(value or "{}") if isinstance(value, str) else value
    if not isinstance(value, dict | None):
        raise UnreadableError
    yield from (value or {}).items()


def _strays(fields: Json, tool: Tool, is_flat: bool) -> Iterator[tuple[str, Any]]:
    """Yield the arguments that stand beside the name."""
    for key, value in fields.items():
        if key in tool.properties or (is_flat and not tool.properties):
            yield key, value
        elif key != "id":
            raise UnreadableError
