"""A turn that is a series of messages, whose headers may be a little off."""

import re
from collections.abc import Generator, Iterator
from contextlib import suppress

from dflash_trt.text.chat.calls import call_to
from dflash_trt.text.chat.turns import ASSISTANT, LOOKAHEAD, Kind, Text, Turn
from dflash_trt.text.chat.values import SPELT_OUT, Cursor, UnreadableError, whole_value

_RECIPIENT = re.compile(r"\bto=([^\s<{]+)")
_RECIPIENT_BEFORE_TEXT = re.compile(r"to=(self|user|[^\s<{]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(?!to=)(analysis|commentary|final|\w*)[^\w\s<{\[]*")
_OTHER_HEADER_PARTS = re.compile(rf"{ASSISTANT}|<\|constrain\|>\s*(?:json)?|^\s*assistant\b")
_CONTENT_TYPE = re.compile(r"\W*[a-z_]*\W*")  # all that a header may hold besides, such as `json`
_MESSAGE, _HEADER_STARTS = "<|message|>", ("<|start|>", "<|channel|>")


class MessagesTurn(Turn):
    """A turn of gpt-oss or Muse: messages, each with a header that names its channel or its recipient."""

    def _read(self) -> Iterator[None]:
        ends = self._format.message_ends
        kind, recipient = self.kind, None
        while self._rest or not self._has_ended:
            if kind is None:
                kind, recipient = yield from self._header()
            if recipient and not self._format.calls.openings:
                yield from self._call_as_a_body(recipient)
            if (marker := (yield from self._section(kind, (*ends, *_HEADER_STARTS)))) in ends:
                self._take(len(marker or ""))
            kind = None

    def _header(self) -> Generator[None, None, tuple[Kind, str | None]]:
        """Read a header, and give the message's kind and the tool that it is for. Stray words in it are text."""
        yield from self._wait_for(LOOKAHEAD, _MESSAGE, *self._format.message_ends)
        header, has_body, _ = self._rest[:LOOKAHEAD].partition(_MESSAGE)
        ends = [header.index(end) for end in self._format.message_ends if end in header]
        # Another message begins at a later start, or at a second channel unless a recipient has come between them.
        ends += [found.start() for found in re.finditer(ASSISTANT, header) if found.start()]
        ends += [found.start() for found in _CHANNEL.finditer(header) if "to=" not in header][1:]
        if ends or not has_body:  # then its text follows at once
            header, has_body = header[: _length_of_markup(header[: min(ends, default=None)])], ""
        self._take(len(header) + len(has_body))
        recipients, channels = _RECIPIENT.findall(header), _CHANNEL.findall(header)
        recipient = (
            recipients[-1]
            if recipients and recipients[-1].lower().rstrip("!.,:") not in ("self", "user", "assistant")
            else None
        )
        kind: Kind = (
            "reasoning" if not recipient and ("analysis" in channels[-1:] or "self" in recipients) else "content"
        )
        words = _OTHER_HEADER_PARTS.sub("", _RECIPIENT.sub("", _CHANNEL.sub("", header)))
        if not _CONTENT_TYPE.fullmatch(words):
            self.found.append(Text(kind, words.strip() + "\n"))
        if header and not has_body:
            self._rest = self._rest.removeprefix(" ")
        return kind, recipient

    def _call_as_a_body(self, recipient: str) -> Iterator[None]:
        """Read a message's body as a call's arguments. What is no call is left as text, after its recipient."""
        ends = (*self._format.message_ends, *_HEADER_STARTS)
        yield from self._wait_for(2**62, *ends)
        length = min((self._rest.index(end) for end in ends if end in self._rest), default=len(self._rest))
        body = self._rest[:length].strip().removeprefix("json")
        with suppress(UnreadableError):
            arguments = whole_value(body or ("" if self._is_cut_off else "{}"))
            if self._use.callable and isinstance(arguments, dict):
                self._take(length)
                self.found.append(call_to(recipient.replace(SPELT_OUT, ""), arguments, self._use))
                return
        self.found.append(Text("content", f"to={recipient} "))


def _length_of_markup(start: str) -> int:
    """Measure the markup at the start of a header that has no end."""
    cursor = Cursor(start)
    while any(map(cursor.take, (_OTHER_HEADER_PARTS, _CHANNEL, _RECIPIENT_BEFORE_TEXT))):
        pass
    return cursor.at
