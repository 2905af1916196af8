"""A source of drafts as the round knows it: it is told what was accepted, and gives ranked candidates at each depth."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import NO_PICTURES, PictureRows
from dflash_trt.decode.waiting_taps import WaitingTaps
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling import ranking, sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Path
from dflash_trt.ops.tree.trees import UNLIKELY, Candidates

# The drafter knows the noise that the target will add. It leans on it this much; any value is exact.
NOISE_WEIGHT = 0.7
SAMPLED_CANDIDATES = 32


@dataclass(frozen=True)
class PrefilledRows:
    """A prefill step that the target has run."""

    index: Tensor  # [B], the slots that it is for, whose state lies in the slots `here` for the time being
    here: slice
    tokens: Tensor  # [B, S]
    taps: Tensor  # [B, S, n * H]
    position: Tensor  # [B]
    count: Tensor  # [B]
    following: Tensor  # [B], the token after those, or -1 if the target has yet to choose it
    span: Tensor
    pictures: PictureRows = NO_PICTURES  # whose features reach one row further, for a source that `reads_ahead`


@dataclass(frozen=True)
class Wanted:
    """The candidates that a round asks for."""

    depth: int
    tree_rows: int | None  # None for a chain, which needs no probabilities
    sampled: bool


class Proposer(ABC):
    exact_chains = True  # as the authors draft them, even where that takes a pass over the vocabulary at each depth
    reads_ahead = False  # whether its state for a position depends on the next token too
    takes_several_passes = False  # so that `propose` reads the span

    def __init__(self, backend: Backend, tables: Mapping[str, Tensor], slots: int) -> None:
        self._backend, self._tables = backend, tables
        assert backend.manifest.drafter is not None
        self.settings = settings = backend.manifest.drafter
        self._head = settings.candidate_head()
        self.state = backend.new_state("drafter", slots)
        self._vocabulary = tables.get("draft_vocabulary")
        self._noise_groups = settings.vocab_size // ranking.group_size(settings.vocab_size)
        # The taps of each slot's newest positions wait here until the drafter next runs.
        shape = (slots, max(DECODE_ROWS, settings.depth + 1), settings.tap_width)
        self._pending = torch.zeros(shape, dtype=backend.dtype, device=backend.device)
        self._pending_count = torch.zeros(slots, dtype=torch.long, device=backend.device)
        self._by_slot = [self._pending, self._pending_count]  # all that it keeps beside its state
        self.waiting = WaitingTaps(slots)

    @property
    @abstractmethod
    def rows_ahead(self) -> int:
        """The most rows that drafting writes after a slot's tokens."""

    @property
    @abstractmethod
    def largest_tree(self) -> int:
        """The most rows that its candidates can fill with different drafts."""

    @abstractmethod
    def read_chunk(self, rows: PrefilledRows) -> None: ...

    @abstractmethod
    def draft(self, slots: Slots, span: Tensor) -> Tensor:
        """Commit the first B slots' pending taps, and give the hidden states [B, n, ...] that drafts start from."""

    @abstractmethod
    def propose(self, slots: Slots, hidden: Tensor, wanted: Wanted, span: Tensor) -> tuple[Candidates, Tensor]:
        """Give the candidates for what `draft` gave, and the sum of their logits [B], which shows an overflow."""

    @abstractmethod
    def commit_pending(self, which: slice, slots: Slots, rows: int, span: Tensor) -> None:
        """Commit the pending taps of some slots, none of which has more than so many."""

    def queue_taps(self, taps: Tensor, tokens: Tensor, path: Path, drafted: bool) -> None:
        """Keep the accepted rows of a step's taps [B, S, width] and tokens [B, S].

        If its round has `drafted`, that took the earlier ones.
        """
        self._queue(self._pending, path.take(taps), drafted)
        waiting = self._pending_count[: len(taps)]
        if drafted:
            waiting.copy_(path.count)
        else:
            waiting.add_(path.count)

    def _queue(self, pending: Tensor, new: Tensor, drafted: bool) -> None:
        if drafted:
            pending[: len(new), : new.shape[1]] = new
        else:
            rows = self._pending_count[: len(new), None] + torch.arange(new.shape[1], device=new.device)
            pending[: len(new)].scatter_(1, (rows % pending.shape[1])[:, :, None].expand_as(new), new)

    def has_room(self, batch: int, drafts: bool, rows: int) -> bool:
        """Whether a round can take the pending taps along if it `drafts`, or else add that many rows to them."""
        most = self.settings.depth + 1 if drafts else self._pending.shape[1] - rows
        return self.waiting.most(slice(batch)) <= most

    def catch_up(self, which: slice, slots: Slots, span: Tensor) -> None:
        """Commit the pending taps of some of all the slots."""
        if most := self.waiting.most(which):
            with self._backend.phases("catch up"):
                self.commit_pending(which, slots.view(which), max(most, self._backend.capabilities.min_rows), span)
            self._pending_count[which].zero_()
            self.waiting.clear(which)

    def forget_taps(self, slot: int) -> None:
        for tensor in self._by_slot:
            tensor[slot].zero_()
        self.waiting.clear(slice(slot, slot + 1))

    def swap_taps(self, first: int, second: int, pair: Tensor) -> None:
        """Exchange two slots' pending taps. `pair` has their numbers on the device."""
        for tensor in self._by_slot:
            tensor[pair.flip(0)] = tensor[pair]
        self.waiting.swap(first, second)

    def logits(self, hidden: Tensor) -> Tensor:
        head = "head" if self._vocabulary is None else "draft_head"
        return self.settings.finished_logits(self._backend.logits(head, hidden[:, :, : self.settings.hidden_size]))

    def _width(self, useful: int, sampled: bool) -> int:
        """Give the number of candidates for each row of logits, if so many are `useful`."""
        if self._head.pool_size:
            return self._head.pool_size
        available = self.settings.vocab_size if self._vocabulary is None else len(self._vocabulary)
        return min(available, max(useful, SAMPLED_CANDIDATES if sampled else 1))

    def _ranked(
        self, slots: Slots, hidden: Tensor, logits: Tensor, useful: int, wanted: Wanted, depth: int | None = None
    ) -> tuple[Candidates, Tensor]:
        """Rank the tokens for each row of logits [B, n, V]. Those are all at one `depth`, or else one at each."""
        if (width := self._width(useful, wanted.sampled)) == 1:
            values, tokens = (part[..., None] for part in ranking.argmax(logits))
        else:
            values, tokens = ranking.top_k(logits, width)
        tokens = tokens if self._vocabulary is None else self._vocabulary[tokens]
        scores = self._head.scores(self._tables, hidden, values, tokens, slots.anchor)
        if wanted.sampled:
            depths = torch.arange(1, logits.shape[1] + 1, device=logits.device)
            positions = slots.length[:, None] + (depths if depth is None else depths.fill_(depth))
            noise = sampling.gumbel(slots.seed, positions, tokens % self._noise_groups, self._backend.uses("sampling"))
            noise = noise * (slots.temperature > 0)[:, None, None]
            scores = scores / sampling.temperatures(slots)[..., None] + NOISE_WEIGHT * noise[:, :, None]
        if wanted.tree_rows:  # a tree compares depths, so it needs probabilities
            scores = scores.log_softmax(-1)
            if not self._head.pool_size:
                scores = scores + (values.logsumexp(-1) - logits.logsumexp(-1))[:, :, None, None]
            scores = scores.nan_to_num(UNLIKELY).clamp(UNLIKELY, 0)
        return Candidates(tokens, scores), values.sum((1, 2))
