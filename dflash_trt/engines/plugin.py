"""Our kernels as TensorRT plugins that run from Python, for releases that cannot store them in an engine.

Each kernel is one IPluginV3. None declares an alias, since TensorRT would then keep a second copy of every cache.
The runtime binds each cache's input and output to one address instead.
"""

import math
from collections.abc import Sequence
from functools import cache, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_trt.base.device import device_bytes, on_stream_at
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.engines.dtypes import torch_dtype, trt_dtype
from dflash_trt.ops.launch import MODEL_TYPE, Kernel
from dflash_trt.ops.registry import PLUGIN_KERNELS

VERSION, NAMESPACE = "1", ""


class CacheCopies:
    """How often TensorRT has given a cache's input and output different addresses. The results stay right."""

    count = 0


@cache  # which also keeps the creators alive: the registry holds only pointers
def register(trt: Any) -> list[Any]:
    """Register the creators, as is needed both before parsing and before loading an engine."""
    creators = [_creator(trt, kernel) for kernel in PLUGIN_KERNELS]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
            raise DFlashError(f"Another library has a plugin named {creator.name}. Build with --kv-inject native.")
    return creators


def output_types(trt: Any, kernel: Kernel[Any], input_types: Sequence[Any]) -> list[Any]:
    model_type = kernel.model_type_among(input_types)
    return [trt_dtype(trt, dtype) if dtype else model_type for dtype in kernel.outputs.values()]


class _Symbol:
    """One of TensorRT's expressions for a size, with the arithmetic that planning a launch needs."""

    def __init__(self, expression: Any, builder: Any, operations: Any) -> None:
        self.expression, self._builder, self._operations = expression, builder, operations

    def _combine(self, operation: str, other: "_Symbol | int") -> "_Symbol":
        second = self._builder.constant(other) if isinstance(other, int) else other.expression
        result = self._builder.operation(getattr(self._operations, operation), self.expression, second)
        return _Symbol(result, self._builder, self._operations)

    __add__ = partialmethod(_combine, "SUM")
    __sub__ = partialmethod(_combine, "SUB")
    __mul__ = partialmethod(_combine, "PROD")
    __floordiv__ = partialmethod(_combine, "FLOOR_DIV")


def _output_shapes(
    trt: Any, kernel: Kernel[Any], fields: dict[str, float], inputs: Sequence[Any], builder: Any
) -> list[Any]:
    def size(axis: int, given: Any) -> _Symbol | int:
        is_fixed = axis > 0 and given.is_constant()
        return given.get_constant_value() if is_fixed else _Symbol(given, builder, trt.DimensionOperation)

    shapes = [[size(axis, dims[axis]) for axis in range(len(dims))] for dims in inputs]
    outputs = []
    for shape in kernel.planned(fields, shapes).output_shapes:
        outputs.append(dims := trt.DimsExprs(len(shape)))
        for axis, length in enumerate(shape):
            dims[axis] = builder.constant(length) if isinstance(length, int) else length.expression
    return outputs


def _creator(trt: Any, kernel: Kernel[Any]) -> Any:
    """Make a kernel's plugin creator. Its classes are made here, since their bases come from the TensorRT in use."""
    port_types = [*kernel.inputs.values(), *kernel.outputs.values()]

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, fields: dict[str, float]) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = kernel.name, VERSION, NAMESPACE
            self.num_outputs, self.fields = len(kernel.outputs), fields
            # TensorRT keeps pointers into all three.
            self._data = {name: np.array([value], np.float32) for name, value in fields.items()}
            self._each = [trt.PluginField(name, data, trt.PluginFieldType.FLOAT32) for name, data in self._data.items()]
            self._collection = trt.PluginFieldCollection(self._each)

        def get_capability_interface(self, capability: Any) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.fields)

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._collection

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return output_types(trt, kernel, input_types)

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
            return _output_shapes(trt, kernel, self.fields, inputs, expr_builder)

        def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            # Only tensors up to `pos` may be looked at, so the first of the model's own type sets it for the rest.
            offered, wanted = in_out[pos].desc, port_types[pos]
            if wanted is MODEL_TYPE:
                wanted = torch_dtype(in_out[port_types.index(MODEL_TYPE)].desc.type)
                if wanted not in (torch.float32, torch.float16, torch.bfloat16):
                    return False
            return bool(offered.format == trt.TensorFormat.LINEAR and torch_dtype(offered.type) == wanted)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            if len(inputs) + len(outputs) != len(port_types):
                raise ValueError(f"{kernel.name} does not take {len(inputs)} inputs")

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Do nothing, since nothing depends on shapes before the launch."""

        def set_tactic(self, tactic: int) -> None:
            """Do nothing, since there is only the default tactic."""

        def enqueue(
            self,
            input_desc: Sequence[Any],
            output_desc: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            sides = list(map(_tensor_at, inputs, input_desc)), list(map(_tensor_at, outputs, output_desc))
            with on_stream_at(stream):
                _launch(kernel, self.fields, *sides)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = kernel.name, VERSION, NAMESPACE
            self._template = Plugin(kernel.fields())
            self.field_names = self._template.get_fields_to_serialize()

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            """Make a plugin from the node's attributes at build time, or from the serialised fields at load."""
            return Plugin(kernel.fields() | {field.name: float(field.data[0]) for field in fields})

    return Creator()


def _launch(kernel: Kernel[Any], fields: dict[str, float], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    # Engines of earlier releases have no block table, and those of 0.1.0 left a missing norm's weight out.
    missing = list(kernel.inputs)[len(inputs) :]
    inputs, fields = inputs + inputs[:1] * len(missing), fields | ({"epsilon": 0.0} if "key_norm" in missing else {})
    tensors = dict(zip([*kernel.inputs, *kernel.outputs], [*inputs, *outputs], strict=True))
    for after, before in kernel.in_place.items():
        if tensors[before].data_ptr() != tensors[after].data_ptr():
            CacheCopies.count += 1
            log.debug("TensorRT has given a cache two addresses, so it is copied.")
            tensors[after].copy_(tensors[before])
    kernel.run(kernel.planned(fields, [tensor.shape for tensor in inputs]), inputs, outputs)


def _tensor_at(address: int, description: Any) -> Tensor:
    dtype, shape = torch_dtype(description.type), tuple(description.dims)
    assert dtype is not None
    return device_bytes(address, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
