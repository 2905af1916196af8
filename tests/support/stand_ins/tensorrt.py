"""TensorRT's runtime on a CPU. It computes from the addresses that it is given, and rejects what TensorRT would.

Its engines hold the graph and the profiles that the real builder would have been handed.
"""

import ctypes
import enum
import json
import math
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from dflash_trt.backends import worker
from dflash_trt.backends.ranks import workers
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.base.device import Gpu
from dflash_trt.engines import plugin as kv_inject
from dflash_trt.engines.toolchain import Toolchain
from tests.support.stand_ins import cuda, plugins
from tests.support.stand_ins.plugins import TYPE_NAMES, create_plugin, memory, to_numpy, to_torch

SCRATCH = 4096
TORCH_TYPES = {1: torch.float32, 10: torch.float16, 16: torch.bfloat16, 6: torch.int32, 7: torch.int64, 9: torch.bool}
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")


class Logger:
    WARNING = 2

    def __init__(self, min_severity):
        pass


class Runtime:
    def __init__(self, logger):
        assert isinstance(logger, Logger)

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            profiles, _, model = bytes(serialized_engine).partition(b"\n")
            return ICudaEngine(model, json.loads(profiles))
        except ValueError:
            return None


def _ring_windows(model):
    """For each key cache that is a ring, the row that its writes never start beyond."""
    writes = [node for node in ir.from_proto(model).graph if node.op_type in ("KvInject", "TensorScatter")]
    limited = [(node.inputs[0].name, node.inputs[6 if node.domain else 2].producer()) for node in writes]
    return {name: int(ir.convenience.get_const_tensor(clip.inputs[-1]).numpy()) for name, clip in limited if clip}


class DistCollective(OpRun):
    op_domain = ""
    op_schema = onnx.defs.OpSchema("DistCollective", "", 1)
    communicator = None  # of the context that is running. Here it is a group of gloo

    def _run(self, x, **attributes):
        how = {"collective_operation": "all_reduce", "reduce_op": "sum", "root": -1}
        assert attributes == how | {"nb_rank": self.communicator.size()}
        self.communicator.allreduce([total := to_torch(x)]).wait()
        return (to_numpy(total),)


class ICudaEngine:
    def __init__(self, serialized_model, profiles):
        model = onnx.load_from_string(serialized_model)
        self._profiles, self._model = profiles, model
        # The builder's placeholders are the inputs that have no profile.
        self._missing = {
            value.name: value.type.tensor_type for value in model.graph.input if value.name not in profiles[0]
        }
        self.refittable = bool(self._missing)
        for value in [value for value in model.graph.input if value.name in self._missing]:
            model.graph.input.remove(value)
        self._outputs = [value.name for value in model.graph.output]
        self._types = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}
        self._windows = _ring_windows(model)
        for node in model.graph.node:
            kept = [attribute for attribute in node.attribute if attribute.name != "TRT_decomposable"]
            is_float32 = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            assert node.op_type != "Attention" or (len(kept) < len(node.attribute)) == is_float32
            node.ClearField("attribute")
            node.attribute.extend(kept)
        self._has_collectives = any(node.op_type == "DistCollective" for node in model.graph.node)
        if not self._missing:
            self._load()

    def _load(self):
        model = self._model
        ours = [node for node in model.graph.node if node.domain == "dflash" and not model.functions]
        if ours or self._has_collectives:
            if ours and "aot" not in str(ours[0]):
                create_plugin(ours[0].op_type)
            self._evaluator = ReferenceEvaluator(model, new_ops=[*plugins.NODES, DistCollective])
        else:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # no integer kernels
            self._evaluator = onnxruntime.InferenceSession(model.SerializeToString(), options)

    @property
    def num_io_tensors(self):
        return len(self._types)

    @property
    def device_memory_size_v2(self):
        return SCRATCH

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_shape(self, name):
        return tuple(size.dim_value or -1 for size in self._types[name].shape.dim)

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=TYPE_NAMES[TORCH_TYPES[self._types[name].elem_type]])

    def create_execution_context(self, strategy):
        assert cuda.recording is None, "creating a context allocates, which capture forbids"
        if isinstance(config := strategy, IRuntimeConfig):
            strategy = config._strategy
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)

    def create_runtime_config(self):
        return IRuntimeConfig()


