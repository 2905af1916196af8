"""Where a new request starts: in which slot, and from which other request's state."""

from dataclasses import dataclass
from os.path import commonprefix

from dflash_trt.decode.decoder import Decoder
from dflash_trt.runtime.sequence import Sequence

FEW_TOKENS = 64  # so few are not worth another slot, a wait or a saved point
# A chat template may rewrite its opening of the answer when that becomes history. The point for the next
# turn lies this far before the end of the prompt, which is before any such opening.
TURN_MARGIN = 32


@dataclass(frozen=True)
class Prefix:
    source: Sequence | None = None
    length: int = 0  # what its slot can give back
    shared: int = 0  # what the two have in common, which may be more


class Placement:
    def __init__(self, decoder: Decoder, slots: list[Sequence | None], prefix_caching: bool) -> None:
        self._decoder, self._slots, self._prefix_caching = decoder, slots, prefix_caching

    def place(self, sequence: Sequence) -> None:
        """Start it in a free slot, unless it had better wait for a request that is prefilling the same tokens."""
        prefixes = [self._prefix(sequence, other) for other in self._slots]
        best = max(prefixes, key=lambda prefix: prefix.length)
        if self._should_wait(sequence, best.length):
            return
        free = [slot for slot, other in enumerate(self._slots) if not (other and other.is_running)]
        slot = min(free, key=lambda slot: self._loss(slot, prefixes[slot]))
        if prefixes[slot].length == best.length:  # then nothing needs to be copied
            best = prefixes[slot]
        self._start(sequence, slot, best)
        self._plan_points(sequence, max(prefix.shared for prefix in prefixes))

    def _shared(self, sequence: Sequence, other: Sequence, tokens: list[int]) -> int:
        is_scored = sequence.options.prompt_logprobs is not None  # which takes running every token
        if other.spoiled or is_scored or not (self._prefix_caching or other.call is sequence.call):
            return 0
        return len(commonprefix([tokens, sequence.prompt[:-1]]))  # the last token is always run, for its logits

    def _prefix(self, sequence: Sequence, other: Sequence | None) -> Prefix:
        if other is None:
            return Prefix()
        shared = self._shared(sequence, other, other.tokens[: other.held])
        if self._decoder.can_rewind(other.held, shared):
            return Prefix(other, shared, shared)
        return Prefix(other, max((length for length in other.points if length <= shared), default=0), shared)

    def _should_wait(self, sequence: Sequence, available: int) -> bool:
        for other in self._slots:
            if other and other.is_running and other.prompt_left:
                coming = self._shared(sequence, other, other.prompt)
                worth_it = 0 if other.call is sequence.call else FEW_TOKENS
                if coming > max(available, other.held) + worth_it:
                    self._want_point(other, coming)
                    return True
        return False

    def _loss(self, slot: int, prefix: Prefix) -> tuple[bool, float]:
        """Slots that hold little of value come first, lowest first. Then the one that was used longest ago."""
        other = self._slots[slot]
        if other and self._prefix_caching and other.held - prefix.shared > FEW_TOKENS:
            return True, other.ended_at or 0.0
        return False, slot

    def _start(self, sequence: Sequence, slot: int, prefix: Prefix) -> None:
        source, length = prefix.source, prefix.length
        if source and source.slot is not None and length:
            sequence.points = {at: points for at, points in source.points.items() if at <= length}
            self._decoder.restart(slot, source.slot, length, source.points.get(length))
        else:
            self._decoder.restart(slot)
        # The slot is now its own, even if the rest fails.
        self._slots[slot], sequence.slot, sequence.held = sequence, slot, length
        answer = sequence.answer
        self._decoder.slots.configure(slot, sequence.options, sequence.seed, sequence.prompt, list(answer.stop_ids))
        answer.note_admission(length)

    def _plan_points(self, sequence: Sequence, shared: int) -> None:
        if self._prefix_caching:
            self._want_point(sequence, len(sequence.prompt) - TURN_MARGIN)
        if shared > sequence.held + FEW_TOKENS:  # two prompts have parted here, so a third may too
            self._want_point(sequence, shared)

    def _want_point(self, sequence: Sequence, length: int) -> None:
        longest = len(sequence.prompt) + sequence.answer.limit
        if length > 0 and not self._decoder.can_rewind(longest, length):
            sequence.points_wanted.add(length)

    def expect_copies(self, sequence: Sequence) -> None:
        """Other requests with the same prompt will start from its end."""
        self._want_point(sequence, len(sequence.prompt) - 1)
