"""Steps that have been launched and not read yet, and handing what they have emitted to their requests."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.decode.outcome import Outcome, Pending
from dflash_trt.decode.plan import Plan
from dflash_trt.runtime.placement import Placement
from dflash_trt.runtime.sequence import Sequence

_OVERFLOW = "If the bundle is float16, export it in bfloat16; `dflash-trt verify` checks it."


@dataclass
class Flight:
    """A round, or a prefill step that ends some prompts."""

    pending: Pending
    slots: dict[Sequence, int]  # as they were at the launch
    plan: Plan
    launched: float
    observe: Callable[[list[int], float], None] | None = None  # is told a round's counts of tokens, and its seconds


class Flights:
    def __init__(self, placement: Placement, defers_text: bool) -> None:
        """With `defers_text`, a round's text waits until the device has other work."""
        self._placement, self._defers_text = placement, defers_text
        self._flights: deque[Flight] = deque()
        self._last_landing = 0.0
        self.drafter_overflowed = False

    def __len__(self) -> int:
        return len(self._flights)

    def add(self, flight: Flight) -> None:
        self._flights.append(flight)
        for sequence in flight.slots:
            sequence.in_flight += flight.plan.rows

    def close(self) -> None:
        """Let go of everything that holds the device's state."""
        self._flights.clear()
        del self._placement

    def land(self, leave: int = 0) -> None:
        """Wait for all but the newest `leave` steps, and hand their tokens over."""
        while len(self._flights) > leave:
            flight = self._flights.popleft()
            outcomes = flight.pending.outcomes()
            started, self._last_landing = max(flight.launched, self._last_landing), time.perf_counter()
            if flight.observe:
                emitted = [len(outcomes[slot].tokens) for slot in flight.slots.values()]
                flight.observe(emitted, self._last_landing - started)
            for sequence, slot in flight.slots.items():
                sequence.in_flight -= flight.plan.rows
                if outcomes[slot].tokens:  # it has none if it ended or paused in the step before
                    with sequence.on_its_own():
                        self._hand_over(sequence, outcomes[slot], flight)

    def _hand_over(self, sequence: Sequence, outcome: Outcome, flight: Flight) -> None:
        plan, ends_a_prompt = flight.plan, flight.observe is None
        if ends_a_prompt:
            self._placement.announce(sequence)
        foretold = sequence.advance(outcome)
        if not outcome.finite:
            sequence.answer.deliver()
            raise DFlashError(f"The target's logits are not finite. {_OVERFLOW}")
        if not outcome.drafts_finite and not self.drafter_overflowed:
            self.drafter_overflowed = True
            log.warning("The drafter's logits are not finite: the text is right, but comes no sooner. %s", _OVERFLOW)
        sequence.answer.take(outcome, plan.rows - 1, foretold if plan.lookup else 0)
        has_paused = sequence.generated == sequence.pause_at
        if ends_a_prompt or self._flights or not self._defers_text or has_paused or sequence.is_done:
            sequence.answer.deliver()
        if has_paused and not sequence.is_done:
            sequence.resume()
            self._placement.resume(sequence)
