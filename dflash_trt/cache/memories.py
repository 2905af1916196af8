"""The state of all of an engine's models, and its way to the host and back.

A slot's `held` is the number of tokens that it has committed. A `place` is a page, or a slot if there is no pool.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from dflash_trt.cache.host import HostCopy, Mover
from dflash_trt.cache.state import SlotMemory


class Memories:
    def __init__(self, models: Sequence[SlotMemory], mover: Mover, upload: Callable[[list[int]], Tensor]) -> None:
        self._models, self._mover, self._upload = models, mover, upload

    @property
    def needs_points(self) -> bool:
        return any(model.point(0, 1) for model in self._models)

    def can_rewind(self, held: int, length: int) -> bool:
        return all(model.can_rewind(held, length) for model in self._models)

    def restart(self, slot: int, held: int, source: int, length: int, point: HostCopy | None) -> None:
        for model in self._models:
            model.restart(slot, held, source, length)
        if point:
            self._mover.restore(self._point(slot, length), point)

    def swap(self, first: int, second: int, held: int) -> None:
        for model in self._models:
            model.swap(first, second, held)

    def set_pages(self, slot: int, row: list[int]) -> None:
        uploaded = self._upload(row)
        for model in self._models:
            model.set_pages(slot, uploaded)

    def copy_page(self, source: int, page: int, rows: int) -> None:
        for own, theirs in zip(self._rows(page, 0, rows), self._rows(source, 0, rows), strict=True):
            own.copy_(theirs.clone())

    def save_point(self, slot: int, length: int) -> HostCopy:
        return self._mover.save(self._point(slot, length))

    def save_rows(self, place: int, start: int, end: int) -> HostCopy:
        return self._mover.save(self._rows(place, start, end))

    def restore_rows(self, place: int, start: int, end: int, copy: HostCopy) -> None:
        self._mover.restore(self._rows(place, start, end), copy)

    def _point(self, slot: int, length: int) -> list[Tensor]:
        return [view for model in self._models for view in model.point(slot, length)]

    def _rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return [view for model in self._models for view in model.rows(place, start, end)]
