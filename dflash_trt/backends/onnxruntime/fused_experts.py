"""Putting ONNX Runtime's own operators in place of `Experts`, whose body would copy the weights for every row."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import FLOAT, Builder
from dflash_trt.ops.experts.graph import EXPERTS_NODE, expert_inputs, expert_sizes
from dflash_trt.ops.experts.sizes import ExpertSizes
from dflash_trt.quant.kinds import INT4, INT8
from dflash_trt.quant.stored_matrix import StoredMatrix, retyped

_MICROSOFT = "com.microsoft"
_UINT8 = ir.DataType.UINT8
_STACKS = ("gate_up", "down")
_LEAST_SHARE, _NOT_CHOSEN = 1e-30, -1e4


def fuse_experts(model: ir.Model, hidden_size: int) -> None:
    model.opset_imports[_MICROSOFT] = 1
    for node in [node for node in model.graph if node.op_type == EXPERTS_NODE]:
        g, sizes, given = Builder(), expert_sizes(node), expert_inputs(node)
        if sizes.activation == "gelu":  # which they have only for CUDA
            continue
        shapes = [(sizes.count, 2 * sizes.width, hidden_size), (sizes.count, hidden_size, sizes.width)]
        biases = [given.get(f"{name}_bias") for name in _STACKS]
        biases = [bias and g.reshape(g.cast(bias, FLOAT), sizes.count, -1) for bias in biases]
        inputs: list[Any] = [g.op("Cast", given["x"], dtype=FLOAT, to=int(FLOAT)), _scores(g, given, sizes)]

        first, second = (StoredMatrix.behind(model.graph, given[name]) for name in _STACKS)
        if first and second and _suit_qmoe(first, second):
            group = min(first.group_size or 0, second.group_size or 0)
            parts = [_quantised(g, model.graph, *stack, group) for stack in zip((first, second), shapes, strict=True)]
            inputs += [*parts[0][:2], biases[0], *parts[1][:2], biases[1], None, None, None, parts[0][2], parts[1][2]]
            layout = {"expert_weight_bits": first.kind.bits} | ({"block_size": group} if group else {})
            (mixed,) = g.node("QMoE", inputs, 1, _MICROSOFT, **_settings(sizes), **layout)
        else:
            for name, shape, bias in zip(_STACKS, shapes, biases, strict=True):
                inputs += [g.reshape(g.op("Cast", given[name], to=int(FLOAT)), *shape), bias]
            (mixed,) = g.node("MoE", inputs, 1, _MICROSOFT, **_settings(sizes))
        all_shares = g.op("ReduceSum", given["shares"], g.constant([1]))
        result = g.cast(g.op("Mul", mixed, all_shares), node.outputs[0].dtype)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, [result])


def _scores(g: Builder, given: Mapping[str, ir.Value], sizes: ExpertSizes) -> ir.Value:
    """Give scores from which ONNX Runtime's own routing makes our choices, with shares that add up to 1."""
    shape = g.op("Concat", g.size(given["x"], 0), g.constant([sizes.count]), axis=0)
    logs = g.op("Log", g.op("Max", given["shares"], g.constant(_LEAST_SHARE, FLOAT)))
    return g.op("ScatterElements", g.op("Expand", g.constant(_NOT_CHOSEN, FLOAT), shape), given["chosen"], logs, axis=1)


def _settings(sizes: ExpertSizes) -> dict[str, Any]:
    """Give the node's attributes. Fusion 1 alternates gate and up rows. The gate is a·sigmoid(alpha·a)·(b + beta)."""
    settings: dict[str, Any] = {"k": sizes.chosen, "normalize_routing_weights": 1, "swiglu_fusion": 1}
    settings |= {"activation_type": "swiglu", "activation_alpha": sizes.alpha, "activation_beta": 0.0}
    return settings | ({"activation_beta": 1.0, "swiglu_limit": sizes.limit} if sizes.activation == "clamped" else {})


def _suit_qmoe(first: StoredMatrix, second: StoredMatrix) -> bool:
    """Whether QMoE suits both stacks. It has no kernel for floats, and rounds activations for grouped 8-bit weights."""
    has_whole_rows = not first.group_size and not second.group_size
    return first.kind == second.kind and (first.kind is INT4 or (first.kind is INT8 and has_whole_rows))


def _quantised(
    g: Builder, graph: ir.Graph, stack: StoredMatrix, shape: tuple[int, int, int], group: int
) -> list[ir.Value | None]:
    """Give a stack's codes, scales and zeros as QMoE takes them. `group` is 0 if each row has one scale."""
    experts, outputs, _ = shape
    scale = g.cast(stack.scale, FLOAT)
    # It takes unsigned codes around the middle of their range, which differ from signed ones in the top bit.
    top_bits = g.constant(stack.kind.top_bits, _UINT8)
    codes = g.op("BitwiseXor", retyped(graph, stack.codes, _UINT8), top_bits)
    codes = g.reshape(codes, experts, outputs, -1)
    if not stack.group_size:
        return [codes, g.reshape(scale, experts, outputs), None]

    def regrouped(by_group: ir.Value) -> ir.Value:
        """Repeat a larger group's values, since both stacks must have one size of group."""
        repeats = g.constant([1, 1, (stack.group_size or 0) // group])
        return g.reshape(g.op("Tile", g.unsqueeze(by_group, 2), repeats), experts, outputs, -1)

    if stack.zero is None:
        return [codes, regrouped(scale), None]
    zero = g.op("Add", regrouped(g.cast(stack.zero, FLOAT)), g.constant(8, FLOAT))
    even = g.op("Pad", zero, g.constant([0, 0, 0, 0, 0, shape[2] // group % 2]))  # since two go into a byte
    halves = g.op("Mul", g.reshape(even, 0, 0, -1, 2), g.constant([1, 16], FLOAT))
    return [codes, regrouped(scale), g.cast(g.op("ReduceSum", halves, g.constant([-1]), keepdims=0), _UINT8)]
