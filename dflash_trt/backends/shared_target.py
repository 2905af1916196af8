"""A target of which each rank holds a share. The first sends the others each call, and then its tensors on the device.

So the others never read a value on the host, and need neither the drafter nor the head.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.ranks.followers import Followers
from dflash_trt.cache.host import HostCopy
from dflash_trt.cache.memories import Memories
from dflash_trt.ops.launch import ceil_div
from dflash_trt.ops.tree.layout import Path

ALIGNMENT = 256
_KEYS = count()


@dataclass(frozen=True)
class Kept:
    """Stands for something that each follower keeps its own of."""

    key: int


@dataclass(frozen=True)
class Call:
    owner: Kept | None  # None makes a target
    method: str
    arguments: tuple[Any, ...]
    result: Kept | None = None


@dataclass(frozen=True)
class Work:
    """Everything that decides the shapes of a step or a commit."""

    kind: str
    numbers: tuple[int, ...]
    tensors: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    is_captured: bool  # which NCCL needs to be the same on all ranks


class Share(GraphVerifier):
    """What every rank does."""

    def __init__(self, backend: Backend, embedding: Tensor, slots: int) -> None:
        super().__init__(backend, embedding, slots)
        self._spans = torch.arange(backend.limits.cache_rows, device=backend.device)
        rows = backend.limits.largest(backend.manifest.depth)["S"]
        row_bytes = backend.manifest.target.hidden_size * backend.dtype.itemsize + rows + 16
        # A CUDA graph needs its inputs at one address.
        self._inputs = torch.empty(slots * rows * row_bytes + 4 * ALIGNMENT, dtype=torch.uint8, device=backend.device)

    def memories(self) -> Memories:
        return self._backend.memories([self.state])

    def do(self, work: Work, given: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Only the first rank is `given` the tensors."""
        tensors = self._from_the_first(work, given)
        if work.kind == "read":
            start, stop, span = work.numbers
            return GraphVerifier._read(self, slice(start, stop), self._spans[:span], *tensors)
        own: Any = self._verify_own if work.kind == "verify" else self._commit_own
        run = partial(own, *work.numbers, *tensors)
        return self._backend.runner.run(self, work.kind, work, run) if work.is_captured else run()

    def _verify_own(self, span: int, *inputs: Tensor) -> Sequence[Tensor]:
        return GraphVerifier._verify(self, self._spans[:span], *inputs)

    def _commit_own(
        self, longest: int, position: Tensor, count: Tensor, rows: Tensor | None = None
    ) -> Sequence[Tensor]:
        GraphVerifier.commit(self, position, Path(count, longest, rows))
        return ()

    def _from_the_first(self, work: Work, given: Sequence[Tensor]) -> list[Tensor]:
        """In one broadcast."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in work.tensors]
        *starts, end = accumulate((ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        data = self._inputs.new_empty(end) if work.kind == "read" else self._inputs[:end]
        places = zip(starts, sizes, work.tensors, strict=True)
        tensors = [data[start : start + size].view(dtype).view(shape) for start, size, (dtype, shape) in places]
        for tensor, source in zip(tensors, given, strict=False):
            tensor.copy_(source)
        assert self._backend.peers is not None
        self._backend.peers.broadcast(data)
        return tensors


class SharedTarget(Share):
    """The first rank's."""

    is_shared = True

    def __init__(self, backend: Backend, followers: Followers, embedding: Tensor, slots: int) -> None:
        self._followers, self._theirs = followers, _kept_with(self, followers)
        with followers.doing(Call(None, "", (slots, backend.shares_state), self._theirs)):
            super().__init__(backend, embedding, slots)

    def mirrored(self, memories: Memories) -> Memories:
        return cast(Memories, _Mirror(memories, self._followers, self._theirs, self._backend.manifest.ranks))

    def _read(
        self, slots: slice, span: Tensor, embeddings: Tensor, position: Tensor, count: Tensor
    ) -> Sequence[Tensor]:
        return self._together("read", (slots.start or 0, slots.stop, len(span)), embeddings, position, count)

    def _verify(self, span: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return self._together("verify", (len(span),), *inputs)

    def commit(self, position: Tensor, path: Path) -> None:
        self._together("commit", (path.longest,), position, *path.tensors)

    def _together(self, kind: str, numbers: tuple[int, ...], *tensors: Tensor) -> Sequence[Tensor]:
        runner, shapes = self._backend.runner, tuple((tensor.dtype, tuple(tensor.shape)) for tensor in tensors)
        work = Work(kind, numbers, shapes, runner.is_capturing and not self._backend.phases.is_timing)
        with self._followers.doing(Call(self._theirs, "do", (work,))):
            results = self.do(work, tensors)
        if runner.stream:
            self._followers.expect(runner.stream.record_event())
        return results


class _Mirror:
    """Has the methods of `Memories`. Those that change or copy any state are done by every rank, on its own."""

    def __init__(self, own: Memories, followers: Followers, target: Kept, ranks: int) -> None:
        self._own, self._followers, self._ranks = own, followers, ranks
        self.can_rewind, self.needs_points = own.can_rewind, own.needs_points
        self._theirs, self._their_copies = _kept_with(self, followers), WeakKeyDictionary[HostCopy, Kept]()
        with followers.doing(Call(target, "memories", (), self._theirs)):
            pass

    def __getattr__(self, method: str) -> Any:
        return partial(self._together, method)

    def _together(self, method: str, *arguments: Any) -> HostCopy | None:
        theirs = tuple(self._their_copies[own] if isinstance(own, HostCopy) else own for own in arguments)
        kept = Kept(next(_KEYS)) if method.startswith("save") else None
        with self._followers.doing(Call(self._theirs, method, theirs, kept)):
            copy = getattr(self._own, method)(*arguments)
        if kept is None:
            return None
        copy = replace(copy, nbytes=copy.nbytes * self._ranks)  # all of which take this machine's memory
        self._their_copies[copy] = kept
        self._followers.forget_with(copy, kept.key)
        return copy


def _kept_with(owner: object, followers: Followers) -> Kept:
    followers.forget_with(owner, key := next(_KEYS))
    return Kept(key)
