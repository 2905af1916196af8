"""One model as an ONNX graph. torch.onnx traces it without its weights, which are then written one at a time."""

import logging
import warnings
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset23 as op
from onnxscript import optimizer
from torch import nn

from dflash_trt.base.onnx_builder import DOMAIN, FLOAT, ONNX_TYPES, OPSET, Builder
from dflash_trt.bundle.graph_io import Port, Signature
from dflash_trt.bundle.graphs import is_transposed
from dflash_trt.export.repeats import Repeats
from dflash_trt.export.weights_file import EarlierWeights, WeightsFile
from dflash_trt.models.layers.linear import Head
from dflash_trt.models.layers.weighted import fill, owned_weights
from dflash_trt.models.state import sized_by_limits
from dflash_trt.ops.registry import our_nodes
from dflash_trt.quant.stored_matrix import StoredMatrix

IR_VERSION = 11  # the first with fp4

# Sizes to trace with. They differ from each other, so that no two are taken to be the same size.
_EXAMPLE_SIZES = {"B": 3, "S": 5, "N": 7, "W": 67, "I": 11}


def write_graph(path: Path, module: nn.Module, signature: Signature, weights: WeightsFile | EarlierWeights) -> None:
    model = ir.from_proto(onnx.load_from_string(traced(module, signature)))
    placeholders = {value.name: value for value in model.graph.inputs}
    model.ir_version = IR_VERSION
    for name, weight, owner in owned_weights(module):
        stored, g = weights.add(name, weight, owner), Builder()
        if isinstance(stored, StoredMatrix):
            if stored.zero is not None and is_transposed(name):
                _subtract_offsets(
                    model.graph, placeholders[name], stored, rank=len(next(iter(signature.inputs.values())).shape)
                )
            stored = stored.scaled(g) if is_transposed(name) else stored.stack(g)
            stored.name = name
        model.graph.insert_before(model.graph[0], g.nodes)
        ir.convenience.replace_all_uses_with(placeholders[name], stored)
        model.graph.inputs.remove(placeholders[name])
    for initializer in weights.initializers:
        model.graph.register_initializer(initializer)
    passes.NameFixPass()(model)
    ir.save(model, path)


def _subtract_offsets(graph: ir.Graph, weight: ir.Value, matrix: StoredMatrix, rank: int) -> None:
    """Subtract the zeros as a second, small GEMM, which leaves the first in the form that every backend fuses."""
    for product in weight.consumers():
        g, x = Builder(), product.inputs[0]
        assert product.op_type == "MatMul" and x is not None
        offsets = g.op("MatMul", matrix.group_sums(g, x, rank), matrix.offsets(g))
        result = g.op("Sub", g.op("MatMul", x, weight), offsets)
        ir.convenience.replace_nodes_and_values(graph, product, [product], g.nodes, product.outputs, [result])


def check_graph(path: Path) -> None:
    """Run ONNX's checker on a path, since a model over 2 GB cannot be checked in memory."""
    onnx.checker.check_model(path, full_check=True)


