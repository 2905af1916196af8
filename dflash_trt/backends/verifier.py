"""The target as the round knows it."""

from abc import ABC, abstractmethod

from torch import Tensor

from dflash_trt.cache.memories import Memories
from dflash_trt.cache.state import SlotMemory
from dflash_trt.ops.tree.layout import Path, Tree


class Verifier(ABC):
    """A target that owns its state and head. Its results last until its next call."""

    state: SlotMemory
    min_rows: int
    is_shared = False  # among ranks. It then records its own CUDA graphs, and must not be called within another

    def mirrored(self, memories: Memories) -> Memories:
        """Those memories, such that whatever is done to them is done on every rank."""
        return memories

    @abstractmethod
    def prefill(
        self, slots: slice, tokens: Tensor, position: Tensor, count: Tensor, span: Tensor, wants_logits: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Commit the first count [B] of tokens [B, S] after position [B] tokens.

        Gives the logits [B, V] of the last committed rows, if they are wanted, and taps [B, S, n * H].
        """

    def prefill_logits(self, index: int, rows: slice) -> Tensor:
        """[1, n, V], for some rows of that slot among those of the last prefill. Not every target has them."""
        raise NotImplementedError

    @abstractmethod
    def step(self, tree: Tree, position: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        """Run a tree at position [B] in the first B slots. Gives what `logits` takes, and taps [B, S, n * H]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[B, S, V], from the first result of `step`."""

    @abstractmethod
    def commit(self, position: Tensor, path: Path) -> None:
        """Make the accepted rows of the last step final."""
