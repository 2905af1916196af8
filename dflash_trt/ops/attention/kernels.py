"""`KvInject` as Triton kernels: the write, attention over each split of the context, and joining the splits.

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
def normed_and_rotated(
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
    """Normalise and rotate into float32 [rows, WIDTH], from pointers [rows, 1] to SIZE values and HALF angles."""
    lane = tl.arange(0, WIDTH)[None, :]
    in_head, is_turned = lane < SIZE, lane < 2 * HALF
    partner = tl.where(lane < HALF, lane + HALF, lane - HALF)
    x = tl.load(heads + lane, exists & in_head, other=0.0).to(tl.float32)
    size = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + EPSILON) if EPSILON > 0 else 1.0
    if EPSILON > 0:
        x *= tl.load(norm_weight + lane, in_head, other=0.0)
    x *= tl.load(cos + lane % HALF, exists & is_turned, other=1.0).to(tl.float32)
    other = tl.load(heads + partner, exists & is_turned, other=0.0).to(tl.float32)
    if EPSILON > 0:
        other *= tl.load(norm_weight + partner, is_turned, other=0.0)
    other *= tl.load(sin + lane % HALF, exists & is_turned, other=0.0).to(tl.float32)
    return (x + tl.where(lane < HALF, -other, other)) * size


@triton.jit
def _spread(heads: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Rotate [rows, WIDTH] in float32 as `pages.spread` does, mixing 2^STAGES neighbours."""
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
    """Find a slot's row among all the rows of a pool. The builder tries the kernel with arbitrary tables."""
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
    """Store heads in the form of `pages.as_words`. Rows are rounded if STAGES is not 0."""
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
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load [KEYS, WIDTH] from adjacent rows of STRIDE values. Rows past `count` and values past SIZE are zeros."""
    row, lane = tl.arange(0, KEYS)[:, None], tl.arange(0, WIDTH)[None, :]
    start = cache.to(tl.pointer_type(TYPE)) + first * STRIDE
    return tl.load(start + (row * STRIDE + lane), (row < count) & (lane < SIZE), other=0)


@triton.jit
def _load_scales(
    cache: tl.tensor, first: tl.tensor, count: tl.tensor, KEYS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Load the scales [1, KEYS] of adjacent rows of an int8 cache."""
    WORDS: tl.constexpr = (SIZE + _SCALE_BYTES) // 4
    row = tl.arange(0, KEYS)[None, :]
    return tl.load(cache.to(tl.pointer_type(tl.float32)) + (first + row) * WORDS + SIZE // 4, row < count, other=0.0)


@triton.jit
def _in_two_bytes(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Write q [rows, WIDTH] as (254 * high + low) * unit in int8, which keeps about 16 bits."""
    unit = tl.max(tl.abs(q), 1, keep_dims=True) / (127 * 254) + 1e-30
    high = tl.floor(q / (254 * unit) + 0.5)
    low = tl.floor(q / unit - 254 * high + 0.5)
    return high.to(tl.int8), low.to(tl.int8), unit


@triton.jit
def _low_byte(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Give the signed low byte of each int16 as TYPE. It is made from bits, since a GPU converts integers slowly."""
    if tl.float32 == TYPE:
        return pairs.to(tl.int8).to(TYPE)
    else:  # noqa: RET505, since Triton would go on to compile what follows a return
        ONES: tl.constexpr = 0x4300 if tl.bfloat16 == TYPE else 0x6400  # the float whose last bit is worth 1
        return ((pairs & 0x7F) | ONES).to(TYPE, bitcast=True) - ((pairs & 0x80) | ONES).to(TYPE, bitcast=True)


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
    """Write a tile of a slot's (row, head) pairs in each program. The caches come in and go out at one address."""
    slot = tl.program_id(1).to(tl.int64)
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    row, head = pair // KV_HEADS, pair % KV_HEADS
    cache_row = tl.load(first_row + slot) + row
    # The builder tries the kernel with arbitrary positions, so nothing outside the cache is ever written.
    exists = (row < rows) & (cache_row >= 0) & (cache_row < cache_rows)
    source, angles = (slot * rows + row) * row_stride + head * SIZE, (slot * rows + row) * HALF
    key = normed_and_rotated(keys + source, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF)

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
    AHEAD: tl.constexpr,
) -> tl.tensor:
    """Give [queries, keys], which says whether each query [queries, 1] sees each cache row [1, keys]."""
    in_step = row - first_row
    among_queries = in_step - first_query
    earlier = among_queries < 0
    in_chain = among_queries <= (query + (sees & 0xFFFF) if AHEAD else query)
    if WINDOW > 0:
        offset = tl.where(in_step < 0, -1 - (position - 1 - row) % WINDOW, in_step) if RING else in_step
        earlier = earlier & (first_query + depth - offset < WINDOW)
        in_chain = in_chain & (among_queries > query - (tl.maximum(WINDOW, (sees >> 16) + 1) if AHEAD else WINDOW))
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
    AHEAD: tl.constexpr,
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
    """Attend over one split of a KV head's cache in each program, for a tile of (query, head) pairs that share it.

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
    last_query = (tile + 1) * TILE // GROUP + 1  # in a chain, the tile sees nothing later, unless it is in a picture
    if AHEAD:
        last_query += tl.max(tl.load(sees + token, exists, other=0) & 0xFFFF)
    last_query = tl.where(is_tree, rows, tl.minimum(rows, last_query))
    length = tl.minimum(tl.maximum(first_row + before_queries + last_query, 0), cache_rows)
    split_size = tl.cdiv(tl.maximum(tl.cdiv(length, splits), SHORTEST_SPLIT), KEYS) * KEYS
    start, end = split * split_size, tl.minimum((split + 1) * split_size, length)
    if start >= end:
        tl.store(log_total + result * splits + split, _NOTHING, exists)
        return

    heads = queries + token * row_stride + (cache % KV_HEADS * GROUP + pair % GROUP) * SIZE
    angles = token * HALF
    q = normed_and_rotated(heads, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF)
    TYPE: tl.constexpr = queries.dtype.element_ty
    if STAGES > 0:
        q, low_q, unit = _in_two_bytes(_spread(q, STAGES))
    else:
        q = q.to(TYPE)
    row_depth, row_sees = tl.load(depth + token, exists, other=0).to(tl.int32), tl.load(sees + token, exists, other=0)

    lane = tl.arange(0, WIDTH)[None, :]
    best, total = tl.full([TILE, 1], _NOTHING, tl.float32), tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, WIDTH // 2 if STAGES > 0 else WIDTH], tl.float32)
    odd_mixed = tl.zeros_like(mixed)  # with an int8 cache, `mixed` has only a head's even values
    ROW_BYTES: tl.constexpr = SIZE + _SCALE_BYTES
    for first in range(start, end, KEYS):
        row = first + tl.arange(0, KEYS)
        if PAGE > 0:  # which holds whole tiles
            place = _row_of_page(
                tables + slot * (cache_rows // PAGE), page_count, cache % KV_HEADS, first, KV_HEADS, PAGE
            )
        else:
            place = cache * cache_rows + first
        count = end - first
        if STAGES > 0:  # the codes go to the integer tensor cores as they are
            key = tl.trans(_load_rows(key_cache, place, count, tl.int8, KEYS, SIZE, WIDTH, ROW_BYTES))
            products = tl.dot(q, key, out_dtype=tl.int32) * 254 + tl.dot(low_q, key, out_dtype=tl.int32)
            key_scales = _load_scales(key_cache, place, count, KEYS, SIZE)
            scores = products.to(tl.float32) * (unit * (SCALE * _LOG2_E)) * key_scales
        else:
            key = tl.trans(_load_rows(key_cache, place, count, TYPE, KEYS, SIZE, WIDTH, SIZE))
            scores = tl.dot(q, key, input_precision="ieee") * (SCALE * _LOG2_E)
        if WINDOW > 0 or first + KEYS > first_row + before_queries:  # most tiles of a long context are seen whole
            visible = _visible(
                row[None],
                query,
                row_depth,
                row_sees,
                committed,
                first_row,
                before_queries,
                is_tree,
                WINDOW,
                RING,
                AHEAD,
            )
            scores = tl.where(visible & (row[None, :] < end), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp2(scores - new_best), tl.exp2(best - new_best)
        if STAGES > 0:  # two codes at a time, since a GPU transposes a tile quickly only in units of 16 bits
            pairs = _load_rows(value_cache, place, count, tl.int16, KEYS, SIZE // 2, WIDTH // 2, ROW_BYTES // 2)
            scaled = (weights * _load_scales(value_cache, place, count, KEYS, SIZE)).to(TYPE)
            mixed = tl.dot(scaled, _low_byte(pairs, TYPE), mixed * fade, input_precision="ieee")
            odd_mixed = tl.dot(scaled, _low_byte(pairs >> 8, TYPE), odd_mixed * fade, input_precision="ieee")
        else:
            value = _load_rows(value_cache, place, count, TYPE, KEYS, SIZE, WIDTH, SIZE)
            mixed = tl.dot(weights.to(TYPE), value, mixed * fade, input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 1, keep_dims=True)

    if STAGES > 0:
        mixed = tl.interleave(mixed, odd_mixed)
    total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)
    tl.store(log_total + result * splits + split, best + tl.log2(total), exists)
    tl.store(partial + (result * splits + split) * SIZE + lane, mixed / total, exists & (lane < SIZE))


@triton.jit
def _gather_rows(
    cache: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    TYPE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Load any rows [KEYS, 1] of a cache as [KEYS, WIDTH] in TYPE. Those that do not exist are zeros."""
    lane = tl.arange(0, WIDTH)[None, :]
    if STAGES > 0:
        codes = cache.to(tl.pointer_type(tl.int8)) + rows * (SIZE + _SCALE_BYTES)
        scales = tl.load((codes + SIZE).to(tl.pointer_type(tl.float32)), exists, other=0.0)
        heads = (tl.load(codes + lane, exists & (lane < SIZE), other=0).to(tl.float32) * scales).to(TYPE)
    else:
        heads = tl.load(cache.to(tl.pointer_type(TYPE)) + rows * SIZE + lane, exists & (lane < SIZE), other=0.0)
    return heads


@triton.jit(do_not_specialize=["splits", "page_count"], do_not_specialize_on_alignment=["tables"])
def sparse_kernel(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    queries: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    chosen: tl.tensor,
    norm_weight: tl.tensor,
    tables: tl.tensor,
    splits: tl.tensor,
    cache_rows: tl.tensor,
    row_stride: tl.tensor,
    page_count: tl.tensor,
    partial: tl.tensor,
    log_total: tl.tensor,
    EPSILON: tl.constexpr,
    SCALE: tl.constexpr,
    CHOSEN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAGE: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend over one split of a query's chosen rows in each program, for the heads that share a KV head.

    It stores what `attend_kernel` does.
    """
    split, cache = tl.program_id(1), tl.program_id(2).to(tl.int64)
    slot, kv_head = cache // KV_HEADS, cache % KV_HEADS
    token, member = slot * tl.num_programs(0) + tl.program_id(0), tl.arange(0, TILE)[:, None]
    head, exists = kv_head * GROUP + member, member < GROUP
    heads, angles = queries + token * row_stride + head * SIZE, token * HALF + member * 0
    q = normed_and_rotated(heads, cos + angles, sin + angles, norm_weight, exists, EPSILON, SIZE, WIDTH, HALF)
    TYPE: tl.constexpr = queries.dtype.element_ty
    q = (_spread(q, STAGES) if STAGES > 0 else q).to(TYPE)

    best, total = tl.full([TILE, 1], _NOTHING, tl.float32), tl.zeros([TILE, 1], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(split * KEYS, CHOSEN, splits * KEYS):
        entry = first + tl.arange(0, KEYS)
        row = tl.load(chosen + token * CHOSEN + entry, entry < CHOSEN, other=-1)
        is_seen = (row >= 0) & (row < cache_rows)  # the builder tries the kernel with arbitrary lists
        row = tl.where(is_seen, row, 0)
        if PAGE > 0:
            place = _row_of_page(tables + slot * (cache_rows // PAGE), page_count, kv_head, row, KV_HEADS, PAGE)
        else:
            place = cache * cache_rows + row
        key = _gather_rows(key_cache, place[:, None], is_seen[:, None], TYPE, SIZE, WIDTH, STAGES)
        scores = tl.dot(q, tl.trans(key), input_precision="ieee") * (SCALE * _LOG2_E)
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp2(scores - new_best), tl.exp2(best - new_best)
        value = _gather_rows(value_cache, place[:, None], is_seen[:, None], TYPE, SIZE, WIDTH, STAGES)
        mixed = tl.dot(weights.to(TYPE), value, mixed * fade, input_precision="ieee")
        best, total = new_best, total * fade + tl.sum(weights, 1, keep_dims=True)

    total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)
    result, lane = (token * KV_HEADS * GROUP + head) * splits + split, tl.arange(0, WIDTH)[None, :]
    tl.store(log_total + result, best + tl.log2(total), exists)
    tl.store(partial + result * SIZE + lane, mixed / total, exists & (lane < SIZE))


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
    """Join a tile of heads in each program, as the mean of their splits' results weighted by the splits' totals."""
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
