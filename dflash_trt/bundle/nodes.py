"""The inputs and attributes of our own ONNX nodes. `kernels/attention.py` says what each is."""

import onnx_ir as ir

from dflash_trt.kernels.attention import AttentionSpec
from dflash_trt.models.settings import ExpertSizes

WRITE_INPUTS = ("key_cache", "value_cache", "key", "value", "cos", "sin", "first_row")
_READ_INPUTS = ("query", "query_cos", "query_sin", "position", "first_query", "depth", "sees", "mask")


def attends(node: ir.Node) -> bool:
    """`KvWrite` does not, and nor does the `KvInject` of format 1, which had the same inputs and outputs."""
    return len(node.outputs) == 3


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """The norms' weights come last, and only if there are norms."""
    names = (*WRITE_INPUTS, *(_READ_INPUTS if attends(node) else ()), "key_norm", "query_norm")
    return {name: value for name, value in zip(names, node.inputs, strict=False) if value is not None}


def spec_of(node: ir.Node) -> AttentionSpec:
    number = node.attributes.get_float
    epsilon = number("epsilon", 0.0) if "key_norm" in named_inputs(node) else 0.0
    return AttentionSpec(epsilon, number("scale", 1.0), int(number("window", 0.0)), bool(number("ring", 0.0)))


def expert_sizes(node: ir.Node) -> ExpertSizes:
    """Of an `Experts` node, whose inputs are the rows, the router's scores, and the stacks gate_up and down."""
    return ExpertSizes(**{name: node.attributes[name].as_int() for name in ExpertSizes.model_fields})