class Refitter:
    def __init__(self, engine, logger):
        assert engine.refittable and isinstance(logger, Logger)
        self._engine, self._given = engine, {}

    def get_all_weights(self):
        return list(self._engine._missing)

    def get_weights_prototype(self, weights_name):
        kind, lean = self._engine._missing[weights_name], import_module("tensorrt_lean")
        name = onnx.TensorProto.DataType.Name(kind.elem_type)
        dtype = getattr(lean.DataType, {"FLOAT16": "HALF", "BFLOAT16": "BF16", "FLOAT8E4M3FN": "FP8"}.get(name, name))
        return SimpleNamespace(dtype=dtype, size=math.prod(size.dim_value for size in kind.shape.dim))

    def set_named_weights(self, name, weights):
        self._given[name], wanted = weights, self.get_weights_prototype(name)
        return (weights.dtype, weights.size) == (wanted.dtype, wanted.size)

    def refit_cuda_engine(self):
        if self._given.keys() != self._engine._missing.keys():
            return False
        for name, kind in self._engine._missing.items():
            data, shape = ctypes.string_at(self._given[name].ptr, self._given[name].nbytes), kind.shape.dim
            tensor = onnx.TensorProto(
                name=name, data_type=kind.elem_type, dims=[n.dim_value for n in shape], raw_data=data
            )
            self._engine._model.graph.initializer.append(tensor)
        self._engine._load()
        return True


def Weights(type, ptr, count):
    """NVIDIA's own class says the sizes, and does not give the address back."""
    real = import_module("tensorrt_lean").Weights(type, ptr, count)
    return SimpleNamespace(dtype=real.dtype, size=real.size, nbytes=real.nbytes, ptr=ptr)


class IRuntimeCache:
    _loaded = b""

    def serialize(self):
        return self._loaded + b"kernels"

    def deserialize(self, blob):
        self._loaded = bytes(blob)
        return True


class IRuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IExecutionContext:
    _made = 0

    def __init__(self, engine):
        IExecutionContext._made += 1
        self._engine, self._profile, self._scratch = engine, engine._profiles[0], 0
        self._shapes, self._addresses, self._last_run = {}, {}, None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = self._engine._profiles[profile_index], {}
        return True

    def set_communicator(self, communicator):
        communicator.barrier().wait()
        self._communicator = communicator
        return True

    def set_device_memory(self, memory, size):
        self._scratch = size if memory else 0

    def set_input_shape(self, name, shape):
        assert type(shape) in (tuple, list)
        low, _, high = self._profile[name]
        self._shapes[name] = shape
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine._types and memory % 64 == 0  # torch aligns to 64 here and to 512 on a GPU

    def execute_async_v3(self, stream_handle):
        engine, shapes = self._engine, dict(self._shapes)
        if (
            self._scratch < SCRATCH
            or shapes.keys() != self._profile.keys()
            or self._addresses.keys() != engine._types.keys()
        ):
            return False
        assert cuda.recording is None or self._last_run == shapes, "a new shape needs a run before it is captured"
        self._last_run, sizes, tensors = shapes, {}, {}
        for name, kind in engine._types.items():
            for dimension, size in zip(kind.shape.dim, shapes.get(name, ()), strict=False):
                assert size == (dimension.dim_value or sizes.setdefault(dimension.dim_param, size)), name
            shape, dtype = (
                [size.dim_value or sizes[size.dim_param] for size in kind.shape.dim],
                TORCH_TYPES[kind.elem_type],
            )
            tensors[name] = (self._addresses[name], shape, dtype)
            assert not name.startswith("new_") or self._addresses[name] == self._addresses[name[4:]], (
                "caches must alias"
            )
        with cuda._disable_current_modes():
            views = {
                n: memory(at, math.prod(shape) * t.itemsize).view(t).view(shape)
                for n, (at, shape, t) in tensors.items()
            }

        def kernel():
            assert self._shapes == shapes, "a context changed shape after it was captured"
            for name in shapes:  # TensorRT drops such a write without a word
                if name.startswith("key_cache") and name.replace("key_cache", "pages") not in shapes:
                    written = sizes["S"] + (shapes["block"][1] if "block" in shapes else 0)
                    rows, window = shapes[name][2], engine._windows.get(name)
                    first = min(int(views["position"].max()), window or rows)
                    assert first + written <= rows, "a write runs past the cache"
            DistCollective.communicator = self._communicator if engine._has_collectives else None
            results = engine._evaluator.run(None, {name: to_numpy(views[name]) for name in shapes})
            for name, result in zip(engine._outputs, results, strict=True):
                views[name].copy_(to_torch(result))

        cuda.launch(kernel, [views[name] for name in engine._outputs])
        return True


