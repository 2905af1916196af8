"""The routed product as a Triton kernel. Rows are grouped by expert, so a round reads each chosen expert once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.kernels.packed_triton import expanded_tile


@triton.jit
def routed_kernel(
    x: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    INT4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for each expert and tile of outputs. That expert's rows are order[bounds[e] : bounds[e + 1]]."""
    expert = tl.program_id(1)
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    in_stack, is_output = expert.to(tl.int64) * OUTPUTS + output, output < OUTPUTS
    start, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    while start < end:
        place = start + tl.arange(0, ROWS)[:, None]
        row = tl.load(order + place, place < end, other=0)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, STEP):
            column = first + tl.arange(0, STEP)[None, :]
            if GROUPS == 0:
                weights = tl.load(stack + in_stack * INPUTS + column, is_output & (column < INPUTS), other=0.0)
            else:
                weights = expanded_tile(stack, scales, in_stack, is_output, first, INPUTS, GROUPS, INT4, COLUMNS, STEP)
            part = tl.load(x + row * INPUTS + column, (place < end) & (column < INPUTS), other=0.0)
            total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
        inside = (place < end) & tl.trans(is_output)
        tl.store(result + row * OUTPUTS + tl.trans(output), total.to(result.dtype.element_ty), inside)
        start += ROWS


def product(x: Tensor, chosen: Tensor, stack: Tensor, scale: Tensor | None, experts: int) -> Tensor:
    """As `routed.routed_product`."""
    (rows, inputs), outputs = x.shape, len(stack) // experts
    by_expert, order = chosen.sort()
    bounds = torch.searchsorted(by_expert, torch.arange(experts + 1, device=x.device), out_int32=True)
    is_round = rows <= 16 * experts or x.dtype == torch.float32  # an expert then seldom has more than one tile of rows
    tile_rows, columns, step = (16, 32, 128) if is_round else (64, 64, 64)
    result = x.new_empty(rows, outputs)
    routed_kernel[(triton.cdiv(outputs, columns), experts)](
        *(x.contiguous(), order, bounds, stack, stack if scale is None else scale, result),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUPS=0 if scale is None else scale.shape[1],
        INT4=stack.dtype == torch.uint8,
        ROWS=tile_rows,
        COLUMNS=columns,
        STEP=step,
        num_warps=4,
        num_stages=3 if x.dtype.itemsize == 2 else 1,
    )
    return result
