"""Continuous batching: requests join and leave between rounds, and prompts are prefilled in between."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from dflash_trt.base.device import is_gpu
from dflash_trt.base.errors import BusyError, RequestError
from dflash_trt.cache.index import Point
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import PLAIN
from dflash_trt.decode.prefill import Chunk
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.policy.choice import Batch, Policy
from dflash_trt.policy.matches import Tally
from dflash_trt.runtime.flights import Flight, Flights
from dflash_trt.runtime.packing import prefill_steps
from dflash_trt.runtime.pictures import PictureReader
from dflash_trt.runtime.placement import Placement, Reuse
from dflash_trt.runtime.sequence import Sequence
from dflash_trt.runtime.waiting import WaitingQueue

IDLE_WAIT_S = 0.01
# With so many requests, a round is launched before the last is read. That hides the host's work, which grows with
# them. With fewer it gains less than choosing each plan from the newest matches does.
OVERLAPPED_FROM = 8


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    cache_usage: float  # the share of the device's caches that running requests hold
    host_bytes: int  # in the host tier
    hits: Mapping[str, int]  # tokens that needed no prefill so far, by the tier that held them
    preemptions: int  # how often a request has lost its slot, since the pool had run out


def _has_its_mask(sequence: Sequence) -> bool:
    """Whether its grammar, if it has one, knows what may come next. One that cannot go on ends the request."""
    if sequence.constraint and (error := sequence.constraint.error):
        sequence.answer.deliver()
        raise RequestError(f"The grammar is too complex to follow ({error:.200}). Simplify it.")
    return sequence.is_ready()


class Scheduler:
    """The queue and the slots. Any thread may `submit`, `cancel` and `load`; the rest is for the engine's thread."""

    def __init__(self, decoder: Decoder, policy: Policy, reuse: Reuse, max_queued: int) -> None:
        self.decoder, self.policy, self.max_queued = decoder, policy, max_queued
        self.slots: list[Sequence | None] = [None] * decoder.slot_count
        self.placement = Placement(decoder, self.slots, reuse)
        self.pictures = PictureReader(decoder.backend, self.placement.prefixes.scope_of, decoder.reads_ahead)
        self.may_overlap = is_gpu(decoder.backend.device)  # a CPU has done a step by the time that it is launched
        self.flights = Flights(self.placement, defers_text=self.may_overlap)
        self._waiting = WaitingQueue()
        self._without_room: list[Sequence] = []  # one that the pool had no room for, and those that ran then
        self._preemption_count = 0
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
            # Calls with several choices leave half of the queue to others.
            room = self.max_queued // 2 if len(sequences) > 1 and self._waiting else self.max_queued
            if len(self._waiting) + len(sequences) > room + free:
                raise BusyError(f"The queue of {self.max_queued} requests is full. Try again shortly.")
            self._waiting.add(sequences)

    def cancel(self, sequence: Sequence) -> None:
        """Cancel a request. Its place in the queue is free at once, and its slot after the round in progress."""
        sequence.answer.closed = True
        self._waiting.remove(sequence)

    def load(self) -> Load:
        if (placement := vars(self).get("placement")) is None:  # it is closed
            return Load(0, 0, 0.0, 0, Counter(), self._preemption_count)
        counts = len(self.running()), len(self._waiting)
        return Load(*counts, placement.usage(), placement.index.host_bytes, placement.hits, self._preemption_count)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self.flights or self.running())

    def step(self) -> None:
        """Prefill at most one chunk's worth of rows, and then launch one round. It may be left running."""
        phase = self.decoder.backend.phases
        self._release_finished()
        self._grow()  # before a new request can take the pages
        self._admit()
        self._release_finished()
        self._close_gaps()
        is_held_up = False
        if starting := [sequence for sequence in self.running() if sequence.prompt_left and sequence.is_ready()]:
            with phase("prefill"):
                is_held_up = not self._prefill(starting)
        if not (overlaps := self._overlaps()):
            self.flights.land()
        self._release_finished()
        self._grow()
        if decoding := self._ready_to_decode():
            with phase("round"):
                self._round(decoding)
                self.flights.land(leave=int(overlaps))
        else:
            self.flights.land()
            if is_held_up:
                self.pictures.wait(IDLE_WAIT_S)
        self._release_finished()

    def prefill_all(self) -> None:
        """Admit and prefill requests before any round, which suits a batch that nobody is waiting to read."""
        self._admit()
        while starting := [sequence for sequence in self.running() if sequence.prompt_left]:
            self._prefill(starting)
            self.flights.land()
        self._release_finished()

    def close(self, error: Exception) -> None:
        """End every request, and let go of the device's state, which the next engine may need the room of."""
        for sequence in [*self.running(), *self._waiting]:
            sequence.answer.fail(error)
        for sequence in filter(None, self.slots):
            sequence.points.clear()
        self.flights.close()
        del self.decoder, self.placement, self.pictures

    def running(self) -> list[Sequence]:
        return [sequence for sequence in self.slots if sequence and sequence.is_running]

    def _overlaps(self) -> bool:
        """Whether the next round may be launched before the last is read. A grammar has to see every token first."""
        running = self.running()
        return self.may_overlap and len(running) >= OVERLAPPED_FROM and not any(each.constraint for each in running)

    def _admit(self) -> None:
        # One that waits for another's prefill keeps its claim on a slot, since only this many are looked at.
        for sequence in list(self._waiting)[: len(self.slots) - len(self.running())]:
            # One that waits for pages holds up those behind it, or it might wait for ever.
            if self._without_room == [sequence, *self.running()]:
                return
            with self._admitting:  # so that `submit` counts it exactly once
                with sequence.on_its_own():
                    if _has_its_mask(sequence) and not self.placement.place(sequence):
                        self._without_room = [sequence, *self.running()]
                        return
                self._without_room = []
                if sequence.slot is not None or sequence.answer.closed:
                    self._waiting.remove(sequence)
                    self._waiting.take_turns_after(sequence, len(self.running()) == len(self.slots))

    def _grow(self) -> None:
        """Give running requests their pages. If the pool runs out the newest is preempted, so the oldest goes on."""
        if not self.placement.pool.size:
            return
        running = sorted(self.running(), key=lambda sequence: sequence.answer.submitted)
        while running:
            if self.placement.grow(running[0]):
                running.pop(0)
            elif self.flights:  # the pages for what they might emit may not be needed
                self.flights.land()
                self._release_finished()
                running = [sequence for sequence in running if sequence.is_running]
            else:
                self._preempt(running.pop())

    def _preempt(self, sequence: Sequence) -> None:
        slot = sequence.slot or 0
        with sequence.on_its_own():
            sequence.answer.deliver()
        self._release(sequence, slot)
        with self._admitting:
            self.placement.vacate(slot, keeps=not sequence.spoiled)
            sequence.start_over()
            self._waiting.put_back(sequence)
        self._preemption_count += 1

    def _prefill(self, starting: list[Sequence]) -> bool:
        """Gives False if every prompt waits for its pictures' pixels."""
        # The oldest prompt and the shortest take turns. So neither a long one nor a short one waits for ever.
        self._oldest_goes_first = not self._oldest_goes_first
        starting.sort(key=lambda s: s.answer.submitted if self._oldest_goes_first else s.prompt_left)
        chunks = None
        for chunks in prefill_steps(self.decoder, self.pictures, starting):
            self._prefill_together(chunks)
        return bool(chunks)

    def _prefill_together(self, chunks: dict[Sequence, Chunk]) -> None:
        launched, slots = time.perf_counter(), {sequence: sequence.slot or 0 for sequence in chunks}
        pending = self.decoder.prefill({slots[sequence]: chunk for sequence, chunk in chunks.items()})
        for sequence, chunk in chunks.items():
            sequence.num_cached_tokens += len(chunk.tokens)
            if (length := sequence.num_cached_tokens) in sequence.points_wanted:
                copy = self.decoder.save_point(slots[sequence], length)
                sequence.keep_points({length: Point(length, copy, sequence.points_wanted[length])})
            if chunk.scored:
                sequence.answer.prompt_logprobs += self.decoder.prefiller.prompt_logprobs(chunk.scored)
        if pending:
            ended = {sequence: slots[sequence] for sequence, chunk in chunks.items() if chunk.features}
            self.flights.add(Flight(pending, ended, PLAIN, launched))
            if not self._overlaps():  # the first token need not wait for other prompts
                self.flights.land()

    def _ready_to_decode(self) -> list[Sequence]:
        """List the requests for the next round. One whose grammar is still at work sits it out."""
        decoding = [sequence for sequence in self.running() if self.decoder.is_decoding[sequence.slot or 0]]
        if (running := self.running()) and not any(sequence.is_ready() for sequence in running):
            running[0].is_ready(within=IDLE_WAIT_S)
        ready = [sequence for sequence in decoding if sequence.is_ready()]
        for sequence in ready:
            if sequence.constraint:
                with sequence.on_its_own():
                    _has_its_mask(sequence)
        self._release_finished()
        return [sequence for sequence in ready if self.decoder.is_decoding[sequence.slot or 0]]

    def _round(self, decoding: list[Sequence]) -> None:
        decoder, slots = self.decoder, [sequence.slot or 0 for sequence in decoding]
        lengths = [len(sequence.tokens) + sequence.ahead - 1 for sequence in decoding]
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
            features=SamplingFeatures.of((sequence.options for sequence in decoding), bool(constraints)),
            largest_tree=decoder.largest_tree(lengths),
        )
        plan = self.policy.choose(batch)
        if plan.lookup and plan.runs_drafter:
            chances = [track.match.chances() for track in batch.tracks]
            decoder.set_match_chances(dict(zip(slots, chances, strict=True)))

        launched = time.perf_counter()
        pending = decoder.launch(plan, batch.features, batch.slots, length, constraints)
        observe = partial(self.policy.observe, batch, plan)
        self.flights.add(Flight(pending, dict(zip(decoding, slots, strict=True)), plan, launched, observe))
        for sequence in decoding:  # the text of the round before, while a GPU works on this one
            with sequence.on_its_own():
                sequence.answer.deliver()

    def _close_gaps(self) -> None:
        """Move requests to lower slots where that shrinks a round, which covers all up to the last running one."""
        batch = self.decoder.batch_for(max(1, len(self.running())))
        for high, sequence in enumerate(self.slots[batch:], batch):
            if sequence and sequence.is_running:
                low = next(slot for slot, other in enumerate(self.slots) if not (other and other.is_running))
                self.placement.swap(low, high)

    def _release_finished(self) -> None:
        for slot, sequence in enumerate(self.slots):
            if sequence and sequence.is_running and sequence.is_done:
                if sequence.ahead:  # the host has ended it, and must first learn where the device stops
                    self.decoder.stop(slot)
                    continue
                self._release(sequence, slot)
                sequence.ended_at = time.perf_counter()
                self.placement.announce(sequence)
                sequence.let_go()

    def _release(self, sequence: Sequence, slot: int) -> None:
        self.decoder.release(slot)
        self.pictures.forget(sequence)
        if sequence.prompt_left:  # so no record has shown an overflow
            sequence.spoiled |= not self.decoder.was_finite(slot)
