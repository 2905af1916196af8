"""A mixture's Triton kernels. Each expert's rows are listed first, so that the routed product reads an expert once.

A pair is a row with one of the experts that it chose.
"""

import triton
import triton.language as tl

from dflash_trt.ops.gemm.kernels import gemm_tile


@triton.jit(do_not_specialize=["pairs"])
def list_kernel(chosen: tl.tensor, pairs: tl.tensor, lists: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    """List one expert's pairs in each program, at the start of its row of lists [experts, pairs]."""
    expert, count = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_chosen = (tl.load(chosen + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * pairs + count + tl.cumsum(is_chosen, 0) - 1, pair, is_chosen == 1)
        count += tl.sum(is_chosen)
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
    """Multiply by one expert's tile of outputs in each program. SHARING adjacent pairs have the same row of x.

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
            total = gemm_tile(rows, codes, scales, zeros, in_stack, 0, INPUTS, INPUTS, GROUPS, KIND, HAS_ZEROS, STEP)
            tl.store(result + pair * OUTPUTS + output, total.to(result.dtype.element_ty), exists & (output < OUTPUTS))
            start += FEW_ROWS if is_small else MANY_ROWS


@triton.jit(do_not_specialize=["rows"])
def choose_kernel(
    scores: tl.tensor,
    chosen: tl.tensor,
    best: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find one expert's rank among each row's scores in each program, and list its pairs as `list_kernel` does."""
    expert, other, count = tl.program_id(0), tl.arange(0, WIDTH)[None, :], 0
    for first in range(0, rows, BLOCK):
        row = first + tl.arange(0, BLOCK)[:, None]
        own = tl.load(scores + row * EXPERTS + expert, row < rows, other=0.0)
        others = tl.load(scores + row * EXPERTS + other, (row < rows) & (other < EXPERTS), other=-float("inf"))
        # A NaN ranks first, as in torch, so that each rank is taken once and the NaN is passed on.
        mine, others = tl.where(own == own, own, float("inf")), tl.where(others == others, others, float("inf"))
        is_ahead = tl.where(other < expert, others >= mine, others > mine)
        rank = tl.sum(is_ahead.to(tl.float32), 1, keep_dims=True).to(tl.int32)  # as integers, they would spill
        is_chosen, pair = (row < rows) & (rank < CHOSEN), row * CHOSEN + rank
        tl.store(chosen + pair, expert, is_chosen)
        tl.store(best + pair, own, is_chosen)
        tl.store(lists + expert * rows * CHOSEN + count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1, pair, is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def mix_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    CHOSEN: tl.constexpr,
    PAIRS: tl.constexpr,
    ARE_SCORES: tl.constexpr,
    HAS_SHARED: tl.constexpr,
    HAS_TOTAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Mix some columns of one row's results in each program, as `mixing.mix` does."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair, inside = tl.arange(0, PAIRS)[:, None], column < SIZE
    shares = tl.load(weights + row * CHOSEN + pair, pair < CHOSEN, other=-float("inf") if ARE_SCORES else 0.0)
    if ARE_SCORES:
        shares = tl.exp(shares - tl.max(shares))
        shares /= tl.sum(shares)
    parts = tl.load(results + (row * CHOSEN + pair) * SIZE + column, (pair < CHOSEN) & inside, other=0.0)
    result = tl.sum(parts.to(tl.float32) * shares, 0)
    if HAS_SHARED:
        lane = tl.arange(0, LANES)
        inputs = tl.load(x + row * SIZE + lane, lane < SIZE, other=0.0).to(tl.float32)
        share = tl.sigmoid(tl.sum(inputs * tl.load(gate + lane, lane < SIZE, other=0.0).to(tl.float32)))
        result += share * tl.load(shared + row * SIZE + column, inside).to(tl.float32)
    if HAS_TOTAL:
        result += tl.load(total + row * SIZE + column, inside).to(tl.float32)
    tl.store(mixed + row * SIZE + column, result.to(mixed.dtype.element_ty), inside)
