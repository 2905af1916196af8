"""The indexer as three Triton kernels. `indexer.py` has the torch functions that they must equal."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.base.device import multiprocessors
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.attention.kernels import normed_and_rotated
from dflash_trt.ops.indexer.indexer import Paths
from dflash_trt.ops.launch import row_stride

_QUERIES, _COLUMNS, _ENTRIES = 16, 64, 512  # of a tile


@triton.jit(do_not_specialize=["rows"])
def group_key_kernel(
    history: tl.tensor,
    raw: tl.tensor,
    group_rows: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    EPSILON: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Give one row's key in each program."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    slot, total = token // rows, tl.zeros([1, WIDTH], tl.float32)
    for member in tl.static_range(RATIO):
        row = tl.load(group_rows + token * RATIO + member)
        start = tl.where(
            row < 0, history + ((slot + 1) * (RATIO - 1) + row) * SIZE, raw + (slot * rows + row) * row_stride
        )
        total += tl.load(start + lane, lane < SIZE, other=0.0).to(tl.float32)
    one = tl.zeros([1, 1], tl.int64) + token
    tl.store(keys + one * SIZE + lane, (total / RATIO).to(keys.dtype.element_ty), lane < SIZE)
    tl.debug_barrier()  # the rotation reads each value's partner back, before and not after the key replaces it
    key = normed_and_rotated(
        keys + one * SIZE, cos + one * HALF, sin + one * HALF, norm_weight, one >= 0, EPSILON, SIZE, WIDTH, HALF
    )
    tl.debug_barrier()
    tl.store(keys + one * SIZE + lane, key.to(keys.dtype.element_ty), lane < SIZE)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["position"])
def score_kernel(
    queries: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,
    stored: tl.tensor,
    new: tl.tensor,
    position: tl.tensor,
    positions: tl.tensor,
    by_depth: tl.tensor,
    scores: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    stored_groups: tl.tensor,
    EPSILON: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    QUERIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Score every so many tiles of columns for a tile of rows in each program. Only keys that exist are read."""
    slot, lane = tl.program_id(2).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    pair = tl.arange(0, QUERIES * HEAD_LANES)[:, None]
    pair_row, head = tl.program_id(0) * QUERIES + pair // HEAD_LANES, pair % HEAD_LANES
    heads, angles = queries + (slot * rows + pair_row) * row_stride + head * SIZE, (slot * rows + pair_row) * HALF
    exists = (pair_row < rows) & (head < HEADS)
    q = normed_and_rotated(heads, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF)
    q = q.to(new.dtype.element_ty)

    row, committed = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.load(position + slot)
    token, columns = slot * rows + row, stored_groups + rows
    own = tl.load(positions + token, row < rows, other=0)
    for first in range(tl.program_id(1) * COLUMNS, columns, tl.num_programs(1) * COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        step_row, is_stored = column - stored_groups, column < committed // RATIO
        at = tl.load(positions + slot * rows + step_row, (step_row >= 0) & (step_row < rows), other=0)
        is_new = at % RATIO == RATIO - 1
        starts = tl.where(
            step_row < 0, stored + (slot * stored_groups + column) * SIZE, new + (slot * rows + step_row) * SIZE
        )
        keys = tl.load(starts[:, None] + lane, (is_stored | is_new)[:, None] & (lane < SIZE), other=0.0)
        by_head = tl.maximum(tl.dot(q, tl.trans(keys), input_precision="ieee"), 0.0)
        total = tl.sum(by_head.reshape(QUERIES, HEAD_LANES, COLUMNS), 1)

        may_lead = (row < rows) & is_new[None, :] & (at[None, :] <= own)
        ancestor = tl.load(by_depth + token * (rows + 1) + (at - committed)[None, :], may_lead, other=-1)
        is_seen = is_stored[None, :] | (may_lead & (ancestor == step_row[None, :]))
        group = tl.where(step_row < 0, column, at // RATIO).to(tl.float32)[None, :]
        total = tl.where(is_seen, tl.where(total > 0, total, -1 - group), -float("inf"))
        tl.store(scores + token * columns + column[None, :], total, (row < rows) & (column[None, :] < columns))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["position"])
def rows_kernel(
    best: tl.tensor,
    columns: tl.tensor,
    position: tl.tensor,
    positions: tl.tensor,
    by_depth: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    stored_groups: tl.tensor,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """Give some entries of one row's list in each program. Its last group is the one that is not whole yet."""
    token, entry = tl.program_id(0).to(tl.int64), tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    slot, rank = token // rows, entry // RATIO
    committed, own = tl.load(position + slot), tl.load(positions + token)
    is_taken = tl.load(best + token * GROUPS + rank, rank < GROUPS, other=0.0) > -float("inf")
    column = tl.load(columns + token * GROUPS + rank, rank < GROUPS, other=0)
    ended_at = tl.load(positions + slot * rows + column - stored_groups, column >= stored_groups, other=0)
    group = tl.where(rank < GROUPS, tl.where(column < stored_groups, column, ended_at // RATIO), (own + 1) // RATIO)
    at = group * RATIO + entry % RATIO
    is_seen = is_taken & (at <= own)
    in_step = tl.load(by_depth + token * (rows + 1) + at - committed, is_seen & (at >= committed), other=0)
    row = tl.where(is_seen, tl.where(at < committed, at, committed + in_step), -1)
    CHOSEN: tl.constexpr = (GROUPS + 1) * RATIO - 1
    tl.store(chosen + token * CHOSEN + entry, row.to(tl.int32), entry < CHOSEN)


def _head_constants(paths: Paths, rows: Rows) -> dict[str, float]:
    size, spec = rows.heads.shape[3], paths.spec
    width = max(16, triton.next_power_of_2(size))
    return {"EPSILON": spec.epsilon, "RATIO": spec.ratio, "SIZE": size, "WIDTH": width, "HALF": rows.cos.shape[2]}


def group_keys(paths: Paths, history: Tensor, raw: Rows) -> Tensor:
    slots, rows, _, size = raw.heads.shape
    keys = history.new_empty(slots, rows, size)
    given = (history.contiguous(), raw.heads, paths.group_rows.contiguous(), raw.cos, raw.sin, raw.norm_weight)
    group_key_kernel[(slots * rows,)](
        *given, keys, rows, row_stride(raw.heads), **_head_constants(paths, raw), num_warps=1
    )
    return keys


def scores(paths: Paths, queries: Rows, stored: Tensor, new: Tensor) -> Tensor:
    (slots, rows, heads, _), groups = queries.heads.shape, stored.shape[1]
    result = new.new_empty(slots, rows, groups + rows, dtype=torch.float32)
    head_lanes = triton.next_power_of_2(heads)
    tile = max(1, 4 * _QUERIES // head_lanes // (queries.heads.shape[3] // 128 or 1))
    tiles = triton.cdiv(rows, tile)
    sharing = min(triton.cdiv(groups + rows, _COLUMNS), triton.cdiv(2 * multiprocessors(new.device), tiles * slots))
    score_kernel[(tiles, sharing, slots)](
        *(queries.heads, queries.cos, queries.sin, queries.norm_weight, stored.contiguous(), new),
        *(paths.position.contiguous(), paths.positions, paths.lineage.by_depth, result),
        *(rows, row_stride(queries.heads), groups),
        **_head_constants(paths, queries),
        HEADS=heads,
        HEAD_LANES=head_lanes,
        QUERIES=tile,
        COLUMNS=_COLUMNS,
        num_warps=8,
        num_stages=1,
    )
    return result


def chosen_rows(paths: Paths, best: Tensor, columns: Tensor, stored_groups: int) -> Tensor:
    spec, (slots, rows, _) = paths.spec, best.shape
    chosen = columns.new_empty(slots, rows, spec.chosen_rows, dtype=torch.int32)
    given = (best, columns, paths.position.contiguous(), paths.positions, paths.lineage.by_depth)
    rows_kernel[(slots * rows, triton.cdiv(spec.chosen_rows, _ENTRIES))](
        *given, chosen, rows, stored_groups, RATIO=spec.ratio, GROUPS=spec.groups, ENTRIES=_ENTRIES
    )
    return chosen
