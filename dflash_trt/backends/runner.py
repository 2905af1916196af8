"""The one owner of CUDA graphs, and of the buffers whose addresses they remember."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dflash_trt.base.device import CaptureError, CudaGraph, capture, device_identity, new_graph_pool, new_stream
from dflash_trt.base.memo import Memo
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Record
from dflash_trt.bundle.graph_io import Signature
from dflash_trt.bundle.limits import MIN_SPAN, Limits
from dflash_trt.ops.rows import DECODE_ROWS

MOST_SPANS = 6  # that graphs are captured for. Each is half of the next
SHORTEST_CAPTURED_SPAN = 512

Work = Callable[[], Sequence[Tensor]]
_Recording = tuple[CudaGraph, Sequence[Tensor]]


def captured_batch(slots: int) -> int:
    """Round up to a power of 2, or in a large batch to halfway between two, since idle slots cost arithmetic there."""
    power = 1 << (slots - 1).bit_length()
    between = power * 3 // 4
    return between if power >= 32 and slots <= between else power


class FailedCaptures(Record):
    stages: tuple[str, ...] = ()


class GraphRunner:
    def __init__(
        self,
        backend: str,
        signatures: Mapping[str, Signature],
        sizes: dict[str, int],
        limits: Limits,
        device: torch.device,
        cuda_graphs: bool,
    ) -> None:
        """`sizes` are the most that each symbolic size reaches outside prefill."""
        self._signatures, self._limits, self._device = signatures, limits, device
        rounds = dict(sizes)
        rounds["S"] += rounds["S"] % 2  # a backend may add a row, to make their number even
        self._largest = (rounds | {"N": rounds["B"] * rounds["S"]}, rounds | {"B": 1, "S": limits.prefill_rows})
        self._buffers: dict[str, list[Tensor]] = {}
        self._results: dict[Hashable, Tensor] = {}
        halvings = (-(-limits.cache_rows // (64 << times)) * 64 for times in reversed(range(1, MOST_SPANS)))
        self._captured_spans = [*(span for span in halvings if span >= SHORTEST_CAPTURED_SPAN), limits.cache_rows]
        self.stream = new_stream(device)
        self.captures = cuda_graphs and self.stream is not None
        self.reads_span = True  # if not, attention finds each slot's length on the device
        self._paused = False
        self.recording = False  # while true, whatever a backend launches is being recorded or is about to be
        self._recorded: WeakKeyDictionary[object, dict[Hashable, _Recording]] = WeakKeyDictionary()
        # Destroying a graph frees the cuBLAS workspace that all the stream's graphs use, so none is dropped.
        self._kept: list[CudaGraph] = []
        self._failures = Memo(FailedCaptures, device_identity(device), backend, repr(signatures))
        self.failed_stages = (self._failures.read() or FailedCaptures()).stages if self.captures else ()
        if self.failed_stages:
            log.warning("Going on without CUDA graphs for %s, which failed here before.", ", ".join(self.failed_stages))

    # Every distinct shape costs a CUDA graph, so sizes are rounded up to a few. Without graphs they are nearly exact.

    def batch_for(self, slots: int) -> int:
        return captured_batch(slots) if self.captures else slots

    def span_for(self, rows: int) -> int:
        if not self.reads_span:
            return MIN_SPAN
        if self.captures:
            return next((span for span in self._captured_spans if span >= rows), self._limits.cache_rows)
        step = max(MIN_SPAN, 1 << max(0, rows.bit_length() - 5))
        return min(-(-rows // step) * step, self._limits.cache_rows)

    @property
    def spans(self) -> list[int]:
        """The spans that a captured round can have, the shortest first."""
        return self._captured_spans if self.reads_span else [MIN_SPAN]

    def prefill_rows_for(self, rows: int) -> int:
        if not self.captures:
            return rows
        return DECODE_ROWS if rows <= DECODE_ROWS else -(-rows // 64) * 64

    def buffers(self, graph: str, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Give the buffers for a graph's inputs of these shapes, and for its outputs. All shapes share the memory."""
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
        self.recording = stage not in self.failed_stages
        try:
            results = self._in_place(stage, work())
            if self.recording and (graph := self._record(stage, lambda: self._in_place(stage, work()))):
                recorded[stage, key] = graph, results
        finally:
            self.recording = False
        return results

    def drop_graphs(self) -> None:
        self._recorded.clear()
        self._kept.clear()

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

    def fetch(self, result: Tensor) -> Callable[[], Tensor]:
        """Start copying a result to the host. Gives a function that waits for the copy, and for nothing later."""
        copy = torch.empty(result.shape, dtype=result.dtype, pin_memory=self.stream is not None)
        copy.copy_(result, non_blocking=True)
        copied = self.stream and self.stream.record_event()

        def wait() -> Tensor:
            if copied:
                copied.synchronize()
            return copy

        return wait

    def _record(self, stage: str, work: Work) -> CudaGraph | None:
        """Record work as a CUDA graph. That launches nothing, so its state does not advance a second time."""
        if not self._kept:
            self._pool = new_graph_pool()  # shared, since only one piece of work runs at a time
        try:
            self._kept.append(graph := capture(work, self.stream, self._pool))
        except CaptureError as error:
            self._kept.append(error.graph)
            self.failed_stages += (stage,)
            if not error.may_pass:
                self._failures.write(FailedCaptures(stages=self.failed_stages))
            log.warning("The %s stage cannot be a CUDA graph, so it is launched kernel by kernel: %s", stage, error)
            return None
        return graph
