"""`KvWrite` and `KvInject` in ONNX: their inputs, their body in standard operators, and their plugins."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import FLOAT, INT64, OPSET, Builder
from dflash_trt.ops.attention.launches import JOIN, PAGED_WRITE, WRITE, attend_kernel_for
from dflash_trt.ops.attention.layout import AttentionSpec
from dflash_trt.ops.nodes import Lowering, Node, named, traced_size

KV_WRITE, KV_INJECT = "KvWrite", "KvInject"
SINK_CHANNELS = 16  # one would do, but fused attention takes heads whose size is a multiple of this

_WRITE_INPUTS = ("key_cache", "value_cache", "key", "value", "cos", "sin", "first_row")
_READ_INPUTS = ("query", "query_cos", "query_sin", "position", "first_query", "depth", "sees", "mask")


def attention_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Give a node's inputs by name. The chosen rows, the sinks and the norms' weights come last, if there are any."""
    read = _READ_INPUTS if node.op_type == KV_INJECT else ()
    sinks = ("sinks",) if node.attributes.get_float("sinks") else ()
    chosen = ("chosen",) if node.attributes.get_float("chosen") else ()
    return named(node, (*_WRITE_INPUTS, *read, *chosen, *sinks, "key_norm", "query_norm"))


def attention_spec(node: ir.Node) -> AttentionSpec:
    number = node.attributes.get_float
    epsilon = number("epsilon", 0.0) if "key_norm" in attention_inputs(node) else 0.0
    ring, sinks, looks_ahead = (bool(number(name, 0.0)) for name in ("ring", "sinks", "looks_ahead"))
    window, chosen = (int(number(name, 0.0)) for name in ("window", "chosen"))
    return AttentionSpec(epsilon, number("scale", 1.0), window, ring, sinks, chosen=chosen, looks_ahead=looks_ahead)


def _body(call: ir.Node) -> ir.Graph:
    spec, given = attention_spec(call), attention_inputs(call)
    inputs = {name: ir.val(name, value.dtype) for name, value in given.items()}
    dtype, g = inputs["key"].dtype, Builder()
    turned, head_size = 2 * traced_size(given["cos"], 2), traced_size(given["key"], 3)
    partial_rotation: dict[str, Any] = {"rotary_embedding_dim": turned} if turned < head_size else {}

    def prepared(name: str, prefix: str, scale: float = 1) -> ir.Value:
        """Normalise and rotate an input [B, S, heads, d], and give it as [B, heads, S, d]."""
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
    """Give attention's four inputs one more key, whose value is zero and whose score is each head's sink.

    Heads grow by a few channels, in which queries hold their sink and only that key is not zero. A mask that held
    the sinks would be as many times larger as there are heads: gigabytes, for a chunk of a long prompt.
    """
    query, keys, values, mask = attending

    def widened(x: ir.Value, axis: int, filling: ir.Value) -> ir.Value:
        """Append the filling to x along that axis, repeating it along the axes before."""
        shape = g.op("Concat", g.slice(g.op("Shape", x, dtype=INT64), 0, 0, axis), g.constant([1] * (4 - axis)), axis=0)
        return g.op("Concat", x, g.op("Expand", filling, shape), axis=axis)

    dtype, zeros = query.dtype, [0] * SINK_CHANNELS
    marker = [1, *zeros[1:]]
    query = widened(query, 3, g.op("Mul", g.reshape(sinks, -1, 1, 1), g.constant(marker, dtype)))
    keys, values = (
        widened(widened(x, 3, g.constant(zeros, dtype)), 2, g.constant([0] * head_size + added, dtype))
        for x, added in ((keys, marker), (values, zeros))
    )
    return [query, keys, values, widened(mask, 3, g.constant([True], ir.DataType.BOOL))]


def _as_plugins(g: Builder, node: ir.Node, lowering: Lowering) -> list[ir.Value] | None:
    if lowering.plugin_attributes is None:
        return None
    # A plugin always takes the norms' weights and the sinks, and reads them only if its fields say so.
    unread = dict.fromkeys(("key_norm", "query_norm", "sinks"), g.constant([1.0], FLOAT))
    spec, given = attention_spec(node), unread | attention_inputs(node)
    table = lowering.block_tables.get(given["key_cache"])
    spec = replace(spec, paged=table is not None, rounded=table is not None and lowering.has_int8_pages)
    given["pages"] = table or g.constant([0], ir.DataType.INT32)
    caches = lowering.plugin(g, PAGED_WRITE if spec.paged else WRITE, spec, **given)
    if node.op_type == KV_WRITE:
        return caches
    given["key_cache"], given["value_cache"] = caches
    given["partial"], given["log_total"] = lowering.plugin(g, attend_kernel_for(spec), spec, **given)
    return caches + lowering.plugin(g, JOIN, spec, **given)


NODES = tuple(Node(name, _body, _as_plugins, state_outputs=2) for name in (KV_WRITE, KV_INJECT))
