"""How the two kernels of the routed product are launched. As in `launches.py`, a size may be a symbol."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.kernels import launches
from dflash_trt.kernels.launches import Launch, Shapes, ceil_div
from dflash_trt.quant.kinds import KINDS
from dflash_trt.quant.packed import Packed

STORAGES = ("plain", *KINDS)


@dataclass(frozen=True)
class StackSpec:
    """The constants of one stack of experts. All are numbers, which a plugin can take as fields."""

    experts: int
    width: int  # the outputs of each expert
    chosen: int  # by each row
    itemsize: int  # of the rows
    storage: int = 0  # its place in STORAGES
    groups: int = 1
    has_zeros: int = 0


def plan_list(spec: StackSpec, shapes: Shapes) -> Launch:
    """Its input is the chosen experts [N, k]."""
    pairs = shapes[0][0] * spec.chosen
    outputs = [((spec.experts, pairs), torch.int32), ((spec.experts,), torch.int32)]
    return Launch("routed_triton.list_kernel", (spec.experts,), {"pairs": pairs}, {"BLOCK": 1024}, list(outputs))


def plan_product(spec: StackSpec, shapes: Shapes) -> Launch:
    """Its third input is x [N, k or 1, inputs]."""
    rows, per_row, inputs = shapes[2]
    pairs = rows * spec.chosen
    # In a round, an expert seldom has more than one small tile of rows. A kernel stored in an engine has only that.
    is_prompt = isinstance(pairs, int) and pairs > 16 * spec.experts and spec.itemsize == 2
    tile_rows, columns, step = (64, 64, 64) if is_prompt else (16, 32, 128)

    constants = {"OUTPUTS": spec.width, "INPUTS": inputs, "SHARING": spec.chosen if per_row == 1 else 1}
    constants |= {"GROUPS": spec.groups, "KIND": STORAGES[spec.storage], "HAS_ZEROS": bool(spec.has_zeros)}
    constants |= {"ROWS": tile_rows, "COLUMNS": columns, "STEP": step}
    grid, result = (ceil_div(spec.width, columns), spec.experts), ((rows, spec.chosen, spec.width), None)
    stages = 3 if spec.itemsize == 2 else 1
    return Launch("routed_triton.routed_kernel", grid, {"pairs": pairs}, constants, [result], stages=stages)


def product(x: Tensor, chosen: Tensor, stack: Tensor | Packed, experts: int) -> Tensor:
    """As `routed.routed_product`."""
    if isinstance(stack, Packed):
        has_zeros = stack.zero is not None
        weights = [stack.codes, stack.scale, stack.scale if stack.zero is None else stack.zero]
        storage = [STORAGES.index(stack.kind), stack.scale.shape[1], int(has_zeros)]
    else:
        weights, storage = [stack] * 3, []  # the last two are not read
    spec = StackSpec(experts, len(weights[0]) // experts, chosen.shape[1], x.itemsize, *storage)

    listed = launches.run_anew(plan_list(spec, [chosen.shape]), [chosen.contiguous()], like=x)
    inputs = [*listed, x.contiguous(), weights[0].view(-1).view(torch.int32), *weights[1:]]
    return launches.run_anew(plan_product(spec, [tensor.shape for tensor in inputs]), inputs, like=x)[0]
