"""The delta rule as two Triton kernels: a layer's step, and the commit of all layers. `delta.py` has the method."""

import triton
import triton.language as tl

from dflash_trt.ops.delta.spec import UNIT_EPSILON
from dflash_trt.ops.rows import DECODE_ROWS, LONGEST_ROUND

_TREE_ROWS, _LONGEST_ROUND = tl.constexpr(DECODE_ROWS), tl.constexpr(LONGEST_ROUND)
_UNIT_EPSILON = tl.constexpr(UNIT_EPSILON)
_WIPES = tl.constexpr(-200.0)  # a logarithm of decay that leaves nothing, and fits float16


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Each operand as the sum of two float16, which keeps nearly all the digits of float32 on tensor cores."""
    a_high, b_high = a.to(tl.float16), b.to(tl.float16)
    a_low, b_low = (a - a_high).to(tl.float16), (b - b_high).to(tl.float16)
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _over_keys(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The product over a head's keys, which the warps share out. Each would otherwise hold both operands whole."""
    PARTS: tl.constexpr = b.shape[0] // 16
    return tl.sum(_product(a.reshape(a.shape[0], PARTS, 16).permute(1, 0, 2), b.reshape(PARTS, 16, b.shape[1])), 0)


@triton.jit
def _convolved(
    inputs: tl.tensor,
    conv_state: tl.tensor,
    filters: tl.tensor,
    row_stride: tl.tensor,
    sources: tl.tuple,
    channel: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    TAIL_ROWS: tl.constexpr,
) -> tl.tensor:
    """[rows, channels]. For each filter, `sources` has the rows that it meets. Negative ones are in the conv state."""
    total = tl.zeros(inside.shape, tl.float32)
    for index in tl.static_range(TAIL_ROWS + 1):
        source = sources[index]
        x = tl.load(inputs + source * row_stride + channel, inside & (source >= 0), other=0.0).to(tl.float32)
        if index < TAIL_ROWS:
            x += tl.load(conv_state + (TAIL_ROWS + source) * CHANNELS + channel, inside & (source < 0), other=0.0)
        total += x * tl.load(filters + index * CHANNELS + channel, channel < CHANNELS, other=0.0)
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _UNIT_EPSILON)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding 1 would round a very small number away, and a slow decay consists of nothing else.
    return tl.maximum(x, 0.0) + tl.where(small < 4e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def _parent(ancestors: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Give the last of a row's other ancestors [rows, 1], which are bits. The conv state's rows count from -1 down."""
    # A float's exponent is the highest bit. The bit below that is cleared, so that the float cannot round up.
    exponent = (ancestors & ~(ancestors >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return tl.where(ancestors != 0, exponent - 127, tl.minimum(row, 0) - 1)


@triton.jit
def _decays(
    related: tl.tensor, log_decay: tl.tensor, above: tl.tensor, later: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For each row, the logarithm of the decay over its `related` rows of one tile, and the decay since each of those.

    `above` marks the ancestors of that tile's own rows, and `later` is the logarithm of what follows the tile.
    """
    along_path = tl.where(related, tl.trans(log_decay), 0.0)
    since_each = tl.exp(_product(tl.maximum(along_path, _WIPES), above) + later)
    return tl.sum(along_path, 1, keep_dims=True), tl.where(related, since_each, 0.0)


@triton.jit
def _inverse(overlap: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Of I + overlap, in blocks that double. Parents come before their children, so it is triangular."""
    differing = tl.arange(0, TILE)[:, None] ^ tl.arange(0, TILE)[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -overlap, 0.0))
    block = 2
    while block < TILE:
        between = tl.where((differing >= block) & (differing < 2 * block), overlap, 0.0)
        inverse -= _product(_product(inverse, between), inverse)
        block *= 2
    return inverse


@triton.jit(do_not_specialize=["rows", "update_rows"])
def step_kernel(
    ssm_state: tl.tensor,
    conv_states: tl.tensor,
    all_inputs: tl.tensor,
    gates: tl.tensor,
    filters: tl.tensor,
    log_rate: tl.tensor,
    rate_bias: tl.tensor,
    depths: tl.tensor,
    sees: tl.tensor,
    rows: tl.tensor,
    update_rows: tl.tensor,
    update_stride: tl.tensor,
    row_stride: tl.tensor,
    new_ssm_state: tl.tensor,
    outputs: tl.tensor,
    updates: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAIL_ROWS: tl.constexpr,
    KEY_LANES: tl.constexpr,
    SLICE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each slice of a head's values, which reads its part of the SSM state once.

    A tree is one tile or two. A chain carries the SSM state from tile to tile, and writes it back if it is no round.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    part, head, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    inputs, conv_state = all_inputs + slot * rows * row_stride, conv_states + slot * TAIL_ROWS * CHANNELS
    key_lane, value_lane = tl.arange(0, KEY_LANES), part * SLICE + tl.arange(0, SLICE)[None, :]
    key_channel = head // (HEADS // KEY_HEADS) * KEY_SIZE + key_lane[None, :]
    value_channel = head * VALUE_SIZE + value_lane
    is_key, is_value = key_lane[None, :] < KEY_SIZE, value_lane < VALUE_SIZE
    start, in_state = (slot * HEADS + head) * KEY_SIZE * VALUE_SIZE, (key_lane[:, None] < KEY_SIZE) & is_value
    state = tl.load(ssm_state + start + key_lane[:, None] * VALUE_SIZE + value_lane, in_state, other=0.0)

    is_tree, commits, count = rows <= _TREE_ROWS, rows > _LONGEST_ROUND, 0
    for first in range(0, rows, 256):
        counted = first + tl.arange(0, 256)
        count += tl.sum((tl.load(depths + slot * rows + counted, counted < rows, other=-1) >= 0).to(tl.int32))
    first_updated = tl.where(commits, tl.maximum(count - TAIL_ROWS, 0), 0)

    tile_row, other = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    updates += (slot * update_rows - first_updated) * update_stride
    writes_keys = part == 0 and head % (HEADS // KEY_HEADS) == 0
    for first in range(first_updated, count, TILE):  # an update ends with its row's inputs, for the conv state
        row = first + tile_row
        source, copy = inputs + row * row_stride, updates + row * update_stride + KEYS + VALUES + HEADS
        _copy(source, copy, 2 * KEYS + value_channel, (row < count) & is_value)
        if writes_keys:
            _copy(source, copy, key_channel, (row < count) & is_key)
            _copy(source, copy, KEYS + key_channel, (row < count) & is_key)

    # A tree's second tile has ancestors in the first, of which these are kept.
    last_key, last_correction = tl.zeros([TILE, KEY_LANES], tl.float32), tl.zeros([TILE, SLICE], tl.float32)
    last_log_decay, last_above = tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for first in tl.range(0, rows, TILE, disable_licm=True):  # what it would hoist does not fit the registers
        row = first + tile_row
        token, is_real = slot * rows + row, row < count
        # A builder passes arbitrary bits. Those above a row's own would lead outside the inputs.
        lineage = tl.load(sees + token, is_real, other=0) & ((2 << row % _TREE_ROWS) - 1)
        related = tl.where(is_tree, (lineage >> (first + other) % _TREE_ROWS) & 1 == 1, other <= tile_row) & is_real
        above = related & (other != tile_row)

        sources, ancestors = (row,), lineage
        for _ in tl.static_range(TAIL_ROWS):
            ancestors = tl.where(sources[0] >= 0, ancestors & ~(1 << sources[0] % _TREE_ROWS), 0)
            sources = (tl.where(is_tree, _parent(ancestors, sources[0]), sources[0] - 1),) + sources  # noqa: RUF005
        given = (inputs, conv_state, filters, row_stride, sources)
        key = _unit(_convolved(*given, KEYS + key_channel, is_real & is_key, CHANNELS, TAIL_ROWS))
        update, is_updated = updates + row * update_stride, is_real & (row >= first_updated)
        if writes_keys:
            tl.store(update + key_channel, tl.where(commits, 0.0, key), is_updated & is_key)
        query = _unit(_convolved(*given, key_channel, is_real & is_key, CHANNELS, TAIL_ROWS)) * KEY_SIZE**-0.5

        for_decay = tl.load(gates + token * 2 * HEADS + head, is_real, other=0.0) + tl.load(rate_bias + head)
        log_decay = tl.where(is_real, -tl.exp(tl.load(log_rate + head)) * _softplus(for_decay), 0.0)
        strength = tl.sigmoid(tl.load(gates + (token * 2 + 1) * HEADS + head, is_real, other=0.0))
        in_tile, since_ancestor = _decays(related, log_decay, above.to(tl.float32), 0.0)

        remembered, recalled = _over_keys(key, state) * tl.exp(in_tile), _over_keys(query, state) * tl.exp(in_tile)
        if is_tree and first > 0:
            earlier = (lineage >> other) & 1 == 1
            before_tile, since_earlier = _decays(earlier, last_log_decay, last_above, in_tile)
            remembered *= tl.exp(before_tile)
            remembered += _product(since_earlier * _over_keys(key, tl.trans(last_key)), last_correction)
            recalled *= tl.exp(before_tile)
            recalled += _product(since_earlier * _over_keys(query, tl.trans(last_key)), last_correction)

        attention = since_ancestor * _over_keys(query, tl.trans(key))
        overlap = tl.where(above, strength * since_ancestor * _over_keys(key, tl.trans(key)), 0.0)
        value = _convolved(*given, 2 * KEYS + value_channel, is_real & is_value, CHANNELS, TAIL_ROWS)
        correction = _product(_inverse(overlap, TILE), strength * (value - remembered))
        output = recalled + _product(attention, correction)
        last_key, last_correction, last_log_decay, last_above = key, correction, log_decay, above.to(tl.float32)
        tl.store(outputs + token * VALUES + value_channel, output, (row < rows) & is_value)

        tl.store(update + KEYS + value_channel, tl.where(commits, 0.0, correction), is_updated & is_value)
        if part == 0:
            tl.store(update + KEYS + VALUES + head, tl.where(commits, 0.0, log_decay), is_updated)

        if rows > _TREE_ROWS:
            until_end = tl.exp(tl.sum(tl.where(other > tile_row, tl.trans(log_decay), 0.0), 1, keep_dims=True))
            state = state * tl.exp(tl.sum(log_decay)) + _product(tl.trans(key), until_end * correction)
    if commits:
        # A zero that the compiler cannot foresee. It would else keep the load's offsets through the loop, and spill.
        zero = count >> 30
        tl.store(new_ssm_state + start + (key_lane[:, None] ^ zero) * VALUE_SIZE + (value_lane ^ zero), state, in_state)


@triton.jit
def _copy(source: tl.tensor, destination: tl.tensor, channel: tl.tensor, inside: tl.tensor) -> None:
    tl.store(destination + channel, tl.load(source + channel, inside).to(tl.float32), inside)


@triton.jit(do_not_specialize=["longest"], do_not_specialize_on_alignment=["counts", "paths"])
def commit_kernel(
    ssm_state: tl.tensor,
    conv_states: tl.tensor,
    updates: tl.tensor,
    counts: tl.tensor,
    paths: tl.tensor,
    longest: tl.tensor,
    slots_held: tl.tensor,
    slot_stride: tl.tensor,
    row_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAIL_ROWS: tl.constexpr,
    KEY_LANES: tl.constexpr,
    SLICE: tl.constexpr,
    TAIL_LANES: tl.constexpr,
    TAIL_CHANNELS: tl.constexpr,
    IS_CHAIN: tl.constexpr,
) -> None:
    """One program for each slice of a head's values in each layer and slot. It also moves some of the conv state."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    PARTS: tl.constexpr = (VALUE_SIZE + SLICE - 1) // SLICE
    piece, layer, slot = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    count = tl.load(counts + slot).to(tl.int32)
    if count == 0:
        return
    head, layer_slot = piece // PARTS, layer * slots_held + slot
    first_update = updates + slot * slot_stride + layer * (KEYS + VALUES + HEADS + CHANNELS)
    key_lane, value_lane = tl.arange(0, KEY_LANES)[:, None], piece % PARTS * SLICE + tl.arange(0, SLICE)[None, :]
    is_key, is_value = key_lane < KEY_SIZE, value_lane < VALUE_SIZE
    place = ssm_state + ((layer_slot * HEADS + head) * KEY_SIZE + key_lane) * VALUE_SIZE + value_lane
    state = tl.load(place, is_key & is_value, other=0.0)
    for step in range(count):
        update = first_update + (step if IS_CHAIN else tl.load(paths + slot * longest + step)) * row_stride
        key = tl.load(update + head // (HEADS // KEY_HEADS) * KEY_SIZE + key_lane, is_key, other=0.0)
        correction = tl.load(update + KEYS + head * VALUE_SIZE + value_lane, is_value, other=0.0)
        state = state * tl.exp(tl.load(update + KEYS + VALUES + head)) + key * correction
    tl.store(place, state, is_key & is_value)

    kept, channel = tl.arange(0, TAIL_LANES)[:, None], piece * TAIL_CHANNELS + tl.arange(0, TAIL_CHANNELS)[None, :]
    conv_state = conv_states + layer_slot * TAIL_ROWS * CHANNELS + channel
    inside = (kept < TAIL_ROWS) & (channel < CHANNELS)
    accepted = count + kept - TAIL_ROWS  # which of the accepted rows each is. A negative one stays from the conv state
    is_new = (kept < TAIL_ROWS) & (accepted >= 0)
    row = accepted if IS_CHAIN else tl.load(paths + slot * longest + accepted, is_new, other=0)
    values = tl.load(first_update + row * row_stride + KEYS + VALUES + HEADS + channel, inside & is_new, other=0.0)
    values += tl.load(conv_state + (kept + count) * CHANNELS, inside & (accepted < 0), other=0.0)
    tl.debug_barrier()  # a row is stored where another thread has to load one
    tl.store(conv_state + kept * CHANNELS, values, inside)
