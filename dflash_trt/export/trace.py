"""Tracing the torch definition, without its weights, and writing the trace as an ONNX graph."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import fx, nn

from dflash_trt.bundle.builder import DOMAIN, OPSET, Builder
from dflash_trt.bundle.graph_io import Port, Signature
from dflash_trt.bundle.graphs import ONNX_TYPES
from dflash_trt.export.spellings import SPELLINGS, kv_inject_function
from dflash_trt.export.weights_file import WeightsFile
from dflash_trt.models import ops

IR_VERSION = 10


def write_graph(path: Path, module: nn.Module, signature: Signature, weights: WeightsFile, dtype: torch.dtype) -> None:
    g = Builder()
    cache = signature.cache
    ports = signature.inputs | {name: cache for name, _ in signature.cache_names}
    inputs = {name: _declare(ir.Value(), name, port) for name, port in ports.items()}
    caches = [inputs[name] for name, _ in signature.cache_names]
    known: dict[str, Any] = {**inputs, "caches": list(zip(caches[::2], caches[1::2], strict=True))}

    values: dict[fx.Node, Any] = {}
    new_caches: list[ir.Value] = []
    for node in fx.Tracer(autowrap_modules=(ops,)).trace(module).nodes:
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "call_function":
            values[node] = SPELLINGS[node.target](g, *arguments, **keywords)
            new_caches += values[node] if node.target is ops.kv_inject else []
        elif node.op == "output":
            results = arguments[0] if isinstance(arguments[0], tuple) else arguments
        else:  # an input, or a weight on its first use
            values[node] = known[node.target] = known.get(node.target) or weights.add(g, node.target)

    outputs = [_declare(value, *named) for value, named in zip(results, signature.outputs.items(), strict=True)]
    outputs += [
        _declare(value, name, cache) for value, (_, name) in zip(new_caches, signature.cache_names, strict=True)
    ]
    functions = [kv_inject_function(signature.stack, ONNX_TYPES[dtype])] if signature.stack else []
    opsets = {"": OPSET} | ({DOMAIN: 1} if functions else {})
    graph = ir.Graph(
        list(inputs.values()),
        outputs,
        nodes=g.nodes,
        initializers=weights.initializers,
        opset_imports=opsets,
        name=path.stem,
    )
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="dflash-trt", functions=functions)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    ir.save(model, path)


def check_graph(path: Path) -> None:
    """By path, since a model over 2 GB cannot be checked in memory."""
    onnx.checker.check_model(path, full_check=True)


def _declare(value: ir.Value, name: str, port: Port) -> ir.Value:
    value.name, value.dtype, value.shape = name, ONNX_TYPES[port.dtype], ir.Shape(port.shape)
    return value
