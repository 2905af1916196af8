"""Both models in every slot: prefill, and launching rounds of the right shape. The scheduler says what to run."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.device import upload, upload_into
from dflash_trt.cache.host import HostCopy
from dflash_trt.cache.state import block_table_row
from dflash_trt.decode.drafting import Proposer
from dflash_trt.decode.masks import Constraint
from dflash_trt.decode.outcome import Pending
from dflash_trt.decode.plan import Plan
from dflash_trt.decode.prefill import Chunk, Prefiller
from dflash_trt.decode.round import Round
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import SamplingFeatures
from dflash_trt.ops.slots import LONGEST_MATCH, Slots
from dflash_trt.ops.tree.layout import Tree

MASKS_S = 0.005  # for all the drafts' masks in one round
MOST_MOVED_BYTES = 512 << 20  # of a slot
Constraints = Mapping[int, Constraint | None]  # by slot. One that is None sits this round out


class Decoder:
    def __init__(
        self,
        backend: Backend,
        target: Verifier,
        drafter: Proposer | None,
        slots: int,
        lookup: bool,
        suppressed: Sequence[int] = (),
    ) -> None:
        self.backend, self.target, self.drafter, self.slot_count = backend, target, drafter, slots
        history = backend.limits.cache_rows if lookup else 0
        self.slots = Slots.empty(slots, backend.manifest.target.vocab_size, backend.device, history, suppressed)
        backend.try_round_kernels()
        self._first_slots = [self.slots.view(slice(count)) for count in range(slots + 1)]
        states = [*target.states, drafter.state] if drafter else target.states
        self.cache_manager = target.mirrored(backend.cache_manager(states))
        # If only the drafter's rings cannot go back, reading so many of the prompt's tokens again fills them anew.
        windows = [mask.window for mask in drafter.settings.masks if mask.window] if drafter else []
        self.refill_rows = 0 if any(state.point(0, 1) for state in target.states) else max(windows, default=0)
        self.reads_ahead = bool(drafter and drafter.reads_ahead)
        self.limits = backend.limits.for_slots(slots)
        # Whether slots may change places for a prefill step. With a dense cache or many rings, that copies gigabytes.
        moved_bytes = sum(tensor[0].nbytes for state in states for tensor in state.by_slot())
        self.moves_slots = bool(self.limits.max_total_tokens) and (slots == 1 or moved_bytes <= MOST_MOVED_BYTES)
        self.prefiller = Prefiller(backend, target, drafter, self.slots, self.cache_manager)
        self.is_decoding = [False] * slots
        self._rows = torch.arange(backend.limits.cache_rows, device=backend.device)

    def batch_for(self, slots: int) -> int:
        return min(self.slot_count, self.backend.runner.batch_for(slots))

    def span_for(self, rows: int) -> Tensor:
        """Give arange(W), with W at least `rows` wherever attention reads it."""
        return self._rows[: self.backend.runner.span_for(rows)]

    # A request's life in a slot. `num_cached` is the number of tokens that a slot has committed.

    def save_point(self, slot: int, length: int) -> HostCopy:
        """Save what `restart` needs to come back to that length, to which the slot can be rewound now."""
        self._catch_up(slot)
        return self.cache_manager.save_point(slot, length)

    def restart(self, slot: int, source: int = 0, length: int = 0, point: HostCopy | None = None) -> None:
        """Begin a request with the first `length` tokens of slot `source`: as it stands, or from a saved point.

        Pages are left to `set_block_table`.
        """
        if length:
            self._catch_up(source)
        if self.drafter:
            self.drafter.forget_taps(slot)
        self.cache_manager.restart(slot, self._rows_in_use(slot), source, length, point)
        self.slots.set(slot, length=length, anchor=0, finite=1)

    def _catch_up(self, slot: int) -> None:
        if self.drafter:
            self.drafter.catch_up(slice(slot, slot + 1), self.slots, self.span_for(len(self._rows)))

    def prefill(self, chunks: Mapping[int, Chunk]) -> Pending | None:
        """Commit a chunk in each of some slots, in one step. There is a record only if a prompt ends in it."""
        for slot, chunk in chunks.items():
            self.is_decoding[slot] = chunk.features is not None
            if self.is_decoding[slot] and self.drafter and self.reads_ahead:
                self.drafter.waiting.add_one(slot)
        return self.prefiller.run(chunks)

    def stop(self, slot: int) -> None:
        """Leave the slot out of the rounds that are launched from now on."""
        if self.is_decoding[slot]:
            self.slots.allowance[slot].zero_()  # assigning a number would be a copy from the host, which waits
            self.is_decoding[slot] = False

    def release(self, slot: int) -> None:
        """Stop a slot that no launched round will advance. It keeps its state."""
        self.stop(slot)
        if self.drafter:
            self.drafter.waiting.expect_none(slot)
        self._catch_up(slot)  # so that its rows are whole, wherever they go next

    def was_finite(self, slot: int) -> bool:
        """Whether the slot's last chunk gave finite values. This waits for the device."""
        return bool(self.slots.finite[slot])

    def swap(self, first: int, second: int) -> None:
        pair = upload([first, second], self.backend.device)
        self.cache_manager.swap(first, second, self._rows_in_use(pair))
        if self.drafter:
            self.drafter.swap_taps(first, second, pair)
        self.slots.put(pair.flip(0), self.slots.take(pair))
        self.is_decoding[first], self.is_decoding[second] = self.is_decoding[second], self.is_decoding[first]

    def _rows_in_use(self, slots: int | Tensor) -> int:
        """Count the most rows that those slots hold in dense caches. Pages are neither cleared nor moved."""
        return 0 if self.limits.max_total_tokens else int(self.slots.length[slots].max())

    def set_block_table(self, slot: int, pages: list[int]) -> None:
        self.cache_manager.set_block_table(slot, block_table_row(self.limits, slot, pages))

    # Rounds.

    def largest_tree(self, lengths: list[int]) -> int:
        """Give the most rows of a tree that the backend can verify after those numbers of tokens."""
        if not (barrier := self.backend.capabilities.tree_barrier):
            return DECODE_ROWS
        first_draft = max((length + 1) % barrier for length in lengths)  # the anchor's row is never moved
        return min(DECODE_ROWS, barrier - first_draft + 1)

    def set_match_chances(self, by_slot: dict[int, list[float]]) -> None:
        """Upload what each slot's matches are worth, for a round that weighs lookup against the drafter."""
        rows = [by_slot.get(slot, [0.0] * (LONGEST_MATCH + 1)) for slot in range(max(by_slot) + 1)]
        upload_into(self.slots.match_chances[: len(rows)], rows)

    def launch(
        self, plan: Plan, features: SamplingFeatures, batch: int, length: int, constraints: Constraints | None = None
    ) -> Pending:
        """Start a round over the first `batch` slots, whose decoding ones hold at most `length` tokens."""
        backend, drafts = self.backend, plan.runs_drafter
        features = features.coarse() if backend.runner.captures else features
        block = self.drafter.rows_ahead if self.drafter and drafts else 0
        span = self.span_for(length + max(plan.rows, block, self.target.min_rows))
        if self.drafter and not self.drafter.has_room(batch, drafts, plan.rows):
            self.drafter.catch_up(slice(batch), self.slots, self.span_for(length + DECODE_ROWS))
        ask_for_masks = partial(self._ask_for_masks, constraints or {}) if features.masks else None
        round_ = Round(backend, self.target, self.drafter, self._first_slots[batch], plan, features)
        pending = Pending(range(batch), backend.runner.fetch(round_.run(span, ask_for_masks)))
        if self.drafter:
            most_tokens = [round_.most_tokens * is_decoding for is_decoding in self.is_decoding[:batch]]
            pending.note_counts = self.drafter.waiting.expect(most_tokens, drafts)
        return pending

    def _ask_for_masks(self, constraints: Constraints, tree: Tree) -> Callable[[], None]:
        wait_for_rows = self.backend.runner.fetch(torch.stack([tree.tokens, tree.parents], dim=1))

        def set_masks() -> None:
            rows = wait_for_rows()
            with self.backend.phases("masks"):
                self._set_masks(rows.tolist(), constraints)

        return set_masks

    def _set_masks(self, steps: list[list[list[int]]], constraints: Constraints) -> None:
        """Work out and upload the masks of a step, given each slot's tokens and parents."""
        batch, rows, pinned = len(steps), len(steps[0][0]), self.backend.runner.stream is not None
        allowed = torch.full((batch, rows, self.slots.allowed.shape[2]), 255, dtype=torch.uint8, pin_memory=pinned)
        reached = torch.ones(batch, rows, dtype=torch.bool, pin_memory=pinned)
        for slot, constraint in constraints.items():
            reached[slot] = False
            if constraint:
                deadline = time.perf_counter() + MASKS_S / len(constraints)
                constraint.walk(steps[slot][0], steps[slot][1], allowed[slot].numpy(), reached[slot].numpy(), deadline)
        self.slots.allowed[:batch, :rows].copy_(allowed, non_blocking=True)
        self.slots.reached[:batch, :rows].copy_(reached, non_blocking=True)
