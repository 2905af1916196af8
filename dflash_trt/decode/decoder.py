"""Both models in every slot: prefill, and launching rounds of the right shape. The scheduler says what to run."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.options import Options
from dflash_trt.cache.host import HostCopy
from dflash_trt.cache.state import table_row
from dflash_trt.decode.drafting import Proposer
from dflash_trt.decode.masks import Constraint
from dflash_trt.decode.outcome import Outcome, TokenLogprobs, record
from dflash_trt.decode.plan import Plan
from dflash_trt.decode.round import Round, emit
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.sampling.sampling import Needs
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees
from dflash_trt.ops.tree.layout import Tree

MASKS_S = 0.005  # for all the drafts' masks in one round


@dataclass(frozen=True)
class Chunk:
    """A part of a prompt. If it has `needs` it is the last, and gives the first of up to `limit` new tokens."""

    start: int
    tokens: list[int]
    needs: Needs | None = None
    limit: int = 0
    mask: np.ndarray | None = None  # of the first token, if there is a grammar
    scored: list[int] | None = None  # the prompt's tokens that follow these, if their log-probabilities are wanted


class Decoder:
    def __init__(self, backend: Backend, target: Verifier, drafter: Proposer | None, slots: int, lookup: bool) -> None:
        self.backend, self.target, self.drafter, self.slot_count = backend, target, drafter, slots
        history = backend.limits.cache_rows if lookup else 0
        self.slots = Slots.empty(slots, backend.manifest.target.vocab_size, backend.device, history)
        backend.try_round_kernels()
        self._first_slots = [self.slots.view(slice(count)) for count in range(slots + 1)]
        self.memories = target.mirrored(backend.memories([target.state, *([drafter.state] if drafter else [])]))
        self.limits = backend.limits.for_slots(slots)
        self._rows = torch.arange(backend.limits.cache_rows, device=backend.device)

    def batch_for(self, slots: int) -> int:
        return min(self.slot_count, self.backend.runner.batch_for(slots))

    def span_for(self, rows: int) -> Tensor:
        """arange(W), with W at least `rows` wherever attention reads it."""
        return self._rows[: self.backend.runner.span_for(rows)]

    # A request's life in a slot. `held` is the number of tokens that a slot has committed.

    def save_point(self, slot: int, length: int) -> HostCopy:
        """What `restart` needs to come back to that length, to which the slot can be rewound now."""
        self._catch_up(slot)
        return self.memories.save_point(slot, length)

    def restart(self, slot: int, source: int = 0, length: int = 0, point: HostCopy | None = None) -> None:
        """Begin a request with the first `length` tokens of slot `source`: as it stands, or from a saved point.

        Pages are left to `set_pages`.
        """
        if length:
            self._catch_up(source)
        if self.drafter:
            self.drafter.forget_taps(slot)
        held = 0 if self.limits.max_total_tokens else int(self.slots.length[slot])  # pages need no clearing
        self.memories.restart(slot, held, source, length, point)
        self.slots.length[slot], self.slots.anchor[slot], self.slots.finite[slot] = length, 0, 1

    def configure(
        self, slot: int, options: Options, seed: int, prompt: list[int], stop_ids: list[int], generated: list[int]
    ) -> None:
        self.slots.configure(slot, options, seed, prompt, stop_ids, generated)

    def _catch_up(self, slot: int) -> None:
        if self.drafter:
            self.drafter.catch_up(slice(slot, slot + 1), self.slots.length)

    def prefill(self, first_slot: int, chunks: list[Chunk]) -> list[Outcome | None]:
        """Commit a chunk in each of some adjacent slots, in one step. The host waits only for a first token."""
        runner, own = self.backend.runner, self.slots.view(here := slice(first_slot, first_slot + len(chunks)))
        rows = max(self.target.min_rows, runner.prefill_rows_for(max(len(chunk.tokens) for chunk in chunks)))
        tokens = runner.upload([chunk.tokens + [0] * (rows - len(chunk.tokens)) for chunk in chunks])
        count = runner.upload([len(chunk.tokens) for chunk in chunks])
        span = self.span_for(max(chunk.start for chunk in chunks) + rows)
        wants_logits = any(chunk.needs for chunk in chunks)
        logits, taps = self.target.prefill(here, tokens, own.length, count, span, wants_logits)
        if self.drafter:
            self.drafter.inject(here, taps, own.length, count)
        own.length.add_(count)
        own.finite.copy_(taps.isfinite().flatten(1).all(1))
        if logits is None:
            return [None] * len(chunks)
        return [self._first_token(first_slot + index, chunk, logits[index]) for index, chunk in enumerate(chunks)]

    def prompt_logprobs(self, index: int, following: list[int]) -> list[TokenLogprobs]:
        """Of the tokens that follow the rows of that chunk of the last `prefill`."""
        found = []
        for start in range(0, len(following), DECODE_ROWS):
            tokens = self.backend.runner.upload([following[start : start + DECODE_ROWS]])
            logits = self.target.prefill_logits(index, slice(start, start + tokens.shape[1]))
            found += sampling.log_probabilities(logits, tokens)[0].tolist()
        return list(map(TokenLogprobs.read, found))

    def _first_token(self, slot: int, chunk: Chunk, logits: Tensor) -> Outcome | None:
        """The prompt's last token is taken as the root of a chain with no drafts, whose one row is accepted."""
        if (needs := chunk.needs) is None:
            return None
        own, logits = self.slots.view(slice(slot, slot + 1)), logits[None, None]
        if chunk.mask is not None:
            own.allowed[0, 0] = torch.from_numpy(chunk.mask)
        elif needs.masks:
            own.allowed[0, 0] = 255
        own.length.sub_(1)
        own.allowance.fill_(chunk.limit)
        root, one = trees.chain_of(own.anchor[:, None]), torch.ones_like(own.length)
        first, best = sampling.choose(logits, root, own, needs, self.backend.uses("sampling"))
        emit(own, first, one, needs, self.backend)
        return Outcome.read(record(own, one, None, first, best, logits if needs.logprobs else None).tolist()[0])

    def release(self, slot: int) -> bool:
        """Stop decoding. The slot keeps its state, and the result says whether its prefill was finite."""
        self.slots.allowance[slot] = 0
        self._catch_up(slot)  # so that its rows are whole, wherever they go next
        return bool(self.slots.finite[slot])

    def swap(self, first: int, second: int) -> None:
        held = int(self.slots.length[[first, second]].max())
        self.memories.swap(first, second, held)
        if self.drafter:
            self.drafter.swap_taps(first, second)
        self.slots.swap(first, second)

    def set_pages(self, slot: int, pages: list[int]) -> None:
        self.memories.set_pages(slot, table_row(self.limits, slot, pages))

    # Rounds.

    def largest_tree(self, lengths: list[int]) -> int:
        """The most rows of a tree that the backend can verify after those numbers of tokens."""
        if not (barrier := self.backend.abilities.tree_barrier):
            return DECODE_ROWS
        first_draft = max((length + 1) % barrier for length in lengths)  # the anchor's row is never moved
        return min(DECODE_ROWS, barrier - first_draft + 1)

    def set_match_chances(self, by_slot: dict[int, list[float]]) -> None:
        """For a round that weighs lookup against the drafter."""
        depth = len(next(iter(by_slot.values())))
        rows = [by_slot.get(slot, [0.0] * depth) for slot in range(max(by_slot) + 1)]
        self.slots.match_chances[: len(rows), :depth] = self.backend.runner.upload(rows)

    def launch(
        self,
        plan: Plan,
        needs: Needs,
        batch: int,
        length: int,
        constraints: Mapping[int, Constraint | None] | None = None,
    ) -> None:
        """Start a round over the first `batch` slots, whose decoding ones hold at most `length` tokens.

        `constraints` are by slot. One that is None sits this round out.
        """
        backend, drafts = self.backend, plan.runs_drafter
        needs = needs.coarse() if backend.runner.captures else needs
        block = self.drafter.settings.block_size if self.drafter and drafts else 0
        span = self.span_for(length + max(plan.rows, block, self.target.min_rows))
        if self.drafter and not self.drafter.has_room(batch, drafts, plan.rows):
            self.drafter.catch_up(slice(batch), self.slots.length)
        ask_for_masks = partial(self._ask_for_masks, constraints or {}) if needs.masks else None
        result = Round(backend, self.target, self.drafter, self._first_slots[batch], plan, needs).run(
            span, ask_for_masks
        )
        self._launched = drafts, backend.runner.fetch(result)

    def _ask_for_masks(self, constraints: Mapping[int, Constraint | None], tree: Tree) -> Callable[[], None]:
        runner = self.backend.runner
        rows = runner.fetch(torch.stack([tree.tokens, tree.parents], dim=1).float())
        wait_for_rows = runner.mark()

        def set_masks() -> None:
            wait_for_rows()
            with self.backend.phases("masks"):
                self._set_masks(rows.long().tolist(), constraints)

        return set_masks

    def _set_masks(self, steps: list[list[list[int]]], constraints: Mapping[int, Constraint | None]) -> None:
        """For each slot's tokens and parents."""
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

    def collect(self) -> list[Outcome]:
        """Wait for the round, and give each slot's outcome."""
        drafted, result = self._launched
        self.backend.runner.wait()
        outcomes = [Outcome.read(rows) for rows in result.tolist()]
        if self.drafter:
            self.drafter.count_taps([len(outcome.tokens) for outcome in outcomes], drafted)
        return outcomes
