"""Engines for the card on the meta device, so that our TensorRT backend runs at full size.

An engine takes the memory of its weights and of its scratch space, holds every shape to the profiles that the builder
would have been given, and counts as one launch.
"""

import pickle
from types import SimpleNamespace

import torch

from dflash_trt.engines.prepare import profiles
from dflash_trt.runtime.sizing.plan import Footprint
from tests.support.stand_ins import tensorrt
from tests.support.stand_ins.plugins import TYPE_NAMES


def _build_graph(toolchain, bundle, graph, record, bar):
    """The plan's guess at a chunk's activations stands for the scratch space, which only a real builder knows."""
    manifest, signature = bundle.manifest, record.signatures(bundle.manifest)[graph]
    stack, ports = manifest.target, record.inputs_of(signature, manifest) | signature.all_outputs
    weights = 0 if graph == "tower" else Footprint.of(manifest)._bytes_of(manifest.module(graph))  # it streams them
    scratch = record.limits.prefill_rows * (3 * stack.intermediate_size + 16 * stack.hidden_size) * 2
    return pickle.dumps((ports, profiles(manifest, graph, record), weights, scratch))


def install(monkeypatch, card):
    class Engine:
        def __init__(self, serialized_engine):
            self._types, self._profiles, weights, self.device_memory_size_v2 = pickle.loads(serialized_engine)
            self._weights, self.num_io_tensors = (
                torch.empty(weights, dtype=torch.uint8, device="meta"),
                len(self._types),
            )

        get_tensor_name = tensorrt.ICudaEngine.get_tensor_name

        def get_tensor_shape(self, name):
            return tuple(-1 if isinstance(size, str) else size for size in self._types[name].shape)

        def get_tensor_dtype(self, name):
            return SimpleNamespace(name=TYPE_NAMES[self._types[name].dtype])

        def create_execution_context(self, strategy):
            assert not card.is_capturing, "creating a context allocates, which capture forbids"
            return Context(self)

    class Context(tensorrt.IExecutionContext):
        def execute_async_v3(self, stream_handle):
            card.launches += 1
            return self._shapes.keys() == self._profile.keys() and self._addresses.keys() == self._engine._types.keys()

    monkeypatch.setattr("dflash_trt.engines.build._build_graph", _build_graph)
    monkeypatch.setattr(tensorrt.Runtime, "deserialize_cuda_engine", lambda runtime, data: Engine(data))
