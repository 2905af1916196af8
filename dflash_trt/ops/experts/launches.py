"""The ports of the two kernels of the routed product, and how each is launched."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_trt.ops.gemm.launches import step_for
from dflash_trt.ops.launch import MODEL_TYPE, Kernel, Launch, Machine, Shapes, ceil_div
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed

UNPACKED = "plain"
STORAGES = (UNPACKED, *KINDS)
FEW_ROWS, MANY_ROWS, COLUMNS = 16, 64, 64  # of a tile


@dataclass(frozen=True)
class StackSpec:
    """The constants of one stack of experts."""

    experts: int = 0
    width: int = 0  # the outputs of each expert
    chosen: int = 0  # by each row
    storage: int = 0  # its place in STORAGES
    groups: int = 1
    has_zeros: bool = False


def has_few_rows(pairs: int, experts: int) -> bool:
    """Whether an expert will seldom have more than one small tile of rows, as in a round."""
    return pairs <= FEW_ROWS * experts // 2


def _plan_list(spec: StackSpec, shapes: Shapes, machine: Machine) -> Launch:
    pairs = shapes["choices"][0] * spec.chosen
    return Launch((spec.experts,), {"pairs": pairs}, {"BLOCK": 1024}, [(spec.experts, pairs), (spec.experts,)])


def _plan_gemm(spec: StackSpec, shapes: Shapes, machine: Machine) -> Launch:
    rows, per_row, inputs = shapes["x"]
    pairs, is_half = rows * spec.chosen, machine.itemsize == 2
    is_round = isinstance(pairs, int) and has_few_rows(pairs, spec.experts)  # a kernel in an engine serves all sizes
    has_large_tiles = is_half and not is_round
    step = step_for(inputs, spec.groups) if is_half and is_round and spec.storage else 64 if is_half else 32
    constants = {"OUTPUTS": spec.width, "INPUTS": inputs, "SHARING": spec.chosen if per_row == 1 else 1}
    constants |= {"GROUPS": spec.groups, "KIND": STORAGES[spec.storage], "HAS_ZEROS": spec.has_zeros}
    constants |= {"FEW_ROWS": FEW_ROWS, "MANY_ROWS": MANY_ROWS if has_large_tiles else 0}
    constants |= {"COLUMNS": COLUMNS, "STEP": step}
    grid = ceil_div(spec.width, COLUMNS), spec.experts
    warps = 2 if is_half and is_round and spec.storage else 4  # as for one matrix, so that Hopper loads wide too
    return Launch(grid, {"pairs": pairs}, constants, [(rows, spec.chosen, spec.width)], warps, 3 if is_half else 1)


LIST = Kernel(
    "ExpertLists",
    "experts.list_kernel",
    StackSpec,
    _plan_list,
    inputs={"choices": torch.int64},
    outputs={"lists": torch.int32, "counts": torch.int32},
)
ROUTED = Kernel(
    "RoutedProduct",
    "experts.routed_kernel",
    StackSpec,
    _plan_gemm,
    inputs={
        "lists": torch.int32,
        "counts": torch.int32,
        "x": MODEL_TYPE,
        "stack": torch.int32,
        "scale": MODEL_TYPE,
        "zero": MODEL_TYPE,
    },
    outputs={"product": MODEL_TYPE},
)


def gemm(x: Tensor, lists: Tensor, counts: Tensor, chosen: int, stack: Tensor | Packed) -> Tensor:
    """Multiply each row by its experts' matrices with our kernel, as `routed.grouped_gemm` does."""
    codes = stack.codes if isinstance(stack, Packed) else stack
    spec, scale, zero = StackSpec(len(counts), len(codes) // len(counts), chosen), x, x  # which are then not read
    if isinstance(stack, Packed):
        storage, groups = STORAGES.index(stack.kind), stack.scale.shape[1]
        spec = replace(spec, storage=storage, groups=groups, has_zeros=stack.zero is not None)
        scale, zero = stack.scale, stack.scale if stack.zero is None else stack.zero
    words = codes.view(-1).view(torch.int32)
    return ROUTED(spec, lists=lists, counts=counts, x=x.contiguous(), stack=words, scale=scale, zero=zero)[0]
