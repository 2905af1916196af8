"""The memory behind the layers that keep keys and values: dense caches, a pool of pages, or rings."""

import torch
from torch import Tensor

from dflash_trt.base.device import upload
from dflash_trt.bundle.limits import GPU_PREFILL_ROWS, MOST_PACKED, SPARE_ROWS, Limits
from dflash_trt.models.state import Cache, Ring
from dflash_trt.ops.tree.layout import Path

# How far past a slot's tokens rejected drafts and padding can reach.
JUNK_ROWS = SPARE_ROWS + GPU_PREFILL_ROWS // MOST_PACKED


class CacheStore:
    """All the layers that have the same kind of cache, as one tensor [layers, 2, slots, kv heads, rows, head size].

    Attention is spoiled even by a NaN that it masks. So rows start as zeros, and those that no step
    of the slot's present request has written are zeros again.
    """

    def __init__(self, state: Cache | Ring, layers: int, limits: Limits, like: Tensor) -> None:
        dtype, symbolic = state.tensors(like.dtype)["key_cache"]
        sizes = limits.state_sizes([state]) | {"B": limits.max_num_seqs, "P": limits.pool_pages}
        shape = [sizes[size] if isinstance(size, str) else size for size in symbolic]
        self.state, self.tensor = state, like.new_zeros(layers, 2, *shape, dtype=dtype)
        # The first row of each layer's and head's keys and values, in the first slot or page.
        starts = torch.arange(0, self.tensor.shape[:5].numel(), shape[2], device=like.device)
        self._starts = starts.view(layers, 2, shape[0], shape[1], 1)

    def by_layer(self, slots: slice, block_table: Tensor) -> list[tuple[Tensor, ...]]:
        return [(keys[slots], values[slots]) for keys, values in self.tensor]

    def by_slot(self) -> list[Tensor]:
        return list(self.tensor.flatten(0, 1))

    def commit(self, slots: slice, block_table: Tensor, position: Tensor, path: Path) -> None:
        if path.rows is not None:  # a chain's rows are in place already, and so is a tree's root
            offsets = torch.arange(1, path.longest, device=position.device)
            self._move(slots, block_table, position[:, None] + path.rows[:, 1:], position[:, None] + offsets)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return True

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return [self.tensor[:, :, place, :, start:end]]

    def point(self, slot: int, length: int) -> list[Tensor]:
        return []

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        if source != slot:
            for layer in self.tensor.flatten(0, 1):
                layer[slot, :, :length] = layer[source, :, :length]
        self.tensor[:, :, slot, :, length : num_cached + JUNK_ROWS] = 0

    def swap(self, first: int, second: int, num_cached: int) -> None:
        pair, swapped = upload([[first, second], [second, first]], self.tensor.device)
        for layer in self.by_slot():  # one at a time, since a copy of a long slot takes gigabytes
            rows = layer[:, :, : num_cached + JUNK_ROWS]
            rows[pair] = rows[swapped]

    def _move(self, slots: slice, block_table: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """Copy the rows sources [B, n] to destinations [B, n], which may overlap, in every layer and head."""
        rows = self.tensor.view(-1, self.tensor.shape[-1])
        moved = rows.index_select(0, self._places(slots, block_table, sources).flatten())
        rows.index_copy_(0, self._places(slots, block_table, destinations).flatten(), moved)

    def _places(self, slots: slice, block_table: Tensor, rows: Tensor) -> Tensor:
        """Give the indices [layers, 2, B, kv heads, n] of rows [B, n] among all the tensor's rows."""
        return self._starts[:, :, slots] + rows[:, None]


class PageStore(CacheStore):
    """A cache whose third axis has pages, not slots. Nothing is ever cleared, since attention stops at a slot's end."""

    def by_layer(self, slots: slice, block_table: Tensor) -> list[tuple[Tensor, ...]]:
        return [(keys, values, block_table[slots]) for keys, values in self.tensor]

    def by_slot(self) -> list[Tensor]:
        return []

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        """Do nothing, since changing the block table is enough."""

    def swap(self, first: int, second: int, num_cached: int) -> None:
        """Do nothing, since changing the block table is enough."""

    def _places(self, slots: slice, block_table: Tensor, rows: Tensor) -> Tensor:
        kv_heads, page_rows = self.tensor.shape[3:5]
        in_first_head = block_table[slots].gather(1, rows // page_rows) * (kv_heads * page_rows) + rows % page_rows
        return self._starts[:, :, :1] + in_first_head[:, None]


class RingStore(CacheStore):
    state: Ring

    def commit(self, slots: slice, block_table: Tensor, position: Tensor, path: Path) -> None:
        window, count = self.state.window, path.count[:, None]
        offsets = torch.arange(path.longest, device=position.device)
        sources = position.clamp(max=window)[:, None] + (offsets if path.rows is None else path.rows)
        is_kept = (offsets < count) & (offsets >= count - window)
        # Shapes are fixed, so the other rows are copied too: to the last row, which never holds a position.
        destinations = torch.where(is_kept, (position[:, None] + offsets) % window, self.tensor.shape[4] - 1)
        self._move(slots, block_table, sources, destinations)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return num_cached <= self.state.window or length in (0, num_cached)

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return []

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [self.tensor[:, :, slot, :, : min(length, self.state.window)]]

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        super().restart(slot, self.tensor.shape[4], source, min(length, self.state.window))

    def swap(self, first: int, second: int, num_cached: int) -> None:
        super().swap(first, second, self.tensor.shape[4])
