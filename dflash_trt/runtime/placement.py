"""Giving requests their slots and pages, and taking them back. What leaves a slot goes into the prefix index."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from dflash_trt.cache.holdings import Holdings, Listener, whole_blocks
from dflash_trt.cache.index import PrefixIndex
from dflash_trt.cache.pool import Pool
from dflash_trt.decode.decoder import Decoder
from dflash_trt.runtime.prefixes import FEW_TOKENS, Prefix, Prefixes
from dflash_trt.runtime.sequence import Sequence


@dataclass(frozen=True)
class Reuse:
    """How prefixes are kept."""

    prefix_caching: bool = True
    host_bytes: int = 0
    listener: Listener | None = None


class Placement:
    def __init__(self, decoder: Decoder, slots: list[Sequence | None], reuse: Reuse) -> None:
        self._decoder, self._slots = decoder, slots
        self.pool, self._holdings = Pool(decoder.limits), Holdings(reuse.listener)
        self.index = PrefixIndex(self.pool, decoder.cache_manager.save_rows, reuse.host_bytes, self._holdings)
        self.prefixes = Prefixes(decoder, self.pool, self.index, reuse.prefix_caching)
        self.hits = Counter(device=0, host=0)  # tokens that needed no prefill, by where they were
        for slot in range(len(slots)):
            self._send_block_table(slot)

    def place(self, sequence: Sequence) -> bool:
        """Start a request in a free slot, unless it had better wait for one that is prefilling the same tokens.

        Gives False if the pool has no room for it.
        """
        reusable = self.prefixes.reusable(sequence)
        prefixes = [self.prefixes.in_slot(sequence, reusable, other) for other in self._slots]
        prefixes.append(self.prefixes.in_index(sequence, reusable))
        best = max(prefixes, key=lambda prefix: prefix.length)
        if self._should_wait(sequence, reusable, best.length):
            return True
        free = [slot for slot, other in enumerate(self._slots) if not (other and other.is_running)]
        slot = min(free, key=lambda slot: self._loss(slot, prefixes[slot]))
        if prefixes[slot].length == best.length:  # then nothing needs to be copied
            best = prefixes[slot]
        if not self._has_room(sequence, best):
            return False
        self._start(sequence, slot, best, keeps_the_last=self._loss(slot, prefixes[slot])[0])
        self.prefixes.plan_points(sequence, max(prefixes, key=lambda prefix: prefix.shared))
        return True

    def resume(self, sequence: Sequence) -> None:
        """Take a request from decoding back to prefill, in its slot."""
        slot = sequence.slot or 0
        self._decoder.release(slot)
        self._decoder.restart(slot, slot, sequence.num_cached_tokens)
        self._configure(sequence, slot)

    def grow(self, sequence: Sequence) -> bool:
        """Give a request pages for all its tokens and another round. Gives False if running requests hold too many."""
        if self._missing_pages(sequence) <= 0:
            return True
        if has_grown := self._add_pages(sequence):
            self._send_block_table(sequence.slot or 0)
        return has_grown

    def announce(self, sequence: Sequence) -> None:
        """Tell the listener what the request's slot holds now."""
        scope, earlier = self.prefixes.scope_of(sequence), sequence.hashes
        is_told, cached = self._holdings.has_listener and not sequence.spoiled, sequence.num_cached_tokens
        sequence.hashes = self._holdings.add(scope, sequence.keys(cached)) if is_told else []
        self._holdings.remove(earlier)

    def vacate(self, slot: int, keeps: bool) -> None:
        """Empty the slot. If it `keeps`, the index takes what it had cached."""
        self._retire(slot, keeps)
        self._decoder.restart(slot)
        self._send_block_table(slot)

    def swap(self, first: int, second: int) -> None:
        self._decoder.swap(first, second)
        self.pool.swap(first, second)
        self._slots[first], self._slots[second] = self._slots[second], self._slots[first]
        for slot in (first, second):
            self._send_block_table(slot)
            if sequence := self._slots[slot]:
                sequence.slot = slot

    def usage(self) -> float:
        """Give the share of the pool, or of the dense caches, that running requests hold."""
        running = [sequence for sequence in self._slots if sequence and sequence.is_running]
        if self.pool.size:
            return len(self.pool.held_by(sequence.slot or 0 for sequence in running)) / self.pool.size
        room = len(self._slots) * self._decoder.limits.max_model_len
        return sum(sequence.num_cached_tokens for sequence in running) / room

    def _should_wait(self, sequence: Sequence, reusable: np.ndarray, available: int) -> bool:
        for other in self._slots:
            if other and other.is_running and other.prompt_left:
                coming = self.prefixes.shared(sequence, reusable, other, other.to_read)
                worth_it = 0 if other.call is sequence.call else FEW_TOKENS
                if coming > max(available, other.num_cached_tokens) + worth_it:
                    self.prefixes.want_point(other, coming)
                    return True
        return False

    def _loss(self, slot: int, prefix: Prefix) -> tuple[bool, float]:
        """Rank a slot for reuse: first those that hold little of value, lowest first, then the least recently used."""
        other = self._slots[slot]
        if other and self.prefixes.are_reused and other.num_cached_tokens - prefix.shared > FEW_TOKENS:
            return True, other.ended_at or 0.0
        return False, slot

    def _has_room(self, sequence: Sequence, prefix: Prefix) -> bool:
        taken = self.pool.held_by(slot for slot, other in enumerate(self._slots) if other and other.is_running)
        pages = [rows.page for rows in prefix.rows]
        shared = sum(page is not None for page in pages[: prefix.length // self.pool.page_rows])
        taken |= {page for page in pages if page is not None}
        return len(taken) + self.pool.pages_for(sequence.to_read) - shared <= self.pool.size

    def _start(self, sequence: Sequence, slot: int, prefix: Prefix, keeps_the_last: bool) -> None:
        points = {at: point for at, point in prefix.points.items() if at <= prefix.length}
        source, point = slot if prefix.slot is None else prefix.slot, points.get(prefix.length)
        pages = [rows.page for rows in prefix.rows if rows.page is not None]
        self.pool.hold(pages)  # or making room might evict them
        try:
            # A router should not hear that the tokens in common have gone.
            sequence.num_cached_tokens = prefix.length
            sequence.refilled_at = prefix.length + self._decoder.refill_rows if prefix.refills else 0
            sequence.points_wanted = {
                at: kind for at, kind in sequence.points_wanted.items() if at >= sequence.refilled_at
            }
            self.announce(sequence)
            self._retire(slot, keeps_the_last)
            # The slot is now its own, even if the rest fails.
            self._slots[slot], sequence.slot = sequence, slot
            self._decoder.restart(slot, source, prefix.length, point.copy if point else None)
            self._take_rows(slot, prefix)
            self._add_pages(sequence)
        finally:
            self.pool.release(pages)
            self._send_block_table(slot)
        sequence.keep_points(points)
        self._configure(sequence, slot)
        sequence.answer.note_admission(whole_blocks(prefix.length))

    def _configure(self, sequence: Sequence, slot: int) -> None:
        stop_ids, generated = list(sequence.answer.stop_ids), sequence.tokens[len(sequence.prompt) :]
        placement = tower.offset(sequence.tiles) if (tower := self._decoder.backend.tower) else 0
        request = sequence.options, sequence.seed, sequence.prompt, stop_ids, generated
        self._decoder.slots.configure(slot, *request, placement)

    def _take_rows(self, slot: int, prefix: Prefix) -> None:
        """Give a slot the prefix's rows. Share whole pages, and copy one that it will write and what is on the host."""
        from_host = 0
        for rows in prefix.rows:
            count, place, start = min(rows.end, prefix.length) - rows.start, slot, rows.start
            if rows.page is not None and count == self.pool.page_rows:
                self.pool.append(slot, rows.page)
                continue
            if self.pool.size:
                self._free_pages(1)
                place, start = self.pool.append(slot), 0
            if rows.page is not None:
                self._decoder.cache_manager.copy_page(rows.page, place, count)
            elif rows.copy:
                self._decoder.cache_manager.restore_rows(place, start, start + rows.end - rows.start, rows.copy)
                from_host += count
        self.hits.update(device=prefix.length - from_host, host=from_host)

    def _retire(self, slot: int, keeps: bool) -> None:
        """Take a slot's request and pages away, into the index if it `keeps`. The device's state stays as it is."""
        if (last := self._slots[slot]) is None:
            return
        if keeps and last.num_cached_tokens and not last.spoiled and (self.pool.size or self.index.host_budget):
            tokens, points = self.prefixes.keys(last, last.num_cached_tokens), self.prefixes.last_points(last, slot)
            self.index.keep(self.prefixes.scope_of(last), tokens, slot, points)
        self._holdings.remove(last.hashes)
        self._slots[slot], last.points, last.hashes = None, {}, []
        self.pool.clear(slot)

    def _missing_pages(self, sequence: Sequence) -> int:
        return self.pool.pages_for(len(sequence.tokens) + sequence.ahead) - len(self.pool.of_slot[sequence.slot or 0])

    def _add_pages(self, sequence: Sequence) -> bool:
        missing = self._missing_pages(sequence)
        if has_room := self._free_pages(missing):
            for _ in range(missing):
                self.pool.append(sequence.slot or 0)
        return has_room

    def _free_pages(self, count: int) -> bool:
        """Try to have `count` free pages, taking first the index's and then those of requests that have ended."""
        while len(self.pool.free) < count:
            if not self.index.evict_page():
                ended = [(other.ended_at, slot) for slot, other in enumerate(self._slots) if other and other.ended_at]
                if not ended:
                    return False
                slot = min(ended)[1]
                self.vacate(slot, keeps=self._loss(slot, Prefix())[0])
        return True

    def _send_block_table(self, slot: int) -> None:
        if self.pool.size:
            self._decoder.set_block_table(slot, self.pool.of_slot[slot])
