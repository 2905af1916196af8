"""The product with a packed matrix as a Triton kernel, which expands each tile of weights in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.quant.packed import Packed


@triton.jit
def _values(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Bytes [COLUMNS, n] as float32. Floats are decoded from their bits, since older GPUs have no such types."""
    if KIND == "int4":
        signed = codes.to(tl.int8, bitcast=True)
        values = tl.interleave((signed << 4) >> 4, signed >> 4).to(tl.float32)
    elif KIND == "fp4":
        code = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
        values = ((code & 7) << 9 | (code & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    elif KIND == "fp8":
        code = codes.to(tl.uint16)
        values = ((code & 127) << 7 | (code & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    return values


@triton.jit
def expanded_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, STEP] in float32: the weights of output [COLUMNS, 1], from input `first` on."""
    IN_A_BYTE: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" else 1
    byte = first // IN_A_BYTE + tl.arange(0, STEP // IN_A_BYTE)[None, :]
    stored = tl.load(codes + output * (INPUTS // IN_A_BYTE) + byte, is_output & (byte < INPUTS // IN_A_BYTE), other=0)

    SHARED: tl.constexpr = STEP if GROUPS == 1 else min(STEP, INPUTS // GROUPS)  # inputs with one scale
    weights = _values(stored, KIND).reshape(COLUMNS, STEP // SHARED, SHARED)
    group = (first + tl.arange(0, STEP // SHARED)[None, :] * SHARED) // (INPUTS // GROUPS)
    place, exists = output * GROUPS + group, is_output & (group < GROUPS)
    if HAS_ZEROS:
        weights -= tl.load(zeros + place, exists, other=0.0).to(tl.float32)[:, :, None]
    return (weights * tl.load(scales + place, exists, other=0.0).to(tl.float32)[:, :, None]).reshape(COLUMNS, STEP)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, STEP):
        column = first + tl.arange(0, STEP)[None, :]
        weights = expanded_tile(
            codes, scales, zeros, output, output < outputs, first, INPUTS, GROUPS, KIND, HAS_ZEROS, COLUMNS, STEP
        )
        part = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), other=0.0)
        total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
    inside = (row < rows) & (tl.trans(output) < outputs)
    tl.store(result + row * outputs + tl.trans(output), total.to(result.dtype.element_ty), inside)


def product(x: Tensor, matrix: Packed) -> Tensor:
    """As `product.packed_product`. Groups of inputs must have a size that is a power of two."""
    flat = x.reshape(-1, x.shape[-1]).contiguous()
    (rows, inputs), (outputs, groups) = flat.shape, matrix.scale.shape
    # A round has few rows and is bound by reading the weights, which takes many narrow programs.
    tile_rows, columns, step = (16, 32, 128) if rows <= 32 or x.dtype == torch.float32 else (128, 128, 64)
    zeros = matrix.scale if matrix.zero is None else matrix.zero  # without zeros, it is not read
    result = flat.new_empty(rows, outputs)
    product_kernel[(triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns))](
        *(flat, matrix.codes, matrix.scale, zeros, result, rows, outputs),
        INPUTS=inputs,
        GROUPS=groups,
        KIND=matrix.kind,
        HAS_ZEROS=matrix.zero is not None,
        ROWS=tile_rows,
        COLUMNS=columns,
        STEP=step,
        num_warps=4 if tile_rows == 16 else 8,
        num_stages=3 if x.dtype.itemsize == 2 else 1,
    )
    return result.view(*x.shape[:-1], outputs)
