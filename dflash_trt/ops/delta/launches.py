"""The ports of the delta rule's kernels, and how each is launched."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_trt.ops.delta.spec import Ancestry, DeltaSpec, DeltaWeights
from dflash_trt.ops.launch import MODEL_TYPE, Kernel, Launch, Machine, Shapes, ceil_div, kernels_of, power_of_2
from dflash_trt.ops.rows import DECODE_ROWS, LONGEST_ROUND
from dflash_trt.ops.tree.layout import Path

SLICE = 32  # of a head's values, for each program
TILE = DECODE_ROWS // 2  # rows that are solved together. A whole tree's would not fit the registers


def _constants(spec: DeltaSpec) -> dict[str, int]:
    sizes = {"KEY_HEADS": spec.key_heads, "KEY_SIZE": spec.key_size, "KEY_LANES": max(16, power_of_2(spec.key_size))}
    return sizes | {
        "HEADS": spec.value_heads,
        "VALUE_SIZE": spec.value_size,
        "TAIL_ROWS": spec.tail_rows,
        "SLICE": SLICE,
    }


def _plan_step(spec: DeltaSpec, shapes: Shapes, machine: Machine) -> Launch:
    slots, rows, channels = shapes["inputs"]
    update_rows = LONGEST_ROUND if machine.is_plugin else rows if rows <= LONGEST_ROUND else spec.tail_rows
    outputs = [
        tuple(shapes["memory"]),
        (slots, rows, spec.channel_parts[2]),
        (slots, update_rows, sum(spec.update_parts)),
    ]
    grid = (ceil_div(spec.value_size, SLICE), spec.value_heads, slots)
    sizes = {"rows": rows, "update_rows": update_rows, "update_stride": sum(spec.update_parts), "row_stride": channels}
    return Launch(grid, sizes, _constants(spec) | {"TILE": TILE}, outputs, warps=8, stages=1)


# Stored graphs and engines name the two states' ports `memory` and `tail`.
STEP = Kernel(
    "DeltaStep",
    "delta.step_kernel",
    DeltaSpec,
    _plan_step,
    inputs={
        **dict.fromkeys(("memory", "tail"), torch.float32),
        "inputs": MODEL_TYPE,
        **dict.fromkeys(("gates", "filters", "log_rate", "rate_bias"), torch.float32),
        "depth": torch.int64,
        "sees": torch.int32,
    },
    outputs=dict.fromkeys(("new_memory", "outputs", "updates"), torch.float32),
    in_place={"new_memory": "memory"},
    strided="inputs",
)


def delta_step(
    spec: DeltaSpec,
    weights: DeltaWeights,
    inputs: Tensor,
    gates: Tensor,
    state: Sequence[Tensor],
    ancestry: Ancestry,
    place: Tensor | None = None,
) -> Sequence[Tensor]:
    """As `delta.delta_step`."""
    ssm_state, conv_state = state
    # Past the launch, a wrong stride gives wrong numbers and no error.
    if not (ssm_state.is_contiguous() and conv_state.is_contiguous()):
        raise ValueError("the state must be contiguous")
    given = {"gates": gates, "depth": ancestry.depth, "sees": ancestry.bits, **vars(weights)}
    contiguous = {name: tensor.contiguous() for name, tensor in given.items()}
    if place is None:
        return STEP(spec, memory=ssm_state, tail=conv_state, inputs=inputs, **contiguous)[1:]
    strides = {"update_rows": place.stride(0) // place.stride(1), "update_stride": place.stride(1)}
    return STEP(spec, strides, memory=ssm_state, tail=conv_state, inputs=inputs, updates=place, **contiguous)[1:]


def commit(spec: DeltaSpec, ssm_state: Tensor, conv_state: Tensor, path: Path, updates: Tensor) -> None:
    """As `commit.commit`, where the slots are adjacent ones of a contiguous store."""
    layers, slots = ssm_state.shape[:2]
    pieces, paths = spec.value_heads * ceil_div(spec.value_size, SLICE), path.count if path.rows is None else path.rows
    kernels_of("delta").commit_kernel[(pieces, layers, slots)](
        *(ssm_state, conv_state, updates, path.count.contiguous(), paths.contiguous()),
        *(path.longest, ssm_state.stride(0) // ssm_state[0, 0].numel(), updates.stride(0), updates.stride(1)),
        **_constants(spec),
        TAIL_LANES=power_of_2(spec.tail_rows),
        TAIL_CHANNELS=power_of_2(ceil_div(spec.channels, pieces)),
        IS_CHAIN=path.rows is None,
    )
