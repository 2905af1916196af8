"""Our own ONNX nodes: how each is written as a function, and what TensorRT is given in its place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import DOMAIN, ONNX_TYPES, Builder
from dflash_trt.ops.launch import Kernel, Machine


@dataclass(frozen=True)
class Lowering:
    """What a graph is being prepared for."""

    dtype: ir.DataType
    hidden_size: int
    machine: Machine
    plugin_attributes: Mapping[str, Any] | None  # which make TensorRT take a node for a plugin. None without plugins
    block_tables: Mapping[ir.Value, ir.Value]  # for each cache of keys that is a pool
    has_int8_pages: bool

    def plugin(self, g: Builder, kernel: Kernel[Any], spec: Any, **given: ir.Value) -> list[ir.Value]:
        assert self.plugin_attributes is not None
        attributes = {**self.plugin_attributes, **kernel.fields(spec, self.machine)}
        inputs = [given[name] for name in kernel.inputs]
        outputs = g.node(kernel.name, inputs, len(kernel.outputs), DOMAIN, **attributes)
        for value, dtype in zip(outputs, kernel.outputs.values(), strict=True):
            value.dtype = ONNX_TYPES[dtype] if dtype else self.dtype
        return outputs


@dataclass(frozen=True)
class Node:
    name: str
    body: Callable[[ir.Node], ir.Graph]  # in standard operators. It suits every call in a graph
    for_tensorrt: Callable[[Builder, ir.Node, Lowering], list[ir.Value] | None]  # None leaves it to the body
    state_outputs: int = 0  # how many of its first outputs are state, written in place
    gives_update: bool = False  # as its last output, for the commit

    def function(self, call: ir.Node) -> ir.Function:
        attributes = [ir.Attr(name, attribute.type, None) for name, attribute in call.attributes.items()]
        return ir.Function(DOMAIN, self.name, graph=self.body(call), attributes=attributes)


def named(node: ir.Node, names: tuple[str, ...]) -> dict[str, ir.Value]:
    return {name: value for name, value in zip(names, node.inputs, strict=False) if value is not None}


def traced_size(value: ir.Value, axis: int) -> int:
    assert value.shape is not None
    return int(str(value.shape[axis]))
