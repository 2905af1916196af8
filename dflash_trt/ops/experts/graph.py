"""`Experts` in ONNX: basic operators around two products, which each backend may compute in its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from dflash_trt.base.onnx_builder import FLOAT, INT32, INT64, OPSET, Builder
from dflash_trt.ops.experts.launches import LIST, ROUTED, STORAGES, StackSpec
from dflash_trt.ops.experts.sizes import ExpertSizes
from dflash_trt.ops.nodes import Lowering, Node, named
from dflash_trt.quant.stored_matrix import StoredMatrix, retyped

EXPERTS_NODE = "Experts"


def expert_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Give an `Experts` node's inputs by name. The biases are there only if the layer has them."""
    return named(node, ("x", "chosen", "shares", "gate_up", "down", "gate_up_bias", "down_bias"))


def expert_sizes(node: ir.Node) -> ExpertSizes:
    return ExpertSizes(**{name: node.attributes[name].value for name in ExpertSizes.model_fields})


@dataclass(frozen=True)
class Product:
    """Each row times the matrices of the k experts that it chose, which gives [N, k, outputs] in float32."""

    rows: ir.Value  # [N, k or 1, inputs]
    chosen: ir.Value  # [N, k]
    stack: ir.Value  # [experts * outputs, inputs]
    shape: tuple[int, int, int]  # experts, outputs and inputs


Multiply = Callable[[Builder, Product], ir.Value]


def by_gathering(g: Builder, product: Product) -> ir.Value:
    """Multiply by products and sums, since for MatMul TensorRT would copy the weights of every row's experts."""
    matrices = g.op("Gather", g.reshape(product.stack, *product.shape), product.chosen, axis=0)
    terms = g.op("Mul", g.cast(g.unsqueeze(product.rows, 2), FLOAT), g.cast(matrices, FLOAT))
    return g.op("ReduceSum", terms, g.constant([-1]), keepdims=0)


def mixture(
    g: Builder, given: Mapping[str, ir.Value], sizes: ExpertSizes, hidden_size: int, multiply: Multiply
) -> ir.Value:
    """Build the mixture of experts from a node's `expert_inputs`, and give its result."""
    chosen = given["chosen"]
    chosen.dtype = INT64

    def through(name: str, rows: ir.Value, outputs: int, inputs: int) -> ir.Value:
        product = multiply(g, Product(rows, chosen, given[name], (sizes.count, outputs, inputs)))
        if f"{name}_bias" not in given:
            return product
        biases = g.op("Gather", g.reshape(given[f"{name}_bias"], sizes.count, outputs), chosen, axis=0)
        return g.op("Add", product, g.cast(biases, FLOAT))

    pairs = through("gate_up", g.unsqueeze(given["x"], 1), 2 * sizes.width, hidden_size)
    gate, up = g.split(g.reshape(pairs, 0, 0, sizes.width, 2), [1, 1])
    results = through("down", g.reshape(_gated(g, gate, up, sizes), 0, 0, sizes.width), hidden_size, sizes.width)
    weighted = g.op("Mul", results, g.unsqueeze(given["shares"], 2))
    return g.cast(g.op("ReduceSum", weighted, g.constant([1]), keepdims=0), given["x"].dtype)


def _gated(g: Builder, gate: ir.Value, up: ir.Value, sizes: ExpertSizes) -> ir.Value:
    if sizes.activation == "gelu":
        return g.op("Mul", g.op("Gelu", gate, approximate="tanh"), up)
    steepened = gate
    if sizes.activation == "clamped":
        low, high, alpha, one = (g.constant(value, FLOAT) for value in (-sizes.limit, sizes.limit, sizes.alpha, 1))
        gate, up = g.op("Min", gate, high), g.op("Add", g.op("Clip", up, low, high), one)
        steepened = g.op("Mul", gate, alpha)
    return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", steepened)), up)


def _body(call: ir.Node) -> ir.Graph:
    given, g = expert_inputs(call), Builder()
    inputs = {name: ir.val(name, value.dtype) for name, value in given.items()}
    result = mixture(g, inputs, expert_sizes(call), call.attributes["hidden_size"].as_int(), by_gathering)
    return ir.Graph(list(inputs.values()), [result], nodes=g.nodes, opset_imports={"": OPSET})


def _for_tensorrt(g: Builder, node: ir.Node, lowering: Lowering) -> list[ir.Value]:
    given, sizes = expert_inputs(node), expert_sizes(node)
    given["x"].dtype = lowering.dtype
    multiply: Multiply = partial(_natively, node.graph)
    if lowering.plugin_attributes is not None:
        multiply = partial(_with_plugins, node.graph, lowering, sizes)
    return [mixture(g, given, sizes, lowering.hidden_size, multiply)]


def _natively(graph: Any, g: Builder, product: Product) -> ir.Value:
    """Multiply with TensorRT's operators. Zeros come off after gathering, or the whole stack would be expanded."""
    stored = StoredMatrix.behind(graph, product.stack)
    if stored is None or stored.zero is None:
        return by_gathering(g, product)
    sums = stored.group_sums(g, g.cast(product.rows, FLOAT), rank=3)
    offsets = Product(sums, product.chosen, stored.offsets(g), (*product.shape[:2], stored.groups))
    return g.op("Sub", by_gathering(g, replace(product, stack=stored.scaled(g))), by_gathering(g, offsets))


def _with_plugins(graph: Any, lowering: Lowering, sizes: ExpertSizes, g: Builder, product: Product) -> ir.Value:
    stored, spec = StoredMatrix.behind(graph, product.stack), StackSpec(*product.shape[:2], sizes.chosen)
    scale = zero = g.constant([1.0], lowering.dtype)  # which are then not read
    if stored:
        storage = STORAGES.index(stored.kind.name)
        spec = replace(spec, storage=storage, groups=stored.groups, has_zeros=bool(stored.zero))
        scale, zero = stored.scale, stored.zero or zero
    # Both products of a layer have the same lists.
    listed = next((node for node in g.nodes if node.op_type == LIST.name), None)
    lists, counts = listed.outputs if listed else lowering.plugin(g, LIST, spec, choices=product.chosen)
    x, stack = g.cast(product.rows, lowering.dtype), retyped(graph, stored.codes if stored else product.stack, INT32)
    (result,) = lowering.plugin(g, ROUTED, spec, lists=lists, counts=counts, x=x, stack=stack, scale=scale, zero=zero)
    return g.cast(result, FLOAT)


NODES = (Node(EXPERTS_NODE, _body, _for_tensorrt),)
