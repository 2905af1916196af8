"""A GPU on the meta device. It computes nothing, and keeps a ledger of memory, launches and reads by the host.

Its allocator is taken to waste nothing. What a capture allocates stays with the graphs, at its largest.
"""

import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.fx.experimental._config
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.device import Gpu
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.ops.attention.library import PIECE_ROWS
from dflash_trt.runtime.engine import EngineThread
from tests.support.stand_ins.cuda import replace_everywhere

META = torch.device("meta")
NODE_BYTES = 10_000  # NVIDIA's budget for a node of a CUDA graph
ACCEPTED = 5  # tokens that every round is said to emit, if it has the rows
RECORD_FIELDS = (6, 47)  # of an `Outcome`, without log-probabilities and with them
SHARED_MEMORY = {80: 164 << 10, 87: 164 << 10, 90: 228 << 10}  # of a multiprocessor, where it is not 100 kB
aten = torch.ops.aten


class Card:
    device = META

    def __init__(self, size, sm=89, multiprocessors=128):
        self.size, self.sm, self.multiprocessors = size, sm, multiprocessors
        self.alive = self.allocated = self.peak = self.launches = self.host_reads = 0
        self.graphs, self.graph_pool, self._before_capture = [], 0, None
        self._steps, self._highest = {}, 0
        self.replayed = 0  # of the launches, those that cost the host nothing
        self.pinned = 0  # the bytes of the largest table that stays on the host
        self.delay = 0  # which a trial adds to the launches
        self.sums = self.most_sums_in_a_step = 0  # over ranks

    @property
    def used(self):
        kept = self.graph_pool if self._before_capture is None else 0  # a capture works within that pool
        return self.alive + kept + NODE_BYTES * sum(graph.nodes for graph in self.graphs)

    def take(self, size):
        self.alive += size
        self._highest, self.peak = max(self._highest, self.alive), max(self.peak, self.used)
        if self._before_capture is not None:
            self.graph_pool = max(self.graph_pool, self.alive - self._before_capture)
        if self.used > self.size:
            self.alive -= size
            raise torch.OutOfMemoryError(f"{(self.used + size) / 1e9:.1f} GB")

    def free(self, size):
        self.alive -= size

    @property
    def is_capturing(self):
        return self._before_capture is not None

    def launch(self, kernel, grid):
        """Count a launch of our own. Its attention is taken to lose to a library on a long chunk."""
        self.launches += 1
        self.delay += 200 * (kernel == "attend_kernel" and grid[0] > 32)

    def _pin(self, table):
        self.pinned = max(self.pinned, table.nbytes)
        return table

    def read(self):
        assert not self.is_capturing, "a capture cannot wait for the device"
        self.host_reads += 1

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        launches, pool_size, self._before_capture = self.launches, self.graph_pool, self.alive
        delay = self.delay
        try:
            yield
        finally:
            graph.nodes, self.launches, self._before_capture = self.launches - launches, launches, None
            graph.delay = self.delay - delay
            if pool:
                self.graphs.append(graph)
            else:  # a trial's, which is dropped
                self.graph_pool = pool_size

    def step(self, run, backend, graph, inputs, *others, **more):
        """Run a model's graph once for each shape. Later, only its launches and its memory are repeated."""
        committed = more.get("committed")
        shapes = [x.shape for name, x in zip(backend.signatures[graph].inputs, inputs, strict=True) if name != "span"]
        key = id(backend), graph, *more, committed is None, (committed or 0) >= PIECE_ROWS, *shapes
        if key not in self._steps:
            alive, launches, self._highest = self.alive, self.launches, self.alive
            outputs = run(backend, graph, inputs, *others, **more)
            self.sums, self.most_sums_in_a_step = 0, max(self.most_sums_in_a_step, self.sums)
            shapes = [(output.shape, output.dtype) for output in outputs]
            self._steps[key] = shapes, self._highest - alive, self.launches - launches
            return outputs
        shapes, size, launches = self._steps[key]
        self.take(size)
        self.free(size)
        self.launches += launches
        return [torch.empty(shape, dtype=dtype, device=META) for shape, dtype in shapes]

    def install(self, monkeypatch):
        """Every kernel launches, and none runs. Work is metered within `Ledger(card)`, and on engines' threads."""

        def count_launch(kernel, *_, grid, **__):
            self.launch(kernel.__name__, grid)

        def off_the_card(address, size):
            with _disable_current_modes():
                return torch.empty(size, dtype=torch.uint8, device=META)

        self.install_cuda(monkeypatch)
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", count_launch)
        monkeypatch.setattr("dflash_trt.base.device.device_bytes", off_the_card)
        monkeypatch.setattr(
            TorchBackend, "run", lambda *given, run=TorchBackend.run, **more: self.step(run, *given, **more)
        )

    def ledger(self):
        return Ledger(self)

    def install_cuda(self, monkeypatch):
        """Streams, events, graphs and the card's properties."""
        card = self

        class Graph:
            def replay(self):
                card.launches += self.nodes
                card.delay += self.delay
                card.replayed += self.nodes - 1

        class Event:
            """A trial goes to the candidate with the fewest launches."""

            def __init__(self, enable_timing=False):
                self.record()

            def record(self):
                self.at = card.launches + card.delay

            def elapsed_time(self, later):
                return max(1, later.at - self.at)

            def query(self):
                return True

            synchronize = card.read

        class Stream:
            synchronize, record_event, cuda_stream = card.read, Event, 0

            def __init__(self, device=None):
                pass

            def wait_stream(self, other):
                pass

        def run_metered(thread, run=EngineThread.run):
            with card.ledger():
                run(thread)

        def placeholders(*arguments, build=without_weights):
            with _disable_current_modes():
                return build(*arguments)

        _device_constructors()  # which remembers torch's own
        replace_everywhere(monkeypatch, "without_weights", placeholders)
        properties = SimpleNamespace(multi_processor_count=self.multiprocessors, is_integrated=False)
        properties.shared_memory_per_multiprocessor = SHARED_MEMORY.get(self.sm, 100 << 10)
        cuda = {
            **dict.fromkeys(("Stream", "default_stream", "current_stream"), Stream),
            **dict.fromkeys(("synchronize", "empty_cache"), lambda: None),
            "graph_pool_handle": object,
            "device_count": lambda: 8,
            **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda device: 0),
            "CUDAGraph": Graph,
            "Event": Event,
            "graph": self.capture,
            "stream": lambda stream: nullcontext(),
            "nvtx": SimpleNamespace(range_push=lambda name: None, range_pop=lambda: None),
            "get_device_name": lambda device: f"a card of {self.size / 1e9:.0f} GB",
            "get_device_properties": lambda device: properties,
            "mem_get_info": lambda device: (self.size - self.used, self.size),
        }
        for name, stand_in in cuda.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        for name in ("tensor", "empty", "full", "ones"):
            monkeypatch.setattr(torch, name, partial(_unpinned, getattr(torch, name)))
        monkeypatch.setattr("dflash_trt.base.device._pinned", self._pin)
        torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
        monkeypatch.setattr("dflash_trt.ops.autotune.has_c_compiler", lambda: True)
        monkeypatch.setattr(EngineThread, "run", run_metered)
        replace_everywhere(monkeypatch, "find_gpu", lambda: Gpu(self.device, self.sm))


