"""Drafts from a checkpoint's MTP head, which takes a pass for each depth. For a tree, it follows a beam of paths."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.decode.drafting import PrefilledRows, Proposer, Wanted
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Path, chain_layout, take_rows
from dflash_trt.ops.tree.trees import Candidates

BEAM = 5  # paths. With all the depths that are run again, they fill one step
ROWS_A_DEPTH = 4  # of a tree. It would seldom take a deeper draft, and each costs a pass


class MtpProposer(Proposer):
    reads_ahead = takes_several_passes = True

    def __init__(self, backend: Backend, tables: Mapping[str, Tensor], slots: int) -> None:
        super().__init__(backend, tables, slots)
        self._pending_tokens = torch.zeros(*self._pending.shape[:2], 1, dtype=torch.long, device=backend.device)
        # The hidden state and the tap of each slot's last committed row, side by side.
        self._last = self._pending.new_zeros(slots, 1, self.settings.input_size)
        self._by_slot += [self._pending_tokens, self._last]

    @property
    def rows_ahead(self) -> int:
        return DECODE_ROWS

    @property
    def largest_tree(self) -> int:
        return 1 + BEAM * self.settings.depth

    def read_chunk(self, rows: PrefilledRows) -> None:
        """Commit the rows whose next tokens are known. The last of a prompt waits for the first of the answer."""
        last, waits = rows.count[:, None] - 1, (rows.following < 0).long()
        embeddings = self._next_embeddings(rows.tokens, last, rows.following.clamp(min=0))
        for row, features in rows.pictures.features.items():
            features, first = (features, row - 1) if row else (features[1:], 0)
            embeddings[0, first : first + len(features)] = features
        self._pending[rows.index, :1], self._pending_count[rows.index] = take_rows(rows.taps, last), waits
        inputs = torch.cat([embeddings, rows.taps], dim=2)
        self._commit(rows.here, inputs, rows.position, rows.count - waits, rows.span, rows.pictures.placement)

    def queue_taps(self, taps: Tensor, tokens: Tensor, path: Path, drafted: bool) -> None:
        self._queue(self._pending_tokens, path.take(tokens[:, :, None]), drafted)
        super().queue_taps(taps, tokens, path, drafted)

    def commit_pending(self, which: slice, slots: Slots, rows: int, span: Tensor) -> None:
        count = self._pending_count[which]
        last = (count[:, None] - 1).clamp(min=0)
        embeddings = self._next_embeddings(self._pending_tokens[which, :rows, 0], last, slots.anchor)
        inputs = torch.cat([embeddings, self._pending[which, :rows]], dim=2)
        hidden, taps = self._commit(which, inputs, slots.length - count, count, span, slots.placement)
        newest = take_rows(torch.cat([hidden, taps], dim=2), last)
        self._last[which] = torch.where(count[:, None, None] > 0, newest, self._last[which])

    def draft(self, slots: Slots, span: Tensor) -> Tensor:
        self.commit_pending(first := slice(len(slots.anchor)), slots, self.settings.depth + 1, span)
        return self._last[first]

    def propose(self, slots: Slots, hidden: Tensor, wanted: Wanted, span: Tensor) -> tuple[Candidates, Tensor]:
        """Search depth by depth. Drafts are never committed, so each pass runs the earlier ones again, as a tree."""
        width, depth, tree_rows = 1, wanted.depth, wanted.tree_rows or 0
        if tree_rows > 2:
            width, depth = BEAM, min(depth, 1 + tree_rows // ROWS_A_DEPTH)
        batch, rows = len(hidden), max(width * (depth - 1), self._backend.capabilities.min_rows)
        inputs, depths = hidden.new_zeros(batch, rows, hidden.shape[2]), slots.length.new_zeros(batch, rows)
        ancestors = torch.eye(rows, dtype=torch.bool, device=hidden.device).repeat(batch, 1, 1)
        beam, totals = torch.arange(width, device=hidden.device), hidden.new_zeros(batch, 1, dtype=torch.float32)
        tokens, scores, sums = [], [], []
        for level in range(depth):
            found, total = self._ranked(slots, hidden, self.logits(hidden), width, wanted, level + 1)
            totals, best = (totals[:, :, None] + found.scores[:, :, 0]).flatten(1).topk(width)
            parents, own = best // found.tokens.shape[2], found.scores.flatten(1).gather(1, best)
            tokens.append(found.tokens.flatten(1).gather(1, best))
            # Each candidate follows only its own parent. At the first depth, that is the anchor.
            scores.append(torch.where(beam[:, None] * bool(level) == parents[:, None], own[:, None], -torch.inf))
            sums.append(total)
            if level == depth - 1:
                break
            new, taps = slice(level * width, (level + 1) * width), hidden[:, :, self.settings.hidden_size :]
            inputs[:, new] = torch.cat([self._embedded(tokens[-1]), take_rows(taps, parents)], dim=2)
            if level:
                depths[:, new].fill_(level)
                ancestors[:, new] |= take_rows(ancestors, parents + (level - 1) * width)
            outputs = self._run(slice(batch), inputs, slots.length, depths, ancestors, span, slots.placement)
            hidden = torch.cat([output[:, new] for output in outputs[:2]], dim=2)
        return Candidates(torch.stack(tokens, dim=1), torch.stack(scores, dim=1)), torch.stack(sums).sum(0)

    def _next_embeddings(self, tokens: Tensor, last: Tensor, following: Tensor) -> Tensor:
        """Embed the token after each of tokens [B, S], which after row last [B, 1] is following [B]."""
        return self._embedded(tokens.roll(-1, 1).scatter(1, last, following[:, None]))

    def _embedded(self, tokens: Tensor) -> Tensor:
        return torch.embedding(self._tables["embedding"], tokens).to(self._backend.dtype)

    def _commit(
        self, slots: slice, inputs: Tensor, position: Tensor, count: Tensor, span: Tensor, placement: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Run inputs [B, S, ...] as a chain and commit the first count [B]. Gives the hidden states and the taps."""
        layout = chain_layout(len(inputs), inputs.shape[1], inputs.device)
        hidden, taps, *noted = self._run(slots, inputs, position, *layout, span, placement)
        self.state.commit(slots, position, Path(count, inputs.shape[1]), noted=next(iter(noted), None))
        return hidden, taps

    def _run(
        self,
        slots: slice,
        inputs: Tensor,
        position: Tensor,
        depth: Tensor,
        ancestors: Tensor,
        span: Tensor,
        placement: Tensor | None,
    ) -> Sequence[Tensor]:
        given = (inputs, position, depth, ancestors, span, *self._backend.placed(depth, placement))
        return self._backend.run("drafter", given, self.state.tensors(slots))
