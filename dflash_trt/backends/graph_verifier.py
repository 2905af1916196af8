"""The target of any backend that runs the bundle's own graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.verifier import Verifier
from dflash_trt.cache.state import ModelState
from dflash_trt.models.state import update_width
from dflash_trt.ops.rows import LONGEST_ROUND
from dflash_trt.ops.tree.layout import Path, Tree, chain_layout, take_rows


class GraphVerifier(Verifier):
    state: ModelState

    def __init__(self, backend: Backend, embedding: Tensor, slots: int) -> None:
        self._backend, self._embedding, self.min_rows = backend, embedding, backend.abilities.min_rows
        self.state = backend.new_state("target", slots)
        # Those of the last step, if the target has recurrent layers. CUDA graphs need them at one address.
        shape = (
            slots,
            backend.limits.largest(backend.manifest.depth)["S"],
            update_width(backend.manifest.state["target"]),
        )
        self._updates = torch.zeros(shape, device=backend.device)

    def prefill(
        self, slots: slice, tokens: Tensor, position: Tensor, count: Tensor, span: Tensor, wants_logits: bool
    ) -> tuple[Tensor | None, Tensor]:
        self.prefilled, taps = self._read(slots, span, self._embed(tokens), position, count)
        if not wants_logits:
            return None, taps
        return self._backend.target_logits(take_rows(self.prefilled, count[:, None] - 1))[:, 0], taps

    def _read(
        self, slots: slice, span: Tensor, embeddings: Tensor, position: Tensor, count: Tensor
    ) -> Sequence[Tensor]:
        backend, (batch, rows, _) = self._backend, embeddings.shape
        depth, ancestors = chain_layout(batch, rows, embeddings.device)
        if backend.abilities.carries_memory and self._updates.shape[2] and rows > LONGEST_ROUND:
            depth = torch.where(depth < count[:, None], depth, -1)
        inputs = (embeddings, position, depth, ancestors, span)
        hidden, taps, *updates = backend.run("target", inputs, self.state.tensors(slots))
        self.state.commit(slots, position, Path(count, rows), next(iter(updates), None), backend.uses("delta"))
        return hidden, taps

    def prefill_logits(self, index: int, rows: slice) -> Tensor:
        return self._backend.target_logits(self.prefilled[index, None, rows])

    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        hidden, taps = self._verify(span, self._embed(tree.tokens), position, tree.depth, tree.ancestors)
        return hidden, taps

    def _verify(self, span: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        slots, rows, _ = inputs[0].shape
        return self._backend.run_round((*inputs, span), self.state.tensors(slice(slots)), self._updates[:slots, :rows])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._backend.target_logits(hidden)

    def commit(self, position: Tensor, path: Path) -> None:
        # A row's depth is its final offset, so its RoPE is right wherever it is moved.
        self.state.commit(
            slice(len(position)), position, path, self._updates[: len(position)], self._backend.uses("delta")
        )

    def _embed(self, tokens: Tensor) -> Tensor:
        return torch.embedding(self._embedding, tokens).to(self._backend.dtype)
