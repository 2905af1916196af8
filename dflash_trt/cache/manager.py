"""The state of all of an engine's models, and its way to the host and back.

A slot's `num_cached` is the number of tokens that it has committed. A `place` is a page, or a slot if there is no pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.base.device import upload_into
from dflash_trt.cache.host import HostCopy, Offloader
from dflash_trt.cache.state import SlotState


@dataclass
class CacheManager:
    models: Sequence[SlotState]
    offloader: Offloader
    chosen: Tensor  # the slots for `exchange`, at an address that a CUDA graph can keep

    @property
    def needs_points(self) -> bool:
        return any(model.point(0, 1) for model in self.models)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return all(model.can_rewind(num_cached, length) for model in self.models)

    def restart(self, slot: int, num_cached: int, source: int, length: int, point: HostCopy | None) -> None:
        for model in self.models:
            model.restart(slot, num_cached, source, length)
        if point:
            self.offloader.restore(self._point(slot, length), point)

    def swap(self, first: int, second: int, num_cached: int) -> None:
        for model in self.models:
            model.swap(first, second, num_cached)

    def choose_slots(self, slots: list[int]) -> None:
        upload_into(self.chosen[: len(slots)], slots)

    def exchange(self, count: int) -> None:
        """Make each of the first slots change places with the one chosen for it. Doing it again undoes it."""
        front, chosen = torch.arange(count, device=self.chosen.device), self.chosen[:count]
        sources, destinations = torch.cat([front, chosen]), torch.cat([chosen, front])
        for model in self.models:
            for tensor in model.by_slot():  # one at a time, since a copy of them all could take a gigabyte
                tensor[destinations] = tensor[sources]

    def set_block_table(self, slot: int, row: list[int]) -> None:
        for model in self.models:
            model.set_block_table(slot, row)

    def copy_page(self, source: int, page: int, rows: int) -> None:
        for destination, copied in zip(self._rows(page, 0, rows), self._rows(source, 0, rows), strict=True):
            destination.copy_(copied.clone())

    def save_point(self, slot: int, length: int) -> HostCopy:
        return self.offloader.save(self._point(slot, length))

    def save_rows(self, place: int, start: int, end: int) -> HostCopy:
        return self.offloader.save(self._rows(place, start, end))

    def restore_rows(self, place: int, start: int, end: int, copy: HostCopy) -> None:
        self.offloader.restore(self._rows(place, start, end), copy)

    def _point(self, slot: int, length: int) -> list[Tensor]:
        return [view for model in self.models for view in model.point(slot, length)]

    def _rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return [view for model in self.models for view in model.rows(place, start, end)]
