"""The memory behind state that a step only reads. The step notes values for each row, and the commit keeps some."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dflash_trt.base.device import upload
from dflash_trt.models.state import GroupKeys, History


class NotedStore(ABC):
    """All the layers that have the same such state, as one tensor [layers, slots, rows, width]."""

    def __init__(self, state: History | GroupKeys, layers: int, slots: int, rows: int, like: Tensor) -> None:
        self.tensor, self.noted_width = like.new_zeros(layers, slots, rows, state.width), layers * state.width

    def by_layer(self, slots: slice, block_table: Tensor) -> list[tuple[Tensor, ...]]:
        return [(layer,) for layer in self.tensor[:, slots]]

    def by_slot(self) -> list[Tensor]:
        return [self.tensor.transpose(0, 1)]

    def commit(self, slots: slice, position: Tensor, count: Tensor, noted: Tensor) -> None:
        """Keep what the first count [B] rows of a path have noted, of noted [B, n, layers * width]."""
        by_layer = noted.unflatten(2, (len(self.tensor), -1)).permute(2, 0, 1, 3)
        self._keep(self.tensor[:, slots], position, count, by_layer)

    @abstractmethod
    def _keep(self, held: Tensor, position: Tensor, count: Tensor, accepted: Tensor) -> None:
        """Take the first count [B] of accepted [layers, B, n, width] into what those slots hold."""

    @abstractmethod
    def point(self, slot: int, length: int) -> list[Tensor]: ...

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return []

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        for held, original in zip(self.point(slot, length), self.point(source, length), strict=True):
            if length == 0:
                held.zero_()
            elif source != slot:
                held.copy_(original.clone())  # as they lie, they would seem to overlap

    def swap(self, first: int, second: int, num_cached: int) -> None:
        pair, swapped = upload([[first, second], [second, first]], self.tensor.device)
        self.tensor[:, pair] = self.tensor[:, swapped]


class HistoryStore(NotedStore):
    def __init__(self, state: History, layers: int, slots: int, like: Tensor) -> None:
        super().__init__(state, layers, slots, state.length, like)
        self._offsets = torch.arange(state.length, device=like.device)

    def _keep(self, held: Tensor, position: Tensor, count: Tensor, accepted: Tensor) -> None:
        latest = count[:, None] + self._offsets
        torch.gather(torch.cat([held, accepted], dim=2), 2, latest[None, :, :, None].expand_as(held), out=held)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return length in (0, num_cached)

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [self.tensor[:, slot]]


class GroupStore(NotedStore):
    """The groups' keys belong to a slot and to its saved points, since they take a thirtieth of its pages' memory."""

    def __init__(self, state: GroupKeys, layers: int, slots: int, rows: int, like: Tensor) -> None:
        super().__init__(state, layers, slots, rows, like)
        self._ratio = state.ratio

    def _keep(self, held: Tensor, position: Tensor, count: Tensor, accepted: Tensor) -> None:
        offsets = torch.arange(accepted.shape[2], device=count.device)
        positions = position[:, None] + offsets
        is_kept = (offsets < count[:, None]) & (positions % self._ratio == self._ratio - 1)
        # Shapes are fixed, so the other keys are copied too: to the last row, which never holds a group.
        groups = torch.where(is_kept, positions // self._ratio, held.shape[2] - 1)
        held.scatter_(2, groups[None, :, :, None].expand_as(accepted), accepted)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return True

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [self.tensor[:, slot, : length // self._ratio + 1]]
