"""The memory behind a model's declared state, and what may be done to it between steps."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash_trt.bundle.limits import Limits
from dflash_trt.cache.recurrent_store import RecurrentStore
from dflash_trt.cache.stores import CacheStore, PageStore, RingStore
from dflash_trt.models.state import LayerState, PagedCache, Recurrent, Ring
from dflash_trt.ops.tree.layout import Path

Stores = dict[LayerState, CacheStore | RecurrentStore]


class SlotMemory(Protocol):
    """What the decoder needs of any model's state. A slot's `held` is the number of tokens that it has committed."""

    def can_rewind(self, held: int, length: int) -> bool:
        """Whether the first `length` tokens can be had without a saved point."""

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        """Views of those rows of a page, or of a slot if there is no pool."""

    def point(self, slot: int, length: int) -> list[Tensor]:
        """Views of all that is not kept by row, and so cannot be taken back to an earlier length."""

    def set_pages(self, slot: int, pages: Tensor) -> None: ...

    def restart(self, slot: int, held: int, source: int, length: int) -> None:
        """Make `slot` hold the first `length` tokens of `source`, and nothing of its own earlier ones."""

    def swap(self, first: int, second: int, held: int) -> None: ...


def new_stores(states: Sequence[LayerState], limits: Limits, dtype: torch.dtype, device: torch.device) -> Stores:
    def new(state: LayerState) -> CacheStore | RecurrentStore:
        if isinstance(state, Recurrent):
            return RecurrentStore(state, states.count(state), limits.max_num_seqs, device)
        kind = RingStore if isinstance(state, Ring) else PageStore if isinstance(state, PagedCache) else CacheStore
        return kind(state, states.count(state), limits, torch.empty(0, dtype=dtype, device=device))

    return {state: new(state) for state in dict.fromkeys(states)}


def table_row(limits: Limits, slot: int, pages: Sequence[int]) -> list[int]:
    """The slot's spare page stands wherever it has none of its own."""
    width = limits.state_sizes(())["M"]
    return [*pages, *[slot] * width][:width]


class ModelState:
    """One model's state in every slot. Until it is told otherwise, each slot has an equal share of the pages."""

    def __init__(self, states: Sequence[LayerState], stores: Stores, limits: Limits, device: torch.device) -> None:
        self._states, self._stores = states, stores
        slots, share = limits.max_num_seqs, limits.usable_pages // limits.max_num_seqs
        shares = [
            table_row(limits, slot, range(slots + slot * share, slots + (slot + 1) * share)) for slot in range(slots)
        ]
        self._table = torch.tensor(shares, dtype=torch.int32, device=device)
        self._views: dict[tuple[int, int], list[Tensor]] = {}

    def tensors(self, slots: slice) -> list[Tensor]:
        """Those slots of every layer's tensors, in the order of the graph's inputs."""
        key = (slots.start, slots.stop)
        if key not in self._views:
            layers = {state: iter(store.by_layer(slots, self._table)) for state, store in self._stores.items()}
            self._views[key] = [tensor for state in self._states for tensor in next(layers[state])]
        return self._views[key]

    def commit(
        self, slots: slice, position: Tensor, path: Path, updates: Tensor | None = None, fused: bool = False
    ) -> None:
        """Make the accepted rows of the step at position [B] final. A count of 0 changes nothing."""
        for store in self._stores.values():
            if isinstance(store, RecurrentStore):
                assert updates is not None
                store.commit(slots, path, updates, fused)
            else:
                store.commit(slots, self._table, position, path)

    def can_rewind(self, held: int, length: int) -> bool:
        return all(store.can_rewind(held, length) for store in self._stores.values())

    def rows(self, place: int, start: int, end: int) -> list[Tensor]:
        return [view for store in self._stores.values() for view in store.rows(place, start, end)]

    def point(self, slot: int, length: int) -> list[Tensor]:
        return [view for store in self._stores.values() for view in store.point(slot, length)]

    def set_pages(self, slot: int, pages: Tensor) -> None:
        self._table[slot] = pages

    def restart(self, slot: int, held: int, source: int, length: int) -> None:
        for store in self._stores.values():
            store.restart(slot, held, source, length)

    def swap(self, first: int, second: int, held: int) -> None:
        for store in self._stores.values():
            store.swap(first, second, held)
