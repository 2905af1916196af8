"""Spelling out, in basic operators, those that TensorRT parses only from 10.15."""

import onnx_ir as ir
from onnx_ir import Value

from dflash_trt.base.onnx_builder import FLOAT, Builder
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.tower import TowerSettings

_MASKED = -1e30
Stack = StackSettings | TowerSettings


def _rms_normalization(g: Builder, node: ir.Node, stack: Stack, x: Value, weight: Value) -> Value:
    mean = g.op("ReduceMean", g.op("Mul", x, x), g.constant([-1]), keepdims=1)
    size = g.op("Sqrt", g.op("Add", mean, g.constant(node.attributes["epsilon"].value, FLOAT)))
    return g.op("Mul", g.op("Div", x, size), weight)


def _rotary_embedding(g: Builder, node: ir.Node, stack: Stack, x: Value, cos: Value, sin: Value) -> Value:
    first, second = g.split(x, [stack.head_size // 2] * 2)
    cos, sin = g.unsqueeze(cos, 1), g.unsqueeze(sin, 1)
    left = g.op("Sub", g.op("Mul", first, cos), g.op("Mul", second, sin))
    return g.op("Concat", left, g.op("Add", g.op("Mul", second, cos), g.op("Mul", first, sin)), axis=-1)


def _attention(
    g: Builder, node: ir.Node, stack: Stack, query: Value, key: Value, value: Value, mask: Value | None = None
) -> Value:
    # Heads that share keys get an axis of their own, over which the keys broadcast.
    size = stack.head_size if mask or query.dtype == FLOAT else -(-stack.head_size // 16) * 16  # as `all_to_all` pads
    query = g.op("Mul", query, g.constant(node.attributes.get_float("scale", stack.head_size**-0.5), query.dtype))
    query = g.reshape(query, 0, stack.kv_heads, stack.heads // stack.kv_heads, -1, size)
    scores = g.op("MatMul", query, g.unsqueeze(g.op("Transpose", key, perm=(0, 1, 3, 2)), 2))
    scores = g.cast(scores, FLOAT)
    if mask:
        scores = g.op("Where", g.unsqueeze(mask, 1), scores, g.constant(_MASKED, FLOAT), dtype=FLOAT)
    weights = g.cast(g.op("Softmax", scores, axis=-1), query.dtype)
    return g.reshape(g.op("MatMul", weights, g.unsqueeze(value, 2)), 0, stack.heads, -1, size)


def lower(graph: ir.Graph, stack: Stack, dtype: ir.DataType) -> None:
    """Replace the newer operators in a graph. Those releases need the plugin, which leaves just the norms to lower.

    The other two operators are in graphs of format 1, whose KvInject was only the write. A tower has attention too.
    """
    for node in list(graph):
        g, inputs = Builder(), [value for value in node.inputs if value is not None]
        if node.op_type == "RMSNormalization":
            result = _rms_normalization(g, node, stack, *inputs)
        elif node.op_type == "RotaryEmbedding":
            result = _rotary_embedding(g, node, stack, *inputs)
        elif node.op_type == "Attention":
            inputs[0].dtype = dtype
            result = _attention(g, node, stack, *inputs)
        else:
            continue
        ir.convenience.replace_nodes_and_values(graph, node, [node], g.nodes, node.outputs, [result])
