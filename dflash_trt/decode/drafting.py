"""The drafter as the round knows it: features in, ranked candidates out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.bundle.limits import MIN_SPAN
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling import ranking, sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Path
from dflash_trt.ops.tree.trees import UNLIKELY, Candidates

# The drafter knows the noise that the target will add. It leans on it this much; any value is exact.
NOISE_WEIGHT = 0.7
SAMPLED_CANDIDATES = 32


def embedded_block(tables: Mapping[str, Tensor], block: Tensor) -> Tensor:
    """The drafter's input [B, K, H] for block [B, K], which is an anchor and then masks."""
    embeddings = torch.embedding(tables.get("draft_embedding", tables["embedding"]), block)
    if "mask_embedding" in tables:
        embeddings[:, 1:] = tables["mask_embedding"]
    return embeddings


class Proposer:
    exact_chains = True  # as the authors draft them, even where that takes a pass over the vocabulary at each depth

    def __init__(self, backend: Backend, tables: Mapping[str, Tensor], slots: int) -> None:
        self._backend, self._tables = backend, tables
        assert backend.manifest.drafter is not None
        self.settings = settings = backend.manifest.drafter
        self._head = settings.candidate_head()
        self.state = backend.new_state("drafter", slots)
        self._vocabulary = tables.get("draft_vocabulary")
        self._masks = torch.full((slots, settings.block_size), settings.mask_token_id, device=backend.device)
        self._short_span = torch.arange(MIN_SPAN, device=backend.device)
        self._noise_groups = ranking.grouped(torch.empty(settings.vocab_size, device="meta")).shape[-1]
        # The taps of each slot's newest positions wait here until the drafter next runs.
        shape = (slots, max(DECODE_ROWS, settings.depth + 1), settings.tap_width)
        self._pending = torch.zeros(shape, dtype=backend.dtype, device=backend.device)
        self._pending_count = torch.zeros(slots, dtype=torch.long, device=backend.device)
        self._pending_on_host = [0] * slots

    def queue_taps(self, taps: Tensor, count: Tensor, drafted: bool) -> None:
        """Keep the first count [B] of a round's taps [B, n, width]. If it `drafted`, that took the earlier ones."""
        pending, waiting = self._pending[: len(count)], self._pending_count[: len(count)]
        if drafted:
            pending[:, : taps.shape[1]] = taps
            waiting.copy_(count)
        else:
            rows = waiting[:, None] + torch.arange(taps.shape[1], device=taps.device)
            pending.scatter_(1, (rows % pending.shape[1])[:, :, None].expand_as(taps), taps)
            waiting.add_(count)

    def count_taps(self, counts: list[int], drafted: bool) -> None:
        """Follow on the host what `queue_taps` did on the device."""
        for slot, count in enumerate(counts):
            self._pending_on_host[slot] = count + (0 if drafted else self._pending_on_host[slot])

    def has_room(self, batch: int, drafts: bool, rows: int) -> bool:
        """Whether a round can take the pending taps along if it `drafts`, or else add that many rows to them."""
        most = self.settings.depth + 1 if drafts else self._pending.shape[1] - rows
        return max(self._pending_on_host[:batch]) <= most

    def catch_up(self, slots: slice, length: Tensor) -> None:
        """Inject those slots' pending taps, which end at `length` [all slots]."""
        if most := max(self._pending_on_host[slots]):
            count = self._pending_count[slots]
            with self._backend.phases("catch up"):
                self.inject(slots, self._pending[slots, :most], length[slots] - count, count)
            count.zero_()
            self._pending_on_host[slots] = [0] * len(count)

    def forget_taps(self, slot: int) -> None:
        self._pending[slot] = self._pending_count[slot] = self._pending_on_host[slot] = 0

    def swap_taps(self, first: int, second: int) -> None:
        for tensor in (self._pending, self._pending_count):
            tensor[[first, second]] = tensor[[second, first]]
        counts = self._pending_on_host
        counts[first], counts[second] = counts[second], counts[first]

    def inject(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor) -> None:
        """Commit count [B] rows of taps [B, S, n * H]."""
        taps = taps.expand(-1, max(taps.shape[1], self._backend.abilities.min_rows), -1)
        if "context" in self._backend.signatures:
            self._backend.run("context", (taps, position), self.state.tensors(slots))
            self.state.commit(slots, position, Path(count, taps.shape[1]))
        else:  # format 1 has only the whole drafter. Its draft is not used, so any span does
            self._run(slots, taps, position, count, self._masks[slots], self._short_span)

    def draft(self, slots: Slots, span: Tensor) -> Tensor:
        """Inject the first B slots' pending taps, and give a block's hidden states [B, depth, H]."""
        first = slice(len(slots.anchor))
        block = torch.cat([slots.anchor[:, None], self._masks[first, 1:]], dim=1)
        taps, count = self._pending[first, : self.settings.depth + 1], self._pending_count[first]
        return self._run(first, taps, slots.length - count, count, block, span)

    def logits(self, hidden: Tensor) -> Tensor:
        head = "head" if self._vocabulary is None else "draft_head"
        return self.settings.finished_logits(self._backend.logits(head, hidden))

    def width(self, wanted: int, sampled: bool) -> int:
        """How many candidates each depth has, if `wanted` could be used."""
        if self._head.pool_size:
            return self._head.pool_size
        available = self.settings.vocab_size if self._vocabulary is None else len(self._vocabulary)
        return min(available, max(wanted, SAMPLED_CANDIDATES if sampled else 1))

    def propose(self, slots: Slots, hidden: Tensor, tree_rows: int | None, sampled: bool) -> tuple[Candidates, Tensor]:
        """The candidates for hidden [B, depth, H], and the sum of their logits [B], which shows an overflow.

        They are for a tree of `tree_rows` rows, or for a chain if that is None.
        """
        wanted, depth = tree_rows - 1 if tree_rows else 1, hidden.shape[1]
        logits = self.logits(hidden)
        if self.exact_chains and not tree_rows and not sampled:
            chain = self._head.exact_chain(self._tables, hidden, logits, slots.anchor)
            if chain is not None:
                return Candidates(chain[:, :, None], logits[:, :, None, :1]), logits[:, :, 0].sum(1)
        if (width := self.width(wanted, sampled)) == 1:
            values, tokens = (part[..., None] for part in ranking.argmax(logits))
        else:
            values, tokens = ranking.top_k(logits, width)
        tokens = tokens if self._vocabulary is None else self._vocabulary[tokens]
        scores = self._head.scores(self._tables, hidden, values, tokens, slots.anchor)
        if sampled:
            positions = slots.length[:, None] + torch.arange(1, depth + 1, device=hidden.device)
            noise = (
                sampling.gumbel(slots.seed, positions, tokens % self._noise_groups, self._backend.uses("sampling"))
                * (slots.temperature > 0)[:, None, None]
            )
            scores = scores / sampling.temperatures(slots)[..., None] + NOISE_WEIGHT * noise[:, :, None]
        if tree_rows:  # a tree compares depths, so it needs probabilities
            scores = scores.log_softmax(-1)
            if not self._head.pool_size:
                scores = scores + (values.logsumexp(-1) - logits.logsumexp(-1))[:, :, None, None]
            scores = scores.nan_to_num(UNLIKELY).clamp(UNLIKELY, 0)
        return Candidates(tokens, scores), values.sum((1, 2))

    def _run(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor, block: Tensor, span: Tensor) -> Tensor:
        embeddings = embedded_block(self._tables, block).to(self._backend.dtype)
        (hidden,) = self._backend.run("drafter", (taps, position, count, embeddings, span), self.state.tensors(slots))
        self.state.commit(slots, position, Path(count, taps.shape[1]))  # the taps, and never the block
        return hidden
