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
from dflash_trt.base.machine import Gpu
from dflash_trt.models.layers.weighted import without_weights
from dflash_trt.runtime.engine import Worker
from tests.support.stand_ins.cuda import replace_everywhere

META = torch.device("meta")
NODE_BYTES = 10_000  # NVIDIA's budget for a node of a CUDA graph
ACCEPTED = 5  # tokens that every round is said to emit, if it has the rows
RECORD_FIELDS = (6, 47)  # of an `Outcome`, without log-probabilities and with them
aten = torch.ops.aten


class Card:
    def __init__(self, size, sm=89, multiprocessors=128):
        self.size, self.sm, self.multiprocessors = size, sm, multiprocessors
        self.alive = self.allocated = self.peak = self.launches = self.host_reads = 0
        self.graphs, self.graph_pool, self._before_capture = [], 0, None
        self._steps, self._highest = {}, 0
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

    def read(self):
        assert self._before_capture is None, "a capture cannot wait for the device"
        self.host_reads += 1

    @contextmanager
    def capture(self, graph, **_):
        launches, pool, self._before_capture = self.launches, self.graph_pool, self.alive
        try:
            yield
        finally:
            graph.nodes, self.launches, self._before_capture = self.launches - launches, launches, None
            if "pool" in _:
                self.graphs.append(graph)
            else:  # a trial's, which is dropped
                self.graph_pool = pool

    def step(self, run, backend, graph, inputs, *others):
        """Run a model's graph once for each shape. Later, only its launches and its memory are repeated."""
        key = (id(backend), graph, len(others), *(tensor.shape for tensor in inputs[:-1] or inputs))
        if key not in self._steps:
            alive, launches, self._highest = self.alive, self.launches, self.alive
            outputs = run(backend, graph, inputs, *others)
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
        card = self

        class Graph:
            def replay(self):
                card.launches += self.nodes

        class Event:
            """A trial goes to the candidate with the fewest launches."""

            def __init__(self, enable_timing=False):
                self.record()

            def record(self):
                self.at = card.launches

            def elapsed_time(self, later):
                return max(1, later.at - self.at)

            synchronize = card.read

        def stream(*_):
            return SimpleNamespace(wait_stream=lambda other: None, synchronize=card.read, record_event=Event)

        def count_launch(*_, **__):
            card.launches += 1

        def run_metered(worker, run=Worker.run):
            with Ledger(card):
                run(worker)

        def off_the_card(address, size):
            with _disable_current_modes():
                return torch.empty(size, dtype=torch.uint8, device=META)

        def placeholders(*arguments, build=without_weights):
            with _disable_current_modes():
                return build(*arguments)

        _device_constructors()  # which remembers torch's own
        replace_everywhere(monkeypatch, "without_weights", placeholders)
        properties = SimpleNamespace(multi_processor_count=self.multiprocessors, is_integrated=False)
        cuda = {
            **dict.fromkeys(("Stream", "default_stream", "current_stream"), stream),
            **dict.fromkeys(("synchronize", "graph_pool_handle", "empty_cache"), lambda: None),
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
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", count_launch)
        monkeypatch.setattr("dflash_trt.runtime.tables.device_bytes", off_the_card)
        monkeypatch.setattr("dflash_trt.ops.trials.has_c_compiler", lambda: True)
        monkeypatch.setattr(Worker, "run", run_metered)
        monkeypatch.setattr(TorchBackend, "run", lambda *given, run=TorchBackend.run: card.step(run, *given))
        replace_everywhere(monkeypatch, "find_gpu", lambda: Gpu(META, self.sm))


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
        if given and (value := self._as_read(function, arguments, keywords)) is not None:
            return value
        if not given and keywords.get("device") != META:
            return function(*arguments, **keywords)
        result = _remembering(
            function, arguments, keywords | {"generator": None} if "generator" in keywords else keywords
        )
        known = {x.untyped_storage()._cdata for x in given}
        storages = [x.untyped_storage() for x in _on_the_card([result])]
        new = [storage for storage in storages if storage._cdata not in known]
        card.launches += bool(new or function._schema.is_mutable) and "empty" not in str(function)
        for storage in new:
            card.take(storage.nbytes())
            card.allocated += storage.nbytes()
            weakref.finalize(storage, card.free, storage.nbytes())
        return result

    def _as_read(self, function, arguments, keywords):
        """What the host is told, if this brings it a value. Every check passes, and every error is 0."""
        if function in (aten._local_scalar_dense.default, aten.equal.default):
            self.card.read()
            return function is aten.equal.default or not arguments[0].is_floating_point() or 0.0
        if function is aten._to_copy.default and keywords.get("device") == torch.device("cpu"):
            values = torch.empty(arguments[0].shape, dtype=keywords.get("dtype") or arguments[0].dtype)
            if keywords.get("non_blocking"):  # into the host tier, which nothing looks at
                return values
            self.card.read()
        elif function is aten.copy_.default and not arguments[0].is_meta:
            values = arguments[0]  # which is then waited for
        else:
            return None
        values.zero_()
        if values.dim() == 3 and values.shape[2] in RECORD_FIELDS:
            values[..., 0] = min(ACCEPTED, values.shape[1])
        return values
