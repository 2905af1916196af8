"""Every operation. A new one is a folder here and a line in this list."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from dflash_trt.ops.all_reduce.operation import ALL_REDUCE
from dflash_trt.ops.attention.operation import ATTENTION
from dflash_trt.ops.delta.operation import DELTA
from dflash_trt.ops.experts.operation import EXPERTS
from dflash_trt.ops.gate.operation import GATE
from dflash_trt.ops.gemm.operation import GEMM
from dflash_trt.ops.indexer.operation import INDEXER
from dflash_trt.ops.lookup.operation import LOOKUP
from dflash_trt.ops.norm.operation import NORM
from dflash_trt.ops.sampling.operation import SAMPLING
from dflash_trt.ops.streams.operation import STREAMS
from dflash_trt.ops.tree.operation import TREE

if TYPE_CHECKING:
    from dflash_trt.ops.nodes import Node

OPERATIONS = (ATTENTION, DELTA, EXPERTS, GEMM, INDEXER, STREAMS, NORM, GATE, SAMPLING, TREE, LOOKUP, ALL_REDUCE)

PLUGIN_KERNELS = tuple(kernel for operation in OPERATIONS for kernel in operation.kernels)


@cache
def our_nodes() -> dict[str, "Node"]:
    """Give our ONNX nodes by name. They are imported only now, since running on torch needs no ONNX."""
    folders = [operation.name for operation in OPERATIONS if operation.has_nodes]
    return {node.name: node for folder in folders for node in import_module(f"dflash_trt.ops.{folder}.graph").NODES}
