"""Attention whose result for a row has the same bits whatever else is in the step.

ONNX Runtime's integer kernels round the activations, which turns a difference in the last bit into one of
half a logit. Its own Attention sums a lone row, and a tree's scattered rows, in another order than a
chain's, so speculation would change the text. Its GEMMs of two rows or more add term by term,
and a masked term adds exactly nothing.
"""

import onnx_ir as ir
from onnx_ir import Value
from onnx_ir.passes.common import InlinePass, NameFixPass

from dflash_trt.base.onnx_builder import FLOAT, Builder
from dflash_trt.models.settings import StackSettings

# A GEMM's sum starts anew at multiples of this, so a tree's rows must not lie on both sides of one.
SUM_BLOCK = 128


def make_steady(model: ir.Model, stack: StackSettings) -> None:
    InlinePass()(model)
    g = Builder()  # one for all layers, which then share what they make of the mask
    for node in [node for node in model.graph if node.op_type == "Attention"]:
        made = len(g.nodes)
        scale = node.attributes.get_float("scale", stack.head_size**-0.5)
        result = _attention(g, stack, scale, *(value for value in node.inputs if value is not None))
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes[made:], node.outputs, [result])
    NameFixPass()(model)


def _attention(
    g: Builder, stack: StackSettings, scale: float, query: Value, key: Value, value: Value, mask: Value
) -> Value:
    # Heads that share keys become rows of one head, so even a plain step has several.
    rows = g.reshape(query, 0, stack.kv_heads, -1, stack.head_size)
    bias = g.op("Where", mask, g.constant(0, FLOAT), g.constant(-1e30, FLOAT), dtype=FLOAT)
    bias = g.op("Tile", bias, g.constant([1, 1, stack.heads // stack.kv_heads, 1]))
    scores = g.op("MatMul", rows, g.op("Transpose", key, perm=(0, 1, 3, 2)))
    scores = g.op("Add", g.op("Mul", scores, g.constant(scale, FLOAT)), bias)
    weights = g.op("Exp", g.op("Sub", scores, g.op("ReduceMax", scores, g.constant([-1]))))
    # The softmax's sum as a GEMM too, with two columns since a single one takes another kernel.
    ones = g.op("Expand", g.constant(1, FLOAT), g.op("Concat", g.size(mask, 3), g.constant([2]), axis=0))
    total = g.slice(g.op("MatMul", weights, ones), 3, 0, 1)
    return g.reshape(g.op("Div", g.op("MatMul", weights, value), total), 0, stack.heads, -1, stack.head_size)
