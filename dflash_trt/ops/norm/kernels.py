"""The norm as one Triton kernel. `norm.py` has the torch functions."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def norm_kernel(
    all_rows: tl.tensor,
    others: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    total: tl.tensor,
    gate_stride: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    EPSILON: tl.constexpr,
    ADDS: tl.constexpr,
    GATED_HEADS: tl.constexpr,
    BY_SIGMOID: tl.constexpr,
) -> None:
    """Normalise one row in each program. `others` are what is added, or the gates."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    place, inside = row * SIZE + lane, lane < SIZE
    x = tl.load(all_rows + place, inside, other=0.0).to(tl.float32)
    if ADDS:
        rounded = (x + tl.load(others + place, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + place, rounded, inside)
        x = rounded.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / SIZE + EPSILON) * tl.load(weight + lane, inside, other=0.0)
    if GATED_HEADS > 0:
        gates = others + row // GATED_HEADS * gate_stride + row % GATED_HEADS * SIZE
        gate = tl.load(gates + lane, inside, other=0.0).to(tl.float32)
        x *= tl.sigmoid(gate) if BY_SIGMOID else gate * tl.sigmoid(gate)
    tl.store(result + place, x.to(result.dtype.element_ty), inside)


def normed(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    added: Tensor | None = None,
    gate: Tensor | None = None,
    by_sigmoid: bool = False,
) -> tuple[Tensor, Tensor]:
    """Give the normalised rows, and the sum if something is `added`."""
    x, lanes = x.contiguous(), triton.next_power_of_2(len(weight))
    others = added.contiguous() if added is not None else x if gate is None else gate.flatten(0, 1)
    result = others.new_empty(x.shape)
    total = x if added is None else x.new_empty(x.shape)
    norm_kernel[(x.numel() // len(weight),)](
        *(x, others, weight, result, total, 0 if gate is None else others.stride(0)),
        SIZE=len(weight),
        LANES=lanes,
        EPSILON=epsilon,
        ADDS=added is not None,
        GATED_HEADS=0 if gate is None else x.shape[2],
        BY_SIGMOID=by_sigmoid,
        num_warps=min(16, max(1, lanes // 512)),
        maxnreg=128,  # left to itself, the assembler of Triton 3.6 takes 40 for sm 120, and spills
    )
    return result, total
