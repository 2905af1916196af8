"""Tokens to streamed text that never splits a character or shows a piece of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
LONGEST_PARTIAL = 3  # bytes of an unfinished character, each of which may decode to a replacement


class Detokenizer:
    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        """Start after `before`, the end of the text that is continued. Some tokenizers drop a leading space."""
        self._decode = decode
        # A token's text can depend on the one before, so the window keeps some tokens already sent.
        self._window = [] if decode(before).endswith(_REPLACEMENT) else list(before)
        self._context, self._sent = len(self._window), len(decode(self._window))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        held = min(LONGEST_PARTIAL, len(text) - len(text.rstrip(_REPLACEMENT)))
        new = text[self._sent : len(text) - held]
        self._sent += len(new)
        if new and not held:
            del self._window[: self._context]
            self._context, self._sent = len(self._window), len(self._decode(self._window))
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]


class StopMatcher:
    """A filter that passes text on until a stop string, holding back only what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped: str | None = None  # the stop string that was found

    def push(self, text: str, *, armed: bool = True) -> str:
        """Take text, and give what can be sent. While not `armed`, a complete stop string is ordinary text."""
        known, text = len(self._held), self._held + text
        # Those that ended within the held text were passed over already.
        starts = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops if armed)
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        cut = len(text) - begun_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def begun_length(text: str, markers: Sequence[str]) -> int:
    """Measure the longest end of the text that is the start of a marker."""
    begun = (marker for marker in markers if marker[0] in text[-len(marker) :])
    return max((n for marker in begun for n in range(1, len(marker)) if text.endswith(marker[:n])), default=0)
