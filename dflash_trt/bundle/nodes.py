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
    """The sinks and then the norms' weights come last, and only if the layer has them."""
    sinks = ("sinks",) if node.attributes.get_float("sinks") else ()
    return _named(node, (*WRITE_INPUTS, *(_READ_INPUTS if attends(node) else ()), *sinks, "key_norm", "query_norm"))


def spec_of(node: ir.Node) -> AttentionSpec:
    number = node.attributes.get_float
    epsilon = number("epsilon", 0.0) if "key_norm" in named_inputs(node) else 0.0
    flags = (bool(number(name, 0.0)) for name in ("ring", "sinks"))
    return AttentionSpec(epsilon, number("scale", 1.0), int(number("window", 0.0)), *flags)


def expert_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Of an `Experts` node. The biases and the gains are there only if the layer has them."""
    biases = ("gate_up_bias", "down_bias") if node.attributes.get_int("biased") else ()
    return _named(node, ("x", "scores", "gate_up", "down", *biases, "gains"))


def expert_sizes(node: ir.Node) -> ExpertSizes:
    return ExpertSizes(**{name: node.attributes[name].value for name in ExpertSizes.model_fields})


def _named(node: ir.Node, names: tuple[str, ...]) -> dict[str, ir.Value]:
    return {name: value for name, value in zip(names, node.inputs, strict=False) if value is not None}
