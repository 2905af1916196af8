"""The memory behind recurrent layers. A commit replays the accepted rows, so no row needs a state of its own."""

import torch
from torch import Tensor

from dflash_trt.base.device import upload
from dflash_trt.models.state import Recurrent
from dflash_trt.ops.delta import launches
from dflash_trt.ops.delta.commit import commit
from dflash_trt.ops.tree.layout import Path


class RecurrentStore:
    """All of a model's recurrent layers: ssm_state [layers, slots, h, k, v] and conv_state [layers, slots, rows, C]."""

    def __init__(self, state: Recurrent, layers: int, slots: int, device: torch.device) -> None:
        self.state, self._spec = state, state.spec
        self.ssm_state = torch.zeros(layers, slots, state.value_heads, state.key_size, state.value_size, device=device)
        self.conv_state = torch.zeros(layers, slots, state.tail_rows, state.spec.channels, device=device)

    def by_layer(self, slots: slice, block_table: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(self.ssm_state[:, slots], self.conv_state[:, slots], strict=True))

    def by_slot(self) -> list[Tensor]:
        return [*self.ssm_state, self.conv_state.transpose(0, 1)]

    def commit(self, slots: slice, path: Path, updates: Tensor, fused: bool) -> None:
        """Replay the accepted rows into the state. The last step's updates [B, S, U] are used up."""
        if path.longest > updates.shape[1]:  # the step has written the SSM state, and left only the conv state
            path = Path(path.count.clamp(max=self.state.tail_rows), self.state.tail_rows)
        apply = launches.commit if fused else commit
        apply(self._spec, self.ssm_state[:, slots], self.conv_state[:, slots], path, updates)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return length in (0, num_cached)

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return []

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [self.ssm_state[:, slot], self.conv_state[:, slot]]

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        for layers, originals in zip(self.point(slot, length), self.point(source, length), strict=True):
            if length == 0:
                layers.zero_()
            elif source != slot:
                for layer, original in zip(layers, originals, strict=True):  # as a whole they would seem to overlap
                    layer.copy_(original)

    def swap(self, first: int, second: int, num_cached: int) -> None:
        pair, swapped = upload([[first, second], [second, first]], self.ssm_state.device)
        for layer in self.by_slot():
            layer[pair] = layer[swapped]
