"""How each operation of the torch definition is spelled in ONNX."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir import Value

from dflash_trt.bundle.builder import DOMAIN, END, FLOAT, KV_INJECT, OPSET, Builder
from dflash_trt.bundle.graphs import ONNX_TYPES
from dflash_trt.models import ops
from dflash_trt.models.settings import StackSettings


def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = g.op("MatMul", x, weight)  # matrices are stored transposed
    return product if bias is None else g.op("Add", product, bias)


def rms_norm(g: Builder, x: Value, weight: Value, epsilon: float) -> Value:
    return g.cast(g.op("RMSNormalization", g.cast(x, FLOAT), weight, axis=-1, epsilon=epsilon), x.dtype)


def rope(g: Builder, x: Value, cos: Value, sin: Value) -> Value:
    return g.swap_heads(g.op("RotaryEmbedding", g.swap_heads(x), cos, sin))


def attention(g: Builder, query: Value, key_cache: Value, value_cache: Value, mask: Value) -> Value:
    keys, values = (g.slice(cache, 2, 0, g.size(mask, 3)) for cache in (key_cache, value_cache))
    return g.reshape(g.swap_heads(g.op("Attention", g.swap_heads(query), keys, values, mask)), 0, 0, -1)


def kv_inject(g: Builder, *arguments: Any) -> list[Value]:
    *inputs, epsilon = arguments
    # TensorRT prefers a plugin to a function of the same name only if the node has these two attributes.
    attributes = {"epsilon": epsilon, "plugin_namespace": "", "plugin_version": "1"}
    return g.node(KV_INJECT, [x for x in inputs if x is not None], 2, DOMAIN, **attributes)


def kv_inject_function(settings: StackSettings, dtype: ir.DataType) -> ir.Function:
    """The body that runs wherever the plugin does not."""
    names = ["key_cache", "value_cache", "key", "value", "cos", "sin", "position", *["norm_weight"] * settings.qk_norm]
    types = {"position": ir.DataType.INT64, "norm_weight": FLOAT}
    inputs = [ir.val(name, types.get(name, dtype)) for name in names]
    key_cache, value_cache, key, value, cos, sin, position = inputs[:7]
    g = Builder()
    if settings.qk_norm:
        key = rms_norm(g, key, inputs[7], settings.norm_epsilon)
    outputs = [
        g.op("TensorScatter", cache, g.swap_heads(rows), position, axis=-2)
        for cache, rows in ((key_cache, rope(g, key, cos, sin)), (value_cache, value))
    ]
    body = ir.Graph(inputs, outputs, nodes=g.nodes, opset_imports={"": OPSET})
    kinds = {"epsilon": ir.AttributeType.FLOAT} | dict.fromkeys(
        ["plugin_namespace", "plugin_version"], ir.AttributeType.STRING
    )
    return ir.Function(DOMAIN, KV_INJECT, graph=body, attributes=[ir.Attr(n, kind, None) for n, kind in kinds.items()])


def take_rows(g: Builder, x: Value, rows: Value) -> Value:
    shape = g.op("Concat", g.constant([1, 1]), g.size(x, 2), axis=0)
    return g.op("GatherElements", x, g.op("Expand", g.unsqueeze(rows, 2), shape), axis=1)


def take_columns(g: Builder, x: Value, columns: Value) -> Value:
    shape = g.op("Concat", g.constant([1]), g.size(x, 1), g.constant([1]), axis=0)
    indices = g.op("Expand", g.unsqueeze(columns, 1), shape)
    # Older TensorRT gathers no booleans.
    return g.cast(g.op("GatherElements", g.cast(x, ir.DataType.INT32), indices, axis=2), x.dtype)


def shift_rows(g: Builder, x: Value, by: int) -> Value:
    # Padding is not implemented for every dtype everywhere.
    padded = g.op("Pad", g.cast(x, FLOAT), g.constant([0, by, 0, 0, 0, 0, 0, 0]))
    return g.cast(g.slice(padded, 1, 0, -by), x.dtype)


def index(g: Builder, x: Value | Sequence[Value], key: Any) -> Value:
    """Picking one of several results, or indexing a tensor with slices and None."""
    if not isinstance(x, Value):
        return x[int(key)]
    parts = key if isinstance(key, tuple) else (key,)
    for axis, part in enumerate(part for part in parts if part is not None):
        if part != slice(None):
            x = g.slice(x, axis, part.start or 0, END if part.stop is None else part.stop)
    new_axes = [axis for axis, part in enumerate(parts) if part is None]
    return g.unsqueeze(x, *new_axes) if new_axes else x


def binary(kind: str, g: Builder, left: Value, right: Value | float) -> Value:
    return g.op(kind, left, right if isinstance(right, Value) else g.constant(right, left.dtype))


def clamp(g: Builder, x: Value, min: int | None = None, max: Value | int | None = None) -> Value:
    x = x if min is None else binary("Max", g, x, min)
    return x if max is None else binary("Min", g, x, max)


_BINARY = {
    operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.and_: "And", operator.or_: "Or",
    operator.lt: "Less", operator.gt: "Greater", operator.ge: "GreaterOrEqual",
}  # fmt: skip

SPELLINGS: dict[Any, Callable[..., Any]] = {
    ops.linear: linear,
    ops.rms_norm: rms_norm,
    ops.rope: rope,
    ops.attention: attention,
    ops.kv_inject: kv_inject,
    ops.take_rows: take_rows,
    ops.take_columns: take_columns,
    ops.shift_rows: shift_rows,
    ops.split: Builder.split,
    ops.cast: lambda g, x, dtype: g.cast(x, ONNX_TYPES[dtype]),
    ops.group: lambda g, x, count, size: g.reshape(x, 0, 0, count, size),
    ops.ungroup: lambda g, x: g.reshape(x, 0, 0, -1),
    ops.row_numbers: lambda g, x: g.count_up(x, 1),
    ops.row_count: lambda g, x: g.size(x, 1),
    F.silu: lambda g, x, inplace: g.op("Mul", x, g.op("Sigmoid", x)),
    torch.cos: lambda g, x: g.op("Cos", x),
    torch.sin: lambda g, x: g.op("Sin", x),
    torch.cat: lambda g, parts, dim: g.op("Concat", *parts, axis=dim),
    torch.where: lambda g, condition, a, b: g.op("Where", condition, a, b, dtype=a.dtype),
    torch.clamp: clamp,
    operator.getitem: index,
    **{function: partial(binary, kind) for function, kind in _BINARY.items()},
}
