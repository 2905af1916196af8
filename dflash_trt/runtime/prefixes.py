"""What a request can start from, and where it should save points for the requests that follow it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from dflash_trt.cache.index import Point, PrefixIndex, Rows, common_length
from dflash_trt.cache.pool import Pool
from dflash_trt.decode.decoder import Decoder
from dflash_trt.runtime.sequence import Sequence

FEW_TOKENS = 64  # so few are not worth another slot, a wait, a saved point or a place in the index
# A chat template may rewrite its opening of the answer when that becomes history. The point for the next
# turn lies this far before the end of the prompt, which is before any such opening.
TURN_MARGIN = 32


@dataclass(frozen=True)
class Prefix:
    length: int = 0  # what can be given back
    shared: int = 0  # what the two have in common, which may be more
    slot: int | None = None  # that holds it. With none, it is in the index
    rows: list[Rows] = field(default_factory=list)  # which are left out for a slot's dense cache
    points: dict[int, Point] = field(default_factory=dict)


def as_array(tokens: list[int]) -> np.ndarray:
    return np.array(tokens, np.int32)


class Prefixes:
    def __init__(self, decoder: Decoder, pool: Pool, index: PrefixIndex, prefix_caching: bool) -> None:
        self._decoder, self._pool, self._index, self.are_reused = decoder, pool, index, prefix_caching

    def scope_of(self, sequence: Sequence) -> Hashable:
        """Requests reuse only what others of their scope have left."""
        return sequence.options.cache_salt if self.are_reused else sequence.call

    def reusable(self, sequence: Sequence) -> np.ndarray:
        """The last token is always run, for its logits."""
        return as_array([] if sequence.is_scored else sequence.tokens[: sequence.to_read - 1])

    def shared(self, sequence: Sequence, reusable: np.ndarray, other: Sequence, length: int) -> int:
        """With the other's first tokens."""
        if other.spoiled or self.scope_of(other) != self.scope_of(sequence):
            return 0
        return common_length(reusable, as_array(other.tokens[: min(length, len(reusable))]))

    def in_slot(self, sequence: Sequence, reusable: np.ndarray, other: Sequence | None) -> Prefix:
        if other is None or other.slot is None:
            return Prefix()
        length = shared = self.shared(sequence, reusable, other, other.held)
        if not self._decoder.memories.can_rewind(other.held, shared):
            length = max((at for at in other.points if at <= shared), default=0)
        size, pages = self._pool.page_rows, self._pool.of_slot[other.slot]
        rows = [Rows(start, start + size, page) for start, page in zip(range(0, length, size), pages, strict=False)]
        return Prefix(length, shared, other.slot, rows, other.points)

    def in_index(self, sequence: Sequence, reusable: np.ndarray) -> Prefix:
        match = self._index.match(self.scope_of(sequence), reusable)
        length = max(match.points, default=0) if self._decoder.memories.needs_points else match.shared
        return Prefix(length, match.shared, None, [rows for rows in match.rows if rows.start < length], match.points)

    def plan_points(self, sequence: Sequence, closest: Prefix) -> None:
        """For a request that has just started. `closest` has the most tokens in common with it."""
        end = len(sequence.prompt) - TURN_MARGIN
        if self.are_reused:
            # A prompt that begins a conversation, or goes back on one, ends with a question. Tools' calls only add.
            self.want_point(sequence, end, not sequence.held or any(at > closest.shared for at in closest.points))
            for length in (min(parting, end) for parting in sequence.partings):
                if near := [point for at, point in sequence.points.items() if 0 <= length - at <= FEW_TOKENS]:
                    near[-1].is_landmark = True
                elif length > FEW_TOKENS:
                    self.want_point(sequence, length, is_landmark=True)
        if closest.shared > sequence.held + FEW_TOKENS:  # two prompts have parted here, so a third may too
            self.want_point(sequence, closest.shared, is_landmark=True)

    def want_point(self, sequence: Sequence, length: int, is_landmark: bool = False) -> None:
        longest = len(sequence.prompt) + sequence.answer.limit
        if length > 0 and not self._decoder.memories.can_rewind(longest, length):
            sequence.points_wanted[length] = is_landmark or sequence.points_wanted.get(length, False)

    def last_points(self, sequence: Sequence, slot: int) -> dict[int, Point]:
        """For one that is leaving its slot: its saved points, and those that it needed no copy of until now."""
        if not (self._decoder.memories.needs_points and self._index.host_budget):
            return {}
        lengths = {sequence.held, len(sequence.prompt) - TURN_MARGIN, *sequence.partings} - sequence.points.keys()
        possible = [
            at for at in lengths if 0 < at <= sequence.held and self._decoder.memories.can_rewind(sequence.held, at)
        ]
        return sequence.points | {at: Point(at, self._decoder.save_point(slot, at)) for at in possible}
