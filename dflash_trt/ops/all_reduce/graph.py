"""`AllReduce` in ONNX. No bundle has it: only the graphs that a build writes for each rank."""

from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import OPSET, Builder
from dflash_trt.ops.nodes import Lowering, Node


def _body(call: ir.Node) -> ir.Graph:
    """Give the identity, since standard operators know of one rank only."""
    g, x = Builder(), ir.val("x")
    return ir.Graph([x], [g.op("Identity", x)], nodes=g.nodes, opset_imports={"": OPSET})


def _as_collective(g: Builder, node: ir.Node, lowering: Lowering) -> list[ir.Value]:
    assert node.inputs[0] is not None
    how: dict[str, Any] = {"collective_operation": "all_reduce", "reduce_op": "sum", "root": -1}
    return g.node("DistCollective", [node.inputs[0]], 1, **how, nb_rank=node.attributes["ranks"].as_int())


NODES = (Node("AllReduce", _body, _as_collective),)
