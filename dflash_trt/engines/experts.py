"""`Experts` for TensorRT: with our plugins, or in the operators that it builds best."""

from dataclasses import asdict, replace
from functools import partial

import onnx_ir as ir

from dflash_trt.base.onnx_builder import DOMAIN, EXPERTS, FLOAT, ONNX_TYPES, Builder
from dflash_trt.bundle.expert_nodes import Product, by_gathering, mixture
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.bundle.nodes import expert_inputs, expert_sizes
from dflash_trt.engines import plugin
from dflash_trt.kernels.routed_launches import STORAGES, StackSpec
from dflash_trt.quant.stored_matrix import StoredMatrix, retyped


def spell_out_experts(graph: ir.Graph, manifest: Manifest, plugin_attributes: dict[str, object] | None) -> None:
    """With `plugin_attributes`, which make TensorRT take a node for a plugin, the products are ours."""
    multiply = partial(_natively, graph)
    if plugin_attributes:
        multiply = partial(_with_plugins, graph, manifest, plugin_attributes)
    for node in [node for node in graph if node.op_type == EXPERTS]:
        g, given = Builder(), expert_inputs(node)
        given["x"].dtype = ONNX_TYPES[manifest.torch_dtype]
        result = mixture(g, given, expert_sizes(node), manifest.target.hidden_size, multiply)
        ir.convenience.replace_nodes_and_values(graph, node, [node], g.nodes, node.outputs, [result])


def _natively(graph: ir.Graph, g: Builder, product: Product) -> ir.Value:
    """Zeros are taken off after the experts are gathered. Before, that would expand the whole stack."""
    stored = StoredMatrix.behind(graph, product.stack)
    if stored is None or stored.zero is None:
        return by_gathering(g, product)
    sums = stored.group_sums(g, g.cast(product.rows, FLOAT), rank=3)
    offsets = Product(sums, product.chosen, stored.offsets(g), (*product.shape[:2], stored.groups))
    return g.op("Sub", by_gathering(g, replace(product, stack=stored.scaled(g))), by_gathering(g, offsets))


def _with_plugins(
    graph: ir.Graph, manifest: Manifest, attributes: dict[str, object], g: Builder, product: Product
) -> ir.Value:
    assert manifest.target.experts is not None
    dtype, stored = ONNX_TYPES[manifest.torch_dtype], StoredMatrix.behind(graph, product.stack)
    spec = StackSpec(*product.shape[:2], manifest.target.experts.chosen, manifest.torch_dtype.itemsize)
    unread = g.constant([1.0], dtype)
    weights = [retyped(graph, stored.codes if stored else product.stack, ir.DataType.INT32), unread, unread]
    if stored:
        spec = replace(
            spec, storage=STORAGES.index(stored.kind.name), groups=stored.groups, has_zeros=bool(stored.zero)
        )
        weights[1:] = stored.scale, stored.zero or unread

    fields = attributes | {name: float(value) for name, value in asdict(spec).items()}
    # Both products of a layer have the same lists.
    listed = next((node for node in g.nodes if node.op_type == plugin.LIST.name), None)
    lists = listed.outputs if listed else g.node(plugin.LIST.name, [product.chosen], 2, DOMAIN, **fields)
    (result,) = g.node(plugin.ROUTED.name, [*lists, g.cast(product.rows, dtype), *weights], 1, DOMAIN, **fields)
    for value in lists:
        value.dtype = ir.DataType.INT32
    result.dtype = dtype
    return g.cast(result, FLOAT)
