"""TensorRT's runtime on a CPU. It computes from the addresses that it is given, and rejects what TensorRT would.

Its engines hold the graph and the profiles that the real builder would have been handed.
"""

import ctypes
import enum
import json
import math
import operator
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from dflash_trt import DFlashError
from dflash_trt.backends import choice
from dflash_trt.engines import library
from dflash_trt.engines import plugin as kv_inject
from dflash_trt.engines.dtypes import torch_dtype
from dflash_trt.engines.toolchain import Toolchain
from dflash_trt.ops import trials
from tests.support.stand_ins import cuda

SCRATCH = 4096
TYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
}
TORCH_TYPES = {1: torch.float32, 10: torch.float16, 16: torch.bfloat16, 7: torch.int64, 9: torch.bool}
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
TensorFormat = enum.Enum("TensorFormat", "LINEAR CHW4")  # the lean runtime has no binding for it


def memory(address, size):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def to_numpy(tensor):
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def describe(tensor):
    """A real PluginTensorDesc."""
    lean = import_module("tensorrt_lean")
    description = lean.PluginTensorDesc()
    description.dims = lean.Dims(list(tensor.shape))
    description.type = getattr(lean.DataType, TYPE_NAMES[tensor.dtype])
    return description


def create_plugin(name, **fields):
    """Through the real registry and a round trip of serialisation, as when an engine is built and loaded."""
    lean = import_module("tensorrt_lean")
    creator = lean.get_plugin_registry().get_creator(name, "1", "")
    assert creator is not None, "the plugin must be registered first"
    data = {
        field.name: np.array([fields[field.name]], np.float32) for field in creator.field_names if field.name in fields
    }
    each = [lean.PluginField(name, array, lean.PluginFieldType.FLOAT32) for name, array in data.items()]
    built = creator.create_plugin("node", lean.PluginFieldCollection(each), lean.TensorRTPhase.BUILD)
    loaded = creator.create_plugin("node", built.get_fields_to_serialize(), lean.TensorRTPhase.RUNTIME)
    return loaded.attach_to_context(None)


class Size:
    """An IDimensionExpr. One that is `open` has its value, but does not tell it as a constant."""

    def __init__(self, value, is_open=False):
        self.value, self.is_open = value, is_open

    def is_constant(self):
        return not self.is_open

    def get_constant_value(self):
        assert not self.is_open
        return self.value

    def is_size_tensor(self):
        return False


class IExprBuilder:
    def constant(self, value):
        return Size(value)

    def operation(self, op, first, second):
        function = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}[
            op.name
        ]
        return Size(function(first.value, second.value), first.is_open or second.is_open)


def open_shape(tensor, has_rows=True):
    """Slots and rows are not known when an engine is built."""
    is_cache = tensor.dim() == 4 and tensor.shape[2] % 64 == 0
    return [
        Size(size, axis == 0 or (axis == 1 and has_rows and not is_cache)) for axis, size in enumerate(tensor.shape)
    ]


def outputs_for(plugin, inputs):
    """Tensors of the types and shapes that the plugin declares."""
    types = plugin.get_output_data_types([describe(tensor).type for tensor in inputs])
    shapes = plugin.get_output_shapes(
        [open_shape(x, plugin.plugin_name.startswith("Kv")) for x in inputs], [], IExprBuilder()
    )
    return [
        torch.zeros([size.value for size in shape], dtype=torch_dtype(kind))
        for shape, kind in zip(shapes, types, strict=True)
    ]


def enqueue(plugin, inputs, outputs):
    sides = [[describe(tensor) for tensor in side] for side in (inputs, outputs)]
    plugin.enqueue(*sides, *([tensor.data_ptr() for tensor in side] for side in (inputs, outputs)), 0, 0)


class KvInject(OpRun):
    op_domain = "dflash"
    calls = 0

    def _run(self, *arrays, **attributes):
        type(self).calls += 1
        plugin, tensors = create_plugin(type(self).__name__, **attributes), [to_torch(array) for array in arrays]
        outputs = tensors[:2] if type(self) is KvInject else outputs_for(plugin, tensors)
        enqueue(plugin, tensors, outputs)
        return tuple(map(to_numpy, outputs))


