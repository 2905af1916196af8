"""What a bundle's graph needs before one particular TensorRT can parse it."""

from dataclasses import asdict

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedNodesPass

from dflash_trt.base.onnx_builder import DOMAIN, EXPERTS, FLOAT, ONNX_TYPES, Builder
from dflash_trt.bundle.engine_sets import EngineRecord
from dflash_trt.bundle.graph_io import signatures
from dflash_trt.bundle.graphs import read_graph
from dflash_trt.bundle.limits import MIN_SPAN
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.bundle.nodes import WRITE_INPUTS, attends, named_inputs, spec_of
from dflash_trt.engines import embedded_plugin, plugin
from dflash_trt.engines.experts import spell_out_experts
from dflash_trt.engines.lowering import lower
from dflash_trt.kernels.launches import multiprocessors

Shape = tuple[int, ...]
# For each input its smallest, usual and largest shape.
Profile = dict[str, tuple[Shape, ...]]
_ATTEND_INPUTS = ("query", "query_cos", "query_sin", "position", "first_query", "depth", "sees")


def prepared_graph(bundle: Bundle, graph: str, record: EngineRecord, *, lowered: bool) -> ir.Model:
    model, signature = ir.from_proto(read_graph(bundle, graph)), signatures(bundle.manifest)[graph]
    fixed = record.limits.state_sizes(signature.layers)
    for value in (*model.graph.inputs, *model.graph.outputs):
        # The in-place cache update needs a static length already when it is parsed.
        value.shape = ir.Shape([fixed.get(str(size), size) for size in value.shape or ()])
    if record.kv_inject == "plugin":
        _use_plugins(model, bundle.manifest, record.embedded)
    else:
        spell_out_experts(model.graph, bundle.manifest, None)
        InlinePass()(model)
    if lowered and signature.stack:
        lower(model.graph, signature.stack, ONNX_TYPES[bundle.manifest.torch_dtype])
    RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if value.name == "span" and not value.uses()]:
        model.graph.inputs.remove(value)
    NameFixPass()(model)
    return model


def allow_unfused_attention(model: ir.Model) -> bool:
    """Gives whether the graph has any attention. ONNX Runtime would reject this attribute, so no export has it."""
    nodes = [node for node in model.graph if node.op_type == "Attention"]
    for node in nodes:
        node.attributes["TRT_decomposable"] = ir.AttrInt64("TRT_decomposable", 1)
    return bool(nodes)


def _use_plugins(model: ir.Model, manifest: Manifest, embedded: bool) -> None:
    """Replace each of our nodes with a plugin for each of its kernels."""
    # With its body there, a release before 10.7 would take our attention for a function without a word.
    model.functions.clear()
    # TensorRT takes a node for a plugin only if it has the first two of these.
    as_plugin: dict[str, object] = {
        "plugin_namespace": embedded_plugin.NAMESPACE if embedded else plugin.NAMESPACE,
        "plugin_version": plugin.VERSION,
        **({"aot": 1} if embedded else {}),
    }
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    common = as_plugin | {
        "multiprocessors": float(multiprocessors(device)),
        "itemsize": float(manifest.torch_dtype.itemsize),
    }
    attention = [node for node in model.graph if node.domain == DOMAIN and node.op_type != EXPERTS]
    spell_out_experts(model.graph, manifest, as_plugin)
    for node in attention:
        g, given = Builder(), named_inputs(node)
        fields = common | {name: float(value) for name, value in asdict(spec_of(node)).items()}
        # A plugin always takes a norm's weight and the sinks, and reads them only if its fields say so.
        *norms, sinks = (given.get(name) or g.constant([1.0], FLOAT) for name in ("key_norm", "query_norm", "sinks"))
        outputs = g.node(plugin.WRITE.name, [*(given[name] for name in WRITE_INPUTS), norms[0]], 2, DOMAIN, **fields)
        if attends(node):
            inputs = [*outputs, *(given[name] for name in _ATTEND_INPUTS), norms[1]]
            splits = g.node(plugin.ATTEND.name, inputs, 2, DOMAIN, **fields)
            for value in splits:
                value.dtype = FLOAT
            outputs += g.node(plugin.JOIN.name, [*splits, given["query"], sinks], 1, DOMAIN, **fields)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, outputs)


def profiles(manifest: Manifest, graph: str, record: EngineRecord) -> list[Profile]:
    """In the order of `Limits.profiles`. All are ranges, since every fixed profile adds to the engine's size."""
    signature, depth, limits = signatures(manifest)[graph], manifest.depth, record.limits
    # A profile that admits a single row doubles the engine.
    smallest = {"B": 1, "S": 2, "N": 2, "W": MIN_SPAN}
    one_round = smallest | {"S": depth + 1, "N": depth + 1, "W": min(1024, limits.cache_rows)}
    half = limits.max_num_seqs // 2
    prefill = limits.largest_prefill(depth)
    ranges = {
        "round": (smallest, one_round, limits.largest(depth)),
        "prefill": (smallest, one_round | {"S": prefill["S"]}, prefill),
        "large batch": (smallest, one_round | {"B": half, "N": half * (depth + 1)}, limits.largest(depth)),
    }
    fixed, ports = limits.state_sizes(signature.layers), record.inputs_of(signature, manifest)
    return [
        {name: tuple(port.sized(sizes | fixed) for sizes in ranges[kind]) for name, port in ports.items()}
        for kind in limits.profiles(has_state=bool(signature.layers))
    ]
