"""TensorRT's side of a plugin, through NVIDIA's own registry and Python classes.

A plugin that runs from Python is enqueued. One that is stored is asked what a builder asks, and its kernel then runs
in Triton's interpreter with the grid and the arguments that it gave.
"""

import ctypes
import enum
import json
import operator
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from onnx.reference.op_run import OpRun

from dflash_trt.engines.dtypes import torch_dtype
from dflash_trt.ops.registry import PLUGIN_KERNELS

KERNELS = {kernel.name: kernel for kernel in PLUGIN_KERNELS}
# The sizes that are not known when an engine is built. Other ports have slots and rows first.
OPEN_AXES = {
    "partial": (0, 1, 3),
    "log_total": (0, 1, 3),
    **dict.fromkeys(("key_cache", "value_cache", "x", "choices", "memory", "tail", "pages"), (0,)),
    **dict.fromkeys(("filters", "log_rate", "rate_bias"), ()),
}
calls = Counter()  # by a plugin's name, and whether it was stored
TYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
}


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


class TensorDescription(SimpleNamespace):
    """In place of a PluginTensorDesc, whose format the lean runtime cannot hold."""


class DynamicDescription(SimpleNamespace):
    @classmethod
    def of(cls, tensor):
        shape, desc = tuple(tensor.shape), describe(tensor)
        fixed = TensorDescription(dims=desc.dims, type=desc.type, format=TensorFormat.LINEAR, scale=1.0)
        return cls(desc=fixed, min=shape, opt=shape, max=shape)


class Expressions(dict):
    """An ISymExprs."""

    nbSymExprs = 0


# What the lean runtime lacks, or takes only from a real builder.
BUILDERS_CLASSES = {
    "IDimensionExpr": Size,
    "ISymExpr": type("ISymExpr", (), {}),
    "ITensor": object,
    "DimsExprs": lambda rank: [None] * rank,
    "TensorFormat": TensorFormat,
    "PluginTensorDesc": TensorDescription,
    "DynamicPluginTensorDesc": DynamicDescription,
}


def open_shapes(name, inputs):
    return [
        [Size(size, axis in OPEN_AXES.get(port, (0, 1))) for axis, size in enumerate(tensor.shape)]
        for port, tensor in zip(KERNELS[name].inputs, inputs, strict=False)
    ]


def outputs_for(plugin, inputs, *ranks):
    """Tensors of the types and shapes that the plugin declares."""
    types = plugin.get_output_data_types([describe(tensor).type for tensor in inputs], *ranks)
    shapes = plugin.get_output_shapes(open_shapes(plugin.plugin_name, inputs), [], IExprBuilder())
    return [
        inputs[0].new_zeros([size.value for size in shape], dtype=torch_dtype(kind))
        for shape, kind in zip(shapes, types, strict=True)
    ]


def enqueue(plugin, inputs, outputs):
    sides = [[describe(tensor) for tensor in side] for side in (inputs, outputs)]
    plugin.enqueue(*sides, *([tensor.data_ptr() for tensor in side] for side in (inputs, outputs)), 0, 0)


def stored_launch(name, attributes, inputs):
    """In the order in which the ONNX parser and the builder call `tensorrt.plugin`'s classes."""
    lean, namespace = import_module("tensorrt_lean"), attributes["plugin_namespace"]
    creator = lean.get_plugin_registry().get_creator(name, attributes["plugin_version"], namespace)
    values = KERNELS[name].fields() | attributes  # an earlier release's engine lacks the newer fields
    data = {field.name: np.array([values[field.name]], np.float32) for field in creator.field_names}
    fields = [lean.PluginField(field, array, lean.PluginFieldType.FLOAT32) for field, array in data.items()]
    request = lean.TensorRTPhase.BUILD, lean.QuickPluginCreationRequest.STRICT_AOT
    plugin = creator.create_plugin(name, namespace, lean.PluginFieldCollection(fields), *request)

    outputs = outputs_for(plugin, inputs, [tensor.dim() for tensor in inputs])
    ports = list(map(DynamicDescription.of, (*inputs, *outputs)))
    sides = ports[: len(inputs)], ports[len(inputs) :]
    offered = plugin.get_supported_format_combinations(ports, len(inputs))
    assert [port.type for port in offered] == [port.desc.type for port in ports]
    plugin.configure_plugin(*sides)
    plugin.set_tactic(0)
    launch, sizes = SimpleNamespace(), Expressions()
    plugin.get_launch_params(open_shapes(name, inputs), ports, len(inputs), launch, sizes, IExprBuilder())
    kernel, ptx = plugin.get_kernel(*([port.desc for port in side] for side in sides))
    grid = [axis.expr.value for axis in (launch.grid_x, launch.grid_y, launch.grid_z)]
    sizes = [sizes[index].expr.value for index in range(sizes.nbSymExprs)]
    return SimpleNamespace(kernel=kernel, ptx=ptx.decode(), grid=grid, sizes=sizes, outputs=outputs)


def compile_for_the_interpreter(sm, kernel, arguments, constants, options):
    """Its PTX is what the real compiler would have built into the kernel."""
    ptx = json.dumps({"arguments": list(map(str, arguments)), "constants": constants})
    return SimpleNamespace(asm={"ptx": ptx}, metadata=SimpleNamespace(name=kernel.__name__, shared=0))


def _run_stored(kernel, attributes, inputs):
    launch = stored_launch(kernel.name, attributes, inputs)
    given, compiled = dict(zip(kernel.inputs, inputs, strict=True)), json.loads(launch.ptx)
    outputs = [
        given.get(kernel.in_place.get(name), own) for name, own in zip(kernel.outputs, launch.outputs, strict=True)
    ]
    arguments = [*inputs, *launch.sizes, *outputs]
    for built_for, argument in zip(compiled["arguments"], arguments, strict=True):
        assert built_for in ("None", str(getattr(argument, "dtype", argument)))
    kernel.function[tuple(launch.grid)](*arguments, **compiled["constants"])
    return outputs


def _run_from_python(kernel, attributes, inputs):
    plugin, given = create_plugin(kernel.name, **attributes), dict(zip(kernel.inputs, inputs, strict=False))
    if kernel.in_place.keys() == kernel.outputs.keys():  # whose inputs may be those of release 0.1.0
        outputs = [given[kernel.in_place[name]] for name in kernel.outputs]
    else:
        declared = zip(kernel.outputs, outputs_for(plugin, inputs), strict=True)
        outputs = [given.get(kernel.in_place.get(name), own) for name, own in declared]
    enqueue(plugin, inputs, outputs)
    return outputs


class _PluginNode(OpRun):
    op_domain = "dflash"

    def _run(self, *arrays, **attributes):
        name, is_stored = type(self).__name__, "aot" in attributes
        calls[name, is_stored] += 1
        outputs = (_run_stored if is_stored else _run_from_python)(
            KERNELS[name], attributes, list(map(to_torch, arrays))
        )
        return tuple(map(to_numpy, outputs))


NODES = [type(name, (_PluginNode,), {}) for name in KERNELS]
