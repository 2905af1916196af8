"""A target's rows of its table of n-grams. The device hashes and gathers them, so nothing waits for the host."""

import torch
from torch import Tensor

from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.cache.state import ModelState, new_stores
from dflash_trt.models.state import History
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Lineage, Path, Tree, take_recent


class NgramFeed:
    """The table and each slot's last tokens. Those count from the boundary token, so that a text starts after zeros."""

    def __init__(self, table: NgramTable, limits: Limits, device: torch.device) -> None:
        self._table, self._settings = table, table.layout.settings
        states = [History(length=self._settings.longest - 1, width=1)]
        self.state = ModelState(states, new_stores(states, limits, torch.long, device), limits, device)
        self._last_step = torch.zeros(limits.max_num_seqs, LONGEST_ROUND, 1, dtype=torch.long, device=device)

    def for_a_chunk(self, slots: slice, tokens: Tensor, position: Tensor, count: Tensor, lineage: Lineage) -> Tensor:
        """Give the rows [B, S, size] for tokens [B, S], and commit the first count [B] of those."""
        looked_up = self._looked_up(slots, noted := self._noted(tokens), lineage)
        self.state.commit(slots, position, Path(count, tokens.shape[1]), noted=noted)
        return looked_up

    def for_a_tree(self, tree: Tree) -> Tensor:
        batch, rows = tree.tokens.shape
        noted = self._last_step[:batch, :rows].copy_(self._noted(tree.tokens))
        return self._looked_up(slice(batch), noted, Lineage(tree.depth, tree.ancestors))

    def commit(self, position: Tensor, path: Path) -> None:
        """Make the accepted tokens of the last tree final."""
        self.state.commit(slice(len(position)), position, path, noted=self._last_step[: len(position)])

    def _noted(self, tokens: Tensor) -> Tensor:
        return tokens[:, :, None] - self._settings.boundary_token

    def _looked_up(self, slots: slice, noted: Tensor, lineage: Lineage) -> Tensor:
        (history,) = self.state.tensors(slots)
        recent = take_recent(history, noted, lineage.rows_back(self._settings.longest))
        return self._table.looked_up(recent[..., 0] + self._settings.boundary_token)
