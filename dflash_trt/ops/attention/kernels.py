"""`KvInject` as three Triton kernels: the write, attention over each split of the context, and joining the splits.

Lengths are read on the device, so one CUDA graph serves every length. Each kernel takes its inputs, then its
sizes, then its outputs, which is the order in which TensorRT calls a kernel that is stored in an engine.
"""

import triton
import triton.language as tl

from dflash_trt.ops.attention.pages import SCALE_BYTES
from dflash_trt.ops.rows import DECODE_ROWS

_NOTHING = tl.constexpr(-1e30)  # the best score of a row that has seen no key. Minus infinity would give NaNs
_TREE_ROWS = tl.constexpr(DECODE_ROWS)
_SCALE_BYTES = tl.constexpr(SCALE_BYTES)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _normed_and_rotated(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm_weight: tl.tensor,
    exists: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """[rows, WIDTH] in float32, from pointers [rows, 1] to heads of SIZE values and to their HALF angles."""
    lane = tl.arange(0, WIDTH)[None, :]
    in_head, is_turned = lane < SIZE, lane < 2 * HALF
    partner = tl.where(lane < HALF, lane + HALF, lane - HALF)
    own = tl.load(heads + lane, exists & in_head, other=0.0).to(tl.float32)
    size = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + EPSILON) if EPSILON > 0 else 1.0
    if EPSILON > 0:
        own *= tl.load(norm_weight + lane, in_head, other=0.0)
    own *= tl.load(cos + lane % HALF, exists & is_turned, other=1.0).to(tl.float32)
    other = tl.load(heads + partner, exists & is_turned, other=0.0).to(tl.float32)
    if EPSILON > 0:
        other *= tl.load(norm_weight + partner, is_turned, other=0.0)
    other *= tl.load(sin + lane % HALF, exists & is_turned, other=0.0).to(tl.float32)
    return (own + tl.where(lane < HALF, -other, other)) * size


