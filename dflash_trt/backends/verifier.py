"""The target as the round knows it, and its implementation over a bundle's graphs."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dflash_trt.backends.state import ModelState, SlotMemory
from dflash_trt.models.tree import Path, Tree, chain_layout

if TYPE_CHECKING:
    from dflash_trt.backends.base import Backend


class Verifier(ABC):
    """A target that owns its state and head. Its results last until its next call."""

    state: SlotMemory
    min_rows: int

    @abstractmethod
    def prefill(
        self, slot: int, start: int, tokens: Tensor, span: Tensor, is_last: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Commit tokens [S] from `start`. Gives the last row's logits [V] if `is_last`, and taps [1, S, n * H]."""

    @abstractmethod
    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        """Run a tree at position [B] in the first B slots. Gives logits [B, S, V] and taps [B, S, n * H]."""

    @abstractmethod
    def commit(self, position: Tensor, path: Path) -> None:
        """Make the accepted rows of the last step final."""


class GraphVerifier(Verifier):
    state: ModelState

    def __init__(self, backend: "Backend", embedding: Tensor, slots: int) -> None:
        self._backend, self._embedding, self.min_rows = backend, embedding, backend.min_rows
        self.state = backend.new_state("target", slots)

    def prefill(
        self, slot: int, start: int, tokens: Tensor, span: Tensor, is_last: bool
    ) -> tuple[Tensor | None, Tensor]:
        count, device, slots = len(tokens), tokens.device, slice(slot, slot + 1)
        padded = tokens.expand(max(count, self.min_rows))[None]
        position = torch.full((1,), start, device=device)
        inputs = (self._embed(padded), position, *chain_layout(1, padded.shape[1], device), span)
        hidden, taps = self._backend.run("target", inputs, self.state.tensors(slots))
        self.state.commit(slots, position, Path(torch.full_like(position, count), count))
        logits = self._backend.logits("head", hidden[:, count - 1 : count])[0, 0] if is_last else None
        return logits, taps[:, :count]

    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        inputs = (self._embed(tree.tokens), position, tree.depth, tree.ancestors, span)
        hidden, taps = self._backend.run("target", inputs, self.state.tensors(slice(len(position))))
        return self._backend.logits("head", hidden), taps

    def commit(self, position: Tensor, path: Path) -> None:
        # A row's depth is its final offset, so its RoPE is right wherever it is moved.
        self.state.commit(slice(len(position)), position, path)

    def _embed(self, tokens: Tensor) -> Tensor:
        return torch.embedding(self._embedding, tokens).to(self._backend.dtype)