def traced(module: nn.Module, signature: Signature) -> bytes:
    """Trace a module on the meta device, and give its graph, serialised, with each weight as a further input."""
    if isinstance(module, Head):
        return _head_graph(module, signature)
    repeats = Repeats(module, signature)
    model = _export(repeats.module, repeats.signature)
    graph = model.graph
    arguments = signature.as_arguments([[name] for name in signature.inputs], repeats.state_names)
    inputs = dict(zip(chain.from_iterable(arguments), graph.inputs, strict=True))
    for name, _ in repeats.module.named_parameters():
        inputs[name] = weight = graph.initializers.pop(name)
        weight.const_value = weight.shape = None  # so that the optimiser neither reads it nor reasons about its layout
    repeats.expand(graph, inputs)
    graph.inputs.clear()
    graph.inputs.extend(inputs[name] for name in (*signature.all_inputs, *dict(module.named_parameters())))

    calls = [node for node in graph if node.domain == DOMAIN]
    for call in {call.op_type: call for call in calls}.values():
        function = our_nodes()[call.op_type].function(call)
        model.functions[function.identifier()] = function
    while len(graph.outputs) > len(signature.outputs):
        graph.outputs.pop()
    if updates := [call.outputs[-1] for call in calls if our_nodes()[call.op_type].gives_update]:
        graph.append(joined := ir.node("Concat", updates, {"axis": -1}))  # the trace has only one layer's of each kind
        graph.outputs[-1] = joined.outputs[0]
    graph.outputs.extend(state for call in calls for state in call.outputs[: our_nodes()[call.op_type].state_outputs])
    optimizer.fold_constants(model)
    for tidy in (passes.IdentityEliminationPass, passes.CommonSubexpressionEliminationPass):
        tidy()(model)
    passes.RemoveUnusedNodesPass()(model)

    for value in (output for node in graph for output in node.outputs):
        value.shape = None  # torch's names for sizes mean nothing outside this trace
    for values, ports in ((graph.inputs, signature.all_inputs), (graph.outputs, signature.all_outputs)):
        for value, (name, port) in zip(values, ports.items(), strict=False):
            value.name, value.dtype, value.shape = name, ONNX_TYPES[port.dtype], ir.Shape(port.shape)
    passes.ClearMetadataAndDocStringPass()(model)  # which holds the paths of this machine
    for value in (*graph.inputs, *graph.outputs):
        value.metadata_props.clear()
    passes.NameFixPass()(model)
    return ir.to_proto(model).SerializeToString()


def _head_graph(head: Head, signature: Signature) -> bytes:
    """Build the head's graph by hand, since tracing takes a second, even for one GEMM."""
    g, (rows,), (logits,) = Builder(), signature.inputs.values(), signature.outputs.values()
    hidden = ir.val("hidden", ONNX_TYPES[rows.dtype], ir.Shape(rows.shape))
    (weight,) = (ir.val(name, hidden.dtype) for name, _ in head.named_parameters())
    result = g.cast(g.op("MatMul", hidden, weight), FLOAT)
    result.name, result.shape = "logits", ir.Shape(logits.shape)
    graph = ir.Graph([hidden, weight], [result], nodes=g.nodes, opset_imports={"": OPSET}, name="head")
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()


def _export(module: nn.Module, signature: Signature) -> ir.Model:
    sizes = _EXAMPLE_SIZES | {layer.rows_symbol: 131 for layer in sized_by_limits(signature.layers)}
    sizes["G"] = 1 << 16 | 1  # more groups than any layer chooses

    def example(port: Port) -> torch.Tensor:
        return torch.empty(port.sized(sizes), dtype=port.dtype)

    def dynamic_axes(port: Port) -> dict[int, Any]:
        return {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(port.shape) if isinstance(size, str)}

    def arguments(describe: Any) -> tuple[Any, ...]:
        inputs, state = (list(map(describe, ports.values())) for ports in (signature.inputs, signature.state))
        return tuple(signature.as_arguments(inputs, state))

    def placeholder(name: str) -> torch.Tensor:
        """Make a CPU tensor of the weight's shape, with a single element behind it."""
        weight = module.get_parameter(name)
        return torch.zeros((), dtype=weight.dtype).expand(weight.shape)

    fill(module, placeholder, "cpu")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's own use of deprecated functions
        program = torch.onnx.export(
            module,
            arguments(example),
            dynamic_shapes=arguments(dynamic_axes),
            custom_translation_table=_TRANSLATIONS,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Translate `linear` for a matrix that is stored transposed, the form in which DequantizeLinear is fused."""
    product = op.MatMul(x, weight)
    return product if bias is None else op.Add(product, bias)


def _rms_norm(x: Any, shape: Any, weight: Any, eps: float) -> Any:
    return op.RMSNormalization(x, weight, axis=-1, epsilon=eps)


def _silu(x: Any) -> Any:
    """Translate SiLU without Swish, which TensorRT does not parse."""
    return op.Mul(x, op.Sigmoid(x))


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.rms_norm.default: _rms_norm,
    torch.ops.aten.silu.default: _silu,
}
