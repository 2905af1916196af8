"""The target of any backend that runs the bundle's own graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.ngram_feed import NgramFeed
from dflash_trt.backends.verifier import NO_PICTURES, PictureRows, Verifier
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.cache.state import ModelState, SlotState
from dflash_trt.models.state import noted_width, update_width
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Lineage, Path, Tree, chain_layout, take_rows


class GraphVerifier(Verifier):
    state: ModelState

    def __init__(self, backend: Backend, embedding: Tensor, slots: int, ngrams: NgramTable | None = None) -> None:
        self._backend, self._embedding, self.min_rows = backend, embedding, backend.capabilities.min_rows
        self.state = backend.new_state("target", slots)
        # Those of the last step, if the target has recurrent layers. CUDA graphs need them at one address.
        rows = backend.limits.largest(backend.manifest.depth)["S"]
        self._updates = torch.zeros(slots, rows, update_width(backend.manifest.state["target"]), device=backend.device)
        # The same for what it has noted, if the target has histories or groups.
        width = noted_width(backend.manifest.state["target"])
        self._noted = torch.zeros(slots, rows, width, dtype=backend.dtype, device=backend.device)
        self._ngrams = ngrams and NgramFeed(ngrams, backend.limits.for_slots(slots), backend.device)

    @property
    def states(self) -> list[SlotState]:
        return [self.state, self._ngrams.state] if self._ngrams else [self.state]

    def prefill(
        self,
        slots: slice,
        tokens: Tensor,
        position: Tensor,
        count: Tensor,
        span: Tensor,
        wants_logits: bool,
        committed: int | None = None,
        pictures: PictureRows = NO_PICTURES,
    ) -> tuple[Tensor | None, Tensor]:
        looked_up = None
        if self._ngrams:
            lineage = Lineage(*chain_layout(len(tokens), tokens.shape[1], tokens.device))
            looked_up = self._ngrams.for_a_chunk(slots, tokens, position, count, lineage)
        embeddings, scale = self._embed(tokens, looked_up), self._backend.manifest.target.embedding_scale
        for row, features in pictures.features.items():  # the graph scales all rows, and these are as they should be
            rows = embeddings[0, row : row + len(features), : features.shape[1]]
            rows.copy_(features[: len(rows)] / scale)
        placed = self._backend.placed(tokens, pictures.placement)
        self.prefilled, taps = self._read(slots, span, committed, embeddings, position, count, *placed)
        if not wants_logits:
            return None, taps
        return self._backend.target_logits(take_rows(self.prefilled, count[:, None] - 1))[:, 0], taps

    def _read(self, slots: slice, span: Tensor, committed: int | None, *inputs: Tensor) -> Sequence[Tensor]:
        embeddings, position, count, *placed = inputs
        backend, (batch, rows, _) = self._backend, embeddings.shape
        depth, ancestors = chain_layout(batch, rows, embeddings.device)
        if backend.capabilities.prefill_writes_ssm_state and self._updates.shape[2] and rows > LONGEST_ROUND:
            depth = torch.where(depth < count[:, None], depth, -1)
        inputs = (embeddings, position, depth, ancestors, span, *placed)
        hidden, taps, *others = backend.run_chunk(inputs, self.state.tensors(slots), committed)
        noted, updates = (others[0], others[-1]) if others else (None, None)  # of which each store takes its own
        self.state.commit(slots, position, Path(count, rows), updates, backend.uses("delta"), noted)
        return hidden, taps

    def prefill_logits(self, rows: slice) -> Tensor:
        return self._backend.target_logits(self.prefilled[:1, rows])

    def step(
        self, tree: Tree, position: Tensor, span: Tensor, placement: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        embeddings = self._embed(tree.tokens, self._ngrams.for_a_tree(tree) if self._ngrams else None)
        placed = self._backend.placed(tree.tokens, placement)
        hidden, taps = self._verify(span, embeddings, position, tree.depth, tree.ancestors, *placed)
        return hidden, taps

    def _verify(self, span: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        slots, rows, _ = inputs[0].shape
        state, updates = self.state.tensors(slice(slots)), self._updates[:slots, :rows]
        hidden, taps, *noted = self._backend.run_round((*inputs[:4], span, *inputs[4:]), state, updates)
        if noted:
            self._noted[:slots, :rows] = noted[0]
        return hidden, taps

    def logits(self, hidden: Tensor) -> Tensor:
        return self._backend.target_logits(hidden)

    def commit(self, position: Tensor, path: Path) -> None:
        if self._ngrams:
            self._ngrams.commit(position, path)
        self._commit(position, path)

    def _commit(self, position: Tensor, path: Path) -> None:
        # A row's depth is its final offset, so its RoPE is right wherever it is moved.
        slots = slice(len(position))
        self.state.commit(slots, position, path, self._updates[slots], self._backend.uses("delta"), self._noted[slots])

    def _embed(self, tokens: Tensor, looked_up: Tensor | None) -> Tensor:
        embeddings = torch.embedding(self._embedding, tokens).to(self._backend.dtype)
        return embeddings if looked_up is None else torch.cat([embeddings, looked_up.to(embeddings.dtype)], dim=2)
