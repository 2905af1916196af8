"""Drafts from a block drafter, which gives every depth in one pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.bundle.limits import MIN_SPAN
from dflash_trt.decode.drafting import PrefilledRows, Proposer, Wanted
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Path
from dflash_trt.ops.tree.trees import Candidates


def embedded_block(tables: Mapping[str, Tensor], block: Tensor) -> Tensor:
    """Give the drafter's input [B, K, H] for block [B, K], which is an anchor and then masks."""
    embeddings = torch.embedding(tables.get("draft_embedding", tables["embedding"]), block)
    if "mask_embedding" in tables:
        embeddings[:, 1:] = tables["mask_embedding"]
    return embeddings


class BlockProposer(Proposer):
    def __init__(self, backend: Backend, tables: Mapping[str, Tensor], slots: int) -> None:
        super().__init__(backend, tables, slots)
        self._masks = torch.full((slots, self.settings.block_size), self.settings.mask_token_id, device=backend.device)
        self._short_span = torch.arange(MIN_SPAN, device=backend.device)

    @property
    def rows_ahead(self) -> int:
        return self.settings.block_size

    @property
    def largest_tree(self) -> int:
        width = self._width(DECODE_ROWS, sampled=False)
        return sum(int(width**level) for level in range(self.settings.depth + 1))

    def read_chunk(self, rows: PrefilledRows) -> None:
        self._inject(rows.here, rows.taps, rows.position, rows.count)

    def commit_pending(self, which: slice, slots: Slots, rows: int, span: Tensor) -> None:
        count = self._pending_count[which]
        self._inject(which, self._pending[which, :rows], slots.length - count, count)

    def draft(self, slots: Slots, span: Tensor) -> Tensor:
        first = slice(len(slots.anchor))
        block = torch.cat([slots.anchor[:, None], self._masks[first, 1:]], dim=1)
        taps, count = self._pending[first, : self.settings.depth + 1], self._pending_count[first]
        taps = taps.contiguous()  # or their projection would be a product for each slot, and read its matrix as often
        return self._run(first, taps, slots.length - count, count, block, span)

    def propose(self, slots: Slots, hidden: Tensor, wanted: Wanted, span: Tensor) -> tuple[Candidates, Tensor]:
        logits = self.logits(hidden := hidden[:, : wanted.depth])
        if self.exact_chains and not wanted.tree_rows and not wanted.sampled:
            chain = self._head.exact_chain(self._tables, hidden, logits, slots.anchor)
            if chain is not None:
                return Candidates(chain[:, :, None], logits[:, :, None, :1]), logits[:, :, 0].sum(1)
        return self._ranked(slots, hidden, logits, wanted.tree_rows - 1 if wanted.tree_rows else 1, wanted)

    def _inject(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor) -> None:
        """Commit count [B] rows of taps [B, S, n * H]."""
        taps = taps.expand(-1, max(taps.shape[1], self._backend.capabilities.min_rows), -1).contiguous()
        if "context" in self._backend.signatures:
            self._backend.run("context", (taps, position), self.state.tensors(slots))
            self.state.commit(slots, position, Path(count, taps.shape[1]))
        else:  # format 1 has only the whole drafter. Its draft is not used, so any span does
            self._run(slots, taps, position, count, self._masks[slots], self._short_span)

    def _run(self, slots: slice, taps: Tensor, position: Tensor, count: Tensor, block: Tensor, span: Tensor) -> Tensor:
        embeddings = embedded_block(self._tables, block).to(self._backend.dtype)
        if (extra := self._head.for_the_anchor(self._tables, block[:, 0])) is not None:
            embeddings = torch.cat([embeddings, extra[:, None].expand(-1, block.shape[1], -1)], dim=2)
        (hidden,) = self._backend.run("drafter", (taps, position, count, embeddings, span), self.state.tensors(slots))
        self.state.commit(slots, position, Path(count, taps.shape[1]))  # the taps, and never the block
        return hidden
