"""Our kernels as TensorRT plugins that run from Python, for releases that cannot store them in an engine.

Each kernel is one IPluginV3. None declares an alias, since TensorRT would then keep a second copy of every cache.
The runtime binds each cache's input and output to one address instead.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.dtypes import torch_dtype, trt_dtype
from dflash_trt.kernels import launches
from dflash_trt.kernels.attention import AttentionSpec
from dflash_trt.kernels.routed_launches import StackSpec, plan_list, plan_product

VERSION, NAMESPACE = "1", ""
# Fields are float32, and these are their defaults. Engines of release 0.1.0 give only the first.
ATTENTION_FIELDS = {
    "epsilon": 0.0, "scale": 1.0, "window": 0.0, "ring": 0.0, "sinks": 0.0, "multiprocessors": 1.0, "itemsize": 2.0,
}  # fmt: skip
STACK_FIELDS = {field.name: 0.0 for field in dataclasses.fields(StackSpec)}

Fields = dict[str, float]


@dataclass(frozen=True)
class Kind:
    name: str
    plan: Callable[[Fields, launches.Shapes], launches.Launch]
    fields: Fields
    types: tuple[torch.dtype | None, ...]  # of its inputs and then its outputs. None is the model's own
    outputs: int

    def output_types(self, trt: Any, input_types: Sequence[Any]) -> list[Any]:
        """Wherever an output has the model's type, so has the third input."""
        return [trt_dtype(trt, dtype) if dtype else input_types[2] for dtype in self.types[-self.outputs :]]


def _for_attention(planner: launches.Planner, fields: Fields, shapes: launches.Shapes) -> launches.Launch:
    flags = (bool(fields[name]) for name in ("ring", "sinks"))
    spec = AttentionSpec(fields["epsilon"], fields["scale"], int(fields["window"]), *flags)
    return planner(spec, shapes, int(fields["multiprocessors"]), int(fields["itemsize"]))


def _for_a_stack(planner: Callable[..., launches.Launch], fields: Fields, shapes: launches.Shapes) -> launches.Launch:
    return planner(StackSpec(**{name: int(value) for name, value in fields.items()}), shapes)


def _attention(name: str, planner: launches.Planner, types: tuple[torch.dtype | None, ...], outputs: int) -> Kind:
    return Kind(name, partial(_for_attention, planner), ATTENTION_FIELDS, types, outputs)


_F32, _I32, _I64 = torch.float32, torch.int32, torch.int64
WRITE = _attention("KvInject", launches.plan_write, (*[None] * 6, _I64, _F32, None, None), 2)
ATTEND = _attention("KvAttend", launches.plan_attend, (*[None] * 5, _I64, _I64, _I64, _I32, _F32, _F32, _F32), 2)
JOIN = _attention("KvJoin", launches.plan_join, (_F32, _F32, None, _F32, None), 1)
LIST = Kind("ExpertLists", partial(_for_a_stack, plan_list), STACK_FIELDS, (_I64, _I32, _I32), 2)
ROUTED = Kind(
    "RoutedProduct", partial(_for_a_stack, plan_product), STACK_FIELDS, (_I32, _I32, None, _I32, *[None] * 3), 1
)
KINDS = (WRITE, ATTEND, JOIN, LIST, ROUTED)


class CacheCopies:
    """How often TensorRT has given a cache's input and output different addresses. The results stay right."""

    count = 0


@cache  # which also keeps the creators alive: the registry holds only pointers
def register(trt: Any) -> list[Any]:
    """Register the creators, as is needed both before parsing and before loading an engine."""
    if trt.__name__ == "tensorrt_rtx":  # it would abort the process
        raise DFlashError("TensorRT-RTX takes no plugins. Use --kv-inject native, or install full TensorRT.")
    if not find_spec("triton"):
        raise DFlashError(
            "The KvInject plugin needs Triton. Run `pip install triton`, or build with --kv-inject native."
        )
    creators = [_creator(trt, kind) for kind in KINDS]
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
            raise DFlashError(f"Another library has a plugin named {creator.name}. Build with --kv-inject native.")
    return creators


