"""`Delta` in ONNX. Its body only reads the state, and takes `LONGEST_SOLVED` rows. Its plugin writes the SSM state."""

from functools import partial
from itertools import pairwise

import onnx_ir as ir

from dflash_trt.base.onnx_builder import FLOAT, INT64, OPSET, Builder
from dflash_trt.ops.delta.launches import STEP
from dflash_trt.ops.delta.spec import LONGEST_SOLVED, UNIT_EPSILON, DeltaSpec
from dflash_trt.ops.nodes import Lowering, Node, named

_INPUTS = (*STEP.inputs, "ancestors")


def _spec_of(node: ir.Node) -> DeltaSpec:
    return DeltaSpec(**{name: attribute.value for name, attribute in node.attributes.items()})


def _body(call: ir.Node) -> ir.Graph:
    """Build the delta rule's step from standard operators, as `delta._solved` computes it."""
    spec, g = _spec_of(call), Builder()
    given = {name: ir.val(name, value.dtype) for name, value in named(call, _INPUTS).items()}
    inputs, depth, ancestors = (g.cast(given[name], FLOAT) for name in ("inputs", "depth", "ancestors"))

    seen = g.reshape(g.op("Concat", given["tail"], inputs, axis=1), -1, spec.channels)
    recent = g.op("Gather", seen, _recent_rows(g, depth, ancestors, spec.tail_rows), axis=0)
    mixed = g.sum(g.op("Mul", recent, given["filters"]), 2)
    query, key, value = g.split(g.op("Mul", mixed, g.op("Sigmoid", mixed)), spec.channel_parts)
    query, key = (_unit(g, g.reshape(x, 0, 0, spec.key_heads, spec.key_size)) for x in (query, key))
    query = g.op("Mul", query, g.constant(spec.key_size**-0.5, FLOAT))
    value = g.heads_first(g.reshape(value, 0, 0, spec.value_heads, spec.value_size))

    for_decay, for_strength = g.split(given["gates"], [spec.value_heads] * 2)
    rate = _softplus(g, g.op("Add", for_decay, given["rate_bias"]))
    log_decay, strength = g.op("Mul", g.op("Neg", g.op("Exp", given["log_rate"])), rate), g.op("Sigmoid", for_strength)

    key_head = g.constant([head * spec.key_heads // spec.value_heads for head in range(spec.value_heads)])
    shared = [g.op("Gather", g.heads_first(x), key_head, axis=1) for x in (query, key)]
    by_head = [g.op("Transpose", x, perm=(0, 2, 1)) for x in (log_decay, strength)]
    solved = _delta_rule(g, [*shared, value, *by_head], given["memory"], depth, g.unsqueeze(ancestors, 1))
    outputs, corrections = (g.reshape(g.heads_first(x), 0, 0, -1) for x in solved)
    updates = g.op("Concat", g.reshape(key, 0, 0, -1), corrections, log_decay, inputs, axis=-1)
    return ir.Graph(list(given.values()), [outputs, updates], nodes=g.nodes, opset_imports={"": OPSET})


def _recent_rows(g: Builder, depth: ir.Value, ancestors: ir.Value, tail_rows: int) -> ir.Value:
    def counting(axis: int) -> ir.Value:
        return g.op("Range", g.constant(0), g.op("Squeeze", g.size(depth, axis), g.constant([0])), g.constant(1))

    wanted = g.op("Add", g.unsqueeze(depth, 2), g.constant(list(range(-tail_rows, 1)), FLOAT))
    is_source = g.op("Mul", _same(g, g.unsqueeze(wanted, 3), g.unsqueeze(depth, 1, 2)), g.unsqueeze(ancestors, 2))
    in_step = g.sum(g.op("Mul", is_source, g.cast(counting(1), FLOAT)), 3)
    in_slot = g.cast(g.op("Add", in_step, g.op("Min", wanted, g.constant(0, FLOAT))), INT64)
    first = g.op("Mul", counting(0), g.op("Add", g.size(depth, 1), g.constant(tail_rows)))
    return g.op("Add", in_slot, g.unsqueeze(g.op("Add", first, g.constant(tail_rows)), 1, 2))


def _delta_rule(
    g: Builder, rows: list[ir.Value], ssm_state: ir.Value, depth: ir.Value, ancestors: ir.Value
) -> tuple[ir.Value, ir.Value]:
    query, key, value, log_decay, strength = rows
    mul, sub, matmul = (partial(g.op, kind) for kind in ("Mul", "Sub", "MatMul"))
    blocks = [g.op("Floor", mul(depth, g.constant(0.5**level, FLOAT))) for level in range(LONGEST_SOLVED.bit_length())]
    same_block = [_same(g, g.unsqueeze(block, 1, 3), g.unsqueeze(block, 1, 2)) for block in blocks]
    identity, levels = mul(ancestors, same_block[0]), [sub(coarse, fine) for fine, coarse in pairwise(same_block)]

    along_path, strength = mul(ancestors, g.unsqueeze(log_decay, 2)), g.unsqueeze(strength, 3)
    since_commit = g.op("Exp", g.unsqueeze(g.sum(along_path, 3), 3))
    since_ancestor = mul(ancestors, g.op("Exp", matmul(along_path, sub(ancestors, identity))))
    keys = g.op("Transpose", key, perm=(0, 1, 3, 2))
    overlap = mul(mul(strength, since_ancestor), matmul(key, keys))
    inverse = sub(identity, mul(overlap, levels[0]))
    for level in levels[1:]:
        inverse = sub(inverse, matmul(matmul(inverse, mul(overlap, level)), inverse))
    correction = matmul(inverse, mul(strength, sub(value, mul(since_commit, matmul(key, ssm_state)))))
    from_rows = matmul(mul(since_ancestor, matmul(query, keys)), correction)
    return g.op("Add", mul(since_commit, matmul(query, ssm_state)), from_rows), correction


def _same(g: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return g.cast(g.op("Equal", a, b, dtype=ir.DataType.BOOL), FLOAT)


def _unit(g: Builder, heads: ir.Value) -> ir.Value:
    squares = g.unsqueeze(g.sum(g.op("Mul", heads, heads), 3), 3)
    return g.op("Div", heads, g.op("Sqrt", g.op("Add", squares, g.constant(UNIT_EPSILON, FLOAT))))


def _softplus(g: Builder, x: ir.Value) -> ir.Value:
    """Compute softplus with no branch, in a form whose exponential cannot overflow."""
    return g.op("Add", g.op("Relu", x), g.op("Softplus", g.op("Neg", g.op("Abs", x))))


def _as_plugin(g: Builder, node: ir.Node, lowering: Lowering) -> list[ir.Value] | None:
    if lowering.plugin_attributes is None:
        return None
    given = named(node, _INPUTS)
    ssm_state, *results = lowering.plugin(g, STEP, _spec_of(node), **given)
    ssm_state.name, ssm_state.shape = f"new_{given['memory'].name}", given["memory"].shape
    assert node.graph is not None
    node.graph.outputs.append(ssm_state)
    return results


NODES = (Node("Delta", _body, _as_plugin, gives_update=True),)
