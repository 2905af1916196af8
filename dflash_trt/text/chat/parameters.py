"""A call whose values stand as bare text between tags. A value may itself hold tags, and a tag may be missing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dflash_trt.text.chat.tools import Json, Tool
from dflash_trt.text.chat.values import SPELT_OUT, Cursor, UnreadableError, as_arguments, cast, takes_text


@dataclass(frozen=True)
class Tags:
    """A format's tags, as regular expressions. Those that open something have a group for its name."""

    function: str
    function_end: str
    parameter: str
    parameter_end: str
    block: str
    block_end: str
    margin: str = ""  # that belongs to the tag at each end of a value. Any other space is the value's, as in code

    @cached_property
    def any(self) -> re.Pattern[str]:
        kinds = ("function", "function_end", "parameter", "parameter_end", "block", "block_end")
        return re.compile("|".join(f"(?P<{kind}>{getattr(self, kind)})" for kind in kinds))


QWENS = Tags(
    r"<function=(?P<name>[^>\n]+)>",
    "</function>",
    r"<parameter=(?P<key>[^>\n]+)>",
    "</parameter>",
    "<tool_call>",
    "</tool_call>",
    margin="\n",
)
_ON_ITS_OWN_LINE = r"(?<=\n){}(?![^\r\n])"
QWEN4S = replace(
    QWENS,
    parameter=_ON_ITS_OWN_LINE.format(QWENS.parameter),
    parameter_end=_ON_ITS_OWN_LINE.format(QWENS.parameter_end),
)
MUSES = Tags(
    r'<atem:invoke name="(?P<name>[^"\n]+)">',
    "</atem:invoke>",
    r'<atem:parameter name="(?P<key>[^"\n]+)">',
    "</atem:parameter>",
    "<atem:function_calls>",
    "</atem:function_calls>",
)
Tag = re.Match[str]


class ParameterReader:
    """A reader of one call's parameters, from just past its opening tag. If it `is_cut_off`, no tag may be missing."""

    def __init__(self, cursor: Cursor, tags: Tags, tool: Tool, is_cut_off: bool) -> None:
        self._cursor, self._text, self._tags, self._tool = cursor, cursor.text, tags, tool
        self._is_cut_off = is_cut_off
        self._pairs: list[tuple[str, object]] = []

    def arguments(self) -> Json:
        cursor = self._cursor
        if cursor.sees("{"):
            self._pairs += cursor.value().items()
        while (tag := self._tag_at(cursor.at)) and tag["parameter"]:
            key = _key_of(tag)
            end, cursor.at = self._closed_end(tag) or self._unclosed_end(tag)
            self._pairs.append((key, cast(self._between(tag.end(), end), self._tool.forms_of(key))))
        if tag and tag["function_end"]:
            cursor.at = tag.end()
        elif (
            self._is_cut_off
            or not (self._pairs or (tag and tag["block_end"]))
            or not self._goes_on_as_markup(cursor.at)
        ):
            raise UnreadableError
        return as_arguments(self._pairs)

    def _closed_end(self, opening: Tag) -> tuple[int, int] | None:
        """Give where the value ends and where its closing tag does. Tags that it holds in pairs are its own."""
        depth = 0
        for tag in self._tags_from(opening.end()):
            if tag["parameter_end"] and not depth and self._goes_on_as_markup(tag.end()):
                return tag.span()
            depth = max(0, depth + bool(tag["parameter"]) - bool(tag["parameter_end"]))
        return None

    def _unclosed_end(self, opening: Tag) -> tuple[int, int]:
        """Give the same two ends for a value that holds a lone opening tag, or whose closing tag is missing."""
        has_closing = False
        for tag in () if self._is_cut_off else self._tags_from(opening.end()):
            if tag["parameter_end"]:
                if self._goes_on_as_markup(tag.end()):
                    return tag.span()
                has_closing = True
            elif self._ends_the_value(opening, tag):
                if has_closing:  # with other text after it, which may or may not be the value's
                    break
                margin = "\n" * (not self._tags.margin and self._text[tag.start() - 1] == "\n")
                return tag.start() - len(margin), tag.start()
        raise UnreadableError

    def _ends_the_value(self, opening: Tag, tag: Tag) -> bool:
        begins_a_line = self._text[tag.start() - 1] == "\n"
        if tag["parameter"]:
            may_end = begins_a_line or not takes_text(self._tool.forms_of(_key_of(opening)))
            return may_end and _key_of(tag) != _key_of(opening) and self._fits_the_schema(tag)
        return (begins_a_line or bool(tag["function_end"])) and self._goes_on_as_markup(tag.start())

    def _fits_the_schema(self, opening: Tag) -> bool:
        key, known = _key_of(opening), self._tool.properties
        if key in dict(self._pairs) or (known and key not in known):
            return False
        following = next(self._tags_from(opening.end()), None)
        value = self._between(opening.end(), following.start() if following else len(self._text))
        return takes_text(forms := self._tool.forms_of(key)) or not forms or not isinstance(cast(value, forms), str)

    def _goes_on_as_markup(self, at: int) -> bool:
        """Whether another parameter follows, or else the call's end, after which no value is left to close."""
        if not (first := self._tag_at(at)):
            return not self._text[at:].strip()
        if first["parameter"]:
            return True
        for tag in self._tags_from(at):
            if tag["function"] or tag["parameter_end"]:
                return not tag["parameter_end"]
        return True

    def _between(self, start: int, end: int) -> str:
        margin = self._tags.margin
        return self._text[start:end].removeprefix(margin).removesuffix(margin).replace(SPELT_OUT, "")

    def _tag_at(self, at: int) -> Tag | None:
        return Cursor(self._text, at).take(self._tags.any)

    def _tags_from(self, at: int) -> Iterator[Tag]:
        return self._tags.any.finditer(self._text, at)


def _key_of(opening: Tag) -> str:
    return opening["key"].replace(SPELT_OUT, "")
