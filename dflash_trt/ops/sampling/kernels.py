"""Sampling as Triton kernels. `sampling.py` has the torch functions that they must equal, and the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.ops.sampling.ranking import NEGLIGIBLE, group_size
from dflash_trt.ops.slots import Slots

_NEGLIGIBLE = tl.constexpr(NEGLIGIBLE)
_BLOCK = 4096  # tokens that a program takes at once


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, streams: tl.tensor) -> tl.tensor:
    row = _mix(_mix(_mix(tl.load(seed)) ^ position) ^ tl.load(seed + 1))
    bits = _mix(row ^ _mix(streams.to(tl.int64) + 1))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)
    return -tl.log(-tl.log(uniform))


@triton.jit(do_not_specialize=["rows", "count"])
def gumbel_kernel(
    seed: tl.tensor,
    positions: tl.tensor,
    streams: tl.tensor,
    noise: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, WIDTH)
    ids = tl.load(streams + row * count + lane, lane < count, other=0)
    tl.store(noise + row * count + lane, _gumbel(seed + row // rows * 2, tl.load(positions + row), ids), lane < count)


def gumbel(seed: Tensor, positions: Tensor, streams: Tensor) -> Tensor:
    """Give Gumbel noise for streams [B, S, n], with n up to 256."""
    slots, rows, count = streams.shape
    noise = torch.empty(streams.shape, device=streams.device)
    gumbel_kernel[(slots * rows,)](seed, positions.contiguous(), streams.contiguous(), noise, rows, count, WIDTH=256)
    return noise


@triton.jit
def _scaled(
    logits: tl.tensor, token: tl.tensor, exists: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    return tl.maximum((tl.load(logits + token, exists, other=0.0) - best) / temperature, _NEGLIGIBLE)


@triton.jit
def _tally(
    logits: tl.tensor, best: tl.tensor, temperature: tl.tensor, bar: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Give the count, weight and lowest of the scaled logits that reach the bar, and the highest of the rest."""
    count, weight = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    lowest, highest = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], _NEGLIGIBLE, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        x = _scaled(logits, token, token < VOCAB, best, temperature)
        reaches = (x >= bar) & (token < VOCAB)
        count += reaches.to(tl.float32)
        weight += tl.where(reaches, tl.exp(x), 0.0)
        lowest = tl.where(reaches, tl.minimum(lowest, x), lowest)
        highest = tl.where((x < bar) & (token < VOCAB), tl.maximum(highest, x), highest)
    return tl.sum(count), tl.sum(weight), tl.min(lowest), tl.max(highest)


