"""The target as the round knows it, and its implementation over a bundle's graphs."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.caches import DenseCache, KvCache
from dflash_trt.models.tree import Tree, chain_layout


class Verifier(ABC):
    """A target that owns its cache and head. Its results last until its next call."""

    cache: KvCache
    min_rows: int
    verifies_trees: bool
    can_be_captured: bool

    @abstractmethod
    def prefill(
        self, slot: int, start: int, tokens: Tensor, span: Tensor, is_last: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Cache tokens [S] from `start`. Gives the last row's logits [V] if `is_last`, and taps [1, S, n * H]."""

    @abstractmethod
    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        """Verify a tree at position [B] in the first B slots. Gives logits [B, S, V] and taps [B, S, n * H]."""

    @abstractmethod
    def commit(self, position: Tensor, path: Tensor) -> None:
        """Make the tree's rows path [B, n] the cache's rows from position [B]. A chain needs no commit."""


class GraphVerifier(Verifier):
    verifies_trees = can_be_captured = True
    cache: DenseCache

    def __init__(self, backend: Backend, embedding: Tensor, slots: int) -> None:
        self._backend, self._embedding, self.min_rows = backend, embedding, backend.min_rows
        self.cache = DenseCache(backend.manifest.target, slots, backend)

    def prefill(
        self, slot: int, start: int, tokens: Tensor, span: Tensor, is_last: bool
    ) -> tuple[Tensor | None, Tensor]:
        count, device = len(tokens), tokens.device
        padded = tokens.expand(max(count, self.min_rows))[None]
        position = torch.tensor([start], device=device)
        inputs = (self._embed(padded), position, *chain_layout(1, padded.shape[1], device), span)
        hidden, taps = self._backend.run("target", inputs, self.cache.view(slice(slot, slot + 1)))
        logits = run_head(self._backend, "head", hidden[:, count - 1 : count])[0, 0] if is_last else None
        return logits, taps[:, :count]

    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        inputs = (self._embed(tree.tokens), position, tree.depth, tree.ancestors, span)
        hidden, taps = self._backend.run("target", inputs, self.cache.view(slice(position.shape[0])))
        return run_head(self._backend, "head", hidden), taps

    def commit(self, position: Tensor, path: Tensor) -> None:
        # The root is in place already, and RoPE is right since a row's depth is its final offset.
        offsets = torch.arange(1, path.shape[1], device=path.device)
        self.cache.move_rows(position[:, None] + path[:, 1:], position[:, None] + offsets)

    def _embed(self, tokens: Tensor) -> Tensor:
        return torch.embedding(self._embedding, tokens).to(self._backend.dtype)


def run_head(backend: Backend, graph: str, hidden: Tensor) -> Tensor:
    """hidden [B, S, H] -> logits [B, S, V]."""
    slots, rows, width = hidden.shape
    if slots * rows < backend.min_rows:
        return backend.run(graph, [hidden[0].expand(backend.min_rows, width)])[0][None, :1]
    return backend.run(graph, [hidden.reshape(-1, width)])[0].view(slots, rows, -1)
