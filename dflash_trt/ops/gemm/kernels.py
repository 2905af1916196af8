"""The product with a packed matrix as a Triton kernel, which expands each tile of weights in registers.

The weights are the left operand, which tensor cores take from registers, and a round's 16 rows fill the right one.
"""

import triton
import triton.language as tl


@triton.jit
def _nibble_values(codes: tl.tensor, KIND: tl.constexpr, HALF_TYPE: tl.constexpr) -> tl.tensor:
    """Decode bytes [COLUMNS, n] as [COLUMNS, 2n] in a 16-bit type, making both of a byte's values at once."""
    IS_BRAIN: tl.constexpr = tl.bfloat16 == HALF_TYPE
    byte, SPREAD = codes.to(tl.uint32), 0x1001  # which puts the high nibble at the bottom of the upper half
    if KIND == "int4":  # with 8 added, three bits up in the mantissa of 2.0
        pair = (byte * (SPREAD << 3) + 0x40404040) & 0x40784078
    else:  # the exponent's two lowest bits and the mantissa's highest, and then the sign
        PLACE: tl.constexpr = 6 if IS_BRAIN else 9
        pair = (byte * (SPREAD << PLACE)) & (0x00070007 << PLACE) | (byte * (SPREAD << 12)) & 0x80008000
    values = tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(HALF_TYPE, bitcast=True)
    if KIND == "int4":
        UNITS: tl.constexpr = 8 if IS_BRAIN else 64  # in 1.0
        return tl.fma(values, tl.full([], UNITS, HALF_TYPE), tl.full([], -2 * UNITS - 8, HALF_TYPE))
    else:  # noqa: RET505, since Triton would go on to compile what follows a return
        return values * tl.full([], 2.0**126 if IS_BRAIN else 2.0**14, HALF_TYPE)


@triton.jit
def _values(codes: tl.tensor, KIND: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Decode codes as TYPE. Floats are made from their bits, since older GPUs have no such types."""
    if KIND == "int8":
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif KIND == "fp8":
        IS_BRAIN: tl.constexpr = tl.bfloat16 == TYPE
        HALF_TYPE: tl.constexpr = tl.bfloat16 if IS_BRAIN else tl.float16
        code = codes.to(tl.uint16)
        bits = ((code & 127) << (4 if IS_BRAIN else 7) | (code & 128) << 8).to(tl.uint16)
        values = bits.to(HALF_TYPE, bitcast=True) * tl.full([], 2.0**120 if IS_BRAIN else 2.0**8, HALF_TYPE)
    else:
        values = _nibble_values(codes, KIND, tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16)
    return values.to(TYPE)


@triton.jit
def gemm_tile(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Multiply the weights of output [COLUMNS, 1] by some inputs at x [1, ROWS], into float32 [COLUMNS, ROWS].

    All of those outputs and rows must exist, so that the loop needs no masks for them.
    """
    COLUMNS: tl.constexpr = output.shape[0]
    TYPE: tl.constexpr = x.dtype.element_ty
    IN_A_BYTE: tl.constexpr = 2 if KIND == "int4" or KIND == "fp4" else 1
    SHARED: tl.constexpr = STEP if GROUPS == 1 else min(STEP, INPUTS // GROUPS)  # inputs with one scale
    lane, byte = tl.arange(0, STEP), tl.arange(0, STEP // IN_A_BYTE)[None, :]
    row_codes, row_groups = codes + output * (INPUTS // IN_A_BYTE) + byte, output * GROUPS
    group_starts = tl.arange(0, STEP // SHARED)[None, :] * SHARED

    # Each step loads the scales of the next, so that none is waited for.
    groups = row_groups + tl.minimum((start + group_starts) // (INPUTS // GROUPS), GROUPS - 1)
    if KIND != "plain":
        scale, zero = tl.load(scales + groups), tl.load(zeros + groups)
    total = tl.zeros([COLUMNS, x.shape[1]], tl.float32)
    for first in range(start, end, STEP):
        first = tl.multiple_of(first, STEP)
        if INPUTS % STEP == 0:
            stored, part = tl.load(row_codes + first // IN_A_BYTE), tl.load(x + first + lane[:, None])
        else:
            stored = tl.load(row_codes + first // IN_A_BYTE, first + byte * IN_A_BYTE < INPUTS, other=0)
            part = tl.load(x + first + lane[:, None], first + lane[:, None] < INPUTS, other=0.0)
        if KIND == "plain":
            weights = stored
        else:
            grouped = _values(stored, KIND, TYPE).reshape(COLUMNS, STEP // SHARED, SHARED)
            if HAS_ZEROS:
                grouped -= zero.to(TYPE)[:, :, None]
            weights = (grouped * scale.to(TYPE)[:, :, None]).reshape(COLUMNS, STEP)
            groups = row_groups + tl.minimum((first + STEP + group_starts) // (INPUTS // GROUPS), GROUPS - 1)
            scale, zero = tl.load(scales + groups), tl.load(zeros + groups)
        total = tl.dot(weights, part, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def gemm_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    added: tl.tensor,
    result: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """Compute one tile of the result over one split of the inputs in each program.

    Of a tile's programs, the last to arrive adds up their parts in a fixed order, so the result is always the same.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    SPAN: tl.constexpr = (INPUTS + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    start = tl.program_id(2) * SPAN
    row_starts, safe_outputs = x + tl.minimum(row, rows - 1) * INPUTS, tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    end = tl.minimum(start + SPAN, INPUTS)
    total = gemm_tile(row_starts, codes, scales, zeros, safe_outputs, start, end, INPUTS, GROUPS, KIND, HAS_ZEROS, STEP)

    place, inside = row.to(tl.int64) * OUTPUTS + output, (row < rows) & (output < OUTPUTS)
    if ADDS:
        total += tl.where(start == 0, tl.load(added + place, inside, other=0.0).to(tl.float32), 0.0)
    if SPLITS == 1:
        tl.store(result + place, total.to(result.dtype.element_ty), inside)
    else:
        tl.store(partial + tl.program_id(2) * rows * OUTPUTS + place, total, inside)
        tl.debug_barrier()  # all its threads have stored before one of them says so
        arrived = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrived, 1, sem="acq_rel") == SPLITS - 1:
            total = tl.zeros_like(total)
            for split in tl.static_range(SPLITS):
                total += tl.load(partial + split * rows * OUTPUTS + place, inside, other=0.0, cache_modifier=".cg")
            tl.store(result + place, total.to(result.dtype.element_ty), inside)
            tl.store(arrived, 0)  # for the next launch
