"""Putting ONNX Runtime's own operators in place of `Experts`, whose body would copy the weights for every row."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from dflash_trt.bundle.builder import EXPERTS, FLOAT, Builder
from dflash_trt.bundle.nodes import expert_inputs, expert_sizes

_MICROSOFT = "com.microsoft"
_UINT8 = ir.DataType.UINT8


def fuse_experts(model: ir.Model, hidden_size: int, quantization: str | None) -> None:
    model.opset_imports[_MICROSOFT] = 1
    for node in [node for node in model.graph if node.op_type == EXPERTS]:
        g, sizes = Builder(), expert_sizes(node)
        if sizes.activation == "gelu":  # which they have only for CUDA
            continue
        given = expert_inputs(node)
        x, scores, gate_up, down = (given[name] for name in ("x", "scores", "gate_up", "down"))
        stacks = [
            (gate_up, (sizes.count, 2 * sizes.width, hidden_size)),
            (down, (sizes.count, hidden_size, sizes.width)),
        ]
        # A fusion of 1 means that gate and up rows alternate. The alpha and beta make its activation SiLU(gate) * up.
        settings: dict[str, Any] = {"k": sizes.chosen, "normalize_routing_weights": 1, "swiglu_fusion": 1}
        settings |= {"activation_type": "swiglu", "activation_alpha": sizes.alpha, "activation_beta": 0.0}
        if sizes.activation == "clamped":
            settings |= {"activation_beta": 1.0, "swiglu_limit": sizes.limit}
        biases = [
            g.reshape(g.cast(given[name], FLOAT), sizes.count, -1) if name in given else None
            for name in ("gate_up_bias", "down_bias")
        ]
        dequantisers = [stack.producer() for stack, _ in stacks]
        if quantization in ("int8", "int4") and all(dequantisers):
            block = min(maker.attributes.get_int("block_size", 0) for maker in dequantisers if maker)
            first, second = (_codes_and_scales(g, model.graph, *stack, block) for stack in stacks)
            settings |= {"expert_weight_bits": 4, "block_size": block} if block else {"expert_weight_bits": 8}
        else:
            first, second = ([g.reshape(g.op("Cast", stack, to=int(FLOAT)), *shape)] for stack, shape in stacks)
        inputs: list[Any] = [g.op("Cast", x, dtype=FLOAT, to=int(FLOAT)), scores, *first, biases[0], *second, biases[1]]
        (mixed,) = g.node("QMoE" if len(first) == 2 else "MoE", inputs, 1, _MICROSOFT, **settings)
        result = g.cast(mixed, node.outputs[0].dtype)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, [result])
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _codes_and_scales(
    g: Builder, graph: ir.Graph, stack: ir.Value, shape: tuple[int, int, int], block: int
) -> list[ir.Value]:
    """What is behind a stack's DequantizeLinear, as QMoE takes it. `block` is 0 for int8, with a scale for each row."""
    dequantise: Any = stack.producer()
    signed, scale = dequantise.inputs
    stored, (experts, outputs, inputs) = signed.const_value, shape
    name, dims = f"{signed.name}.bytes", ir.Shape([experts, outputs, inputs // 2 if block else inputs])
    same_bytes = ir.ExternalTensor(stored.location, stored.offset, stored.length, _UINT8, shape=dims, name=name)
    graph.register_initializer(
        raw := ir.Value(name=name, shape=dims, type=ir.TensorType(_UINT8), const_value=same_bytes)
    )
    # It takes unsigned codes around the middle of their range, which differ from signed ones in the top bit.
    codes = g.op("BitwiseXor", raw, g.constant(0x88 if block else 0x80, _UINT8))
    scale = g.cast(scale, FLOAT)
    if not block:
        return [codes, g.reshape(scale, experts, outputs)]
    # Both stacks must have one size of block, so larger ones repeat their scales.
    repeats = dequantise.attributes["block_size"].as_int() // block
    repeated = g.op("Tile", g.unsqueeze(scale, 2), g.constant([1, 1, repeats]))
    return [codes, g.reshape(repeated, experts, outputs, -1)]