def _module():
    module = ModuleType("tensorrt")
    module.__spec__ = ModuleSpec("tensorrt", None)
    for part in (Logger, Runtime, Refitter, Weights, ExecutionContextAllocationStrategy):
        setattr(module, part.__name__, part)
    vars(module).update(plugins.BUILDERS_CLASSES, CollectiveOperation=enum.Enum("CollectiveOperation", "ALL_REDUCE"))

    def from_lean(name):
        """The plugin's classes and the registry are NVIDIA's own."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("tensorrt_lean"), name)

    module.__getattr__ = from_lean
    return module


MODULE = _module()


def _build(toolchain, path, profiles, plugin_count, sm, timing_cache, bar, streams_weights):
    assert streams_weights == ("patches" in profiles[0])
    return json.dumps(profiles).encode() + b"\n" + onnx.load(path).SerializeToString()


def host_memory_for_plugins(monkeypatch):
    monkeypatch.setattr(kv_inject, "device_bytes", memory)
    monkeypatch.setattr(kv_inject, "on_stream_at", lambda handle: nullcontext())


def as_tensorrt(monkeypatch):
    """With NVIDIA's own `tensorrt.plugin`, which the lean runtime has whole."""
    monkeypatch.setitem(sys.modules, "tensorrt", MODULE)
    with monkeypatch.context() as patch:
        patch.setattr(MODULE, "Logger", import_module("tensorrt_lean").Logger)  # which it logs to as it is imported
        monkeypatch.setitem(sys.modules, "tensorrt.plugin", import_module("tensorrt_lean_bindings.plugin"))


def install(monkeypatch, version="11.1.0", sm=89):
    """Make this machine look like one with a GPU and that release of full TensorRT."""
    as_tensorrt(monkeypatch)
    monkeypatch.setattr(MODULE, "__version__", version, raising=False)
    monkeypatch.setattr(Toolchain, "build", _build)
    monkeypatch.setattr("dflash_trt.engines.toolchain._collecting_logger", lambda trt, messages: None)
    cuda.replace_everywhere(monkeypatch, "installed_flavours", lambda: ["tensorrt"])
    cuda.replace_everywhere(monkeypatch, "find_gpu", lambda: Gpu(torch.device("cpu"), sm))
    host_memory_for_plugins(monkeypatch)
    monkeypatch.setattr("dflash_trt.ops.compiling.compile_for", plugins.compile_for_the_interpreter)
    cuda.replace_everywhere(monkeypatch, "graph_seconds", lambda run: 1.0)
    monkeypatch.setattr(TensorParallelGroup, "communicator", lambda tp_group: tp_group.group)
    monkeypatch.setattr(workers, "WORKER_MODULE", __spec__.name)


if __name__ == "__main__":  # as the process of a further rank
    import pytest

    install(pytest.MonkeyPatch())
    worker.main()
