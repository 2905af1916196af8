"""`dflash::KvInject` as a TensorRT IPluginV3, updating the caches in place with the Triton kernel.

Inputs: key cache, value cache, key, value, cos, sin, position, and the K-norm's weight if there is one.
Outputs: the two caches, aliased to their inputs.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_trt.bundle.dtypes import torch_dtype
from dflash_trt.errors import DFlashError

NAME, VERSION, NAMESPACE = "KvInject", "1", ""
POSITION, NORM_WEIGHT = 6, 7


@cache  # which also keeps the creator alive: the registry holds only a pointer
def register(trt: Any) -> Any:
    """Register the creator, as is needed both before parsing and before loading an engine."""
    if trt.__name__ == "tensorrt_rtx":  # it would abort the process
        raise DFlashError("TensorRT-RTX takes no plugins. Use --kv-inject native, or install full TensorRT.")
    if not find_spec("triton"):
        raise DFlashError(
            "The KvInject plugin needs Triton. Run `pip install triton`, or build with --kv-inject native."
        )
    creator = _creator_class(trt, _plugin_class(trt))()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise DFlashError(f"Another library has registered a plugin named {NAME}. Build with --kv-inject native.")
    return creator


def _plugin_class(trt: Any) -> Any:
    """The base classes come from the TensorRT module in use, so the classes are made on demand."""

    class KvInject(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuildV2, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, epsilon: float) -> None:
            for base in KvInject.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.num_outputs = 2
            self.epsilon = epsilon
            # TensorRT keeps pointers into all three.
            self._data = np.array([epsilon], np.float32)
            self._field = trt.PluginField("epsilon", self._data, trt.PluginFieldType.FLOAT32)
            self._fields = trt.PluginFieldCollection([self._field])

        def get_capability_interface(self, kind: Any) -> "KvInject":
            return self

        def clone(self) -> "KvInject":
            return KvInject(self.epsilon)

        def attach_to_context(self, context: Any) -> "KvInject":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [input_types[0], input_types[1]]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
            return [trt.DimsExprs(inputs[0]), trt.DimsExprs(inputs[1])]

        def get_aliased_input(self, output_index: int) -> int:
            return output_index

        def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            offered, caches = in_out[pos].desc, in_out[0].desc
            special = {POSITION: trt.DataType.INT64, NORM_WEIGHT: trt.DataType.FLOAT} if pos < num_inputs else {}
            is_float = caches.type in (trt.DataType.FLOAT, trt.DataType.HALF, trt.DataType.BF16)
            return bool(
                is_float and offered.format == trt.TensorFormat.LINEAR and offered.type == special.get(pos, caches.type)
            )

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            if len(inputs) not in (NORM_WEIGHT, NORM_WEIGHT + 1):
                raise ValueError(f"{NAME} takes 7 or 8 inputs, not {len(inputs)}")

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
            _launch(
                list(map(_tensor_at, inputs, input_desc)),
                list(map(_tensor_at, outputs, output_desc)),
                self.epsilon,
                stream,
            )

    return KvInject


def _creator_class(trt: Any, plugin: Any) -> Any:
    class KvInjectCreator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self._template = plugin(0.0)
            self.field_names = self._template.get_fields_to_serialize()

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            """Called with the node's attributes at build time, and with the serialised fields at load."""
            values = {field.name: field.data for field in fields}
            return plugin(float(values["epsilon"][0]))

    return KvInjectCreator


def _launch(inputs: list[Tensor], outputs: list[Tensor], epsilon: float, stream: int) -> None:
    from dflash_trt.kernels.kv_inject import kv_inject

    key, value, cos, sin, position = inputs[2:NORM_WEIGHT]
    weight = inputs[NORM_WEIGHT] if len(inputs) > NORM_WEIGHT else None
    with on_stream(stream):
        for before, after in zip(inputs, outputs, strict=False):
            if before.data_ptr() != after.data_ptr():  # TensorRT is free not to alias them
                after.copy_(before)
        kv_inject(outputs[0], outputs[1], key, value, cos, sin, position, weight, epsilon)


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
