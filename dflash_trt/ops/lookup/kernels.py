"""Lookup as Triton kernels. `lookup.py` has the torch functions that they must equal, and the method."""

import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.trees import UNLIKELY, Candidates

_ROWS = 2 * DECODE_ROWS  # over the most tokens that a round emits
_POSITIONS_AT_ONCE = 1024


@triton.jit(do_not_specialize=["width"])
def search_kernel(
    histories: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    bests: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Search a slot's history, which lacks the new tokens, a block per program so that a long one takes no longer."""
    slot, position = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end, count = tl.load(lengths + slot).to(tl.int32), tl.load(counts + slot).to(tl.int32)
    history, new, first_new = histories + slot * size, tokens + slot * width, end - count + 1
    agrees, length = position < tl.where(count > 0, end, 0), tl.zeros([BLOCK], tl.int32)
    for back in range(LONGEST):
        agrees = agrees & (position >= back)  # few are left after the first, so few values are loaded
        end_token = tl.load(_place(history, new, first_new, end - back), end >= back)
        agrees = agrees & (tl.load(_place(history, new, first_new, position - back), agrees) == end_token)
        length += agrees.to(tl.int32)
    best = tl.max(tl.where(position < end, length * size + position, 0))
    tl.store(bests + slot * tl.num_programs(0) + tl.program_id(0), best)


@triton.jit
def _place(history: tl.tensor, new: tl.tensor, first_new: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.where(position < first_new, history + position, new + (position - first_new))


@triton.jit(do_not_specialize=["width"])
def note_kernel(
    histories: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    bests: tl.tensor,
    matches: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Store a slot's new tokens and the best of its blocks' matches, with one program for each slot."""
    slot, lane = tl.program_id(0), tl.arange(0, LANES)
    end, count = tl.load(lengths + slot), tl.load(counts + slot)
    if count == 0:
        return
    new = tl.load(tokens + slot * width + lane, lane < count)
    tl.store(histories + slot * size + end - count + 1 + lane, new, lane < count)
    best = tl.max(tl.load(bests + slot * BLOCKS + lane, lane < BLOCKS, other=0))
    tl.store(matches + 2 * slot, best % size + 1)
    tl.store(matches + 2 * slot + 1, best // size)


def note_tokens(history: Tensor, length: Tensor, tokens: Tensor, count: Tensor, match: Tensor, longest: int) -> None:
    (slots, size), width = history.shape, tokens.shape[1]
    blocks = triton.cdiv(size, _POSITIONS_AT_ONCE)
    given = (history, length, tokens.contiguous(), count, history.new_empty(slots, blocks))
    search_kernel[(blocks, slots)](*given, size, width, LONGEST=longest, BLOCK=_POSITIONS_AT_ONCE)
    note_kernel[(slots,)](*given, match, size, width, BLOCKS=blocks, LANES=max(_ROWS, triton.next_power_of_2(blocks)))


@triton.jit(do_not_specialize=["drafted", "depths", "width", "parent_count"])
def merge_kernel(
    drafts: tl.tensor,
    draft_scores: tl.tensor,
    histories: tl.tensor,
    lengths: tl.tensor,
    matches: tl.tensor,
    chances: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    size: tl.tensor,
    chance_count: tl.tensor,
    drafted: tl.tensor,
    depths: tl.tensor,
    width: tl.tensor,
    parent_count: tl.tensor,
    UNLIKELY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Merge the continuation into the drafter's table. Each program writes the row of one parent, depth and slot."""
    parent, level, slot, pick = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, WIDTH)
    history, start = histories + slot * size, tl.load(matches + 2 * slot)
    period = tl.maximum(tl.load(lengths + slot) + 1 - start, 1)
    token, before = tl.load(history + start + level % period), tl.load(history + start + (level + period - 1) % period)

    row, is_drafted = slot * drafted + level, pick < tl.where(level < drafted, width, 0)
    candidates = tl.load(drafts + row * width + pick, is_drafted, other=0)
    tl.store(
        tokens + (slot * depths + level) * (width + 1) + pick, tl.where(pick < width, candidates, token), pick <= width
    )

    is_on_it = tl.where(level == 0, width, parent) == width
    earlier = tl.load(
        drafts + (row - 1) * width + pick, pick < tl.where(level > 0, tl.where(level < drafted, width, 0), 0), other=-1
    )
    source = tl.where(is_on_it, tl.argmax((earlier == before).to(tl.int32), 0), parent) % parent_count
    after = tl.load(draft_scores + (row * parent_count + source) * width + pick, is_drafted, other=-float("inf"))
    if is_on_it:
        matched = tl.load(matches + 2 * slot + 1)
        length = tl.where(matched > 0, tl.minimum(matched + level, chance_count - 1), 0)
        chance, is_same = tl.load(chances + slot * chance_count + length), candidates == token
        agreement = tl.sum(tl.where(is_same, tl.exp(after), 0.0))
        token_score = tl.minimum(tl.maximum(tl.log(chance + (1 - chance) * agreement), UNLIKELY), 0.0)
        after = tl.where(pick == width, token_score, tl.where(is_same, -float("inf"), after + tl.log(1 - chance)))
    tl.store(scores + ((slot * depths + level) * (width + 1) + parent) * (width + 1) + pick, after, pick <= width)


def with_continuation(drafts: Candidates, slots: Slots, depth: int) -> Candidates:
    batch, drafted, parent_count, width = drafts.scores.shape
    tokens = drafts.tokens.new_empty(batch, depth, width + 1)
    scores = drafts.scores.new_empty(batch, depth, width + 1, width + 1)
    merge_kernel[(width + 1, depth, batch)](
        *(drafts.tokens.contiguous(), drafts.scores.contiguous()),
        *(slots.history, slots.length, slots.match, slots.match_chances, tokens, scores),
        *(slots.history.shape[1], slots.match_chances.shape[1], drafted, depth, width, parent_count),
        UNLIKELY=UNLIKELY,
        WIDTH=max(32, triton.next_power_of_2(width + 1)),
        num_warps=1,
    )
    return Candidates(tokens, scores)
