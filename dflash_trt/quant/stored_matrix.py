"""A quantised matrix in a graph: the nodes that expand it, and how a backend finds what is behind them."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import Builder
from dflash_trt.quant.kinds import KINDS, Kind

CODE_TYPES = {name: ir.DataType[kind.onnx_type] for name, kind in KINDS.items()}
KINDS_OF_CODES = {int(onnx_type): kind for kind, onnx_type in CODE_TYPES.items()}
CODES, SCALE, ZERO = ".codes", ".scale", ".zero"


@dataclass(frozen=True)
class StoredMatrix:
    """A quantised matrix's initializers. Scales and zeros lie as the codes do, but one scale per output is 1-D."""

    codes: ir.Value
    scale: ir.Value
    zero: ir.Value | None
    inputs_axis: int

    @classmethod
    def behind(cls, graph: ir.Graph, stack: ir.Value) -> "StoredMatrix | None":
        """Find the initializers behind a stack of experts. Give None if it is not quantised."""
        codes, scale, zero = (graph.initializers.get(f"{stack.name}{suffix}") for suffix in (CODES, SCALE, ZERO))
        return cls(codes, scale, zero, inputs_axis=1) if codes and scale else None

    @property
    def kind(self) -> Kind:
        return KINDS[KINDS_OF_CODES[int(self.codes.dtype or 0)]]

    @property
    def groups(self) -> int:
        shape = _shape(self.scale)
        return 1 if len(shape) == 1 else shape[self.inputs_axis]

    @property
    def group_size(self) -> int | None:
        return None if len(_shape(self.scale)) == 1 else _shape(self.codes)[self.inputs_axis] // self.groups

    def scaled(self, g: Builder) -> ir.Value:
        """Give the codes times their scales, which are the weights if there are no zeros."""
        layout: dict[str, Any] = {"axis": 1 - self.inputs_axis}
        if self.group_size:
            layout = {"axis": self.inputs_axis, "block_size": self.group_size}
        return g.op("DequantizeLinear", self.codes, self.scale, dtype=self.scale.dtype, **layout)

    def offsets(self, g: Builder) -> ir.Value:
        """Give what is still to be taken from each group of `scaled`. TensorRT's DequantizeLinear takes no zeros."""
        assert self.zero is not None
        return g.op("Mul", self.zero, self.scale)

    def stack(self, g: Builder) -> ir.Value:
        """Give the weights [rows, inputs] of a stack of experts."""
        if self.zero is None:
            return self.scaled(g)
        grouped = g.reshape(self.scaled(g), 0, self.groups, -1)
        return g.reshape(g.op("Sub", grouped, g.unsqueeze(self.offsets(g), 2)), 0, -1)

    def group_sums(self, g: Builder, x: ir.Value, rank: int) -> ir.Value:
        """Sum x [..., inputs] into [..., groups], which is all that the offsets see of it."""
        grouped = g.reshape(x, *[0] * (rank - 1), self.groups, self.group_size or -1)
        return g.op("ReduceSum", grouped, g.constant([-1]), keepdims=0)


def retyped(graph: ir.Graph, stored: ir.Value, dtype: ir.DataType, *shape: int) -> ir.Value:
    """Register the bytes of an initializer in the weights' file as a tensor of another type."""
    data: Any = stored.const_value
    name, dims = f"{stored.name}.{dtype.name.lower()}", ir.Shape(shape or [data.length // int(dtype.itemsize)])
    tensor = ir.ExternalTensor(data.location, data.offset, data.length, dtype, shape=dims, name=name)
    graph.register_initializer(value := ir.Value(name=name, shape=dims, type=ir.TensorType(dtype), const_value=tensor))
    return value


def _shape(initializer: ir.Value) -> tuple[int, ...]:
    assert initializer.shape is not None
    return initializer.shape.numpy()
