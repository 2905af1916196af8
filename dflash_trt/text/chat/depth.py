"""How deeply a grammar nests when its references are followed. llguidance recurses that far as it compiles."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dflash_trt.text.chat.schemas import pointed_to

MAX_DEPTH = 2048

_RULE = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:::_|\.\d+|\[[^\]\n]*\])*[ \t]*:", re.MULTILINE)
# Text and patterns are matched only to be passed over.
_PIECE = re.compile(r'"(?:[^"\\\n]|\\.)*"|/(?:[^/\\\n]|\\.)+/|[\w-]+|[()\[\]]')
Inside = Callable[[Any], Iterator[tuple[Any, int]]]  # a part's own parts, each with how many levels down it lies


def require_shallow(source: str) -> None:
    """Raise ValueError if any in llguidance's list of grammars, given as JSON, nests too deeply."""
    for grammar in json.loads(source)["grammars"]:
        _refuse_past_the_limit(
            _of_schema(grammar["json_schema"]) if "json_schema" in grammar else _of_lark(grammar["lark_grammar"])
        )


def require_shallow_gbnf(source: str) -> None:
    """Refuse GBNF that nests too deeply, before turning it into Lark reads every rule once for each level."""
    _refuse_past_the_limit(_of_lark(source, "root"))


def _refuse_past_the_limit(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"with its references it nests {depth:,} deep, and the limit is {MAX_DEPTH:,}. Flatten it.")


def _of_schema(schema: Any) -> int:
    by_id = {id(schema): schema}

    def inside(key: int) -> Iterator[tuple[int, int]]:
        part = by_id[key]
        if isinstance(part, dict):
            part = [*part.values(), pointed_to(schema, part.get("$ref"))]
        for child in part if isinstance(part, list) else ():
            if isinstance(child, dict | list):
                by_id[id(child)] = child
                yield id(child), 1

    return _height(id(schema), inside)


def _of_lark(source: str, start: str = "start") -> int:
    _, *named = _RULE.split(source)
    bodies = dict(zip(named[::2], named[1::2], strict=True))

    def inside(name: str) -> Iterator[tuple[str, int]]:
        brackets = 0
        for piece in _PIECE.findall(bodies.get(name, "")):
            brackets += (piece in "([") - (piece in ")]")
            if piece in bodies:
                yield piece, 1 + brackets

    schemas = []
    for found in re.finditer(r"%json\s*", source):
        with suppress(json.JSONDecodeError):
            schemas.append(json.JSONDecoder().raw_decode(source, found.end())[0])
    return _height(start, inside) + max(map(_of_schema, schemas), default=0)


def _height(root: Any, inside: Inside) -> int:
    """Measure the longest way down that visits no part twice. It uses no recursion, which it guards against."""
    heights, open_parts = {root: 0}, [(root, inside(root), 0)]
    finished = set()
    while open_parts:
        part, children, levels = open_parts[-1]
        for child, step in children:
            if child not in heights:
                heights[child] = 0
                open_parts.append((child, inside(child), step))
                break
            if child in finished:
                heights[part] = max(heights[part], step + heights[child])
        else:
            finished.add(open_parts.pop()[0])
            if open_parts:
                parent = open_parts[-1][0]
                heights[parent] = max(heights[parent], levels + heights[part])
    return heights[root]