class _Symbol:
    """One of TensorRT's expressions for a size, with the arithmetic that planning a launch needs."""

    def __init__(self, expression: Any, builder: Any, operations: Any) -> None:
        self.expression, self._builder, self._operations = expression, builder, operations

    def _combine(self, operation: str, other: "_Symbol | int") -> "_Symbol":
        second = self._builder.constant(other) if isinstance(other, int) else other.expression
        result = self._builder.operation(getattr(self._operations, operation), self.expression, second)
        return _Symbol(result, self._builder, self._operations)

    def __add__(self, other: "_Symbol | int") -> "_Symbol":
        return self._combine("SUM", other)

    def __sub__(self, other: "_Symbol | int") -> "_Symbol":
        return self._combine("SUB", other)

    def __mul__(self, other: "_Symbol | int") -> "_Symbol":
        return self._combine("PROD", other)

    def __floordiv__(self, other: "_Symbol | int") -> "_Symbol":
        return self._combine("FLOOR_DIV", other)


def _output_shapes(trt: Any, kind: Kind, fields: dict[str, float], inputs: Sequence[Any], builder: Any) -> list[Any]:
    def size(axis: int, given: Any) -> _Symbol | int:
        is_fixed = axis > 0 and given.is_constant()
        return given.get_constant_value() if is_fixed else _Symbol(given, builder, trt.DimensionOperation)

    shapes = [[size(axis, dims[axis]) for axis in range(len(dims))] for dims in inputs]
    outputs = []
    for shape, _ in kind.plan(fields, shapes).outputs:
        outputs.append(dims := trt.DimsExprs(len(shape)))
        for axis, length in enumerate(shape):
            dims[axis] = builder.constant(length) if isinstance(length, int) else length.expression
    return outputs


def _creator(trt: Any, kind: Kind) -> Any:
    """The base classes come from the TensorRT module in use, so the classes are made on demand."""

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, fields: dict[str, float]) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = kind.name, VERSION, NAMESPACE
            self.num_outputs, self.fields = kind.outputs, fields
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
            return kind.output_types(trt, input_types)

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
            return _output_shapes(trt, kind, self.fields, inputs, expr_builder)

        def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            # Only tensors up to `pos` may be looked at, so the first of the model's own type sets it for the rest.
            offered, wanted = in_out[pos].desc, kind.types[pos]
            if wanted is None:
                wanted = torch_dtype(in_out[kind.types.index(None)].desc.type)
                if wanted not in (torch.float32, torch.float16, torch.bfloat16):
                    return False
            return bool(offered.format == trt.TensorFormat.LINEAR and torch_dtype(offered.type) == wanted)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            if len(inputs) + len(outputs) != len(kind.types):
                raise ValueError(f"{kind.name} does not take {len(inputs)} inputs")

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Nothing depends on shapes before the launch."""

        def set_tactic(self, tactic: int) -> None:
            """There is only the default one."""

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
            with on_stream(stream):
                _launch(kind, self.fields, *sides)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = kind.name, VERSION, NAMESPACE
            self._template = Plugin(kind.fields)
            self.field_names = self._template.get_fields_to_serialize()

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            """Called with the node's attributes at build time, and with the serialised fields at load."""
            return Plugin(kind.fields | {field.name: float(field.data[0]) for field in fields})

    return Creator()


def _launch(kind: Kind, fields: dict[str, float], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    if len(inputs) + len(outputs) < len(kind.types):  # release 0.1.0 left the norm's weight out if there was none
        inputs, fields = [*inputs, inputs[0]], fields | {"epsilon": 0.0}
    for before, after in zip(inputs, outputs, strict=False) if kind is WRITE else ():
        if before.data_ptr() != after.data_ptr():
            CacheCopies.count += 1
            log.debug("TensorRT has given a cache two addresses, so it is copied.")
            after.copy_(before)
    launches.run(kind.plan(fields, [tensor.shape for tensor in inputs]), inputs, outputs)


def _tensor_at(address: int, description: Any) -> Tensor:
    dtype, shape = torch_dtype(description.type), tuple(description.dims)
    assert dtype is not None
    return device_bytes(address, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def device_bytes(address: int, size: int) -> Tensor:
    """GPU memory as a tensor, with no copy and no synchronisation."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def on_stream(handle: int) -> AbstractContextManager[Any]:
    return torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream())
