"""The content of a message as text and pictures, whichever API's parts it is made of. No part vanishes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from dflash_trt.base.errors import RequestError
from dflash_trt.text.pictures import content_fields, is_picture, picture_in
from dflash_trt.text.prompts import Message

_MEDIA = re.compile("image|audio|video|file|screenshot|document|upload")
# Only their provider can read these, or they say how it should cache.
_OPAQUE = re.compile("encrypted_.*|signature|fingerprint|cache_control|prompt_cache_breakpoint")


def text_of(content: object) -> str:
    """Give the text of a string or a list of parts. A picture or a file leaves a note, and any other part its JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    return "\n".join(_in_place_of(part) if (text := _text_in(part)) is None else text for part in parts)


def content_of(*contents: object, prefix: str = "") -> Message:
    """Give a message's `content` and its pictures, from strings or lists of parts."""
    parts = [
        part
        for content in contents
        for part in (content if isinstance(content, list) else [content] if content else [])
    ]
    parts = [inner for part in parts for inner in _unwrapped(part)]
    fields = content_fields([picture_in(part) if is_picture(part) else text_of([part]) for part in parts])
    return fields | {"content": prefix + fields["content"]}


def _unwrapped(part: Any) -> list[Any]:
    """Give a document that holds pictures as its headings and its parts, and any other part as it is."""
    source = part.get("source") if isinstance(part, dict) and part.get("type") == "document" else None
    inner = source.get("content") if isinstance(source, dict) else None
    if not (isinstance(inner, list) and any(map(is_picture, inner))):
        return [part]
    headings = _under_headings(part, ("title", "context"), None).rstrip()
    return [headings, *inner] if headings else inner


def question_in(roles: Sequence[str], continues: bool = False) -> int | None:
    """Find the message that the user has just written, and can still change. One after a result is the agent's.

    If the request `continues`, its last message is the start of the answer.
    """
    roles = roles[:-1] if continues else roles
    spoken = [(role, index) for index, role in enumerate(roles) if role not in ("system", "developer")]
    if not spoken or spoken[-1][0] != "user" or [role for role, _ in spoken[-2:-1]] == ["tool"]:
        return None
    return spoken[-1][1]


def require_readable_question(turns: Sequence[tuple[str, object]], field: str, continues: bool = False) -> None:
    """Refuse what is neither text nor a picture in the user's question. `turns` are roles with their content."""
    if (question := question_in([role for role, _ in turns], continues)) is None:
        return
    parts = [] if isinstance(content := turns[question][1], str | None) else content
    if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
        raise RequestError(f"Content in `{field}` must be a string or a list of parts.", field)
    for part in parts:
        if _text_in(part) is None and not is_picture(part):
            raise RequestError(
                f"`{field}` has a part of type {part.get('type')!r:.40}. This server reads only text and images, "
                "so leave out audio, video and files.",
                field,
            )


def as_json(value: object) -> str:
    return json.dumps(_readable(value), ensure_ascii=False)


def _text_in(part: Any) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    source = part.get("source")
    if part.get("type") == "search_result":
        return _under_headings(part, ("title", "source"), part.get("content"))
    if part.get("type") == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        return _under_headings(part, ("title", "context"), source.get("data", source.get("content")))
    text = part.get("text", part.get("refusal", part.get("tool_name")))
    return text if isinstance(text, str) else None


def _under_headings(part: dict[str, Any], headings: tuple[str, ...], content: object) -> str:
    return "\n".join([*(f"{name.capitalize()}: {part[name]}" for name in headings if part.get(name)), text_of(content)])


def _in_place_of(part: object) -> str:
    if isinstance(part, dict) and _MEDIA.search(kind := str(part.get("type"))):
        return f"[A part of type {kind:.40} stood here. It cannot be shown to this model.]"
    return as_json(part)


def _readable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if not _OPAQUE.fullmatch(key)}
    return list(map(_readable, value)) if isinstance(value, list) else value
