"""Named parts of a round: NVTX ranges for Nsight, and a stopwatch for `bench`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_trt.base.device import is_gpu, pop_nvtx_range, push_nvtx_range, synchronize


class Phases:
    """The phases of a round, which the engine's thread enters by `with phases(name):`. Any thread may call `timed`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, is_gpu(device)
        self._open: list[str] = []
        self._since = 0.0
        self._requested: dict[str, float] | None = None
        self._seconds: dict[str, float] | None = None

    @property
    def is_timing(self) -> bool:
        return self._seconds is not None

    def __call__(self, name: str) -> "Phases":
        # The stopwatch starts and stops only between outermost phases, so no other thread can take it mid-round.
        if not self._open:
            self._seconds = self._requested
        self._charge()
        self._open.append(name)
        return self  # a round enters ten phases, and a generator would cost several times more

    def __enter__(self) -> None:
        if self._on_gpu:
            push_nvtx_range(self._open[-1])

    def __exit__(self, *_: object) -> None:
        if self._on_gpu:
            pop_nvtx_range()
        self._charge()
        self._open.pop()

    @contextmanager
    def timed(self) -> Iterator[dict[str, float]]:
        """Yield a dict that gets, after the block, each phase's seconds by its path, less those of inner phases."""
        totals: dict[str, float] = {}
        self._requested = running = defaultdict[str, float](float)
        try:
            yield totals
        finally:
            self._requested = None
            totals.update(running.copy())  # the engine's thread may still be adding to its last round

    def _charge(self) -> None:
        """Add the time since the last call to the innermost open phase."""
        if self._seconds is None:
            return
        synchronize(self._device)
        now = time.perf_counter()
        if self._open:
            self._seconds["/".join(self._open)] += now - self._since
        self._since = now
