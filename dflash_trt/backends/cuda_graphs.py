"""The one owner of CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from dflash_trt.progress import log


class CudaGraphs:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._pool = torch.cuda.graph_pool_handle()  # shared, since only one graph runs at a time
        # Destroying a graph frees the cuBLAS workspace that all the stream's graphs use, so none is dropped.
        self._kept: list[torch.cuda.CUDAGraph] = []
        self.failed = False
        # While true, whatever a backend launches is being recorded or is about to be.
        self.recording = False

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The first call runs as usual, which is the warm-up, and then records. Later calls replay.

        The result of a replay is overwritten by the next replay of any graph.
        """
        recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

        def call() -> Tensor:
            nonlocal recorded
            if self.failed:
                return function()
            if recorded:
                recorded[0].replay()
                return recorded[1]
            self.recording = True
            try:
                result = function()
                recorded = self._record(function)
            finally:
                self.recording = False
            return result

        return call

    def _record(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor] | None:
        """Recording launches nothing, so the function's state does not advance a second time."""
        self._kept.append(graph := torch.cuda.CUDAGraph())
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                result = function()
        except RuntimeError as error:
            self.failed = True
            log.warning("CUDA graph capture failed, so rounds are launched kernel by kernel, more slowly: %s", error)
            return None
        return graph, result
