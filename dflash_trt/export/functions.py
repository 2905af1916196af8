"""The bodies of our ONNX functions, which run wherever a plugin does not."""

from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import DOMAIN, EXPERTS, FLOAT, INT64, KV_INJECT, OPSET, Builder
from dflash_trt.bundle.expert_nodes import by_gathering, mixture
from dflash_trt.bundle.nodes import expert_inputs, expert_sizes, named_inputs, spec_of

SINK_CHANNELS = 16  # one would do, but fused attention takes heads whose size is a multiple of this


def function_for(call: ir.Node) -> ir.Function:
    """It suits every call of that function in the graph, since they differ only in their inputs."""
    body = _experts_body(call) if call.op_type == EXPERTS else _attention_body(call)
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in call.attributes.items()]
    return ir.Function(DOMAIN, call.op_type, graph=body, attributes=attributes)


def _experts_body(call: ir.Node) -> ir.Graph:
    given, g = expert_inputs(call), Builder()
    inputs = {name: ir.val(name, value.dtype) for name, value in given.items()}
    result = mixture(g, inputs, expert_sizes(call), _size(given["x"], 1), by_gathering)
    return ir.Graph(list(inputs.values()), [result], nodes=g.nodes, opset_imports={"": OPSET})


def _attention_body(call: ir.Node) -> ir.Graph:
    """That of `KvWrite` or `KvInject`."""
    spec, given = spec_of(call), named_inputs(call)
    inputs = {name: ir.val(name, value.dtype) for name, value in given.items()}
    dtype, g = inputs["key"].dtype, Builder()
    turned, head_size = 2 * _size(given["cos"], 2), _size(given["key"], 3)
    partial_rotation: dict[str, Any] = {"rotary_embedding_dim": turned} if turned < head_size else {}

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
        attending = [prepared("query", "query_", early), keys, values, inputs["mask"]]
        if spec.sinks:
            sinks = g.op("Div", inputs["sinks"], g.constant(late, FLOAT))
            attending = _with_sinks(g, attending, g.cast(sinks, dtype), head_size)
        attended = g.op("Attention", *attending, scale=late)
        outputs.append(g.heads_first(g.slice(attended, 3, 0, head_size) if spec.sinks else attended))
    return ir.Graph(list(inputs.values()), outputs, nodes=g.nodes, opset_imports={"": OPSET})


def _with_sinks(g: Builder, attending: list[ir.Value], sinks: ir.Value, head_size: int) -> list[ir.Value]:
    """Attention's four inputs with one more key, whose value is zero and whose score is each head's sink.

    Heads grow by a few channels, in which queries hold their sink and only that key is not zero. A mask that held
    the sinks would be as many times larger as there are heads: gigabytes, for a chunk of a long prompt.
    """
    query, keys, values, mask = attending

    def widened(x: ir.Value, axis: int, filling: ir.Value) -> ir.Value:
        """The filling is repeated along the axes before that one."""
        shape = g.op("Concat", g.slice(g.op("Shape", x, dtype=INT64), 0, 0, axis), g.constant([1] * (4 - axis)), axis=0)
        return g.op("Concat", x, g.op("Expand", filling, shape), axis=axis)

    dtype, zeros = query.dtype, [0] * SINK_CHANNELS
    marker = [1, *zeros[1:]]
    query = widened(query, 3, g.op("Mul", g.reshape(sinks, -1, 1, 1), g.constant(marker, dtype)))
    keys, values = (
        widened(widened(x, 3, g.constant(zeros, dtype)), 2, g.constant([0] * head_size + own, dtype))
        for x, own in ((keys, marker), (values, zeros))
    )
    return [query, keys, values, widened(mask, 3, g.constant([True], ir.DataType.BOOL))]


def _size(value: ir.Value, axis: int) -> int:
    assert value.shape is not None
    return int(str(value.shape[axis]))
