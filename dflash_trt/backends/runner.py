"""The one owner of CUDA graphs, and of the buffers whose addresses they remember."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash_trt.base.progress import log
from dflash_trt.bundle.graph_io import Signature
from dflash_trt.bundle.limits import MIN_SPAN, Limits
from dflash_trt.ops.rows import DECODE_ROWS

MOST_SPANS = 6  # that graphs are captured for. Each is half of the next
SHORTEST_CAPTURED_SPAN = 512

Work = Callable[[], Sequence[Tensor]]
_Recording = tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]


class GraphRunner:
    def __init__(
        self, signatures: Mapping[str, Signature], depth: int, limits: Limits, device: torch.device, cuda_graphs: bool
    ) -> None:
        self._signatures, self._limits, self._device = signatures, limits, device
        rounds = limits.largest(depth)
        rounds["S"] += rounds["S"] % 2  # a backend may add a row, to make their number even
        self._largest = (rounds | {"N": rounds["B"] * rounds["S"]}, rounds | {"B": 1, "S": limits.prefill_rows})
        self._buffers: dict[str, list[Tensor]] = {}
        self._results: dict[Hashable, Tensor] = {}
        self._on_host = torch.empty(0)
        halvings = (-(-limits.cache_rows // (64 << times)) * 64 for times in reversed(range(1, MOST_SPANS)))
        self._captured_spans = [*(span for span in halvings if span >= SHORTEST_CAPTURED_SPAN), limits.cache_rows]
        self.stream = torch.cuda.Stream(device) if device.type != "cpu" else None
        self.captures = cuda_graphs and self.stream is not None
        self.reads_span = True  # if not, attention finds each slot's length on the device
        self.failed = self._paused = False
        self.recording = False  # while true, whatever a backend launches is being recorded or is about to be
        self._recorded: WeakKeyDictionary[object, dict[Hashable, _Recording]]
        self._recorded = WeakKeyDictionary()
        # Destroying a graph frees the cuBLAS workspace that all the stream's graphs use, so none is dropped.
        self._kept: list[torch.cuda.CUDAGraph] = []

    # Every distinct shape costs a CUDA graph, so sizes are rounded up to a few. Without graphs they are nearly exact.

    def batch_for(self, slots: int) -> int:
        return 1 << (slots - 1).bit_length() if self.captures else slots

    def span_for(self, rows: int) -> int:
        if not self.reads_span:
            return MIN_SPAN
        if self.captures:
            return next((span for span in self._captured_spans if span >= rows), self._limits.cache_rows)
        step = max(MIN_SPAN, 1 << max(0, rows.bit_length() - 5))
        return min(-(-rows // step) * step, self._limits.cache_rows)

    @property
    def spans(self) -> list[int]:
        """All that a captured round can have, the shortest first."""
        return self._captured_spans if self.reads_span else [MIN_SPAN]

    def prefill_rows_for(self, rows: int) -> int:
        if not self.captures:
            return rows
        return DECODE_ROWS if rows <= DECODE_ROWS else -(-rows // 64) * 64

    def upload(self, values: list[Any]) -> Tensor:
        """Numbers as a tensor on the device, without waiting for the work that is queued there."""
        return torch.tensor(values, pin_memory=self.stream is not None).to(self._device, non_blocking=True)

    def buffers(self, graph: str, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Where a graph's inputs of these shapes go, and where its outputs will be. All shapes share the memory."""
        signature, sizes = self._signatures[graph], dict[str, int]()
        ports = [*signature.inputs.values(), *signature.outputs.values()]
        if graph not in self._buffers:
            counts = [max(math.prod(port.sized(largest)) for largest in self._largest) for port in ports]
            self._buffers[graph] = [
                torch.empty(count, dtype=port.dtype, device=self._device)
                for count, port in zip(counts, ports, strict=True)
            ]
        for port, tensor in zip(signature.inputs.values(), inputs, strict=True):
            sizes |= {name: size for name, size in zip(port.shape, tensor.shape, strict=True) if isinstance(name, str)}
        shapes = [port.sized(sizes) for port in ports]
        views = [flat[: math.prod(shape)].view(shape) for flat, shape in zip(self._buffers[graph], shapes, strict=True)]
        return views[: len(inputs)], views[len(inputs) :]

    @property
    def is_capturing(self) -> bool:
        return self.captures and not self._paused

    def run(self, owner: object, stage: str, key: Hashable, work: Work) -> Sequence[Tensor]:
        """Do work whose shapes and addresses are always the same for this owner, stage and key.

        The first time it runs as usual, which is the warm-up, and is then recorded. Later it is replayed. All of a
        stage's results of the same shapes lie at one address. So its next run overwrites them, and a later stage
        can be recorded once for all the keys of this one.
        """
        if not self.is_capturing:
            return work()
        recorded = self._recorded.setdefault(owner, {})
        if recording := recorded.get((stage, key)):
            recording[0].replay()
            return recording[1]
        self.recording = not self.failed
        try:
            results = self._in_place(stage, work())
            if self.recording and (graph := self._record(lambda: self._in_place(stage, work()))):
                recorded[stage, key] = graph, results
        finally:
            self.recording = False
        return results

    def _in_place(self, stage: str, results: Sequence[Tensor]) -> Sequence[Tensor]:
        places = []
        for index, result in enumerate(results):
            if (key := (stage, index, result.shape, result.dtype)) not in self._results:
                self._results[key] = result.new_empty(result.shape)
            places.append(self._results[key].copy_(result))
        return places

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """Launch the same shapes kernel by kernel, to compare."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def fetch(self, result: Tensor) -> Tensor:
        """Start copying a float32 result to the host. The copy is whole after `wait`, and until the next `fetch`."""
        if self.stream is None:
            return result
        if len(self._on_host) < result.numel():
            self._on_host = torch.empty(2 * result.numel(), pin_memory=True)
        return self._on_host[: result.numel()].view(result.shape).copy_(result, non_blocking=True)

    def mark(self) -> Callable[[], object]:
        """Gives a function that waits for what has been launched so far, and for nothing later."""
        return self.stream.record_event().synchronize if self.stream else lambda: None

    def wait(self) -> None:
        if self.stream:
            self.stream.synchronize()

    def _record(self, work: Work) -> torch.cuda.CUDAGraph | None:
        """Recording launches nothing, so the work's state does not advance a second time."""
        if not self._kept:
            self._pool = torch.cuda.graph_pool_handle()  # shared, since only one piece of work runs at a time
        self._kept.append(graph := torch.cuda.CUDAGraph())
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self.stream, capture_error_mode="thread_local"):
                work()
        except RuntimeError as error:
            self.failed = True
            log.warning("CUDA graph capture failed, so new kinds of round are launched kernel by kernel: %s", error)
            return None
        return graph
