"""The routed product as two Triton kernels. The first lists each expert's rows, so the second reads an expert once.

A pair is a row with one of the experts that it chose.
"""

import triton
import triton.language as tl

from dflash_trt.ops.product.kernels import tile_product


@triton.jit(do_not_specialize=["pairs"])
def list_kernel(chosen: tl.tensor, pairs: tl.tensor, lists: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program for each expert, which fills the start of its row of lists [experts, pairs]."""
    expert, count = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * pairs + count + tl.cumsum(is_own, 0) - 1, pair, is_own == 1)
        count += tl.sum(is_own)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["pairs"])
def routed_kernel(
    lists: tl.tensor,
    counts: tl.tensor,
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    pairs: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    FEW_ROWS: tl.constexpr,
    MANY_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for each expert and tile of outputs. SHARING adjacent pairs have the same row of x.

    It takes its expert's pairs in large tiles, unless MANY_ROWS is 0, and the last few in a small one.
    """
    expert = tl.program_id(1)
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    in_stack = expert.to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
    # The stack comes as 32-bit words, since TensorRT hands a plugin no quantised type.
    codes = stack.to(x.dtype) if KIND == "plain" else stack.to(tl.pointer_type(tl.uint8))
    # The builder tries the kernel with arbitrary lists, so nothing in them is trusted.
    start, end = 0, tl.minimum(tl.load(counts + expert), pairs)
    for is_small in tl.static_range(0 if MANY_ROWS else 1, 2):
        while start + (0 if is_small else FEW_ROWS) < end:
            place = start + tl.arange(0, FEW_ROWS if is_small else MANY_ROWS)[None, :]
            pair = tl.load(lists + expert * pairs + place, place < end, other=-1).to(tl.int64)
            exists = (pair >= 0) & (pair < pairs)
            rows = x + tl.where(exists, pair, 0) // SHARING * INPUTS
            total = tile_product(rows, codes, scales, zeros, in_stack, 0, INPUTS, INPUTS, GROUPS, KIND, HAS_ZEROS, STEP)
            tl.store(result + pair * OUTPUTS + output, total.to(result.dtype.element_ty), exists & (output < OUTPUTS))
            start += FEW_ROWS if is_small else MANY_ROWS
