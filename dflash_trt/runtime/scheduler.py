"""Continuous batching: requests join and leave between rounds, and prompts are prefilled in between."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from dflash_trt.base.errors import BusyError, DFlashError, RequestError
from dflash_trt.base.progress import log
from dflash_trt.cache.index import Point
from dflash_trt.decode.decoder import Chunk, Decoder
from dflash_trt.decode.outcome import Outcome
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.sampling.sampling import Needs
from dflash_trt.policy.choice import Batch, Policy
from dflash_trt.policy.matches import Tally
from dflash_trt.runtime.placement import Placement, Reuse
from dflash_trt.runtime.sequence import Sequence

IDLE_WAIT_S = 0.01
_OVERFLOW = "If the bundle is float16, export it in bfloat16; `dflash-trt verify` checks it."


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    cache_usage: float  # the share of the device's caches that running requests hold
    host_bytes: int  # in the host tier
    hits: Mapping[str, int]  # tokens that needed no prefill so far, by the tier that held them
    set_aside: int  # how often a request has lost its slot, since the pool had run out


@contextmanager
def _on_its_own(sequence: Sequence) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sequence.end_with(error)


def _has_its_mask(sequence: Sequence) -> bool:
    """Whether its grammar, if it has one, knows what may come next. One that cannot go on ends the request."""
    if sequence.constraint and (error := sequence.constraint.error):
        sequence.answer.deliver()
        raise RequestError(f"The grammar is too complex to follow ({error:.200}). Simplify it.")
    return not sequence.constraint or sequence.constraint.is_ready()


class Scheduler:
    """`submit`, `cancel` and `load` may be called from any thread, and the rest from the engine's."""

    def __init__(self, decoder: Decoder, policy: Policy, reuse: Reuse, max_queued: int) -> None:
        self.decoder, self.policy, self.max_queued = decoder, policy, max_queued
        self.drafter_overflowed = False
        self.slots: list[Sequence | None] = [None] * decoder.slot_count
        self.placement = Placement(decoder, self.slots, reuse)
        # A dict, so that a request can be taken out of the middle. Each single operation on it is atomic.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._without_room: list[Sequence] = []  # one that the pool had no room for, and those that ran then
        self._set_aside_count = 0
        self._admitting = threading.RLock()
        self._oldest_goes_first = False
        self._matches = Tally()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue all of them or none."""
        for index, sequence in enumerate(sequences):
            sequence.track.match.shared = self._matches
            if any(later.prompt == sequence.prompt for later in sequences[index + 1 :]):
                self.placement.prefixes.want_point(sequence, len(sequence.prompt) - 1)  # the others start from there
        with self._admitting:
            free = len(self.slots) - sum(not sequence.answer.closed for sequence in self.running())
            if len(self._waiting) + len(sequences) > self.max_queued + free:
                raise BusyError(f"The queue of {self.max_queued} requests is full. Try again shortly.")
            self._waiting.update(dict.fromkeys(sequences))

    def cancel(self, sequence: Sequence) -> None:
        """A place in the queue is free at once, and a slot after the round in progress."""
        sequence.answer.closed = True
        self._waiting.pop(sequence, None)

    def load(self) -> Load:
        if (placement := vars(self).get("placement")) is None:  # it is closed
            return Load(0, 0, 0.0, 0, Counter(), self._set_aside_count)
        counts = len(self.running()), len(self._waiting)
        return Load(*counts, placement.usage(), placement.index.host_bytes, placement.hits, self._set_aside_count)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self.running())

    def step(self) -> None:
        """At most one chunk's worth of prefill, then one round."""
        phase = self.decoder.backend.phases
        self._release_finished()
        self._grow()  # before a new request can take the pages
        self._admit()
        self._release_finished()
        self._close_gaps()
        if starting := [sequence for sequence in self.running() if sequence.prompt_left]:
            with phase("prefill"):
                self._prefill(starting)
            self._release_finished()
        self._grow()
        if decoding := self._ready_to_decode():
            with phase("round"):
                self._round(decoding)
        self._release_finished()

    def prefill_all(self) -> None:
        """Before any round. That suits a batch that nobody is waiting to read."""
        self._admit()
        while starting := [sequence for sequence in self.running() if sequence.prompt_left]:
            self._prefill(starting)
        self._release_finished()

    def close(self, error: Exception) -> None:
        """End every request, and let go of the device's state, which the next engine may need the room of."""
        for sequence in [*self.running(), *self._waiting.copy()]:
            sequence.answer.fail(error)
        for sequence in filter(None, self.slots):
            sequence.points.clear()
        del self.decoder, self.placement

    def running(self) -> list[Sequence]:
        return [sequence for sequence in self.slots if sequence and sequence.is_running]

    def _admit(self) -> None:
        # One that waits for another's prefill keeps its claim on a slot, since only this many are looked at.
        for sequence in list(self._waiting)[: len(self.slots) - len(self.running())]:
            # One that waits for pages holds up those behind it, or it might wait for ever.
            if self._without_room == [sequence, *self.running()]:
                return
            with self._admitting:  # so that `submit` counts it exactly once
                with _on_its_own(sequence):
                    if _has_its_mask(sequence) and not self.placement.place(sequence):
                        self._without_room = [sequence, *self.running()]
                        return
                self._without_room = []
                if sequence.slot is not None or sequence.answer.closed:
                    self._waiting.pop(sequence, None)

    def _grow(self) -> None:
        """When the pool runs out, the newest request is set aside. So the oldest always goes on."""
        if not self.placement.pool.size:
            return
        running = sorted(self.running(), key=lambda sequence: sequence.answer.submitted)
        while running:
            if self.placement.grow(running[0]):
                running.pop(0)
            else:
                self._set_aside(running.pop())

    def _set_aside(self, sequence: Sequence) -> None:
        slot = sequence.slot or 0
        with _on_its_own(sequence):
            sequence.answer.deliver()
        is_spoiled = not self.decoder.release(slot) or sequence.spoiled
        with self._admitting:
            self.placement.vacate(slot, keeps=not is_spoiled)
            sequence.start_over()
            self._waiting[sequence] = None
            with suppress(KeyError):  # it has just been cancelled
                self._waiting.move_to_end(sequence, last=False)
        self._set_aside_count += 1

    def _prefill(self, starting: list[Sequence]) -> None:
        # The oldest prompt and the shortest take turns. So neither a long one nor a short one waits for ever.
        self._oldest_goes_first = not self._oldest_goes_first
        starting.sort(key=lambda s: s.answer.submitted if self._oldest_goes_first else s.prompt_left)
        limits = self.decoder.backend.limits
        budget = limits.prefill_rows
        for sequence in starting:
            while budget > 0 and sequence.prompt_left:
                group = self._pack_with(sequence)
                chunks = [member.next_chunk(budget if len(group) == 1 else limits.packed_rows) for member in group]
                budget -= len(group) * max(len(chunk.tokens) for chunk in chunks)
                self._prefill_together(group, chunks)

    def _pack_with(self, sequence: Sequence) -> list[Sequence]:
        """It and the neighbours that can share its step. A step of few rows takes as long as reading the weights."""
        limits = self.decoder.backend.limits

        def is_short(slot: int) -> bool:
            other = self.slots[slot] if 0 <= slot < len(self.slots) else None
            if not (other and other.is_running and 0 < other.prompt_left <= limits.packed_rows):
                return False
            return other.held + limits.packed_rows <= limits.max_model_len  # even its padding must fit the cache

        first = last = sequence.slot or 0
        if not is_short(first):
            return [sequence]
        while last - first + 1 < limits.prefill_slots and (is_short(first - 1) or is_short(last + 1)):
            first, last = (first - 1, last) if is_short(first - 1) else (first, last + 1)
        return [member for member in self.slots[first : last + 1] if member]

    def _prefill_together(self, group: list[Sequence], chunks: list[Chunk]) -> None:
        first_slot = group[0].slot or 0
        for index, outcome in enumerate(self.decoder.prefill(first_slot, chunks)):
            sequence = group[index]
            sequence.held += len(chunks[index].tokens)
            if sequence.held in sequence.points_wanted:
                copy = self.decoder.save_point(first_slot + index, sequence.held)
                sequence.keep_points({sequence.held: Point(sequence.held, copy, sequence.points_wanted[sequence.held])})
            if scored := chunks[index].scored:
                sequence.answer.prompt_logprobs += self.decoder.prompt_logprobs(index, scored)
            if outcome:
                with _on_its_own(sequence):
                    self.placement.announce(sequence)
                    self._hand_over(sequence, outcome, PLAIN, at_once=True)

    def _ready_to_decode(self) -> list[Sequence]:
        """A request whose grammar is still at work sits a round out, and holds nobody up."""
        decoding = [sequence for sequence in self.running() if not sequence.prompt_left]
        ready = [sequence for sequence in decoding if not sequence.constraint or sequence.constraint.is_ready()]
        if not ready and decoding and decoding[0].constraint and decoding[0].constraint.is_ready(within=IDLE_WAIT_S):
            ready = decoding[:1]
        for sequence in ready:
            if sequence.constraint:
                with _on_its_own(sequence):
                    _has_its_mask(sequence)
        self._release_finished()
        return [sequence for sequence in ready if sequence.is_running]

    def _round(self, decoding: list[Sequence]) -> None:
        decoder, lengths = self.decoder, [sequence.held for sequence in decoding]
        slots = [sequence.slot or 0 for sequence in decoding]
        length = max(lengths)
        constraints = {
            sequence.slot or 0: sequence.constraint if sequence in decoding else None
            for sequence in self.running()
            if sequence.constraint and not sequence.prompt_left
        }
        batch = Batch(
            tracks=[sequence.track for sequence in decoding],
            slots=decoder.batch_for(max([*slots, *constraints]) + 1),
            length=length,
            needs=Needs.of((sequence.options for sequence in decoding), bool(constraints)),
            can_draft=decoder.drafter is not None and length < decoder.drafter.settings.max_positions,
            largest_tree=decoder.largest_tree(lengths),
        )
        plan = self.policy.choose(batch)
        if plan.lookup and plan.runs_drafter:
            chances = [track.match.chances(plan.rows - 1) for track in batch.tracks]
            decoder.set_match_chances(dict(zip(slots, chances, strict=True)))

        started = time.perf_counter()
        decoder.launch(plan, batch.needs, batch.slots, length, constraints)
        for sequence in decoding:  # the text of the round before, while a GPU works on this one
            with _on_its_own(sequence):
                sequence.answer.deliver()
        outcomes = decoder.collect()

        self.policy.observe(batch, plan, [len(outcomes[slot].tokens) for slot in slots], time.perf_counter() - started)
        for sequence, slot in zip(decoding, slots, strict=True):
            with _on_its_own(sequence):
                self._hand_over(sequence, outcomes[slot], plan, at_once=decoder.backend.device.type == "cpu")

    def _hand_over(self, sequence: Sequence, outcome: Outcome, plan: Plan, at_once: bool) -> None:
        foretold = sequence.advance(outcome)
        if not outcome.finite:
            sequence.answer.deliver()
            raise DFlashError(f"The target's logits are not finite. {_OVERFLOW}")
        if not outcome.drafts_finite and not self.drafter_overflowed:
            self.drafter_overflowed = True
            log.warning("The drafter's logits are not finite: the text is right, but comes no sooner. %s", _OVERFLOW)
        sequence.answer.take(outcome, plan.rows - 1, foretold if plan.lookup else 0)
        has_paused = sequence.generated == sequence.pause_at
        if at_once or has_paused or sequence.is_done:
            sequence.answer.deliver()
        if has_paused and not sequence.is_done:
            sequence.resume()
            self.placement.resume(sequence)

    def _close_gaps(self) -> None:
        """A round covers every slot up to the last running one, so requests move down when that shrinks it."""
        batch = self.decoder.batch_for(max(1, len(self.running())))
        for high, sequence in enumerate(self.slots[batch:], batch):
            if sequence and sequence.is_running:
                low = next(slot for slot, other in enumerate(self.slots) if not (other and other.is_running))
                self.placement.swap(low, high)

    def _release_finished(self) -> None:
        for slot, sequence in enumerate(self.slots):
            if sequence and sequence.is_running and sequence.is_done:
                sequence.spoiled |= not self.decoder.release(slot)
                sequence.ended_at = time.perf_counter()
                self.placement.announce(sequence)
                sequence.answer.detach()
