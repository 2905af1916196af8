"""Named parts of a round: NVTX ranges for Nsight, and a stopwatch for `bench`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Phases:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._open: list[str] = []
        self._since = 0.0
        self.seconds: dict[str, float] | None = None

    def __call__(self, name: str) -> "Phases":
        """For `with phases(name):`. A round enters ten, so this is no generator, which costs several times more."""
        self._charge()
        self._open.append(name)
        return self

    def __enter__(self) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_push(self._open[-1])

    def __exit__(self, *_: object) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_pop()
        self._charge()
        self._open.pop()

    @contextmanager
    def timed(self) -> Iterator[dict[str, float]]:
        """Collect each phase's seconds under its path, less those of the phases inside it."""
        self.seconds = defaultdict(float)
        try:
            yield self.seconds
        finally:
            self.seconds = None

    def _charge(self) -> None:
        if self.seconds is not None:
            if self._on_gpu:
                torch.cuda.synchronize()
            now = time.perf_counter()
            if self._open:
                self.seconds["/".join(self._open)] += now - self._since
            self._since = now
