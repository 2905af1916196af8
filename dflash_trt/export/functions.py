"""The bodies of our ONNX functions, which run wherever a plugin does not."""

from typing import Any

import onnx_ir as ir

from dflash_trt.bundle.builder import DOMAIN, EXPERTS, FLOAT, INT64, KV_INJECT, OPSET, Builder
from dflash_trt.bundle.nodes import expert_sizes, named_inputs, spec_of


def function_for(call: ir.Node) -> ir.Function:
    """It suits every call of that function in the graph, since they differ only in their inputs."""
    body = _experts_body(call) if call.op_type == EXPERTS else _attention_body(call)
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in call.attributes.items()]
    return ir.Function(DOMAIN, call.op_type, graph=body, attributes=attributes)


def _experts_body(call: ir.Node) -> ir.Graph:
    """With products and sums in place of MatMul, for which TensorRT would copy the weights of every row's experts."""
    sizes, g = expert_sizes(call), Builder()
    assert call.inputs[0] is not None and call.inputs[0].shape is not None
    dtype, hidden = call.inputs[0].dtype, int(str(call.inputs[0].shape[1]))
    x, gate_up, down = (ir.val(name, dtype) for name in ("x", "gate_up", "down"))
    scores = ir.val("scores", FLOAT)
    best, chosen = g.node("TopK", [scores, g.constant([sizes.chosen])], 2, axis=-1)
    chosen.dtype = INT64

    def product(rows: ir.Value, stack: ir.Value, inputs: int) -> ir.Value:
        """rows [N, k or 1, 1, inputs] -> [N, k, outputs]. The sum is in float32, as a matrix product's would be."""
        matrices = g.op("Gather", g.reshape(stack, sizes.count, -1, inputs), chosen, axis=0)
        terms = g.op("Mul", g.cast(rows, FLOAT), g.cast(matrices, FLOAT))
        return g.op("ReduceSum", terms, g.constant([-1]), keepdims=0)

    pairs = g.reshape(product(g.unsqueeze(x, 1, 2), gate_up, hidden), 0, 0, sizes.width, 2)
    gate, up = g.split(pairs, [1, 1])
    inner = g.reshape(g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up), 0, 0, 1, sizes.width)
    weighted = g.op("Mul", product(inner, down, sizes.width), g.unsqueeze(g.op("Softmax", best, axis=-1), 2))
    result = g.cast(g.op("ReduceSum", weighted, g.constant([1]), keepdims=0), dtype)
    return ir.Graph([x, scores, gate_up, down], [result], nodes=g.nodes, opset_imports={"": OPSET})


def _attention_body(call: ir.Node) -> ir.Graph:
    """That of `KvWrite` or `KvInject`."""
    spec, given = spec_of(call), named_inputs(call)
    inputs = {name: ir.val(name, value.dtype) for name, value in given.items()}
    dtype, g = inputs["key"].dtype, Builder()
    assert given["cos"].shape is not None and given["key"].shape is not None
    turned = 2 * int(str(given["cos"].shape[2]))
    partial_rotation: dict[str, Any] = (
        {"rotary_embedding_dim": turned} if turned < int(str(given["key"].shape[3])) else {}
    )

    def prepared(name: str, prefix: str, scale: float = 1) -> ir.Value:
        """[B, S, heads, d] -> [B, heads, S, d], normed and rotated."""
        x = inputs[name]
        if spec.epsilon:
            x = g.op("RMSNormalization", g.cast(x, FLOAT), inputs[f"{name}_norm"], axis=-1, epsilon=spec.epsilon)
        if scale != 1:
            x = g.op("Mul", g.cast(x, FLOAT), g.constant(scale, FLOAT))
        x = g.heads_first(g.cast(x, dtype))
        return g.op("RotaryEmbedding", x, inputs[f"{prefix}cos"], inputs[f"{prefix}sin"], **partial_rotation)

    outputs = [
        g.op("TensorScatter", inputs["key_cache"], prepared("key", ""), inputs["first_row"], axis=-2),
        g.op("TensorScatter", inputs["value_cache"], g.heads_first(inputs["value"]), inputs["first_row"], axis=-2),
    ]
    if call.op_type == KV_INJECT:
        # TensorRT would round the scale to a half-precision type, so there the queries are scaled in float32.
        early, late = (1.0, spec.scale) if dtype == FLOAT else (spec.scale, 1.0)
        keys, values = (g.slice(cache, 2, 0, g.size(inputs["mask"], 3)) for cache in outputs)
        attended = g.op("Attention", prepared("query", "query_", early), keys, values, inputs["mask"], scale=late)
        outputs.append(g.heads_first(attended))
    return ir.Graph(list(inputs.values()), outputs, nodes=g.nodes, opset_imports={"": OPSET})
