"""What a request can start from, and where it should save points for the requests that follow it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from dflash_trt.cache.holdings import BLOCK_TOKENS, whole_blocks
from dflash_trt.cache.index import Point, PrefixIndex, Rows, common_length
from dflash_trt.cache.pool import Pool
from dflash_trt.decode.decoder import Decoder
from dflash_trt.runtime.sequence import Sequence

FEW_TOKENS = 64  # so few are not worth another slot, a wait, a saved point or a place in the index
# A chat template may rewrite its opening of the answer when that becomes history. The point for the next
# turn lies this far before the end of the prompt, which is before any such opening.
TURN_MARGIN = 32
# Recurrent state cannot go back to a block's end. An answer that ends so far past the last saved point counts as one
# long block, which a prompt shares whole or not at all.
LONG_BLOCK = TURN_MARGIN + 2 * BLOCK_TOKENS


@dataclass(frozen=True)
class Prefix:
    length: int = 0  # what can be given back
    shared: int = 0  # what the two have in common, which may be more
    slot: int | None = None  # that holds it. With none, it is in the index
    rows: list[Rows] = field(default_factory=list)  # which are left out for a slot's dense cache
    points: dict[int, Point] = field(default_factory=dict)
    refills: bool = False  # whether the drafter's rings are left out, to be filled by the rest of the prompt


class Prefixes:
    def __init__(self, decoder: Decoder, pool: Pool, index: PrefixIndex, prefix_caching: bool) -> None:
        self._decoder, self._pool, self._index, self.are_reused = decoder, pool, index, prefix_caching

    def scope_of(self, sequence: Sequence) -> Hashable:
        """Give a request's scope. It reuses only what others of that scope have left."""
        return sequence.options.cache_salt if self.are_reused else sequence.call

    def keys(self, sequence: Sequence, length: int) -> np.ndarray:
        """Give what the state at each of the first positions depends on, which for an MTP head is two tokens."""
        if not self._decoder.reads_ahead:
            return sequence.keys(length)
        keys = np.append(sequence.keys(length + 1), -1)  # for a token that is yet to be chosen
        return (keys[:-1] + (keys[1:] << 32))[:length]

    def reusable(self, sequence: Sequence) -> np.ndarray:
        """Give the tokens that a request may take from the cache. The last is always run, for its logits."""
        return self.keys(sequence, 0 if sequence.is_scored else sequence.to_read - 1)

    def shared(self, sequence: Sequence, reusable: np.ndarray, other: Sequence, length: int) -> int:
        """Count the reusable tokens that a request shares with the other's first `length`, in whole blocks.

        Choices of one call have no secrets from each other, and share every token.
        """
        if other.spoiled or self.scope_of(other) != self.scope_of(sequence):
            return 0
        common = common_length(reusable, self.keys(other, min(length, len(reusable))))
        is_whole = common == other.num_cached_tokens and self._ends_in_a_long_block(other)
        return self._resumable(sequence, common if is_whole or other.call is sequence.call else whole_blocks(common))

    def in_slot(self, sequence: Sequence, reusable: np.ndarray, other: Sequence | None) -> Prefix:
        if other is None or other.slot is None:
            return Prefix()
        length = shared = self.shared(sequence, reusable, other, other.num_cached_tokens)
        if not self._can_rewind(other, shared):
            points = other.points if other.call is sequence.call else _at_block_ends(other.points)
            length = max((at for at in points if at <= shared), default=0)
        if refills := (refilled := self._refillable(sequence, shared)) > length:
            length = refilled
        size, pages = self._pool.page_rows, self._pool.of_slot[other.slot]
        rows = [Rows(start, start + size, page) for start, page in zip(range(0, length, size), pages, strict=False)]
        return Prefix(length, shared, other.slot, rows, other.points, refills)

    def in_index(self, sequence: Sequence, reusable: np.ndarray) -> Prefix:
        match = self._index.match(self.scope_of(sequence), reusable)
        needs_points = self._decoder.cache_manager.needs_points
        length = max(match.points, default=0) if needs_points else self._resumable(sequence, match.shared)
        if refills := (refilled := self._refillable(sequence, match.shared)) > length:
            length = refilled
        rows = [rows for rows in match.rows if rows.start < length]
        return Prefix(length, match.shared, None, rows, match.points, refills)

    def plan_points(self, sequence: Sequence, closest: Prefix) -> None:
        """Plan where a request that has just started saves points. `closest` has the most tokens in common with it."""
        end = whole_blocks(len(sequence.prompt) - TURN_MARGIN)
        if self.are_reused:
            # A prompt that begins a conversation, or goes back on one, ends with a question. Tools' calls only add.
            is_question = not sequence.num_cached_tokens or any(at > closest.shared for at in closest.points)
            self.want_point(sequence, end, is_landmark=is_question)
            for length in (min(whole_blocks(branch_point), end) for branch_point in self._branch_points(sequence)):
                if near := [point for at, point in sequence.points.items() if length - at in (0, BLOCK_TOKENS)]:
                    near[-1].is_landmark = True
                elif length > FEW_TOKENS:
                    self.want_point(sequence, length, is_landmark=True)
        if closest.shared > sequence.num_cached_tokens + FEW_TOKENS:  # two prompts have parted here, so a third may too
            self.want_point(sequence, whole_blocks(closest.shared), is_landmark=True)

    def want_point(self, sequence: Sequence, length: int, is_landmark: bool = False) -> None:
        length, longest = self._resumable(sequence, length), len(sequence.prompt) + sequence.answer.limit
        if length >= max(1, sequence.refilled_at) and not self._decoder.cache_manager.can_rewind(longest, length):
            sequence.points_wanted[length] = is_landmark or sequence.points_wanted.get(length, False)

    def last_points(self, sequence: Sequence, slot: int) -> dict[int, Point]:
        """Give the points of a request leaving its slot: those saved, and those that needed no copy until now."""
        manager, cached = self._decoder.cache_manager, sequence.num_cached_tokens
        if not (manager.needs_points and self._index.host_budget):
            return {}
        ends = cached, len(sequence.prompt) - TURN_MARGIN, *self._branch_points(sequence)
        lengths = {self._resumable(sequence, whole_blocks(end)) for end in ends}
        lengths |= {cached} if self._ends_in_a_long_block(sequence) else set()
        saved = _at_block_ends(sequence.points)
        possible = [at for at in lengths - saved.keys() if 0 < at <= cached and self._can_rewind(sequence, at)]
        return saved | {at: Point(at, self._decoder.save_point(slot, at)) for at in possible}

    def _branch_points(self, sequence: Sequence) -> list[int]:
        return [length - self._decoder.reads_ahead for length in sequence.branch_points]

    def _can_rewind(self, sequence: Sequence, length: int) -> bool:
        can_rewind = self._decoder.cache_manager.can_rewind(sequence.num_cached_tokens + sequence.ahead, length)
        return can_rewind and not 0 < length < sequence.refilled_at

    def _refillable(self, sequence: Sequence, shared: int) -> int:
        """Give the most shared tokens after which the drafter's rings fill again before the next turn's point."""
        if not (rows := self._decoder.refill_rows):
            return 0
        return whole_blocks(min(shared, max(0, whole_blocks(len(sequence.prompt) - TURN_MARGIN) - rows)))

    def _resumable(self, sequence: Sequence, length: int) -> int:
        """Go back from a length until it is outside every picture, if a picture's rows must be read in one step."""
        for tile in reversed(sequence.tiles) if self._decoder.backend.manifest.target.rows_read_together else ():
            if tile.start < length < tile.end:
                length = whole_blocks(tile.start)
        return length

    def _ends_in_a_long_block(self, sequence: Sequence) -> bool:
        cached = sequence.num_cached_tokens
        is_long = cached - max(_at_block_ends(sequence.points), default=0) > LONG_BLOCK
        can_go_back = self._decoder.cache_manager.can_rewind(cached, whole_blocks(cached))
        return is_long and not can_go_back and not sequence.prompt_left


def _at_block_ends(points: dict[int, Point]) -> dict[int, Point]:
    return {at: point for at, point in points.items() if at == whole_blocks(at)}