class KvAttend(KvInject):
    calls = 0


class KvJoin(KvInject):
    calls = 0


class ExpertLists(KvInject):
    calls = 0


class RoutedProduct(KvInject):
    calls = 0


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


class ICudaEngine:
    def __init__(self, serialized_model, profiles):
        model = onnx.load_from_string(serialized_model)
        self._profiles = profiles
        self._outputs = [value.name for value in model.graph.output]
        self._types = {value.name: value.type.tensor_type for value in (*model.graph.input, *model.graph.output)}
        self._windows = _ring_windows(model)
        for node in model.graph.node:
            kept = [attribute for attribute in node.attribute if attribute.name != "TRT_decomposable"]
            is_float32 = model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            assert node.op_type != "Attention" or (len(kept) < len(node.attribute)) == is_float32
            node.ClearField("attribute")
            node.attribute.extend(kept)
        if any(node.op_type == "KvInject" for node in model.graph.node) and not model.functions:
            create_plugin("KvInject")
            self._evaluator = ReferenceEvaluator(
                model, new_ops=[KvInject, KvAttend, KvJoin, ExpertLists, RoutedProduct]
            )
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
                if name.startswith("key_cache"):
                    written = sizes["S"] + (shapes["block"][1] if "block" in shapes else 0)
                    rows, window = shapes[name][2], engine._windows.get(name)
                    first = min(int(views["position"].max()), window or rows)
                    assert first + written <= rows, "a write runs past the cache"
            results = engine._evaluator.run(None, {name: to_numpy(views[name]) for name in shapes})
            for name, result in zip(engine._outputs, results, strict=True):
                views[name].copy_(to_torch(result))

        cuda.launch(kernel, [views[name] for name in engine._outputs])
        return True


def _module():
    module = ModuleType("tensorrt")
    module.__spec__ = ModuleSpec("tensorrt", None)
    for part in (Logger, Runtime, ExecutionContextAllocationStrategy, TensorFormat):
        setattr(module, part.__name__, part)

    module.DimsExprs = lambda rank: [None] * rank  # the real one takes only the builder's own expressions

    def from_lean(name):
        """The plugin's classes and the registry are NVIDIA's own."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module("tensorrt_lean"), name)

    module.__getattr__ = from_lean
    return module


MODULE = _module()


def _build(toolchain, path, profiles, plugins, sm, timing_cache, bar):
    if any(attribute.name == "aot" for node in onnx.load(path).graph.node for attribute in node.attribute):
        raise DFlashError("The stand-in cannot run PTX.")
    return json.dumps(profiles).encode() + b"\n" + onnx.load(path).SerializeToString()


def host_memory_for_plugins(monkeypatch):
    monkeypatch.setattr(kv_inject, "device_bytes", memory)
    monkeypatch.setattr(kv_inject, "on_stream", lambda handle: nullcontext())


def install(monkeypatch, version="11.1.0", sm=89):
    """Make this machine look like one with a GPU and that release of full TensorRT."""
    monkeypatch.setitem(sys.modules, "tensorrt", MODULE)
    monkeypatch.setattr(MODULE, "__version__", version, raising=False)
    monkeypatch.setattr(Toolchain, "build", _build)
    monkeypatch.setattr("dflash_trt.engines.toolchain._collecting_logger", lambda trt, messages: None)
    for module in (library, choice):
        monkeypatch.setattr(module, "installed_flavours", lambda: ["tensorrt"])
    for module in (choice, import_module("dflash_trt.api"), import_module("dflash_trt.named.preparing")):
        monkeypatch.setattr(module, "find_gpu", lambda: choice.Gpu(torch.device("cpu"), sm))
    host_memory_for_plugins(monkeypatch)
    monkeypatch.setattr("dflash_trt.engines.embedded_plugin.register", lambda trt, sm: None)
    monkeypatch.setattr(trials, "seconds", lambda run: 1.0)
