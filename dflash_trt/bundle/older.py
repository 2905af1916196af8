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


TRAITS = {1: GraphTraits(has_context_graph=False, attends_in_our_node=False), 2: GraphTraits()}


def adapted_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """With the fields that format 2 added."""
    if values["format_version"] > 1:
        return values
    try:
        kind = "dflash2" if values["drafter"]["dflash2"] else "dflash"
        state = {graph: _full_caches(values[graph]) for graph in ("target", "drafter")}
    except (KeyError, TypeError):
        return values  # which validation then refuses, naming the field
    return values | {"drafter": values["drafter"] | {"kind": kind}, "state": state}


def _full_caches(stack: dict[str, Any]) -> list[dict[str, Any]]:
    """Every layer had one, even a layer with a sliding window."""
    cache = {"kind": "cache", "kv_heads": stack["kv_heads"], "head_size": stack["head_size"]}
    return [cache] * min(stack["layers"], MAX_LAYERS)


def adapt_graph(model: Any, format_version: int) -> None:
    """Give an `onnx_ir` model today's names. In format 1, `KvInject` was only the write."""
    if format_version > 1:
        return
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
    """The layers of format 1 held their matrices directly, and not in an attention module and an MLP."""
    name = re.sub(r"(layers\.\d+)\.((?:qkv|kv|q|o)_proj|[qk]_norm)\.", r"\1.self_attn.\2.", name)
    return re.sub(r"(layers\.\d+)\.((?:gate_up|down)_proj)\.", r"\1.mlp.\2.", name)
