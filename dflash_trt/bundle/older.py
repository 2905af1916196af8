"""How bundles of earlier formats differ from today's. They are adapted here as they are opened, and never rewritten."""

import re
from dataclasses import dataclass
from typing import Any

from dflash_trt.models.settings import MAX_LAYERS


@dataclass(frozen=True)
class GraphTraits:
    """What no adaptation can hide, since engines were built from the graphs as they are."""

    has_context_graph: bool = True
    attends_in_our_node: bool = True  # if not, even engines with the plugin read a span
    has_delta_node: bool = True  # if not, recurrent layers are standard operators even with the plugin


TRAITS = {
    1: GraphTraits(has_context_graph=False, attends_in_our_node=False, has_delta_node=False),
    2: GraphTraits(has_delta_node=False),
    3: GraphTraits(),
}


def adapted_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Give a manifest's values with the fields that format 2 added."""
    if values["format_version"] > 1:
        return values
    try:
        kind = "dflash2" if values["drafter"]["dflash2"] else "dflash"
        state = {graph: _full_caches(values[graph]) for graph in ("target", "drafter")}
    except (KeyError, TypeError):
        return values  # which validation then refuses, naming the field
    return values | {"drafter": values["drafter"] | {"kind": kind}, "state": state}


def _full_caches(stack: dict[str, Any]) -> list[dict[str, Any]]:
    """Declare a full cache for every layer, as format 1 had even with a sliding window."""
    cache = {"kind": "cache", "kv_heads": stack["kv_heads"], "head_size": stack["head_size"]}
    return [cache] * min(stack["layers"], MAX_LAYERS)


def adapt_graph(model: Any, format_version: int, hidden_size: int) -> None:
    """Give an `onnx_ir` model today's nodes and names."""
    if format_version == 1:
        _rename(model)
    elif format_version == 2:
        _take_routing_out(model, hidden_size)


def _take_routing_out(model: Any, hidden_size: int) -> None:
    """Move routing out of `Experts`, which in format 2 took the router's scores, and last an optional gain for each."""
    import onnx_ir as ir

    from dflash_trt.base.onnx_builder import DOMAIN, FLOAT, INT64, Builder
    from dflash_trt.ops.experts.graph import EXPERTS_NODE, NODES, expert_sizes

    for node in [node for node in model.graph if node.op_type == EXPERTS_NODE]:
        g, sizes, (x, scores, *weights) = Builder(), expert_sizes(node), node.inputs
        best, chosen = g.node("TopK", [scores, g.constant([sizes.chosen])], 2, axis=-1)
        shares = g.op("Softmax", best, axis=-1)
        if len(weights) % 2:
            shares = g.op("Mul", shares, g.op("Gather", weights.pop(), chosen, axis=0))
        chosen.dtype, shares.dtype = INT64, FLOAT
        attributes = sizes.model_dump() | {"hidden_size": hidden_size}
        mixed = g.node(EXPERTS_NODE, [x, chosen, shares, *weights], 1, DOMAIN, **attributes)
        function = NODES[0].function(g.nodes[-1])
        model.functions[function.identifier()] = function
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, mixed)


def _rename(model: Any) -> None:
    """Give the weights and nodes of format 1 today's names. Its `KvInject` was only the write."""
    for weight in list(model.graph.initializers.values()):
        weight.name = todays_weight_name(weight.name)
    for node in model.graph:
        if node.op_type == "KvInject":
            node.op_type = "KvWrite"
    for identifier, function in list(model.functions.items()):
        del model.functions[identifier]
        function.name = "KvWrite"
        model.functions[function.identifier()] = function


def todays_weight_name(name: str) -> str:
    """Translate a name of format 1, whose layers held their matrices directly, with no attention module or MLP."""
    name = re.sub(r"(layers\.\d+)\.((?:qkv|kv|q|o)_proj|[qk]_norm)\.", r"\1.self_attn.\2.", name)
    return re.sub(r"(layers\.\d+)\.((?:gate_up|down)_proj)\.", r"\1.mlp.\2.", name)


def earlier_parts(name: str) -> list[str]:
    """Name the matrices that format 2 has in place of this one, if any. Their outputs follow each other."""
    return [name.replace("in_proj_gates", f"in_proj_{part}") for part in "ab"] if "in_proj_gates" in name else []
