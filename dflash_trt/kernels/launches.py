"""How each attention kernel is launched, given its inputs' shapes. The torch backend and both plugins share this.

A size may be a number, or one of TensorRT's symbols for a size that is still open. Those have +, -, * and //,
but only with the symbol on the left. The number of slots is always a symbol there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dflash_trt.kernels.attention import AttentionSpec, Layout, Rows

Shapes = Sequence[Sequence[Any]]
SHORTEST_SPLIT = 256  # keys. A shorter split would write more than it reads


@dataclass(frozen=True)
class Launch:
    kernel: str  # its module in this package, and its name
    grid: tuple[Any, ...]
    sizes: dict[str, Any]
    constants: dict[str, Any]
    outputs: list[tuple[tuple[Any, ...], torch.dtype | None]]  # each shape and type. None is the model's own
    warps: int = 4
    stages: int = 2  # tiles that are being loaded at once


# (the spec, the inputs' shapes, the device's multiprocessors, the bytes of a cache's element) -> the launch
Planner = Callable[[AttentionSpec, Shapes, int, int], Launch]


def ceil_div(size: Any, by: Any) -> Any:
    return (by + size - 1) // by if isinstance(size, int) else (size + by - 1) // by


def _head_constants(spec: AttentionSpec, cache: Sequence[Any], cos: Sequence[Any]) -> dict[str, Any]:
    size = cache[3]
    return {"EPSILON": spec.epsilon, "KV_HEADS": cache[1], "SIZE": size, "WIDTH": _padded(size), "HALF": cos[2]}


def _padded(head_size: int) -> int:
    return max(16, 1 << (head_size - 1).bit_length())


def plan_write(spec: AttentionSpec, shapes: Shapes, multiprocessors: int, itemsize: int) -> Launch:
    cache, (slots, rows, kv_heads, size), cos = tuple(shapes[0]), shapes[2], shapes[4]
    sizes = {"rows": rows, "cache_rows": cache[2], "row_stride": kv_heads * size}
    constants = _head_constants(spec, cache, cos) | {"TILE": 8}
    return Launch(
        "attention_triton.write_kernel", (ceil_div(rows * kv_heads, 8), slots), sizes, constants, [(cache, None)] * 2
    )


def plan_attend(spec: AttentionSpec, shapes: Shapes, multiprocessors: int, itemsize: int) -> Launch:
    cache, (slots, rows, heads, size), cos = shapes[0], shapes[2], shapes[3]
    kv_heads, group, head_bytes = cache[1], heads // cache[1], _padded(size) * itemsize
    # Tiles shrink as heads grow, to stay within the registers and the 48 kB of shared memory that any launch may use.
    tile, keys = (64, 32) if head_bytes <= 256 and itemsize == 2 else (32 if itemsize == 2 else 16, 16)
    tile = 16 if size > 256 else tile
    tiles = ceil_div(rows * group, tile)
    splits = ceil_div(2 * multiprocessors, slots * kv_heads * tiles)  # two thread blocks for each multiprocessor
    sizes = {"rows": rows, "splits": splits, "cache_rows": cache[2], "row_stride": heads * size}
    constants = _head_constants(spec, cache, cos) | {"GROUP": group, "TILE": tile, "KEYS": keys}
    constants |= {"SCALE": spec.scale, "WINDOW": spec.window, "RING": spec.ring, "SHORTEST_SPLIT": SHORTEST_SPLIT}
    outputs = [((slots, rows, heads, splits, size), torch.float32), ((slots, rows, heads, splits), torch.float32)]
    grid, warps, stages = (tiles, splits, slots * kv_heads), 4 if size <= 128 else 8, 2 if size <= 256 else 1
    return Launch("attention_triton.attend_kernel", grid, sizes, constants, list(outputs), warps, stages)


def plan_join(spec: AttentionSpec, shapes: Shapes, multiprocessors: int, itemsize: int) -> Launch:
    """Its third input is not read. It gives the result's type."""
    slots, rows, heads, splits, size = shapes[0]
    results = slots * rows * heads
    constants = {"SIZE": size, "WIDTH": _padded(size), "TILE": 4, "SPLITS": 8, "SINKS": heads if spec.sinks else 0}
    sizes = {"results": results, "splits": splits}
    return Launch(
        "attention_triton.join_kernel", (ceil_div(results, 4),), sizes, constants, [((slots, rows, heads, size), None)]
    )


