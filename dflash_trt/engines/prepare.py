"""What a bundle's graph needs before one particular TensorRT can parse it."""

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, InlinePass, NameFixPass, RemoveUnusedNodesPass

from dflash_trt.base.device import CPU, find_gpu, multiprocessors
from dflash_trt.base.onnx_builder import DOMAIN, ONNX_TYPES, Builder
from dflash_trt.bundle.engine_sets import EngineRecord
from dflash_trt.bundle.graph_io import Signature
from dflash_trt.bundle.graphs import read_graph
from dflash_trt.bundle.limits import MIN_SPAN
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.engines import embedded_plugin, plugin
from dflash_trt.engines.lowering import lower
from dflash_trt.engines.placeholders import FROM_VALUES, placeholder_name
from dflash_trt.ops.launch import Machine
from dflash_trt.ops.nodes import Lowering
from dflash_trt.ops.registry import our_nodes

Shape = tuple[int, ...]
# For each input its smallest, usual and largest shape.
Profile = dict[str, tuple[Shape, ...]]


def prepared_graph(bundle: Bundle, graph: str, record: EngineRecord, *, lowered: bool) -> ir.Model:
    model, signature = read_graph(bundle, graph), record.signatures(bundle.manifest)[graph]
    fixed = record.limits.state_sizes(signature.layers)
    _replace_our_nodes(model, bundle.manifest, record, _add_block_tables(model.graph, signature))
    ports = signature.all_inputs | signature.all_outputs  # a plugin's differ from those of the body
    for value in (*model.graph.inputs, *model.graph.outputs):
        port = ports[value.name or ""]
        # The in-place cache update needs a static length already when it is parsed.
        value.dtype, value.shape = ONNX_TYPES[port.dtype], ir.Shape([fixed.get(str(size), size) for size in port.shape])
    if lowered and signature.stack:
        lower(model.graph, signature.stack, ONNX_TYPES[bundle.manifest.torch_dtype])
    RemoveUnusedNodesPass()(model)
    for value in [value for value in model.graph.inputs if value.name == "span" and not value.uses()]:
        model.graph.inputs.remove(value)
    NameFixPass()(model)
    if record.is_stripped(graph):
        _weights_as_inputs(model.graph)
    return model


def _add_block_tables(graph: ir.Graph, signature: Signature) -> dict[ir.Value, ir.Value]:
    """Add an input for the block table of each cache of keys that is a pool, and give them by their caches."""
    names = {value: (value.name or "").replace("key_cache", "pages") for value in graph.inputs}
    tables = {keys: ir.val(name) for keys, name in names.items() if name != keys.name and name in signature.state}
    graph.inputs.extend(tables.values())
    return tables


def allow_unfused_attention(model: ir.Model) -> bool:
    """Let TensorRT decompose attention, and say whether there is any. ONNX Runtime would reject this attribute."""
    nodes = [node for node in model.graph if node.op_type == "Attention"]
    for node in nodes:
        node.attributes["TRT_decomposable"] = ir.AttrInt64("TRT_decomposable", 1)
    return bool(nodes)


def _replace_our_nodes(
    model: ir.Model, manifest: Manifest, record: EngineRecord, block_tables: dict[ir.Value, ir.Value]
) -> None:
    """Replace our nodes by a plugin for each of their kernels, or else by standard operators."""
    device = gpu.device if (gpu := find_gpu()) else CPU
    machine = Machine(multiprocessors(device), manifest.torch_dtype.itemsize)
    attributes: dict[str, object] | None = None
    if record.kv_inject == "plugin":  # TensorRT takes a node for a plugin only if it has a namespace and a version
        attributes = {"plugin_namespace": plugin.NAMESPACE, "plugin_version": plugin.VERSION}
        attributes |= {"plugin_namespace": embedded_plugin.NAMESPACE, "aot": 1} if record.embedded else {}
    dtype, hidden_size = ONNX_TYPES[manifest.torch_dtype], manifest.target.hidden_size
    lowering = Lowering(dtype, hidden_size, machine, attributes, block_tables, record.limits.has_int8_cache)
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        g = Builder()
        if outputs := our_nodes()[node.op_type].for_tensorrt(g, node, lowering):
            ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, outputs)
    if attributes:  # with its body there, a release before 10.7 would take a plugin for a function without a word
        model.functions.clear()
    else:
        InlinePass()(model)
        CommonSubexpressionEliminationPass()(model)  # each recurrent layer has worked out the same lineage


def profiles(manifest: Manifest, graph: str, record: EngineRecord) -> list[Profile]:
    """Give the profiles in the order of `Limits.profiles`. All are ranges, since a fixed one enlarges the engine."""
    signature, depth, limits = record.signatures(manifest)[graph], manifest.depth, record.limits
    # A profile that admits a single row doubles the engine.
    smallest = {"B": 1, "S": 2, "N": 2, "W": MIN_SPAN, "P": 1}
    one_round = smallest | {"S": depth + 1, "N": depth + 1, "W": min(1024, limits.cache_rows)}
    half = limits.max_num_seqs // 2
    prefill = limits.largest_prefill(depth)
    tile_rows = manifest.target.tower.most_rows if manifest.target.tower else 0
    ranges = {
        "picture": ({"I": min(2, tile_rows)}, {"I": tile_rows}, {"I": tile_rows}),
        "round": (smallest, one_round, limits.largest(depth)),
        "prefill": (smallest, one_round | {"S": prefill["S"]}, prefill),
        "large batch": (smallest, one_round | {"B": half, "N": half * (depth + 1)}, limits.largest(depth)),
    }
    fixed, ports = limits.state_sizes(signature.layers), record.inputs_of(signature, manifest)
    return [
        {name: tuple(port.sized(sizes | fixed) for sizes in ranges[kind]) for name, port in ports.items()}
        for kind in limits.profiles(graph)
    ]


def _weights_as_inputs(graph: ir.Graph) -> None:
    """Turn large weights into inputs, for which the parser reads no data. The builder then makes them placeholders."""
    for value in list(graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.size >= FROM_VALUES:
            del graph.initializers[value.name or ""]
            value.name, value.const_value = placeholder_name(tensor.offset, tensor.dtype.name), None
            graph.inputs.append(value)
