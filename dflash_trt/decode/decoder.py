"""The host's side of decoding: slots, prefill, and launching rounds of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.bundle.limits import DECODE_ROWS, MIN_SPAN, PREFILL_ROWS
from dflash_trt.decode import sampling, trees
from dflash_trt.decode.drafting import Proposer
from dflash_trt.decode.round import Outcome, Plan, record, run_round
from dflash_trt.decode.sampling import Needs
from dflash_trt.decode.state import State
from dflash_trt.options import MAX_LOGPROBS


@dataclass
class Slot:
    """What the host knows of one slot's caches."""

    tokens: list[int] = field(default_factory=list)  # those in the target's cache
    anchor: int = 0
    pending: int = 0
    clean: int = 0  # below this row the caches hold nothing from an earlier request
    in_use: bool = False
    active: bool = False
    spoiled: bool = False  # something was not finite, so no other request may reuse these rows


class Decoder:
    def __init__(self, backend: Backend, target: Verifier, drafter: Proposer | None, slots: int) -> None:
        self.backend, self.target, self.drafter = backend, target, drafter
        self.slots = [Slot() for _ in range(slots)]
        settings, device = backend.manifest.drafter, backend.device
        self.capacity = max(DECODE_ROWS, settings.depth + 1)
        pending = (self.capacity, settings.tap_width) if drafter else (0, 0)
        self.state = State.empty(slots, settings.vocab_size, pending, backend.dtype, device)
        self._first_slots = [self.state.view(slice(count)) for count in range(slots + 1)]
        self.on_gpu = device.type == "cuda"
        self.use_graphs = target.can_be_captured and backend.graphs is not None
        self._caches = [target.cache, *([drafter.cache] if drafter else [])]
        self._rows = torch.arange(backend.limits.cache_rows, device=device)
        self._record = torch.empty(slots * self.capacity * (5 + 2 * MAX_LOGPROBS), pin_memory=self.on_gpu)
        self._captured: dict[object, Callable[[], Tensor]] = {}
        self._launched: tuple[Plan, Tensor] | None = None

    # Shapes. Every distinct one costs a CUDA graph, and on a CPU nothing.

    def batch_for(self, slots: int) -> int:
        return min(len(self.slots), 1 << (slots - 1).bit_length()) if self.use_graphs else slots

    def span_for(self, rows: int) -> int:
        smallest, steps = (256, 2) if self.use_graphs else (MIN_SPAN, 5)
        step = max(smallest, 1 << max(0, rows.bit_length() - steps))
        return min(-(-rows // step) * step, len(self._rows))

    def live_extent(self) -> tuple[int, int]:
        """The batch that covers the active slots, and the longest of their lengths."""
        live = [(index + 1, len(slot.tokens)) for index, slot in enumerate(self.slots) if slot.active]
        return self.batch_for(live[-1][0]), max(length for _, length in live)

    # A request's life in a slot.

    def claim(self, index: int, source: int, reused: int) -> None:
        """Start a sequence in a slot, from the first `reused` tokens that slot `source` holds."""
        if reused:
            self._flush(slice(source, source + 1))
        if reused and source != index:
            for cache in self._caches:
                cache.write(index, cache.read(source, reused))
        self.slots[index] = Slot(self.slots[source].tokens[:reused], clean=reused, in_use=True)
        self.state.length[index] = reused
        self.state.pending_count[index] = self.state.anchor[index] = self.state.pending[index] = 0

    def prefill(self, index: int, tokens: list[int], needs: Needs | None) -> Outcome | None:
        """Cache one chunk of a prompt. With `needs` it is the last, and gives the first new token."""
        assert 0 < len(tokens) <= PREFILL_ROWS
        slot, here = self.slots[index], slice(index, index + 1)
        start, state = len(slot.tokens), self.state.view(here)
        span = self._span(self.span_for(start + max(len(tokens), self.target.min_rows)), [index])
        ids = torch.tensor(tokens, device=span.device)
        logits, taps = self.target.prefill(index, start, ids, span, needs is not None)
        if self.drafter:
            self.drafter.inject(here, taps, state.length, torch.full_like(state.length, len(tokens)))
        slot.tokens += tokens
        if needs is None or logits is None:
            state.length.add_(len(tokens))
            slot.spoiled |= not taps.isfinite().all()
            return None
        state.length.add_(len(tokens) - 1)  # the last token is the root of a chain without drafts
        logits = logits[None, None]
        first, best = sampling.choose(logits, trees.chain_of(ids[None, -1:]), state, needs)
        self.set_active(index, True)
        state.length.add_(1)
        state.emit(first, state.active, needs.penalties)
        outcome = Outcome.read(record(state.active, None, first, best, logits if needs.logprobs else None).tolist()[0])
        slot.anchor, slot.spoiled = outcome.tokens[0], slot.spoiled or not outcome.finite
        return outcome

    def set_active(self, index: int, active: bool) -> None:
        self.slots[index].active = active
        self.state.active[index] = int(active)

    def release(self, index: int) -> None:
        """The slot keeps its rows, for a later prompt that starts the same way."""
        self.set_active(index, False)
        self.slots[index].in_use = False

    def swap(self, first: int, second: int) -> None:
        for cache in self._caches:
            saved = [cache.read(index, len(self.slots[index].tokens)) for index in (first, second)]
            cache.write(first, saved[1])
            cache.write(second, saved[0])
        self.state.swap(first, second)
        self.slots[first], self.slots[second] = self.slots[second], self.slots[first]
        for slot in (self.slots[first], self.slots[second]):
            slot.clean = len(slot.tokens)

    # Rounds.

    def allowed(self, plan: Plan) -> Plan:
        """The plan, or the full chain in the few rounds in which the backend can take no tree."""
        if self.drafter and plan.branching and (barrier := self.backend.tree_barrier):
            firsts = [(len(slot.tokens) + 1) % barrier for slot in self.slots if slot.active]  # the anchor stays put
            if max(firsts) + plan.rows - 1 > barrier:
                return Plan(self.drafter.settings.depth + 1)
        return plan

    def launch(self, plan: Plan, needs: Needs, batch: int, length: int) -> None:
        """Start a round over the first `batch` slots, whose active ones hold at most `length` tokens."""
        block = self.drafter.settings.block_size if self.drafter and plan.rows > 1 else 0
        width = self.span_for(length + max(plan.rows, block, self.target.min_rows))
        span = self._span(width, range(batch))
        if self.drafter:
            room = self.drafter.settings.depth + 1 if block else self.capacity - 1
            if any(slot.pending > room for slot in self.slots[:batch]):
                self._flush(slice(batch))
        phases, key = self.backend.phases, (plan, needs, batch, width)
        capture = self.use_graphs and not phases.is_timing  # the stopwatch waits for the device
        run = self._captured.get(key) if capture else None
        if run is None:
            run = partial(run_round, self.target, self.drafter, self._first_slots[batch], span, plan, needs, phases)
            if capture:
                run = self._captured[key] = self.backend.capture(run)
        result = run()
        self._launched = plan, self._record[: result.numel()].view(result.shape).copy_(result, non_blocking=True)

    def collect(self) -> list[Outcome]:
        """Wait for the round, and give each slot's outcome."""
        assert self._launched is not None
        plan, result = self._launched
        if self.backend.stream:
            self.backend.stream.synchronize()
        outcomes = [Outcome.read(rows) for rows in result.tolist()]
        for slot, outcome in zip(self.slots, outcomes, strict=False):
            slot.pending = len(outcome.tokens) + (slot.pending if plan.rows == 1 else 0)
            if outcome.tokens:
                slot.tokens += [slot.anchor, *outcome.tokens[:-1]]
                slot.anchor = outcome.tokens[-1]
                slot.spoiled |= not (outcome.finite and outcome.drafts_finite)
        return outcomes

    def _span(self, width: int, slots: range | list[int]) -> Tensor:
        """arange(width), once those slots hold no stale rows below it: a mask does not stop a NaN."""
        for index in slots:
            slot = self.slots[index]
            if slot.in_use and slot.clean < width:
                for cache in self._caches:
                    cache.wipe(index, slot.clean, width)
                slot.clean = width
        return self._rows[:width]

    def _flush(self, slots: slice) -> None:
        """Move pending taps into the drafter's cache."""
        if self.drafter and (most := max(slot.pending for slot in self.slots[slots])):
            self._span(MIN_SPAN, range(len(self.slots))[slots])
            state = self.state.view(slots)
            with self.backend.phases("catch up"):
                self.drafter.inject(
                    slots, state.pending[:, :most], state.length - state.pending_count, state.pending_count
                )
            state.pending_count.zero_()
            for slot in self.slots[slots]:
                slot.pending = 0
