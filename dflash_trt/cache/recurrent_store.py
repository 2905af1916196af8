"""The memory behind recurrent layers. A commit replays the accepted rows, so no row needs a state of its own."""

import torch
from torch import Tensor

from dflash_trt.models.state import Recurrent
from dflash_trt.ops.delta import launches
from dflash_trt.ops.delta.commit import commit
from dflash_trt.ops.tree.layout import Path


class RecurrentStore:
    """All of a model's recurrent layers: memory [layers, slots, h, k, v] and tail [layers, slots, rows, C]."""

    def __init__(self, state: Recurrent, layers: int, slots: int, device: torch.device) -> None:
        self.state, self._spec = state, state.spec
        self.memory = torch.zeros(layers, slots, state.value_heads, state.key_size, state.value_size, device=device)
        self.tail = torch.zeros(layers, slots, state.tail_rows, state.spec.channels, device=device)

    def by_layer(self, slots: slice, table: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(self.memory[:, slots], self.tail[:, slots], strict=True))

    def commit(self, slots: slice, path: Path, updates: Tensor, fused: bool) -> None:
        """updates [B, S, U] are those of the last step, and are used up."""
        if path.longest > updates.shape[1]:  # the step has written the memory, and left only the tail
            path = Path(path.count.clamp(max=self.state.tail_rows), self.state.tail_rows)
        apply = launches.commit if fused else commit
        apply(self._spec, self.memory[:, slots], self.tail[:, slots], path, updates)

    def can_rewind(self, held: int, length: int) -> bool:
        return length in (0, held)

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return []

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [self.memory[:, slot], self.tail[:, slot]]

    def restart(self, slot: int, held: int, source: int, length: int) -> None:
        for own, theirs in zip(self.point(slot, length), self.point(source, length), strict=True):
            if length == 0:
                own.zero_()
            elif source != slot:
                for layer, their_layer in zip(own, theirs, strict=True):  # as a whole they would seem to overlap
                    layer.copy_(their_layer)

    def swap(self, first: int, second: int, held: int) -> None:
        for layer in (*self.memory, *self.tail):
            layer[[first, second]] = layer[[second, first]]
