"""Putting our operators into a float32 graph: for attention, and for each matrix that they hold exactly."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir

from dflash_trt.backends.onnxruntime.native.library import ATTENTION_INPUTS, DOMAIN, AttentionSettings, Library, Matrix
from dflash_trt.backends.onnxruntime.native.matrices import STORAGES, Narrow
from dflash_trt.base.onnx_builder import FLOAT, Builder
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.ops.attention.graph import KV_INJECT, KV_WRITE, attention_inputs, attention_spec
from dflash_trt.ops.experts.graph import EXPERTS_NODE, Product, expert_inputs, expert_sizes, mixture


class Operators:
    """A writer of our operators into graphs. It holds what their nodes point to, so it must outlive their sessions."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library, self._threads = library, threads
        self._kept: list[object] = []

    def take_attention(self, model: ir.Model) -> None:
        for node in [node for node in model.graph if node.op_type in (KV_WRITE, KV_INJECT)]:
            g, spec, given = Builder(), attention_spec(node), attention_inputs(node)
            inputs = [given.get(name) for name in ATTENTION_INPUTS]
            outputs = self._node(g, "Attend", inputs, len(node.outputs), AttentionSettings(spec.epsilon, spec.scale))
            _replace(model, node, g, outputs)

    def take_gemms(self, model: ir.Model, read: StoredWeights, is_wanted: Callable[[Narrow], bool]) -> None:
        def held(name: str | None, experts: int = 1) -> Matrix | None:
            if not (name and read.has(name)):
                return None
            narrow = Narrow.of(read.packed(name) or read(name), experts)
            return self.held(narrow) if narrow and is_wanted(narrow) else None

        for node in [node for node in model.graph if node.op_type == "MatMul"]:
            x, weight = node.inputs
            if weight and (weight.name or "").endswith(".weight") and (matrix := held(weight.name)):
                _replace(model, node, g := Builder(), [self.gemm(g, matrix, x)])
        for node in [node for node in model.graph if node.op_type == EXPERTS_NODE]:
            given, sizes = expert_inputs(node), expert_sizes(node)
            stacks = {given[name]: held(given[name].name, sizes.count) for name in ("gate_up", "down")}
            if all(stacks.values()):
                g, given["x"].dtype, hidden_size = Builder(), FLOAT, node.attributes["hidden_size"].as_int()
                _replace(model, node, g, [mixture(g, given, sizes, hidden_size, partial(self._routed, stacks))])

    def held(self, narrow: Narrow) -> Matrix | None:
        if (panels := narrow.in_panels(self.library.panel_outputs)) is None:
            return None
        self._kept += [panels, narrow.scales]
        scales = None if narrow.scales is None else narrow.scales.data_ptr()
        return Matrix(panels.data_ptr(), scales, STORAGES[narrow.dtype], *narrow.values.shape, self._threads)

    def gemm(self, g: Builder, matrix: Matrix, *inputs: ir.Value | None) -> ir.Value:
        return self._node(g, "Product", list(inputs), 1, matrix)[0]

    def _routed(self, stacks: dict[ir.Value, Any], g: Builder, product: Product) -> ir.Value:
        return self.gemm(g, stacks[product.stack], product.rows, product.chosen)

    def _node(
        self, g: Builder, name: str, inputs: list[Any], outputs: int, settings: ctypes.Structure
    ) -> list[ir.Value]:
        self._kept.append(settings)
        results = g.node(name, inputs, outputs, DOMAIN, settings=ctypes.addressof(settings))
        for result in results:
            result.dtype = FLOAT
        return results


def _replace(model: ir.Model, node: ir.Node, g: Builder, outputs: list[ir.Value]) -> None:
    model.opset_imports[DOMAIN] = 1
    ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, outputs)
