"""The target as the round knows it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from dflash_trt.cache.manager import CacheManager
from dflash_trt.cache.state import SlotState
from dflash_trt.ops.tree.layout import Path, Tree


@dataclass(frozen=True)
class PictureRows:
    """What pictures change in a prefill step."""

    placement: Tensor | None = None  # which expands to the graph's input of that name. None is all zeros
    features: Mapping[int, Tensor] = field(default_factory=dict)  # each [n, H], by its first row in the one slot


NO_PICTURES = PictureRows()


class Verifier(ABC):
    """A target that owns its state and head. Its results last until its next call."""

    state: SlotState
    min_rows: int
    is_sharded = False  # among ranks. It then records its own CUDA graphs, and must not be called within another

    @property
    def states(self) -> list[SlotState]:
        """All that it remembers of each slot."""
        return [self.state]

    def mirrored(self, cache_manager: CacheManager) -> CacheManager:
        """Give a cache manager that does on every rank whatever this one does."""
        return cache_manager

    @abstractmethod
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
        """Commit the first count [B] of tokens [B, S] after position [B] tokens.

        Gives the logits [B, V] of the last committed rows, if they are wanted, and taps [B, S, n * H].
        For one slot, the host may give its position as `committed` too.
        """

    def prefill_logits(self, rows: slice) -> Tensor:
        """Give the logits [1, n, V] for some rows of the last prefill's first slot. Not every target has them."""
        raise NotImplementedError

    @abstractmethod
    def step(
        self, tree: Tree, position: Tensor, span: Tensor, placement: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run a tree at position [B] in the first B slots. Gives what `logits` takes, and taps [B, S, n * H]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Give the logits [B, S, V] for the first result of `step`."""

    @abstractmethod
    def commit(self, position: Tensor, path: Path) -> None:
        """Make the accepted rows of the last step final."""
