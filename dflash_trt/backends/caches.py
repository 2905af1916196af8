"""What the owner of a KV cache lets the runtime do to one slot's rows between rounds."""

from typing import Protocol

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.models.settings import StackSettings


def empty_caches(
    settings: StackSettings, slots: int, rows: int, dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    """[layers, 2, slots, kv heads, rows, head size]. Zeros, since even a masked NaN spoils attention."""
    shape = (settings.layers, 2, slots, settings.kv_heads, rows, settings.head_size)
    return torch.zeros(shape, dtype=dtype, device=device)


class KvCache(Protocol):
    def wipe(self, slot: int, start: int, end: int) -> None: ...

    def read(self, slot: int, rows: int) -> Tensor:
        """A copy of the slot's first rows, for `write`."""

    def write(self, slot: int, saved: Tensor) -> None: ...


class DenseCache:
    """[layers, 2, slots, kv heads, rows, head size], where a row's index is its position."""

    def __init__(self, settings: StackSettings, slots: int, backend: Backend) -> None:
        self.tensor = empty_caches(settings, slots, backend.limits.cache_rows, backend.dtype, backend.device)
        shape = self.tensor.shape
        self._first_rows = torch.arange(0, shape[:5].numel(), shape[4], device=backend.device).view(*shape[:4], 1)

    def view(self, slots: slice) -> Tensor:
        return self.tensor[:, :, slots]

    def wipe(self, slot: int, start: int, end: int) -> None:
        self.tensor[:, :, slot, :, start:end] = 0

    def read(self, slot: int, rows: int) -> Tensor:
        return self.tensor[:, :, slot, :, :rows].clone()

    def write(self, slot: int, saved: Tensor) -> None:
        self.tensor[:, :, slot, :, : saved.shape[3]] = saved

    def move_rows(self, sources: Tensor, destinations: Tensor) -> None:
        """In each of the first B slots, copy rows sources [B, n] to destinations [B, n], which may overlap."""
        rows, first = self.tensor.view(-1, self.tensor.shape[-1]), self._first_rows[:, :, : len(sources)]
        moved = rows.index_select(0, (first + sources[:, None]).flatten())
        rows.index_copy_(0, (first + destinations[:, None]).flatten(), moved)