def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 4


def kernel_named(name: str) -> Any:
    module, _, kernel = name.partition(".")
    return getattr(import_module(f"dflash_trt.kernels.{module}"), kernel)


def run(planned: Launch, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Launch on the current stream. Heads, which are the third input, may be columns of a wider projection."""
    sizes = planned.sizes
    if "row_stride" in sizes:
        sizes = sizes | {"row_stride": _row_stride(inputs[2])}
    kernel = kernel_named(planned.kernel)[planned.grid]
    kernel(*inputs, *sizes.values(), *outputs, **planned.constants, num_warps=planned.warps, num_stages=planned.stages)


def run_anew(planned: Launch, inputs: list[Tensor], like: Tensor) -> list[Tensor]:
    """Launch into new tensors. `like` has the model's type and device."""
    outputs = [like.new_empty(shape, dtype=dtype) for shape, dtype in planned.outputs]
    run(planned, inputs, outputs)
    return outputs


def _planned(plan: Planner, spec: AttentionSpec, inputs: list[Tensor]) -> Launch:
    heads = inputs[2]
    return plan(spec, [tensor.shape for tensor in inputs], multiprocessors(heads.device), heads.dtype.itemsize)


def _launch(plan: Planner, spec: AttentionSpec, inputs: list[Tensor]) -> list[Tensor]:
    return run_anew(_planned(plan, spec, inputs), inputs, like=inputs[2])


def kv_write(spec: AttentionSpec, caches: list[Tensor], keys: Rows, values: Tensor, first_row: Tensor) -> list[Tensor]:
    """As `attention.kv_write`."""
    slots, _, kv_heads, size = values.shape
    # Past the launch, a wrong size or stride gives wrong numbers and no error.
    for cache in caches:
        if (cache.shape[:2], cache.shape[3], cache.dtype) != ((slots, kv_heads), size, values.dtype):
            raise ValueError(f"a cache of {cache.dtype} {list(cache.shape)} does not suit values {list(values.shape)}")
        if not cache.is_contiguous():
            raise ValueError("the caches must be contiguous")
    if first_row.shape != (slots,) or keys.heads.shape != values.shape or keys.heads.stride() != values.stride():
        raise ValueError("keys and values must be laid out alike, with a first row for each slot")
    inputs = [*caches, keys.heads, values, *_angles(keys), first_row.contiguous(), _norm_weight(keys)]
    run(_planned(plan_write, spec, inputs), inputs, caches)
    return caches


def kv_inject(
    spec: AttentionSpec,
    caches: list[Tensor],
    keys: Rows,
    values: Tensor,
    first_row: Tensor,
    queries: Rows,
    layout: Layout,
) -> Tensor:
    """As `attention.kv_inject`."""
    kv_write(spec, caches, keys, values, first_row)
    places = [part.contiguous() for part in (layout.position, layout.first_query, layout.depth, layout.sees)]
    splits = _launch(plan_attend, spec, [*caches, queries.heads, *_angles(queries), *places, _norm_weight(queries)])
    sinks = splits[1] if queries.sinks is None else queries.sinks  # without sinks, it is not read
    return _launch(plan_join, spec, [*splits, queries.heads, sinks])[0]


def _row_stride(heads: Tensor) -> int:
    slots, rows, count, size = heads.shape
    stride = heads.stride(1 if rows > 1 else 0)  # that of an axis of length 1 means nothing
    is_even = slots == 1 or heads.stride(0) == rows * stride
    if not is_even or heads.stride(3) != 1 or (count > 1 and heads.stride(2) != size):
        raise ValueError("heads must be adjacent columns of a contiguous projection")
    return stride


def _angles(rows: Rows) -> list[Tensor]:
    if rows.cos.shape[:2] != rows.heads.shape[:2] or rows.sin.shape != rows.cos.shape:
        raise ValueError("cos and sin must have a row for each of the step's")
    return [rows.cos.contiguous(), rows.sin.contiguous()]


def _norm_weight(rows: Rows) -> Tensor:
    return rows.cos if rows.norm_weight is None else rows.norm_weight  # without a norm, it is not read