@triton.jit
def _spread(heads: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """As `pages.spread`, for [rows, WIDTH] in float32. It mixes 2^STAGES neighbours."""
    SIZE: tl.constexpr = 1 << STAGES
    BLOCKS: tl.constexpr = heads.shape[0] * heads.shape[1] // SIZE
    x = heads
    for _ in tl.static_range(STAGES):
        even, odd = x.reshape(BLOCKS, SIZE // 2, 2).split()
        x = tl.join(even + odd, even - odd).permute(0, 2, 1)
    return x.reshape(heads.shape) * SIZE**-0.5


@triton.jit
def _row_of_page(
    table: tl.tensor, page_count: tl.tensor, head: tl.tensor, row: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Where a slot's row lies among all the rows of a pool. The builder tries the kernel with arbitrary tables."""
    page = tl.minimum(tl.maximum(tl.load(table + row // PAGE), 0), page_count - 1).to(tl.int64)
    return (page * KV_HEADS + head) * PAGE + row % PAGE


@triton.jit
def _store_rows(
    cache: tl.tensor,
    row: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    TYPE: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """As `pages.as_words`. Rows are rounded if STAGES is not 0."""
    lane = tl.arange(0, heads.shape[1])[None, :]
    if STAGES > 0:
        codes, spread = cache.to(tl.pointer_type(tl.int8)) + row * (SIZE + _SCALE_BYTES), _spread(heads, STAGES)
        scale = tl.max(tl.abs(spread), 1, keep_dims=True) / 127 + 1e-30
        tl.store(codes + lane, tl.floor(spread / scale + 0.5).to(tl.int8), exists & (lane < SIZE))
        tl.store((codes + SIZE).to(tl.pointer_type(tl.float32)), scale, exists)
    else:
        tl.store(cache.to(tl.pointer_type(TYPE)) + row * SIZE + lane, heads.to(TYPE), exists & (lane < SIZE))


@triton.jit
def _load_rows(
    cache: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    TYPE: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Up to KEYS adjacent rows and their scales [1, KEYS]. Those past `count` are not read, so they do no harm."""
    row, lane = tl.arange(0, KEYS), tl.arange(0, WIDTH)[None, :]
    inside = (row[:, None] < count) & (lane < SIZE)
    if STAGES > 0:
        codes = cache.to(tl.pointer_type(tl.int8)) + first * (SIZE + _SCALE_BYTES)
        heads = tl.load(codes + row[:, None] * (SIZE + _SCALE_BYTES) + lane, inside, other=0).to(tl.float32).to(TYPE)
        after_codes = (codes + row[None, :] * (SIZE + _SCALE_BYTES) + SIZE).to(tl.pointer_type(tl.float32))
        scales = tl.load(after_codes, row[None, :] < count, other=0.0)
    else:
        heads = tl.load(
            cache.to(tl.pointer_type(TYPE)) + first * SIZE + (row[:, None] * SIZE + lane), inside, other=0.0
        )
        scales = 1.0
    return heads, scales


# Sizes that change with every prompt are not worth a compilation each, nor is the address of an odd slot's position.
@triton.jit(do_not_specialize=["rows", "page_count"], do_not_specialize_on_alignment=["first_row", "tables"])
def write_kernel(
    _key_cache: tl.tensor,
    _value_cache: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    first_row: tl.tensor,
    norm_weight: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    cache_rows: tl.tensor,
    row_stride: tl.tensor,
    page_count: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    EPSILON: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each tile of a slot's (row, head) pairs. The caches come in and go out at the same address."""
    slot = tl.program_id(1).to(tl.int64)
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    row, head = pair // KV_HEADS, pair % KV_HEADS
    cache_row = tl.load(first_row + slot) + row
    # The builder tries the kernel with arbitrary positions, so nothing outside the cache is ever written.
    exists = (row < rows) & (cache_row >= 0) & (cache_row < cache_rows)
    source, angles = (slot * rows + row) * row_stride + head * SIZE, (slot * rows + row) * HALF
    key = _normed_and_rotated(
        keys + source, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF
    )

    lane = tl.arange(0, WIDTH)[None, :]
    value = tl.load(values + source + lane, exists & (lane < SIZE), other=0.0).to(tl.float32)
    if PAGE > 0:
        table = tables + slot * (cache_rows // PAGE)
        place = _row_of_page(table, page_count, head, tl.where(exists, cache_row, 0), KV_HEADS, PAGE)
    else:
        place = (slot * KV_HEADS + head) * cache_rows + cache_row
    _store_rows(key_cache, place, key, exists, values.dtype.element_ty, SIZE, STAGES)
    _store_rows(value_cache, place, value, exists, values.dtype.element_ty, SIZE, STAGES)


@triton.jit
def _visible(
    row: tl.tensor,
    query: tl.tensor,
    depth: tl.tensor,
    sees: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    first_query: tl.tensor,
    is_tree: tl.tensor,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tensor:
    """[queries, keys]: whether each query [queries, 1] sees each cache row [1, keys]."""
    in_step = row - first_row
    among_queries = in_step - first_query
    earlier = among_queries < 0
    in_chain = among_queries <= query
    if WINDOW > 0:
        offset = tl.where(in_step < 0, -1 - (position - 1 - row) % WINDOW, in_step) if RING else in_step
        earlier = earlier & (first_query + depth - offset < WINDOW)
        in_chain = in_chain & (query - among_queries < WINDOW)
    in_tree = (sees >> (among_queries & 31)) & 1 == 1
    return earlier | ((among_queries >= 0) & tl.where(is_tree, in_tree, in_chain))


@triton.jit(
    do_not_specialize=["rows", "splits", "page_count"],
    do_not_specialize_on_alignment=["position", "first_query", "tables"],
)
def attend_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    queries: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    position: tl.tensor,
    first_query: tl.tensor,
    depth: tl.tensor,
    sees: tl.tensor,
    norm_weight: tl.tensor,
    tables: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    cache_rows: tl.tensor,
    row_stride: tl.tensor,
    page_count: tl.tensor,
    partial: tl.tensor,
    log_total: tl.tensor,
    EPSILON: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    SHORTEST_SPLIT: tl.constexpr,
) -> None:
    """One program for each tile of (query, head) pairs that share a KV head, and each split of that head's cache.

    It stores the split's own attention result, and the base-2 logarithm of the split's total weight.
    """
    tile, split, cache = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot = cache // KV_HEADS
    pair = tile * TILE + tl.arange(0, TILE)[:, None]
    query, exists = pair // GROUP, pair < rows * GROUP
    token = slot * rows + query
    result = (token * KV_HEADS + cache % KV_HEADS) * GROUP + pair % GROUP

    committed = tl.maximum(tl.load(position + slot), 0).to(tl.int32)
    first_row = tl.minimum(committed, WINDOW) if RING else committed
    before_queries = tl.load(first_query + slot).to(tl.int32)
    is_tree = rows <= _TREE_ROWS
    # In a chain, the tile's last query sees nothing after itself.
    last_query = tl.where(is_tree, rows, tl.minimum(rows, (tile + 1) * TILE // GROUP + 1))
    length = tl.minimum(tl.maximum(first_row + before_queries + last_query, 0), cache_rows)
    split_size = tl.cdiv(tl.maximum(tl.cdiv(length, splits), SHORTEST_SPLIT), KEYS) * KEYS
    start, end = split * split_size, tl.minimum((split + 1) * split_size, length)
    if start >= end:
        tl.store(log_total + result * splits + split, _NOTHING, exists)
        return

    heads = queries + token * row_stride + (cache % KV_HEADS * GROUP + pair % GROUP) * SIZE
    angles = token * HALF
    q = _normed_and_rotated(heads, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF)
    TYPE: tl.constexpr = queries.dtype.element_ty
    if STAGES > 0:
        q = _spread(q, STAGES)
    q = q.to(TYPE)
    own_depth, own_sees = tl.load(depth + token, exists, other=0).to(tl.int32), tl.load(sees + token, exists, other=0)

    lane = tl.arange(0, WIDTH)[None, :]
    best, total = tl.full([TILE, 1], _NOTHING, tl.float32), tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(start, end, KEYS):
        row = first + tl.arange(0, KEYS)
        if PAGE > 0:  # which holds whole tiles
            place = _row_of_page(
                tables + slot * (cache_rows // PAGE), page_count, cache % KV_HEADS, first, KV_HEADS, PAGE
            )
        else:
            place = cache * cache_rows + first
        key, key_scales = _load_rows(key_cache, place, end - first, TYPE, KEYS, SIZE, WIDTH, STAGES)
        scores = tl.dot(q, tl.trans(key), input_precision="ieee") * (key_scales * (SCALE * _LOG2_E))
        if WINDOW > 0 or first + KEYS > first_row + before_queries:  # most tiles of a long context are seen whole
            visible = _visible(
                row[None, :], query, own_depth, own_sees, committed, first_row, before_queries, is_tree, WINDOW, RING
            )
            scores = tl.where(visible & (row[None, :] < end), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp2(scores - new_best), tl.exp2(best - new_best)
        value, value_scales = _load_rows(value_cache, place, end - first, TYPE, KEYS, SIZE, WIDTH, STAGES)
        mixed = tl.dot((weights * value_scales).to(TYPE), value, mixed * fade, input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 1, keep_dims=True)

    total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)
    tl.store(log_total + result * splits + split, best + tl.log2(total), exists)
    tl.store(partial + (result * splits + split) * SIZE + lane, mixed / total, exists & (lane < SIZE))


@triton.jit(do_not_specialize=["results", "splits"])
def join_kernel(
    partial: tl.tensor,
    log_total: tl.tensor,
    _like: tl.tensor,
    sinks: tl.tensor,
    results: tl.tensor,
    splits: tl.tensor,
    attended: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    SINKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program for each tile of heads: the mean of their splits' results, weighted by the splits' totals."""
    result = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    lane = tl.arange(0, WIDTH)
    best, total = tl.full([TILE, 1], _NOTHING, tl.float32), tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    if SINKS > 0:  # as many as there are heads. Each counts as a split whose result is zero
        best, total = tl.load(sinks + result % SINKS) * _LOG2_E, total + 1
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[None, :]
        place = result * splits + split
        logs = tl.load(log_total + place, (result < results) & (split < splits), other=_NOTHING)
        is_used = ~(logs <= _NOTHING)  # an empty split stored no result. A NaN counts as used, and so is passed on
        parts = tl.load(partial + place[:, :, None] * SIZE + lane, is_used[:, :, None] & (lane < SIZE), other=0.0)
        new_best = tl.maximum(best, tl.max(logs, 1, keep_dims=True))
        weights, fade = tl.where(is_used, tl.exp2(logs - new_best), 0.0), tl.exp2(best - new_best)
        mixed = mixed * fade + tl.sum(parts * weights[:, :, None], 1)
        best, total = new_best, total * fade + tl.sum(weights, 1, keep_dims=True)
    mean = mixed / tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)
    if STAGES > 0:
        mean = _spread(mean, STAGES)
    inside = (result < results) & (lane[None, :] < SIZE)
    tl.store(attended + result * SIZE + lane[None, :], mean.to(attended.dtype.element_ty), inside)
