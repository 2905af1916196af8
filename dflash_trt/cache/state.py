"""The memory behind a model's declared state, and what may be done to it between steps."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash_trt.base.device import upload_into
from dflash_trt.bundle.limits import Limits
from dflash_trt.cache.noted_stores import GroupStore, HistoryStore, NotedStore
from dflash_trt.cache.recurrent_store import RecurrentStore
from dflash_trt.cache.stores import CacheStore, PageStore, RingStore
from dflash_trt.models.state import GroupKeys, History, LayerState, PagedCache, Recurrent, Ring
from dflash_trt.ops.tree.layout import Path

Store = CacheStore | RecurrentStore | HistoryStore | GroupStore
Stores = dict[LayerState, Store]


class SlotState(Protocol):
    """What the decoder needs of any model's state. A slot's `num_cached` counts the tokens that it has committed."""

    def can_rewind(self, num_cached: int, length: int) -> bool:
        """Whether the first `length` tokens can be had without a saved point."""

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        """Give views of rows `start` to `end` of a page, or of a slot if there is no pool."""

    def point(self, slot: int, length: int) -> list[Tensor]:
        """Give views of the state that is not kept by row, and so cannot be taken back to an earlier length."""

    def by_slot(self) -> list[Tensor]:
        """Give all that a slot has beside its pages, as tensors whose first axis is the slot. It needs a pool."""

    def set_block_table(self, slot: int, pages: list[int]) -> None: ...

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        """Make `slot` hold the first `length` tokens of `source`, and nothing of its own earlier ones."""

    def swap(self, first: int, second: int, num_cached: int) -> None: ...


def new_stores(states: Sequence[LayerState], limits: Limits, dtype: torch.dtype, device: torch.device) -> Stores:
    def new(state: LayerState) -> Store:
        layers, slots, like = states.count(state), limits.max_num_seqs, torch.empty(0, dtype=dtype, device=device)
        if isinstance(state, Recurrent):
            return RecurrentStore(state, layers, slots, device)
        if isinstance(state, History):
            return HistoryStore(state, layers, slots, like)
        if isinstance(state, GroupKeys):
            return GroupStore(state, layers, slots, limits.state_sizes([state])[state.rows_symbol], like)
        kind = RingStore if isinstance(state, Ring) else PageStore if isinstance(state, PagedCache) else CacheStore
        return kind(state, layers, limits, like)

    return {state: new(state) for state in dict.fromkeys(states)}


def block_table_row(limits: Limits, slot: int, pages: Sequence[int]) -> list[int]:
    """Give a slot's row of the block table: its pages, and then its spare page to fill the width."""
    width = limits.state_sizes(())["M"]
    return [*pages, *[slot] * width][:width]


class ModelState:
    """One model's state in every slot. Until it is told otherwise, each slot has an equal share of the pages."""

    def __init__(self, states: Sequence[LayerState], stores: Stores, limits: Limits, device: torch.device) -> None:
        self._states, self._stores = states, stores
        slots, share = limits.max_num_seqs, limits.usable_pages // limits.max_num_seqs
        pages = range(slots, slots + slots * share)
        rows = [block_table_row(limits, slot, pages[slot * share : (slot + 1) * share]) for slot in range(slots)]
        self._block_table = torch.tensor(rows, dtype=torch.int32, device=device)
        self._notes = any(isinstance(store, NotedStore) for store in stores.values())
        self._views: dict[tuple[int, int], list[Tensor]] = {}

    def tensors(self, slots: slice) -> list[Tensor]:
        """Give every layer's tensors for those slots, in the order of the graph's inputs."""
        key = (slots.start, slots.stop)
        if key not in self._views:
            layers = {state: iter(store.by_layer(slots, self._block_table)) for state, store in self._stores.items()}
            self._views[key] = [tensor for state in self._states for tensor in next(layers[state])]
        return self._views[key]

    def commit(
        self,
        slots: slice,
        position: Tensor,
        path: Path,
        updates: Tensor | None = None,
        fused: bool = False,
        noted: Tensor | None = None,
    ) -> None:
        """Make the accepted rows of the step at position [B] final. A count of 0 changes nothing.

        `updates` and `noted` are what the step gave for its recurrent layers, and for its histories and groups.
        """
        noted = path.take(noted) if noted is not None and self._notes else None
        for store in self._stores.values():
            if isinstance(store, RecurrentStore):
                assert updates is not None
                store.commit(slots, path, updates, fused)
            elif isinstance(store, NotedStore):
                assert noted is not None
                store.commit(slots, position, path.count, noted[:, :, : store.noted_width])
                noted = noted[:, :, store.noted_width :]
            else:
                store.commit(slots, self._block_table, position, path)

    def can_rewind(self, num_cached: int, length: int) -> bool:
        return all(store.can_rewind(num_cached, length) for store in self._stores.values())

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return [view for store in self._stores.values() for view in store.rows(place, start, end)]

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [view for store in self._stores.values() for view in store.point(slot, length)]

    def by_slot(self) -> list[Tensor]:
        return [self._block_table, *(tensor for store in self._stores.values() for tensor in store.by_slot())]

    def set_block_table(self, slot: int, pages: list[int]) -> None:
        upload_into(self._block_table[slot], pages)

    def restart(self, slot: int, num_cached: int, source: int, length: int) -> None:
        for store in self._stores.values():
            store.restart(slot, num_cached, source, length)

    def swap(self, first: int, second: int, num_cached: int) -> None:
        for store in self._stores.values():
            store.swap(first, second, num_cached)
