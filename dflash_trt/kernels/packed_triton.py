"""The product with a packed matrix as a Triton kernel, which expands each tile of weights in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def expanded_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    INT4: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, STEP] in float32: the weights of output [COLUMNS, 1], from input `first` on."""
    if INT4:
        byte = first // 2 + tl.arange(0, STEP // 2)[None, :]
        pairs = tl.load(codes + output * (INPUTS // 2) + byte, is_output & (byte < INPUTS // 2), other=0)
        pairs = pairs.to(tl.int8, bitcast=True)
        weights = tl.interleave((pairs << 4) >> 4, pairs >> 4).to(tl.float32)
    else:
        column = first + tl.arange(0, STEP)[None, :]
        weights = tl.load(codes + output * INPUTS + column, is_output & (column < INPUTS), other=0.0).to(tl.float32)
    SHARED: tl.constexpr = STEP if GROUPS == 1 else min(STEP, INPUTS // GROUPS)  # inputs with one scale
    group = (first + tl.arange(0, STEP // SHARED)[None, :] * SHARED) // (INPUTS // GROUPS)
    scale = tl.load(scales + output * GROUPS + group, is_output & (group < GROUPS), other=0.0)
    return (weights.reshape(COLUMNS, STEP // SHARED, SHARED) * scale.to(tl.float32)[:, :, None]).reshape(COLUMNS, STEP)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    INT4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, STEP):
        column = first + tl.arange(0, STEP)[None, :]
        weights = expanded_tile(codes, scales, output, output < outputs, first, INPUTS, GROUPS, INT4, COLUMNS, STEP)
        part = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), other=0.0)
        total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
    inside = (row < rows) & (tl.trans(output) < outputs)
    tl.store(result + row * outputs + tl.trans(output), total.to(result.dtype.element_ty), inside)


def product(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    """As `packed.packed_product`. Groups of inputs must have a size that is a power of two."""
    flat = x.reshape(-1, x.shape[-1]).contiguous()
    (rows, inputs), (outputs, groups) = flat.shape, scale.shape
    # A round has few rows and is bound by reading the weights, which takes many narrow programs.
    tile_rows, columns, step = (16, 32, 128) if rows <= 32 or x.dtype == torch.float32 else (128, 128, 64)
    result = flat.new_empty(rows, outputs)
    product_kernel[(triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns))](
        *(flat, codes, scale, result, rows, outputs),
        INPUTS=inputs,
        GROUPS=groups,
        INT4=codes.dtype == torch.uint8,
        ROWS=tile_rows,
        COLUMNS=columns,
        STEP=step,
        num_warps=4 if tile_rows == 16 else 8,
        num_stages=3 if x.dtype.itemsize == 2 else 1,
    )
    return result.view(*x.shape[:-1], outputs)
