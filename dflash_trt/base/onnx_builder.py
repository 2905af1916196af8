"""A terse way to write ONNX nodes, for function bodies and for rewriting a graph to suit a backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

OPSET = 24
DOMAIN = "dflash"
INT32, INT64, FLOAT = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
ONNX_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.int32: ir.DataType.INT32,
    torch.int64: ir.DataType.INT64,
    torch.bool: ir.DataType.BOOL,
}


class Builder:
    """A list of new nodes that tracks their dtypes. Asking for the same node twice gives the first one."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self._made: dict[object, ir.Value] = {}

    def node(
        self, kind: str, inputs: Sequence[ir.Value], outputs: int, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        self.nodes.append(node)
        for output in node.outputs:
            if inputs and inputs[0].dtype is not None:
                output.dtype = inputs[0].dtype
        return list(node.outputs)

    def op(self, kind: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """Add a node and give its one output, which has the first input's dtype unless `dtype` is stated."""
        key = (kind, tuple(map(id, inputs)), repr(attributes))
        if key not in self._made:
            self._made[key] = self.node(kind, inputs, 1, **attributes)[0]
            if dtype:
                self._made[key].dtype = dtype
        return self._made[key]

    def constant(self, value: Any, dtype: ir.DataType | None = INT64) -> ir.Value:
        assert dtype is not None
        key = (repr(value), dtype)
        if key not in self._made:
            self._made[key] = self.node("Constant", [], 1, value=ir.tensor(np.array(value, dtype.numpy())))[0]
            self._made[key].dtype = dtype
        return self._made[key]

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return x if x.dtype == dtype else self.op("Cast", x, dtype=dtype, to=int(dtype))

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        """Reshape x, where a size of 0 keeps that axis as it is."""
        return self.op("Reshape", x, self.constant(list(shape)))

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Unsqueeze", x, self.constant(list(axes)))

    def slice(self, x: ir.Value, axis: int, start: int, end: int | ir.Value) -> ir.Value:
        ends = self.constant([end]) if isinstance(end, int) else end
        return self.op("Slice", x, self.constant([start]), ends, self.constant([axis]))

    def split(self, x: ir.Value, sizes: Sequence[int]) -> list[ir.Value]:
        return self.node("Split", [x, self.constant(list(sizes))], len(sizes), axis=-1)

    def sum(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("ReduceSum", x, self.constant([axis]), keepdims=0)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """Give the length of one axis, as a vector of one element."""
        return self.slice(self.op("Shape", x, dtype=INT64), 0, axis, axis + 1)

    def heads_first(self, x: ir.Value) -> ir.Value:
        """Transpose [B, S, heads, d] to [B, heads, S, d]."""
        return self.op("Transpose", x, perm=(0, 2, 1, 3))
