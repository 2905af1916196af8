"""A model's turn as reasoning, text and calls, while its text arrives.

A reader is a generator, which yields whenever it needs more text. What it finds goes into `found`.
"""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal

from dflash_trt.text.chat.calls import CallMarkup, read_calls, seems_a_call
from dflash_trt.text.chat.formats import Format
from dflash_trt.text.chat.tools import ToolCall, ToolUse
from dflash_trt.text.streaming import begun_length

Kind = Literal["reasoning", "content"]
LOOKAHEAD = 200  # characters, which show whether something is a call or a message's header

_MOST_ENDS_TRIED = 8  # since each try reads the whole call

ASSISTANT = r"<\|start\|>\s*(?:assistant)?"


@dataclass(frozen=True)
class Text:
    kind: Kind
    text: str


Part = Text | ToolCall


class Turn:
    """A reader of reasoning between two tags, and then the answer. Calls may stand in either."""

    def __init__(self, format: Format, use: ToolUse, begins_in: Kind | None, may_reason: bool) -> None:
        """Start reading a turn. If it `may_reason`, the model's first words can still overrule `begins_in`."""
        self._format, self._use, self._may_reason = format, use, may_reason
        self._rest, self._begins_a_line = "", True
        self._has_ended = self._is_cut_off = False
        self.found: list[Part | None] = []  # None stands for a tag
        self.kind = begins_in  # of the text that comes next, or None while that is open
        self._ends_of_a_call = [] if use.parallel else _ends_of_a_call(format.calls)
        self._reader = self._read()

    def push(self, text: str) -> None:
        self._rest += text
        next(self._reader, None)

    def end(self, is_cut_off: bool) -> None:
        self._has_ended, self._is_cut_off = True, is_cut_off
        self.push("")

    def _read(self) -> Iterator[None]:
        opening, closing = (marker.strip() for marker in self._format.reasoning)
        if self._may_reason:
            has_opening = yield from self._skip(opening)
            if has_opening or self.kind == "reasoning":
                yield from self._reasoning(closing)
        reopenings = (opening,) if self._may_reason and self._format.may_reason_again else ()
        while (yield from self._section("content", reopenings)):
            self._take(len(opening))
            yield from self._reasoning(closing)

    def _reasoning(self, closing: str) -> Iterator[None]:
        self.found.append(None)
        if (yield from self._section("reasoning", (closing,))):
            self._take(len(closing))
        self.found.append(None)

    def _section(self, kind: Kind, ends: tuple[str, ...]) -> Generator[None, None, str | None]:
        """Read text and calls up to one of those markers. Give that marker, or None at the end of the turn."""
        markup = self._format.calls
        starts = (*markup.openings, *markup.bare) if self._use.callable else ()
        while (marker := (yield from self._until(kind, (*ends, *starts)))) and marker not in ends:
            if (marker != "{" or self._begins_a_line) and (yield from self._seems_a_call()):
                yield from self._calls(kind, ends)
            else:
                self._pass_on(kind, len(marker))
        return marker

    def _seems_a_call(self) -> Generator[None, None, bool]:
        yield from self._wait_for(LOOKAHEAD, *self._ends_of_a_call)
        return seems_a_call(self._rest[:LOOKAHEAD], self._format.calls, self._use)

    def _calls(self, kind: Kind, ends: tuple[str, ...]) -> Iterator[None]:
        """Read a block of calls. A value may hold any tag, so only the turn's end shows for sure where one ends."""
        if kind == "content" and not self._use.parallel and (yield from self._only_call()):
            return
        while not self._has_ended:
            yield from self._wait_for(2 * len(self._rest))
            if kind == "reasoning" and self._is_only_considered(ends):
                break
        calls, end = read_calls(self._rest, self._format.calls, self._use, self._is_cut_off or not self._has_ended)
        if calls and (kind == "content" or not (self._is_cut_off or self._is_only_considered(ends))):
            self._take(end)
            self.found += [*calls, None]
        else:
            self._pass_on(kind, end or self._end_of_what_is_no_call(ends))

    def _only_call(self) -> Generator[None, None, bool]:
        """Read one call as soon as it is whole, for a turn that then ends. Give whether there was one."""
        ends, markup, start = re.compile("|".join(map(re.escape, self._ends_of_a_call))), self._format.calls, 0
        for _ in range(_MOST_ENDS_TRIED):
            while not (end := ends.search(self._rest, start)):
                if self._has_ended:
                    return False
                self.kind, start = None, max(start, len(self._rest) - LOOKAHEAD)
                yield
            start = end.end() if end[0] == markup.closing else end.start() + 1
            for text in (self._rest[:start], self._rest[:start] + "]"):
                if calls := read_calls(text, markup, self._use, is_cut_off=True)[0]:
                    self.found += [*calls, None]
                    self._rest = ""
                    return True
        return False

    def _is_only_considered(self, ends: tuple[str, ...]) -> bool:
        """Whether the calls at the start of the rest are followed by any text."""
        rest, markup, is_unfinished = self._rest, self._format.calls, self._is_cut_off or not self._has_ended
        while end := read_calls(rest, markup, self._use, is_unfinished)[1]:
            rest = rest[end:].lstrip()
        if not self._has_ended and (len(rest) < LOOKAHEAD or rest.startswith((*markup.openings, *markup.bare))):
            return False
        return bool(re.sub("|".join([*map(re.escape, ends), ASSISTANT]), "", rest).strip())

    def _end_of_what_is_no_call(self, ends: tuple[str, ...]) -> int:
        """Find where a seeming call ends, past its values, since an example of a call in one is not the model's."""
        rest, markup = self._rest, self._format.calls
        places = [rest.find(end) for end in ends if end in rest]
        if markup.closing and markup.closing in rest and not self._is_cut_off:
            places.append(rest.find(markup.closing) + len(markup.closing))
        if not rest.startswith(markup.openings):  # it was prose, so a real one may follow
            places += [rest.find(opening) for opening in markup.openings if opening in rest]
        return min(places, default=len(rest))

    def _until(self, kind: Kind, markers: tuple[str, ...]) -> Generator[None, None, str | None]:
        """Pass text on, up to the first of those markers. Give that marker, or None at the end of the turn."""
        self.kind = kind
        while not (found := [(self._rest.find(marker), marker) for marker in markers if marker in self._rest]):
            self._pass_on(kind, len(self._rest) - (0 if self._has_ended else begun_length(self._rest, markers)))
            if self._has_ended:
                return None
            yield
        start, marker = min(found)
        self._pass_on(kind, start)
        return marker

    def _skip(self, marker: str) -> Generator[None, None, bool]:
        """Take any space and that marker, if it comes next."""
        while not self._has_ended and marker.startswith(start := self._rest.lstrip()) and start != marker:
            yield
        if is_there := self._rest.lstrip().startswith(marker):
            self._take(self._rest.index(marker) + len(marker))
        return is_there

    def _wait_for(self, length: int, *markers: str) -> Iterator[None]:
        """Wait until the rest is that long or holds one of the markers, or the turn has ended."""
        self.kind = None
        while not (self._has_ended or len(self._rest) >= length or any(marker in self._rest for marker in markers)):
            yield

    def _take(self, length: int) -> str:
        taken, self._rest, self._begins_a_line = self._rest[:length], self._rest[length:], True
        return taken

    def _pass_on(self, kind: Kind, length: int) -> None:
        if length:
            self.found.append(Text(kind, text := self._take(length)))
            self._begins_a_line = text.endswith("\n")


def _ends_of_a_call(markup: CallMarkup) -> list[str]:
    """List what shows that a call may be whole: its closing tag, or its last brace and the start of another."""
    others = ["}" + between + start for between in ("", "\n", ", ", "; ") for start in ('{"name"', *markup.openings)]
    return [markup.closing, *others] if markup.closing else others
