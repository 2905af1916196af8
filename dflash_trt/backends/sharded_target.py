"""A target of which each rank holds a share. The first sends the others each call, and then its tensors on the device.

So the others never read a value on the host, and need neither the drafter nor the head.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.ranks.workers import Handle, Workers
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.cache.host import HostCopy
from dflash_trt.cache.manager import CacheManager
from dflash_trt.ops.launch import ceil_div
from dflash_trt.ops.tree.layout import Path

ALIGNMENT = 256


@dataclass(frozen=True)
class Prefill:
    first_slot: int
    end_slot: int
    span: int
    committed: int | None


@dataclass(frozen=True)
class Verify:
    span: int


@dataclass(frozen=True)
class Commit:
    longest: int


@dataclass(frozen=True)
class Step:
    """A step or a commit, with everything that decides its shapes."""

    shard: Handle
    kind: Prefill | Verify | Commit
    tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    is_captured: bool  # which NCCL needs to be the same on all ranks

    def run(self, backend: Backend, kept: dict[Handle, Any]) -> None:
        kept[self.shard].do(self)


@dataclass(frozen=True)
class NewShard:
    shard: Handle
    slots: int
    shares_state: bool

    def run(self, backend: Backend, kept: dict[Handle, Any]) -> None:
        if self.shares_state and not backend.shares_state:
            backend.share_state()
        kept[self.shard] = TargetShard(backend, torch.empty(0), self.slots)


@dataclass(frozen=True)
class CacheCall:
    shard: Handle
    method: Callable[..., HostCopy | None]  # of `CacheManager`
    arguments: tuple[Any, ...]
    copy: Handle | None  # under which a worker keeps what it has saved

    def run(self, backend: Backend, kept: dict[Handle, Any]) -> None:
        arguments = (kept[argument] if isinstance(argument, Handle) else argument for argument in self.arguments)
        saved = self.method(kept[self.shard].cache_manager, *arguments)
        if self.copy:
            kept[self.copy] = saved


class TargetShard(GraphVerifier):
    """One rank's shard of the target."""

    def __init__(self, backend: Backend, embedding: Tensor, slots: int, ngrams: NgramTable | None = None) -> None:
        super().__init__(backend, embedding, slots, ngrams)
        self._spans = torch.arange(backend.limits.cache_rows, device=backend.device)
        rows = backend.limits.largest(backend.manifest.depth)["S"]
        target = backend.manifest.target
        row_bytes = target.input_size * backend.dtype.itemsize + rows + 8 * (2 + target.placement_width)
        # A CUDA graph needs its inputs at one address.
        self._inputs = torch.empty(slots * rows * row_bytes + 5 * ALIGNMENT, dtype=torch.uint8, device=backend.device)

    @cached_property
    def cache_manager(self) -> CacheManager:
        return self._backend.cache_manager([self.state])

    def do(self, step: Step, given: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Run this rank's part. Only the first is `given` the tensors."""
        tensors, kind = self._from_the_first(step, given), step.kind
        if isinstance(kind, Prefill):
            slots = slice(kind.first_slot, kind.end_slot)
            return GraphVerifier._read(self, slots, self._spans[: kind.span], kind.committed, *tensors)
        if isinstance(kind, Verify):
            work = partial(GraphVerifier._verify, self, self._spans[: kind.span], *tensors)
        else:
            work = partial(self._commit_here, kind.longest, *tensors)
        return self._backend.runner.run(self, type(kind).__name__, step, work) if step.is_captured else work()

    def _commit_here(self, longest: int, position: Tensor, count: Tensor, *rows: Tensor) -> Sequence[Tensor]:
        GraphVerifier._commit(self, position, Path(count, longest, *rows))
        return ()

    def _from_the_first(self, step: Step, given: Sequence[Tensor]) -> list[Tensor]:
        """Bring the step's tensors to every rank, in one broadcast."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in step.tensors]
        *starts, end = accumulate((ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        data = self._inputs.new_empty(end) if isinstance(step.kind, Prefill) else self._inputs[:end]
        places = zip(starts, sizes, step.tensors, strict=True)
        tensors = [data[start : start + size].view(dtype).view(shape) for start, size, (dtype, shape) in places]
        for tensor, source in zip(tensors, given, strict=False):
            tensor.copy_(source)
        assert self._backend.tp_group is not None
        self._backend.tp_group.broadcast(data)
        return tensors


class ShardedTarget(TargetShard):
    """The first rank's shard, which has the others do whatever it does."""

    is_sharded = True

    def __init__(
        self, backend: Backend, workers: Workers, embedding: Tensor, slots: int, ngrams: NgramTable | None
    ) -> None:
        self._workers, self._shard = workers, Handle()
        workers.forget_with(self, self._shard)
        with workers.doing(NewShard(self._shard, slots, backend.shares_state)):
            super().__init__(backend, embedding, slots, ngrams)

    def mirrored(self, cache_manager: CacheManager) -> CacheManager:
        ranks = self._backend.manifest.ranks
        return ShardedCacheManager(**vars(cache_manager), workers=self._workers, shard=self._shard, ranks=ranks)

    def _read(self, slots: slice, span: Tensor, committed: int | None, *inputs: Tensor) -> Sequence[Tensor]:
        return self._together(Prefill(slots.start or 0, slots.stop, len(span), committed), *inputs)

    def _verify(self, span: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return self._together(Verify(len(span)), *inputs)

    def _commit(self, position: Tensor, path: Path) -> None:
        self._together(Commit(path.longest), position, *path.tensors)

    def _together(self, kind: Prefill | Verify | Commit, *tensors: Tensor) -> Sequence[Tensor]:
        runner, shapes = self._backend.runner, tuple((tensor.dtype, tuple(tensor.shape)) for tensor in tensors)
        step = Step(self._shard, kind, shapes, runner.is_capturing and not self._backend.phases.is_timing)
        with self._workers.doing(step):
            results = self.do(step, tensors)
        if runner.stream:
            self._workers.expect(runner.stream.record_event())
        return results


def _on_every_rank(method: Callable[..., Any], saves: bool = False) -> Callable[..., Any]:
    """Make a method of `CacheManager` run on all ranks. If it `saves` a copy, each rank keeps its own part."""

    def mirrored(self: "ShardedCacheManager", *arguments: Any) -> Any:
        handle = Handle() if saves else None
        sent = tuple(self.handles[argument] if isinstance(argument, HostCopy) else argument for argument in arguments)
        with self.workers.doing(CacheCall(self.shard, method, sent, handle)):
            copy = method(self, *arguments)
        if handle:
            copy = replace(copy, nbytes=copy.nbytes * self.ranks)  # all of which take this machine's memory
            self.handles[copy] = handle
            self.workers.forget_with(copy, handle)
        return copy

    return mirrored


@dataclass
class ShardedCacheManager(CacheManager):
    """A cache manager whose changes and copies every rank makes, on its own state."""

    workers: Workers
    shard: Handle
    ranks: int
    handles: WeakKeyDictionary[HostCopy, Handle] = field(default_factory=WeakKeyDictionary)

    restart = _on_every_rank(CacheManager.restart)
    swap = _on_every_rank(CacheManager.swap)
    choose_slots = _on_every_rank(CacheManager.choose_slots)
    exchange = _on_every_rank(CacheManager.exchange)
    set_block_table = _on_every_rank(CacheManager.set_block_table)
    copy_page = _on_every_rank(CacheManager.copy_page)
    restore_rows = _on_every_rank(CacheManager.restore_rows)
    save_point = _on_every_rank(CacheManager.save_point, saves=True)
    save_rows = _on_every_rank(CacheManager.save_rows, saves=True)
