"""The ports of the attention kernels, and how each is launched."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.layout import AttentionSpec, Layout
from dflash_trt.ops.attention.pages import mixed_together, row_words
from dflash_trt.ops.launch import MODEL_TYPE, Kernel, Launch, Machine, Shapes, at_least_once, ceil_div, power_of_2

SHORTEST_SPLIT = 256  # keys. A shorter split would write more than it reads


def _head_constants(spec: AttentionSpec, cache: Sequence[Any], size: int, cos: Sequence[Any]) -> dict[str, Any]:
    constants = {
        "EPSILON": spec.epsilon,
        "KV_HEADS": cache[1],
        "SIZE": size,
        "WIDTH": _padded(spec, size),
        "HALF": cos[2],
    }
    return constants | {"PAGE": cache[2] if spec.paged else 0, "STAGES": _stages(spec, size)}


def _cache_sizes(spec: AttentionSpec, shapes: Shapes, row_stride: int) -> dict[str, Any]:
    page_count, _, rows, _ = shapes["key_cache"]
    cache_rows = shapes["pages"][1] * rows if spec.paged else rows
    return {"cache_rows": cache_rows, "row_stride": row_stride, "page_count": page_count}


def _stages(spec: AttentionSpec, head_size: int) -> int:
    """Give the number of stages of the rotation, or 0 if rows are not rounded."""
    return mixed_together(head_size).bit_length() - 1 if spec.rounded else 0


def _padded(spec: AttentionSpec, head_size: int) -> int:
    return max(32 if spec.rounded else 16, power_of_2(head_size))  # the least that tensor cores take


def _plan_write(spec: AttentionSpec, shapes: Shapes, machine: Machine) -> Launch:
    cache, (slots, rows, kv_heads, size) = tuple(shapes["key_cache"]), shapes["key"]
    sizes = {"rows": rows} | _cache_sizes(spec, shapes, kv_heads * size)
    constants = _head_constants(spec, cache, size, shapes["cos"]) | {"TILE": 8}
    return Launch((ceil_div(rows * kv_heads, 8), slots), sizes, constants, [cache, cache])


def _tile(spec: AttentionSpec, size: int, page_rows: int, machine: Machine) -> tuple[int, int, int]:
    """Choose the (query, head) pairs of a tile, the keys of a step, and the stages of loading."""
    is_half = machine.itemsize == 2
    pairs = 16 if size > 256 or not is_half else 64 if size <= 128 else 32  # as many as the registers hold
    if spec.paged and is_half and size <= 256 and not machine.is_plugin:
        # The page's number takes half of the stages, so five keep two steps of keys and values in shared memory.
        # With fewer keys, several warps would compute the same scores.
        return (32, min(64, page_rows), 5) if spec.rounded else (pairs, 32, 5)
    # TensorRT allows a launch only 48 kB of shared memory.
    keys = 32 if is_half and size <= 128 else 16
    return max(16, pairs // 2) if spec.rounded else pairs, keys, 2 if size <= 256 else 1


def _plan_attend(spec: AttentionSpec, shapes: Shapes, machine: Machine) -> Launch:
    cache, (slots, rows, heads, size) = shapes["key_cache"], shapes["query"]
    kv_heads, group = cache[1], heads // cache[1]
    tile, keys, stages = _tile(spec, size, cache[2], machine)
    tiles = ceil_div(rows * group, tile)
    resident = machine.multiprocessors * (2 if size <= 128 else 1)  # thread blocks. One more would start a second wave
    splits = at_least_once(resident, slots * kv_heads * tiles)
    sizes = {"rows": rows, "splits": splits} | _cache_sizes(spec, shapes, heads * size)
    constants = _head_constants(spec, cache, size, shapes["query_cos"]) | {"GROUP": group, "TILE": tile, "KEYS": keys}
    constants |= {"SCALE": spec.scale, "WINDOW": spec.window, "RING": spec.ring, "AHEAD": spec.looks_ahead}
    constants |= {"SHORTEST_SPLIT": SHORTEST_SPLIT}
    outputs = [(slots, rows, heads, splits, size), (slots, rows, heads, splits)]
    warps = 4 if size <= 128 else 8
    registers = 255 if spec.rounded and machine.is_plugin and size > 128 else None  # Triton 3.6 spills for sm 120
    return Launch((tiles, splits, slots * kv_heads), sizes, constants, outputs, warps, stages, registers)


def _plan_sparse(spec: AttentionSpec, shapes: Shapes, machine: Machine) -> Launch:
    cache, (slots, rows, heads, size) = shapes["key_cache"], shapes["query"]
    kv_heads, group = cache[1], heads // cache[1]
    splits = at_least_once(2 * machine.multiprocessors, slots * kv_heads * rows)
    sizes = {"splits": splits} | _cache_sizes(spec, shapes, heads * size)
    constants = _head_constants(spec, cache, size, shapes["query_cos"]) | {"SCALE": spec.scale, "CHOSEN": spec.chosen}
    constants |= {"GROUP": group, "TILE": max(16, power_of_2(group)), "KEYS": 32 if machine.itemsize == 2 else 16}
    outputs = [(slots, rows, heads, splits, size), (slots, rows, heads, splits)]
    return Launch((rows, splits, slots * kv_heads), sizes, constants, outputs, warps=4, stages=1)


def _plan_join(spec: AttentionSpec, shapes: Shapes, machine: Machine) -> Launch:
    slots, rows, heads, splits, size = shapes["partial"]
    results = slots * rows * heads
    constants = {
        "SIZE": size,
        "WIDTH": _padded(spec, size),
        "TILE": 4,
        "SPLITS": 8,
        "SINKS": heads if spec.sinks else 0,
    }
    constants["STAGES"] = _stages(spec, size)
    sizes = {"results": results, "splits": splits}
    return Launch((ceil_div(results, 4),), sizes, constants, [(slots, rows, heads, size)])


WRITE = Kernel(
    "KvInject",
    "attention.write_kernel",
    AttentionSpec,
    _plan_write,
    inputs={
        **dict.fromkeys(("key_cache", "value_cache", "key", "value", "cos", "sin"), MODEL_TYPE),
        "first_row": torch.int64,
        "key_norm": torch.float32,
        "pages": torch.int32,
    },
    outputs={"new_key_cache": MODEL_TYPE, "new_value_cache": MODEL_TYPE},
    in_place={"new_key_cache": "key_cache", "new_value_cache": "value_cache"},
    strided="key",
)
ATTEND = Kernel(
    "KvAttend",
    "attention.attend_kernel",
    AttentionSpec,
    _plan_attend,
    inputs={
        **dict.fromkeys(("key_cache", "value_cache", "query", "query_cos", "query_sin"), MODEL_TYPE),
        **dict.fromkeys(("position", "first_query", "depth"), torch.int64),
        "sees": torch.int32,
        "query_norm": torch.float32,
        "pages": torch.int32,
    },
    outputs={"partial": torch.float32, "log_total": torch.float32},
    strided="query",
)
SPARSE = Kernel(
    "KvAttendSparse",
    "attention.sparse_kernel",
    AttentionSpec,
    _plan_sparse,
    inputs={
        **dict.fromkeys(("key_cache", "value_cache", "query", "query_cos", "query_sin"), MODEL_TYPE),
        "chosen": torch.int32,
        "query_norm": torch.float32,
        "pages": torch.int32,
    },
    outputs=ATTEND.outputs,
    strided="query",
)
JOIN = Kernel(
    "KvJoin",
    "attention.join_kernel",
    AttentionSpec,
    _plan_join,
    # The query is not read. It gives the result's type.
    inputs={"partial": torch.float32, "log_total": torch.float32, "query": MODEL_TYPE, "sinks": torch.float32},
    outputs={"attended": MODEL_TYPE},
)

_POOLS = dict.fromkeys(("key_cache", "value_cache"), torch.int32)
PAGED_WRITE = replace(
    WRITE, name="PagedKvInject", inputs={**WRITE.inputs, **_POOLS}, outputs=dict.fromkeys(WRITE.outputs, torch.int32)
)
PAGED_ATTEND = replace(ATTEND, name="PagedKvAttend", inputs={**ATTEND.inputs, **_POOLS})
PAGED_SPARSE = replace(SPARSE, name="PagedKvAttendSparse", inputs={**SPARSE.inputs, **_POOLS})


def attend_kernel_for(spec: AttentionSpec) -> Kernel[AttentionSpec]:
    if spec.chosen:
        return PAGED_SPARSE if spec.paged else SPARSE
    return PAGED_ATTEND if spec.paged else ATTEND


def kv_write(spec: AttentionSpec, caches: list[Tensor], keys: Rows, values: Tensor, first_row: Tensor) -> list[Tensor]:
    """Write keys and values into the caches with our kernel, as `attention.kv_write` does."""
    slots, _, kv_heads, size = values.shape
    # Past the launch, a wrong size or stride gives wrong numbers and no error.
    row = (row_words(size, values.dtype, spec.rounded), torch.int32) if spec.paged else (size, values.dtype)
    for cache in caches[:2]:
        if (len(caches[-1]), cache.shape[1], cache.shape[3], cache.dtype) != (slots, kv_heads, *row):
            raise ValueError(f"a cache of {cache.dtype} {list(cache.shape)} does not suit values {list(values.shape)}")
        if not cache.is_contiguous():
            raise ValueError("the caches must be contiguous")
    if first_row.shape != (slots,) or keys.heads.shape != values.shape or keys.heads.stride() != values.stride():
        raise ValueError("keys and values must be laid out alike, with a first row for each slot")
    cos, sin = _angles(keys)
    return (PAGED_WRITE if spec.paged else WRITE)(
        spec,
        key_cache=caches[0],
        value_cache=caches[1],
        key=keys.heads,
        value=values,
        cos=cos,
        sin=sin,
        first_row=first_row.contiguous(),
        key_norm=_norm_weight(keys),
        pages=caches[-1],  # without a table, it is not read
    )


def kv_inject(
    spec: AttentionSpec,
    caches: list[Tensor],
    keys: Rows,
    values: Tensor,
    first_row: Tensor,
    queries: Rows,
    layout: Layout,
) -> Tensor:
    """Write the caches and attend over them with our kernels, as `attention.kv_inject` does."""
    key_cache, value_cache = kv_write(spec, caches, keys, values, first_row)
    cos, sin = _angles(queries)
    partial, log_total = attend_kernel_for(spec)(
        spec,
        key_cache=key_cache,
        value_cache=value_cache,
        query=queries.heads,
        query_cos=cos,
        query_sin=sin,
        position=layout.position.contiguous(),
        first_query=layout.first_query.contiguous(),
        depth=layout.depth.contiguous(),
        sees=layout.sees.contiguous(),
        chosen=layout.sees if layout.chosen is None else layout.chosen.contiguous(),  # only one of the two is read
        query_norm=_norm_weight(queries),
        pages=caches[-1],
    )
    sinks = log_total if queries.sinks is None else queries.sinks  # without sinks, it is not read
    return JOIN(spec, partial=partial, log_total=log_total, query=queries.heads, sinks=sinks)[0]


def _angles(rows: Rows) -> list[Tensor]:
    if rows.cos.shape[:2] != rows.heads.shape[:2] or rows.sin.shape != rows.cos.shape:
        raise ValueError("cos and sin must have a row for each of the step's")
    return [rows.cos.contiguous(), rows.sin.contiguous()]


def _norm_weight(rows: Rows) -> Tensor:
    return rows.cos if rows.norm_weight is None else rows.norm_weight  # without a norm, it is not read
