"""Widening fp4, for which ONNX Runtime has no kernel. Twice each value is a whole number, so int8 holds it exactly."""

import onnx_ir as ir

from dflash_trt.base.onnx_builder import Builder
from dflash_trt.quant.kinds import FP4
from dflash_trt.quant.packed import FP4_VALUES
from dflash_trt.quant.stored_matrix import CODE_TYPES, retyped

_DOUBLED = [[int(2 * FP4_VALUES[half]) for half in (byte & 15, byte >> 4)] for byte in range(256)]


def widen_fp4(model: ir.Model) -> None:
    """Turn fp4 codes into int8. The added nodes have constant inputs, so they run once, as the session starts."""
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        g, (codes, scale) = Builder(), node.inputs
        if codes and scale and codes.shape and codes.dtype == CODE_TYPES[FP4.name]:
            pairs = g.cast(retyped(model.graph, codes, ir.DataType.UINT8), ir.DataType.INT32)
            doubled = g.op("Gather", g.constant(_DOUBLED, ir.DataType.INT8), pairs, axis=0)
            node.replace_input_with(0, g.reshape(doubled, *codes.shape.numpy()))
            node.replace_input_with(1, g.op("Mul", scale, g.constant(0.5, scale.dtype)))
            model.graph.insert_before(node, g.nodes)
