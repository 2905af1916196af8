"""Drafting from the request's own text: what followed its last few tokens the last time that they occurred.

Each slot keeps its tokens on the device. A round ends by finding the longest earlier match of the text's end, and the
next round offers that match's continuation beside the drafter's candidates.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.launch import kernels_of
from dflash_trt.ops.slots import LONGEST_MATCH, Slots
from dflash_trt.ops.tree.trees import UNLIKELY, Candidates


def note_tokens(slots: Slots, tokens: Tensor, count: Tensor, fused: bool) -> None:
    """Add the count [B] of tokens [B, n] that were just emitted to the history, and find each slot's match anew."""
    if fused:
        kernels_of("lookup").note_tokens(slots.history, slots.length, tokens, count, slots.match, LONGEST_MATCH)
    else:
        note = note_in_fixed_shapes if is_gpu(tokens.device) else _note_on_host
        note(slots.history, slots.length, tokens, count, slots.match)


def _note_on_host(history: Tensor, length: Tensor, tokens: Tensor, count: Tensor, match: Tensor) -> None:
    """Do `note_tokens` by a search that reads values to decide how much work to do, which is much quicker on a CPU."""
    for slot, (end, new) in enumerate(zip(length.tolist(), count.tolist(), strict=True)):
        if new:
            text = history.numpy()[slot, : end + 1]
            text[-new:] = tokens.numpy()[slot, :new]
            match.numpy()[slot] = _search(text)


def note_in_fixed_shapes(history: Tensor, length: Tensor, tokens: Tensor, count: Tensor, match: Tensor) -> None:
    """Define `note_tokens`. The newest token stands at `length`, and a slot that emitted nothing is left as it is."""
    offsets, size = torch.arange(tokens.shape[1], device=tokens.device), history.shape[1]
    places = torch.where(offsets < count[:, None], (length - count + 1)[:, None] + offsets, size - 1)
    history.scatter_(1, places, tokens)  # the last column is never part of a text

    ends = F.pad(history, (LONGEST_MATCH - 1, 0), value=-1).unfold(1, LONGEST_MATCH, 1)  # [B, L, the last tokens there]
    text_end = ends.gather(1, length[:, None, None].expand(-1, 1, LONGEST_MATCH))
    lengths = ((ends == text_end) & (text_end >= 0)).flip(2).cumprod(2, dtype=torch.int8).sum(2)
    positions = torch.arange(size, device=history.device)
    best = torch.where(positions < length[:, None], lengths * size + positions, 0).amax(1)  # the latest among equals
    match.copy_(torch.where(count[:, None] > 0, torch.stack([best % size + 1, best // size], dim=1), match))


def _search(text: np.ndarray) -> tuple[int, int]:
    """Find the latest longest match of the text's end, and give where its continuation starts and its length."""
    ends, length = np.flatnonzero(text[:-1] == text[-1]), 1
    if not len(ends):
        return len(text) - 1, 0
    while length < LONGEST_MATCH:
        longer = ends[ends >= length]
        if not len(longer) or not len(longer := longer[text[longer - length] == text[-1 - length]]):
            break
        ends, length = longer, length + 1
    return int(ends[-1]) + 1, length


def continuation(slots: Slots, depth: int) -> Tensor:
    """Give the tokens [B, depth] after each match. At the text's end they start over, as a repeating text would."""
    start = slots.match[:, :1]
    period = (slots.length[:, None] + 1 - start).clamp(min=1)
    return slots.history.gather(1, start + torch.arange(depth, device=start.device) % period)


def with_continuation(drafts: Candidates, slots: Slots, depth: int, fused: bool) -> Candidates:
    """Merge the drafter's candidates [B, D, k] and the continuation into a table whose `depth` may exceed D.

    The continuation is candidate k at every depth, and follows only itself. There, it has the slot's chance for that
    depth, and the drafter's candidates share the rest. One that is the same token hands its share over.
    """
    if fused:
        return kernels_of("lookup").with_continuation(drafts, slots, depth)
    batch, drafted, k = drafts.tokens.shape
    looked_up = continuation(slots, depth)[:, :, None]
    tokens = F.pad(drafts.tokens, (0, 0, 0, depth - drafted))
    scores = drafts.scores.new_full((batch, depth, k + 1, k + 1), -torch.inf)
    scores[:, :drafted, :k, :k] = drafts.scores

    # After the continuation's token come the drafter's scores after that token, or else after its own best.
    is_same = tokens == looked_up
    parent = F.pad(is_same[:, :-1].int().argmax(-1), (1, 0))
    after = scores[:, :, :k, :k].gather(2, parent[:, :, None, None].expand(-1, -1, 1, k))[:, :, 0]
    matched = slots.match[:, 1:]  # each right token lengthens the match
    lengths = (matched + torch.arange(depth, device=matched.device)).clamp(max=LONGEST_MATCH) * (matched > 0)
    chance = slots.match_chances.gather(1, lengths)[:, :, None]
    agreement = torch.where(is_same, after.exp(), 0).sum(-1, keepdim=True)
    scores[:, :, k, :k] = (after + (-chance).log1p()).masked_fill_(is_same, -torch.inf)
    scores[:, :, k, k:] = (chance + (1 - chance) * agreement).log().clamp(UNLIKELY, 0)
    scores[:, 0, :k] = scores[:, 0, k:]  # the anchor is on the continuation
    return Candidates(torch.cat([tokens, looked_up], dim=-1), scores)
