"""Choosing the target's token for every row, as a pure function of logits, seed and position.

Gumbel-max in two steps: first a group of tokens by its total probability, then a member of it. That is
exactly the target's distribution, for a few hundred noise values a row instead of one for each token.
A draft is accepted when it equals the token chosen, so speculation cannot change the text.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.decode import ranking
from dflash_trt.decode.slots import Slots
from dflash_trt.models.tree import Tree
from dflash_trt.options import MAX_LOGPROBS, Options

_LOW_32 = 0xFFFFFFFF
_NEGLIGIBLE = -60.0  # far beyond the noise's range of 19.5, and short of slow denormal numbers


@dataclass(frozen=True)
class Needs:
    """The optional work in a round. Each part leaves alone the slots that did not ask for it."""

    sampling: bool = False
    filters: bool = False
    penalties: bool = False
    logprobs: bool = False

    @classmethod
    def of(cls, requests: Iterable[Options]) -> "Needs":
        batch = list(requests)
        return cls(
            sampling=any(o.temperature > 0 for o in batch),
            filters=any(o.temperature > 0 and (o.top_k or o.top_p < 1 or o.min_p) for o in batch),
            penalties=any(
                o.presence_penalty or o.frequency_penalty or o.repetition_penalty != 1 or o.min_tokens for o in batch
            ),
            logprobs=any(o.logprobs is not None for o in batch),
        )


def choose(logits: Tensor, tree: Tree, slots: Slots, needs: Needs) -> tuple[Tensor, Tensor]:
    """logits [B, S, V] of a tree rooted at `slots.length` -> the token that follows each row, and its best logit."""
    if needs.penalties:
        logits = _penalised(logits, tree, slots)
    best, tokens = ranking.argmax(logits)
    if needs.sampling:
        scaled = (logits - best[..., None]).div_(temperatures(slots))
        weights = scaled.clamp(min=_NEGLIGIBLE).exp_()
        if needs.filters:
            weights *= scaled >= _thresholds(scaled, slots)
        drawn = _draw(weights, _next_positions(tree, slots), slots.seed)
        tokens = torch.where(slots.temperature[:, None] > 0, drawn, tokens)
    return tokens, best


def _next_positions(tree: Tree, slots: Slots) -> Tensor:
    return slots.length[:, None] + tree.depth + 1


def temperatures(slots: Slots) -> Tensor:
    """[B, 1, 1], with 1 for greedy slots."""
    return torch.where(slots.temperature > 0, slots.temperature.clamp(min=1e-20), 1.0)[:, None, None]


def gumbel(seed: Tensor, positions: Tensor, streams: Tensor) -> Tensor:
    """Noise [B, S, n] for seed [B, 2], positions [B, S] and streams [..., n]."""
    row = _mix(_mix(_mix(seed[:, :1]) ^ positions) ^ seed[:, 1:])
    bits = _mix(row[..., None] ^ _mix(streams + 1))
    # With more than 23 bits the quotient can round to 1, whose noise is infinite.
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix(x: Tensor) -> Tensor:
    """Scramble 32-bit integers held in int64. The multipliers are below 2**31, so nothing overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32
    return x ^ (x >> 15)


def _draw(weights: Tensor, positions: Tensor, seed: Tensor) -> Tensor:
    table = ranking.grouped(weights)
    size, groups = table.shape[-2:]
    noise = gumbel(seed, positions, torch.arange(groups + size, device=seed.device))
    group = (table.sum(-2).log() + noise[..., :groups]).argmax(-1)
    member = (ranking.members(table, group[..., None])[..., 0].log() + noise[..., groups:]).argmax(-1)
    return member * groups + group


def _thresholds(scaled: Tensor, slots: Slots) -> Tensor:
    """[B, S, 1]: the lowest scaled logit that top-k, then top-p, then min-p keep."""
    ordered = ranking.descending(scaled)
    batch, rows, vocab_size = ordered.shape
    top_k = torch.where(slots.top_k > 0, slots.top_k, vocab_size)[:, None, None].expand(batch, rows, 1)
    top_p = slots.top_p[:, None, None]
    mass = ordered.clamp(min=_NEGLIGIBLE).exp_().cumsum_(-1)
    nucleus = torch.searchsorted(mass, top_p * mass.gather(-1, top_k - 1))  # the first token that reaches it
    last = torch.where(top_p < 1, torch.minimum(nucleus, top_k - 1), top_k - 1)
    return torch.maximum(ordered.gather(-1, last), slots.min_p.log()[:, None, None])


def _penalised(logits: Tensor, tree: Tree, slots: Slots) -> Tensor:
    """Each row counts the drafts that lead to it. The anchor is in `counts` already."""
    rows = logits.shape[1]
    drafts = (tree.ancestors & (tree.depth > 0)[:, None, :]).float()
    counts = slots.counts[:, None].repeat(1, rows, 1).scatter_add_(2, tree.tokens[:, None].expand(-1, rows, -1), drafts)
    repeated, factor = counts > 0, slots.repetition_penalty[:, None, None]
    damped = torch.where(logits > 0, logits / factor, logits * factor)
    logits = torch.where(repeated | slots.in_prompt[:, None], damped, logits)
    logits = logits - counts * slots.frequency_penalty[:, None, None] - repeated * slots.presence_penalty[:, None, None]
    too_early = (_next_positions(tree, slots) < slots.min_length[:, None])[:, :, None]
    return logits.masked_fill_(too_early & slots.is_stop[:, None], -torch.inf)


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """For logits [B, n, V], before penalties and temperature: tokens' log-probability, the top ones', and their ids."""
    normalised = logits.log_softmax(-1)
    values, ids = ranking.top_k(normalised, min(MAX_LOGPROBS, logits.shape[-1]))
    return torch.cat([normalised.gather(-1, tokens[..., None]), values, ids.float()], dim=-1)
