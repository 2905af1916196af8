"""The gate as one Triton kernel. `gate.py` has the torch function."""

import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.ops.gate.gate import GateSpec

_BLOCK = 1024


@triton.jit
def _loaded(tensor: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Load a row's columns. STEPS has the size of a group of columns, and the strides of a row, group and column."""
    place = row * STEPS[1] + column // STEPS[0] * STEPS[2] + column % STEPS[0] * STEPS[3]
    return tl.load(tensor + place, inside, other=0.0).to(tl.float32)


@triton.jit
def gate_kernel(
    gates: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_STEPS: tl.constexpr,
    VALUE_STEPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = _loaded(gates, row, column, column < WIDTH, GATE_STEPS)
    value = _loaded(values, row, column, column < WIDTH, VALUE_STEPS)
    if ACTIVATION == "clamped":
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        value = tl.clamp(value, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
    # GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y.
    steepened = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if ACTIVATION == "gelu" else ALPHA * gate
    share = tl.sigmoid(steepened) if ACTIVATION == "sigmoid" else gate * tl.sigmoid(steepened)
    tl.store(result + row * WIDTH + column, (share * value).to(result.dtype.element_ty), column < WIDTH)


def gated(spec: GateSpec, gate: Tensor, value: Tensor) -> Tensor:
    result = value.new_empty(value.shape)
    gate, value = (part.flatten(0, 1).unflatten(-1, (1, -1)).flatten(1, -2) for part in (gate, value))
    rows, groups, size = gate.shape
    gate_kernel[(rows, triton.cdiv(groups * size, _BLOCK))](
        *(gate, value, result),
        WIDTH=groups * size,
        GATE_STEPS=(size, *gate.stride()),
        VALUE_STEPS=(size, *value.stride()),
        ACTIVATION=spec.activation,
        ALPHA=spec.alpha,
        LIMIT=spec.limit,
        BLOCK=_BLOCK,
    )
    return result
