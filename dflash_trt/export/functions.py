"""The bodies of our ONNX functions, which run wherever a plugin does not."""

from typing import Any

import onnx_ir as ir

from dflash_trt.bundle.builder import DOMAIN, FLOAT, KV_INJECT, OPSET, Builder
from dflash_trt.bundle.nodes import named_inputs, spec_of


def function_for(call: ir.Node) -> ir.Function:
    """The body of `KvWrite` or `KvInject`. It suits every call in the graph, since they differ only in their masks."""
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
    body = ir.Graph(list(inputs.values()), outputs, nodes=g.nodes, opset_imports={"": OPSET})
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in call.attributes.items()]
    return ir.Function(DOMAIN, call.op_type, graph=body, attributes=attributes)