def _unpinned(make, *arguments, pin_memory=False, **keywords):
    return make(*arguments, **keywords)


def _on_the_card(values):
    listed = (x for value in values for x in (value if isinstance(value, list | tuple) else (value,)))
    return [x for x in listed if isinstance(x, torch.Tensor) and x.is_meta]


def _layout(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


_RESULTS = {}


def _remembering(function, arguments, keywords):
    """torch works out most results' shapes in Python, which would take half of a rehearsal's time."""
    if function.is_view or function.namespace != "aten" or function._schema.is_mutable:
        return function(*arguments, **keywords)
    key = function, _layout(arguments), _layout(list(keywords.items()))
    if key in _RESULTS:
        shape, strides, dtype = _RESULTS[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=META)
    result = function(*arguments, **keywords)
    is_new = torch.is_tensor(result) and all(
        x.untyped_storage()._cdata != result.untyped_storage()._cdata for x in _on_the_card(arguments)
    )
    if is_new and result.is_meta:
        _RESULTS[key] = _layout(result)
    return result


class Ledger(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, card = keywords or {}, self.card
        given = _on_the_card([*arguments, *keywords.values()])
        if given and (value := as_read(card, function, arguments, keywords)) is not None:
            return value
        if not given and keywords.get("device") != META:
            return function(*arguments, **keywords)
        result = _remembering(function, arguments, without_generator(keywords))
        known = {x.untyped_storage()._cdata for x in given}
        storages = [x.untyped_storage() for x in _on_the_card([result])]
        new = [storage for storage in storages if storage._cdata not in known]
        card.launches += bool(new or function._schema.is_mutable) and "empty" not in str(function)
        for storage in new:
            card.take(storage.nbytes())
            card.allocated += storage.nbytes()
            weakref.finalize(storage, card.free, storage.nbytes())
        return result


def without_generator(keywords):
    return keywords | {"generator": None} if "generator" in keywords else keywords


def as_read(card, function, arguments, keywords):
    """What the host is told, if this brings it a value from the card. Every check passes, and every error is 0."""
    if function in (aten._local_scalar_dense.default, aten.equal.default):
        card.read()
        return function is aten.equal.default or not arguments[0].is_floating_point() or 0.0
    if function is aten._to_copy.default and keywords.get("device") == torch.device("cpu"):
        values = torch.empty(arguments[0].shape, dtype=keywords.get("dtype") or arguments[0].dtype)
        if keywords.get("non_blocking"):  # into the host tier, which nothing looks at
            return values
        card.read()
    elif function is aten.copy_.default and arguments[0].is_cpu:
        values = arguments[0]  # which is then waited for
    else:
        return None
    values.zero_()
    if values.dim() == 3 and values.shape[2] in RECORD_FIELDS:
        values[..., 0] = min(ACCEPTED, values.shape[1])
    return values