@triton.jit
def _highest_bar(
    logits: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    low: tl.tensor,
    needed: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the highest bar, from `low` up, that keeps the `needed` count or weight.

    A bisection whose ends always move to values that occur, so it ends after a few passes and not 32.
    """
    high = low * 0
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where(middle > low, middle, high)
        count, weight, lowest, highest = _tally(logits, best, temperature, middle, VOCAB, BLOCK)
        is_enough = (weight if BY_WEIGHT else count) >= needed
        low, high = tl.where(is_enough, lowest, low), tl.where(is_enough, high, highest)
    return low


@triton.jit(do_not_specialize=["rows"])
def choose_kernel(
    all_logits: tl.tensor,
    positions: tl.tensor,
    seeds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    tokens: tl.tensor,
    bests: tl.tensor,
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draw a row's token in each program. `bests` and `tokens` already hold its best logit and its greedy token."""
    row = tl.program_id(0).to(tl.int64)
    slot, logits, best = row // rows, all_logits + row * VOCAB, tl.load(bests + row)
    temperature = tl.load(temperatures + slot)
    if not (temperature > 0 and best - best == 0):  # greedy, or not finite
        return
    temperature = tl.maximum(temperature, 1e-20)

    top_k, top_p = tl.load(top_ks + slot).to(tl.float32), tl.load(top_ps + slot)
    bar = best * 0 + _NEGLIGIBLE
    if top_k > 0:
        bar = _highest_bar(logits, best, temperature, bar, top_k, False, VOCAB, BLOCK)
    if top_p < 1:
        count, weight, _, _ = _tally(logits, best, temperature, bar, VOCAB, BLOCK)
        weight -= tl.where(top_k > 0, count - top_k, 0.0) * tl.exp(bar)  # ties at the bar count only up to k
        bar = _highest_bar(logits, best, temperature, bar, top_p * weight, True, VOCAB, BLOCK)
    bar = tl.maximum(bar, tl.log(tl.load(min_ps + slot)))

    GROUPS: tl.constexpr = VOCAB // MEMBERS
    seed, position, member = seeds + slot * 2, tl.load(positions + row), tl.arange(0, MEMBERS)
    winner, winning = 0, best * 0 - float("inf")
    for first in range(0, GROUPS, BLOCK // MEMBERS):
        group = first + tl.arange(0, BLOCK // MEMBERS)
        x = _scaled(logits, member[:, None] * GROUPS + group[None, :], group[None, :] < GROUPS, best, temperature)
        totals = tl.sum(tl.where((x >= bar) & (group[None, :] < GROUPS), tl.exp(x), 0.0), 0)
        score, index = tl.max(tl.log(totals) + _gumbel(seed, position, group), 0, return_indices=True)
        winner, winning = tl.where(score > winning, first + index, winner), tl.maximum(score, winning)
    scaled = _scaled(logits, member * GROUPS + winner, member >= 0, best, temperature)
    scores = tl.where(scaled >= bar, scaled, -float("inf")) + _gumbel(seed, position, GROUPS + member)
    tl.store(tokens + row, tl.argmax(scores, 0) * GROUPS + winner)


def draw(logits: Tensor, best: Tensor, tokens: Tensor, positions: Tensor, slots: Slots) -> None:
    """Replace the greedy tokens [B, S] of the slots that sample."""
    batch, rows, vocab_size = logits.shape
    settings = slots.seed, slots.temperature, slots.top_k, slots.top_p, slots.min_p
    choose_kernel[(batch * rows,)](
        *(logits.contiguous(), positions.contiguous(), *settings, tokens, best, rows),
        VOCAB=vocab_size,
        MEMBERS=group_size(vocab_size),
        BLOCK=min(_BLOCK, triton.next_power_of_2(vocab_size)),
        num_warps=16,
        maxnreg=128,  # left to itself, the assembler takes 64 for sm 80 to 89, and spills
    )


@triton.jit(do_not_specialize=["rows"])
def penalise_kernel(
    logits: tl.tensor,
    drafts: tl.tensor,
    too_early: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    in_prompt: tl.tensor,
    is_stop: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    penalised: tl.tensor,
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, exists = row // rows, token < VOCAB
    count = tl.load(counts + slot * VOCAB + token, exists, other=0.0)
    for index in range(rows):
        count += (token == tl.load(drafts + row * rows + index)).to(tl.float32)
    x, factor = tl.load(logits + row * VOCAB + token, exists, other=0.0), tl.load(repetition + slot)
    x += tl.load(bias + slot * VOCAB + token, exists, other=0.0)
    is_repeated = (count > 0) | (tl.load(in_prompt + slot * VOCAB + token, exists, other=0) != 0)
    x = tl.where(is_repeated, tl.where(x > 0, x / factor, x * factor), x)
    x = x - count * tl.load(frequency + slot) - tl.where(count > 0, tl.load(presence + slot), 0.0)
    is_barred = (tl.load(too_early + row) != 0) & (tl.load(is_stop + slot * VOCAB + token, exists, other=0) != 0)
    tl.store(penalised + row * VOCAB + token, tl.where(is_barred, -float("inf"), x), exists)


def penalise(logits: Tensor, drafts: Tensor, too_early: Tensor, slots: Slots) -> Tensor:
    """Apply the slots' bias and penalties. drafts [B, S, S] has the tokens that lead to each row, or -1."""
    batch, rows, vocab_size = logits.shape
    penalised, block = torch.empty(logits.shape, device=logits.device), min(_BLOCK, triton.next_power_of_2(vocab_size))
    grid = (batch * rows, triton.cdiv(vocab_size, block))
    inputs = (part.contiguous() for part in (logits, drafts, too_early))
    by_token = slots.bias, slots.counts, slots.in_prompt, slots.is_stop
    penalties = slots.repetition_penalty, slots.frequency_penalty, slots.presence_penalty
    penalise_kernel[grid](*inputs, *by_token, *penalties, penalised, rows, VOCAB=vocab_size, BLOCK=block, num_warps=16)
    return penalised
