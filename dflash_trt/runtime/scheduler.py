"""Continuous batching: requests join and leave between rounds, and prompts are prefilled in between."""

import time
from collections import deque
from os.path import commonprefix

from dflash_trt.bundle.limits import PREFILL_ROWS
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.policy import Policy
from dflash_trt.decode.round import PLAIN, Outcome
from dflash_trt.decode.sampling import Needs
from dflash_trt.errors import DFlashError
from dflash_trt.progress import log
from dflash_trt.runtime.request import Request

SMALL_LOSS = 64  # cached tokens that a new prompt may overwrite rather than take another slot
_OVERFLOW = "If the bundle is float16, export it in bfloat16; `dflash-trt verify` checks it."


class Scheduler:
    """Only `waiting` may be touched from other threads."""

    def __init__(self, decoder: Decoder, policy: Policy, prefix_caching: bool) -> None:
        self.decoder, self.policy, self._prefix_caching = decoder, policy, prefix_caching
        self.waiting: deque[Request] = deque()
        self.running: list[Request | None] = [None] * len(decoder.slots)
        self._last_used = [0.0] * len(decoder.slots)
        self.drafter_overflowed = False

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(self.running)

    def step(self) -> None:
        """At most one chunk's worth of prefill, then one round."""
        self._admit()
        self._close_gaps()
        with self.decoder.backend.phases("prefill"):
            self._prefill()
        self._release_finished()
        if any(slot.active for slot in self.decoder.slots):
            with self.decoder.backend.phases("round"):
                self._round()
            self._release_finished()

    def fail_all(self, error: Exception) -> None:
        for request in [*self.running, *self.waiting.copy()]:
            if request:
                request.fail(error)

    def _round(self) -> None:
        decoder = self.decoder
        live = [(index, r) for index, r in enumerate(self.running) if r and decoder.slots[index].active]
        batch, length = decoder.live_extent()
        can_draft = decoder.drafter is not None and length < decoder.drafter.settings.max_positions
        plan = self.policy.choose(batch, length) if can_draft else PLAIN
        plan = decoder.allowed(plan)
        decoder.launch(plan, Needs.of(request.options for _, request in live), batch, length)
        for _, request in live:  # the text of the round before, while a GPU works on this one
            request.deliver()
        outcomes = decoder.collect()
        self.policy.observe(plan, [len(outcomes[index].tokens) for index, _ in live])
        for index, request in live:
            self._hand_over(request, outcomes[index], plan.rows - 1, at_once=not decoder.on_gpu)

    def _hand_over(self, request: Request, outcome: Outcome, drafted: int, at_once: bool) -> None:
        if not outcome.finite:
            request.deliver()
            request.fail(DFlashError(f"The target's logits are not finite. {_OVERFLOW}"))
            return
        if not outcome.drafts_finite and not self.drafter_overflowed:
            self.drafter_overflowed = True
            log.warning("The drafter's logits are not finite: the text is right, but comes no sooner. %s", _OVERFLOW)
        request.take(outcome, drafted)
        if at_once or request.done:
            request.deliver()

    def _prefill(self) -> None:
        budget = PREFILL_ROWS
        slots = self.decoder.slots
        starting = [(index, r) for index, r in enumerate(self.running) if r and not r.done and not slots[index].active]
        # Whoever has least left goes first, and a long prompt gets the rows that the short ones leave.
        for index, request in sorted(starting, key=lambda item: len(item[1].prompt_ids) - len(slots[item[0]].tokens)):
            start = len(slots[index].tokens)
            if not (chunk := request.prompt_ids[start : start + budget]):
                break
            budget -= len(chunk)
            is_last = start + len(chunk) == len(request.prompt_ids)
            if outcome := self.decoder.prefill(index, chunk, Needs.of([request.options]) if is_last else None):
                self._hand_over(request, outcome, 0, at_once=True)

    def _admit(self) -> None:
        while self.waiting and None in self.running:
            request = self.waiting[0]
            if not request.closed:
                self._place(request)
            self.waiting.popleft()  # only now, so that it is always in one list or the other

    def _place(self, request: Request) -> None:
        slots, prompt = self.decoder.slots, request.prompt_ids
        # The last token is always prefilled, for its logits.
        shared = [
            len(commonprefix([slot.tokens, prompt[:-1]])) if self._prefix_caching and not slot.spoiled else 0
            for slot in slots
        ]
        source = shared.index(max(shared))

        def regret(index: int) -> tuple[bool, float]:
            lost = len(slots[index].tokens) - shared[index] if self._prefix_caching else 0
            return (True, self._last_used[index]) if lost > SMALL_LOSS else (False, index)

        index = min((index for index, other in enumerate(self.running) if other is None), key=regret)
        source = index if shared[index] == shared[source] else source
        request.admitted, request.cached_tokens = time.perf_counter(), shared[source]
        self.decoder.claim(index, source, shared[source])
        self.decoder.state.configure(index, request.options, request.seed, prompt, list(request.stop_ids))
        self.running[index] = request

    def _close_gaps(self) -> None:
        """A round covers every slot up to the last active one, so requests move down when that shrinks it."""
        used = [index for index, request in enumerate(self.running) if request]
        while used and used[-1] >= self.decoder.batch_for(len(used)):
            low, high = self.running.index(None), used.pop()
            self.decoder.swap(low, high)
            self.running[low], self.running[high] = self.running[high], None
            self._last_used[low], self._last_used[high] = self._last_used[high], self._last_used[low]
            used = sorted([*used, low])

    def _release_finished(self) -> None:
        for index, request in enumerate(self.running):
            if request and request.done:
                self.decoder.release(index)
                self.running[index], self._last_used[index] = None, time.perf_counter()
