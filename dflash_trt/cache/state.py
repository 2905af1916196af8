"""The memory behind a model's declared state, and what may be done to it between steps."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash_trt.bundle.limits import GPU_PREFILL_ROWS, MOST_PACKED, SPARE_ROWS, Limits
from dflash_trt.cache.recurrent_store import RecurrentStore
from dflash_trt.models.state import Cache, LayerState, Recurrent, Ring
from dflash_trt.ops.tree.layout import Path

JUNK_ROWS = (
    SPARE_ROWS + GPU_PREFILL_ROWS // MOST_PACKED
)  # how far past a slot's tokens rejected drafts and padding can reach
# A copy of all that cannot be taken back to an earlier length. It is kept on the host, and never changed.
SavedPoint = dict[LayerState, Tensor]


class SlotMemory(Protocol):
    """What the decoder needs of any model's state. A slot's `held` is the number of tokens that it has committed."""

    def can_rewind(self, held: int, length: int) -> bool:
        """Whether the first `length` tokens can be had without a saved point."""

    def save(self, slot: int, held: int) -> SavedPoint: ...

    def restart(self, slot: int, held: int, source: int, length: int, point: SavedPoint) -> None:
        """Make `slot` hold the first `length` tokens of `source`, and nothing of its own earlier ones."""

    def swap(self, first: int, second: int, held: int) -> None: ...


class CacheStore:
    """All the layers that have the same kind of cache, as one tensor [layers, 2, slots, kv heads, rows, head size].

    Attention is spoiled even by a NaN that it masks. So rows start as zeros, and those that no step
    of the slot's present request has written are zeros again.
    """

    def __init__(self, state: Cache | Ring, layers: int, limits: Limits, like: Tensor) -> None:
        shape = (layers, 2, limits.max_num_seqs, state.kv_heads, limits.rows_of(state), state.head_size)
        self.state, self.tensor = state, like.new_zeros(shape)
        self.by_layer = [tuple(layer) for layer in self.tensor]
        starts = torch.arange(0, self.tensor.shape[:5].numel(), shape[4], device=like.device)
        self._starts = starts.view(*shape[:4], 1)

    def commit(self, slots: slice, position: Tensor, path: Path) -> None:
        if path.rows is not None:  # a chain's rows are in place already, and so is a tree's root
            offsets = torch.arange(1, path.longest, device=position.device)
            self._move(slots, position[:, None] + path.rows[:, 1:], position[:, None] + offsets)

    def can_rewind(self, held: int, length: int) -> bool:
        return True

    def save(self, slot: int, held: int) -> Tensor | None:
        return None

    def restart(self, slot: int, held: int, source: int, length: int, saved: Tensor | None) -> None:
        if source != slot:
            for layer in self.tensor.flatten(0, 1):
                layer[slot, :, :length] = layer[source, :, :length]
        self.tensor[:, :, slot, :, length : held + JUNK_ROWS] = 0

    def swap(self, first: int, second: int, held: int) -> None:
        for layer in self.tensor.flatten(0, 1):  # one at a time, since a copy of a long slot takes gigabytes
            rows = layer[:, :, : held + JUNK_ROWS]
            rows[[first, second]] = rows[[second, first]]

    def _move(self, slots: slice, sources: Tensor, destinations: Tensor) -> None:
        """In every layer and head, copy the rows sources [B, n] to destinations [B, n], which may overlap."""
        rows, starts = self.tensor.view(-1, self.tensor.shape[-1]), self._starts[:, :, slots]
        moved = rows.index_select(0, (starts + sources[:, None]).flatten())
        rows.index_copy_(0, (starts + destinations[:, None]).flatten(), moved)


class RingStore(CacheStore):
    state: Ring

    def commit(self, slots: slice, position: Tensor, path: Path) -> None:
        window, count = self.state.window, path.count[:, None]
        offsets = torch.arange(path.longest, device=position.device)
        sources = position.clamp(max=window)[:, None] + (offsets if path.rows is None else path.rows)
        is_kept = (offsets < count) & (offsets >= count - window)
        # Shapes are fixed, so the other rows are copied too: to the last row, which never holds a position.
        destinations = torch.where(is_kept, (position[:, None] + offsets) % window, self.tensor.shape[4] - 1)
        self._move(slots, sources, destinations)

    def can_rewind(self, held: int, length: int) -> bool:
        return held <= self.state.window or length in (0, held)

    def save(self, slot: int, held: int) -> Tensor:
        return self.tensor[:, :, slot, :, : min(held, self.state.window)].to("cpu", copy=True)

    def restart(self, slot: int, held: int, source: int, length: int, saved: Tensor | None) -> None:
        kept = min(length, self.state.window)
        super().restart(slot, self.tensor.shape[4], source if saved is None else slot, kept, None)
        if saved is not None:
            self.tensor[:, :, slot, :, :kept] = saved

    def swap(self, first: int, second: int, held: int) -> None:
        super().swap(first, second, self.tensor.shape[4])


def _new_store(state: LayerState, layers: int, limits: Limits, like: Tensor) -> CacheStore | RecurrentStore:
    if isinstance(state, Recurrent):
        return RecurrentStore(state, layers, limits.max_num_seqs, like.device)
    return (RingStore if isinstance(state, Ring) else CacheStore)(state, layers, limits, like)


class ModelState:
    """One model's state in every slot."""

    def __init__(self, states: Sequence[LayerState], limits: Limits, dtype: torch.dtype, device: torch.device) -> None:
        like = torch.empty(0, dtype=dtype, device=device)
        self.stores = {kind: _new_store(kind, states.count(kind), limits, like) for kind in dict.fromkeys(states)}
        layers = {kind: iter(store.by_layer) for kind, store in self.stores.items()}
        self._tensors = [tensor for kind in states for tensor in next(layers[kind])]
        self._views: dict[tuple[int, int], list[Tensor]] = {}

    def tensors(self, slots: slice) -> list[Tensor]:
        """Those slots of every layer's tensors, in the order of the graph's inputs."""
        key = (slots.start, slots.stop)
        if key not in self._views:
            self._views[key] = [tensor[slots] for tensor in self._tensors]
        return self._views[key]

    def commit(
        self, slots: slice, position: Tensor, path: Path, updates: Tensor | None = None, fused: bool = False
    ) -> None:
        """Make the accepted rows of the step at position [B] final. A count of 0 changes nothing."""
        for store in self.stores.values():
            if isinstance(store, RecurrentStore):
                assert updates is not None
                store.commit(slots, path, updates, fused)
            else:
                store.commit(slots, position, path)

    def can_rewind(self, held: int, length: int) -> bool:
        return all(store.can_rewind(held, length) for store in self.stores.values())

    def save(self, slot: int, held: int) -> SavedPoint:
        copies = {kind: store.save(slot, held) for kind, store in self.stores.items()}
        return {kind: copy for kind, copy in copies.items() if copy is not None}

    def restart(self, slot: int, held: int, source: int, length: int, point: SavedPoint) -> None:
        for kind, store in self.stores.items():
            store.restart(slot, held, source, length, point.get(kind))

    def swap(self, first: int, second: int, held: int) -> None:
        for store in self.stores.values():
            store.swap(first, second, held)
