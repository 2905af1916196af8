"""The routed product as two Triton kernels. The first lists each expert's rows, so the second reads an expert once.

A pair is a row with one of the experts that it chose.
"""

import triton
import triton.language as tl

from dflash_trt.ops.product.kernels import expanded_tile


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for each expert and tile of outputs. SHARING adjacent pairs have the same row of x."""
    expert = tl.program_id(1)
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    in_stack, is_output = expert.to(tl.int64) * OUTPUTS + output, output < OUTPUTS
    # The stack comes as 32-bit words, since TensorRT hands a plugin no quantised type.
    typed = stack.to(x.dtype) if KIND == "plain" else stack.to(tl.pointer_type(tl.uint8))
    # The builder tries the kernel with arbitrary lists, so nothing in them is trusted.
    start, end = 0, tl.minimum(tl.load(counts + expert), pairs)
    while start < end:
        place = start + tl.arange(0, ROWS)[:, None]
        pair = tl.load(lists + expert * pairs + place, place < end, other=-1).to(tl.int64)
        exists = (pair >= 0) & (pair < pairs)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, STEP):
            column = first + tl.arange(0, STEP)[None, :]
            if KIND == "plain":
                weights = tl.load(typed + in_stack * INPUTS + column, is_output & (column < INPUTS), other=0.0)
            else:
                weights = expanded_tile(
                    typed, scales, zeros, in_stack, is_output, first, INPUTS, GROUPS, KIND, HAS_ZEROS, COLUMNS, STEP
                )
            part = tl.load(x + pair // SHARING * INPUTS + column, exists & (column < INPUTS), other=0.0)
            total = tl.dot(part, tl.trans(weights.to(part.dtype)), total, input_precision="ieee")
        inside = exists & tl.trans(is_output)
        tl.store(result + pair * OUTPUTS + tl.trans(output), total.to(result.dtype.element_ty), inside)
        start += ROWS
