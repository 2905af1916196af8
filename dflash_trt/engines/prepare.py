"""What a bundle's graph needs before one particular TensorRT can parse it."""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from dflash_trt.bundle.graph_io import signatures
from dflash_trt.bundle.graphs import ONNX_TYPES, read_graph
from dflash_trt.bundle.limits import MIN_SPAN, Limits
from dflash_trt.bundle.manifest import Bundle, Manifest
from dflash_trt.engines.lowering import lower

Shape = tuple[int, ...]
# For each input its smallest, usual and largest shape.
Profile = dict[str, tuple[Shape, ...]]


def prepared_graph(bundle: Bundle, graph: str, limits: Limits, *, plugin: bool, lowered: bool) -> ir.Model:
    model = ir.from_proto(read_graph(bundle, graph))
    signature = signatures(bundle.manifest)[graph]
    fixed = limits.state_sizes(signature.layers)
    for value in (*model.graph.inputs, *model.graph.outputs):
        # The in-place cache update needs a static length already when it is parsed.
        value.shape = ir.Shape([fixed.get(str(size), size) for size in value.shape or ()])
    if lowered and (stack := signature.stack):
        lower(model.graph, stack, ONNX_TYPES[bundle.manifest.torch_dtype])
        NameFixPass()(model)
    for node in model.graph:
        if node.op_type == "Attention":
            # float32 has no fused kernel and builds only with this, which ONNX Runtime would reject.
            node.attributes["TRT_decomposable"] = ir.AttrInt64("TRT_decomposable", 1)
    if plugin:
        # With the body there, a release that prefers it (before 10.7) would take it without a word.
        model.functions.clear()
    return model


def profiles(manifest: Manifest, graph: str, limits: Limits) -> list[Profile]:
    """Decode, then prefill. Both are ranges, since every fixed profile adds to the engine's size."""
    signature, depth = signatures(manifest)[graph], manifest.drafter.depth
    # A profile that admits a single row doubles the engine.
    smallest = {"B": 1, "S": 2, "N": 2, "W": MIN_SPAN}
    usual = smallest | {"S": depth + 1, "N": depth + 1, "W": min(1024, limits.cache_rows)}
    ranges = [(smallest, usual, limits.largest(depth))]
    if signature.stack:
        prefill = limits.largest_prefill(depth)
        ranges.append((smallest, usual | {"S": prefill["S"]}, prefill))
    fixed = limits.state_sizes(signature.layers)
    return [
        {name: tuple(port.sized(sizes | fixed) for sizes in bounds) for name, port in signature.all_inputs.items()}
        for bounds in ranges
    ]
