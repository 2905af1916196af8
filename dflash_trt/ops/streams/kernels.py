"""The streams' work as two Triton kernels. `streams.py` has the torch functions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.ops.launch import row_stride
from dflash_trt.ops.streams.streams import Streams
from dflash_trt.quant.packed import Packed

_ROWS, _COLUMNS, _STEP = 16, 16, 64  # of a tile. Narrow ones give a round enough programs to fill the card


@triton.jit(do_not_specialize_on_alignment=["gates"])
def norm_kernel(
    streams: tl.tensor,
    result: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    normalised: tl.tensor,
    settled: tl.tensor,
    gate_stride: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    EPSILON: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    """Add to one stream of one row and normalise it, in each program."""
    row, stream, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    place, inside = (row * COUNT + stream) * SIZE + lane, lane < SIZE
    x = tl.load(streams + place, inside, other=0.0).to(tl.float32)
    if ADDS:
        gain = 2 * tl.sigmoid(tl.load(gates + row * gate_stride + stream).to(tl.float32) / COUNT)
        added = gain * tl.load(result + row * SIZE + lane, inside, other=0.0).to(tl.float32)
        rounded = (x + added).to(settled.dtype.element_ty)
        tl.store(settled + place, rounded, inside)
        x = rounded.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / SIZE + EPSILON) * tl.load(weight + stream * SIZE + lane, inside, other=0.0)
    tl.store(normalised + place, x.to(normalised.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def mix_kernel(
    normalised: tl.tensor,
    projected: tl.tensor,
    up: tl.tensor,
    scale: tl.tensor,
    mixed: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    COUNT: tl.constexpr,
    STREAM_LANES: tl.constexpr,
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    IS_INT8: tl.constexpr,
) -> None:
    """Mix some columns of all the streams for a tile of rows, in each program."""
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    pair = tl.arange(0, STREAM_LANES * COLUMNS)[None, :]
    stream, column = pair // COLUMNS, tl.program_id(0) * COLUMNS + pair % COLUMNS
    place, exists = stream * SIZE + column, (stream < COUNT) & (column < SIZE)
    gates = tl.zeros([ROWS, STREAM_LANES * COLUMNS], tl.float32)
    TYPE: tl.constexpr = mixed.dtype.element_ty
    for first in range(0, RANK, STEP):
        lane = first + tl.arange(0, STEP)
        inside = (row < rows) & (lane[None, :] < RANK)
        x = tl.load(projected + row * row_stride + lane[None, :], inside, other=0.0).to(tl.float32) / COUNT
        weights = tl.load(up + place * RANK + lane[:, None], exists & (lane[:, None] < RANK), other=0)
        gates = tl.dot((x * tl.sigmoid(x)).to(TYPE), weights.to(tl.float32).to(TYPE), gates, input_precision="ieee")
    if IS_INT8:
        gates *= tl.load(scale + place, exists, other=0.0).to(tl.float32)
    values = tl.load(normalised + row * (COUNT * SIZE) + place, (row < rows) & exists, other=0.0).to(tl.float32)
    mean = tl.sum((tl.sigmoid(gates) * values).reshape(ROWS, STREAM_LANES, COLUMNS), 1) / COUNT
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(mixed + row * SIZE + output, mean.to(mixed.dtype.element_ty), (row < rows) & (output < SIZE))


def normed(streams: Streams, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    values, result, gates = streams.values.contiguous(), streams.result, streams.gates
    (slots, rows, count, size), lanes = values.shape, triton.next_power_of_2(values.shape[3])
    normalised, settled = values.new_empty(values.shape), values if result is None else values.new_empty(values.shape)
    added = (values, values) if result is None or gates is None else (result.contiguous(), gates)  # else not read
    norm_kernel[(slots * rows, count)](
        *(values, *added, weight, normalised, settled, row_stride(added[1])),
        COUNT=count,
        SIZE=size,
        LANES=lanes,
        EPSILON=epsilon,
        ADDS=result is not None,
        num_warps=min(16, max(1, lanes // 512)),
    )
    return normalised, settled


def mix(normalised: Tensor, projected: Tensor, up: Tensor | Packed) -> Tensor:
    slots, rows, count, size = normalised.shape
    mixed = normalised.new_empty(slots, rows, size)
    matrix = (up.codes.view(torch.int8), up.scale) if isinstance(up, Packed) else (up, up)  # else it is not read
    mix_kernel[(triton.cdiv(size, _COLUMNS), triton.cdiv(slots * rows, _ROWS))](
        *(normalised, projected, *matrix, mixed, slots * rows, row_stride(projected)),
        COUNT=count,
        STREAM_LANES=triton.next_power_of_2(count),
        SIZE=size,
        RANK=projected.shape[2],
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        STEP=_STEP,
        IS_INT8=isinstance(up, Packed),
    )
    return mixed
