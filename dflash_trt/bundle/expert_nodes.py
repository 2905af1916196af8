"""`Experts` in basic operators, around two products that a backend may compute in its own way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from dflash_trt.base.onnx_builder import FLOAT, INT64, Builder
from dflash_trt.models.settings import ExpertSizes


@dataclass(frozen=True)
class Product:
    """Each row times the matrices of the k experts that it chose, which gives [N, k, outputs] in float32."""

    rows: ir.Value  # [N, k or 1, inputs]
    chosen: ir.Value  # [N, k]
    stack: ir.Value  # [experts * outputs, inputs]
    shape: tuple[int, int, int]  # experts, outputs and inputs


Multiply = Callable[[Builder, Product], ir.Value]


def by_gathering(g: Builder, product: Product) -> ir.Value:
    """With products and sums in place of MatMul, for which TensorRT would copy the weights of every row's experts."""
    matrices = g.op("Gather", g.reshape(product.stack, *product.shape), product.chosen, axis=0)
    terms = g.op("Mul", g.cast(g.unsqueeze(product.rows, 2), FLOAT), g.cast(matrices, FLOAT))
    return g.op("ReduceSum", terms, g.constant([-1]), keepdims=0)


def mixture(
    g: Builder, given: Mapping[str, ir.Value], sizes: ExpertSizes, hidden_size: int, multiply: Multiply
) -> ir.Value:
    """The result for a node's `expert_inputs`."""
    best, chosen = g.node("TopK", [given["scores"], g.constant([sizes.chosen])], 2, axis=-1)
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
    shares = g.op("Softmax", best, axis=-1)
    if "gains" in given:
        shares = g.op("Mul", shares, g.op("Gather", given["gains"], chosen, axis=0))
    weighted = g.op("Mul", results, g.unsqueeze(shares, 2))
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
