"""The body of `dflash::KvInject`, which runs wherever the plugin does not."""

import onnx_ir as ir

from dflash_trt.bundle.builder import DOMAIN, FLOAT, INT64, KV_INJECT, OPSET, Builder
from dflash_trt.models.settings import StackSettings

_ATTRIBUTES = {
    "epsilon": ir.AttributeType.FLOAT,
    "plugin_namespace": ir.AttributeType.STRING,
    "plugin_version": ir.AttributeType.STRING,
}


def kv_inject_function(settings: StackSettings, dtype: ir.DataType) -> ir.Function:
    inputs = [ir.val(name, dtype) for name in ("key_cache", "value_cache", "key", "value", "cos", "sin")]
    key_cache, value_cache, key, value, cos, sin = inputs
    inputs.append(position := ir.val("position", INT64))
    g = Builder()
    if settings.qk_norm:
        inputs.append(weight := ir.val("norm_weight", FLOAT))
        key = g.op("RMSNormalization", g.cast(key, FLOAT), weight, axis=-1, epsilon=settings.norm_epsilon)
    key = g.op("RotaryEmbedding", g.heads_first(g.cast(key, dtype)), cos, sin)
    outputs = [
        g.op("TensorScatter", key_cache, key, position, axis=-2),
        g.op("TensorScatter", value_cache, g.heads_first(value), position, axis=-2),
    ]
    body = ir.Graph(inputs, outputs, nodes=g.nodes, opset_imports={"": OPSET})
    attributes = [ir.Attr(name, kind, None) for name, kind in _ATTRIBUTES.items()]
    return ir.Function(DOMAIN, KV_INJECT, graph=body, attributes=attributes)
