"""Choosing the target's token for every row, as a pure function of logits, seed and position.

Gumbel-max in two steps: first a group of tokens by its total probability, then a member of it. That is
exactly the target's distribution, for a few hundred noise values a row instead of one for each token.
A draft is accepted when it equals the token chosen, so speculation cannot change the text.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import or_

import torch
from torch import Tensor

from dflash_trt.base.options import MAX_LOGPROBS, Options
from dflash_trt.ops.launch import kernels_of
from dflash_trt.ops.sampling import filters, ranking
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Tree

_LOW_32 = 0xFFFFFFFF


@dataclass(frozen=True)
class SamplingFeatures:
    """The optional work in a round. Each part leaves alone the slots that did not ask for it."""

    sampling: bool = False
    filters: bool = False
    penalties: bool = False
    logprobs: bool = False
    masks: bool = False  # which no option settles alone, since tools bring a grammar too

    @classmethod
    def of(cls, requests: Iterable[Options], masks: bool = False) -> "SamplingFeatures":
        batch = list(requests)
        return cls(
            sampling=any(o.temperature > 0 for o in batch),
            filters=any(o.temperature > 0 and (o.top_k or o.top_p < 1 or o.min_p) for o in batch),
            penalties=any(
                o.presence_penalty or o.frequency_penalty or o.repetition_penalty != 1 or o.min_tokens or o.logit_bias
                for o in batch
            ),
            logprobs=any(o.logprobs is not None for o in batch),
            masks=masks,
        )

    def __or__(self, other: "SamplingFeatures") -> "SamplingFeatures":
        return SamplingFeatures(*map(or_, vars(self).values(), vars(other).values()))

    def coarse(self) -> "SamplingFeatures":
        """Give the least of CAPTURED_FEATURES that covers these."""
        if self.masks:
            return MASKED
        if self.penalties or self.logprobs:
            return EVERYTHING
        return SamplingFeatures(self.sampling, self.sampling)


EVERYTHING = SamplingFeatures(True, True, True, True)
MASKED = SamplingFeatures(True, True, True, True, True)
# The only features that CUDA graphs are captured for.
CAPTURED_FEATURES = (MASKED, EVERYTHING, SamplingFeatures(True, True), SamplingFeatures())


def choose(
    logits: Tensor, tree: Tree, slots: Slots, features: SamplingFeatures, fused: bool = False
) -> tuple[Tensor, Tensor]:
    """Give each row's next token and best logit, from the logits [B, S, V] of a tree rooted at `slots.length`."""
    if features.penalties:
        logits = _penalised(logits, tree, slots, fused)
    if slots.suppressed.shape[1]:
        logits = logits.index_fill(2, slots.suppressed[0], -torch.inf)
    if features.masks:
        logits = _masked(logits, slots.allowed[:, : logits.shape[1]])
    best, tokens = ranking.argmax(logits)
    if features.sampling and fused:
        kernels_of("sampling").draw(logits, best, tokens, _next_positions(tree, slots), slots)
    elif features.sampling:
        scaled = (logits - best[..., None]).div_(temperatures(slots))
        weights = scaled.clamp(min=ranking.NEGLIGIBLE).exp_()
        if features.filters:
            lowest = filters.thresholds(scaled, weights, slots.top_k, slots.top_p)
            weights *= scaled >= torch.maximum(lowest, slots.min_p.log()[:, None, None])
        drawn = _draw(weights, _next_positions(tree, slots), slots.seed)
        tokens = torch.where(slots.temperature[:, None] > 0, drawn, tokens)
    return tokens, best


def _next_positions(tree: Tree, slots: Slots) -> Tensor:
    return slots.length[:, None] + tree.depth + 1


def temperatures(slots: Slots) -> Tensor:
    """Give the slots' temperatures [B, 1, 1], with 1 for greedy slots."""
    return torch.where(slots.temperature > 0, slots.temperature.clamp(min=1e-20), 1.0)[:, None, None]


def gumbel(seed: Tensor, positions: Tensor, streams: Tensor, fused: bool = False) -> Tensor:
    """Give Gumbel noise [B, S, n] for seed [B, 2], positions [B, S] and streams [..., n]."""
    if fused:
        return kernels_of("sampling").gumbel(seed, positions, streams)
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


def _penalised(logits: Tensor, tree: Tree, slots: Slots, fused: bool) -> Tensor:
    """Apply the bias and penalties. Each row counts the drafts that lead to it, and `counts` has the anchor already."""
    leads_here = tree.ancestors & (tree.depth > 0)[:, None, :]
    too_early = _next_positions(tree, slots) < slots.min_length[:, None]
    if fused:
        drafts = torch.where(leads_here, tree.tokens[:, None], -1)
        return kernels_of("sampling").penalise(logits, drafts, too_early, slots)
    rows, logits, drafts = logits.shape[1], logits + slots.bias[:, None], leads_here.float()
    counts = slots.counts[:, None].repeat(1, rows, 1).scatter_add_(2, tree.tokens[:, None].expand(-1, rows, -1), drafts)
    repeated, factor = counts > 0, slots.repetition_penalty[:, None, None]
    damped = torch.where(logits > 0, logits / factor, logits * factor)
    logits = torch.where(repeated | slots.in_prompt[:, None], damped, logits)
    logits = logits - counts * slots.frequency_penalty[:, None, None] - repeated * slots.presence_penalty[:, None, None]
    return logits.masked_fill_(too_early[:, :, None] & slots.is_stop[:, None], -torch.inf)


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Give the tokens' log-probabilities, the top ones' and their ids, from unpenalised, unscaled logits [B, n, V]."""
    normalised = logits.log_softmax(-1)
    values, ids = ranking.top_k(normalised, min(MAX_LOGPROBS, logits.shape[-1]))
    return torch.cat([normalised.gather(-1, tokens[..., None]), values, ids.float()], dim=-1)


def _masked(logits: Tensor, allowed: Tensor) -> Tensor:
    """Give logits [B, S, V] without the tokens that the masks [B, S, bytes] leave out."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    return logits.masked_fill((allowed[..., None] & bits).flatten(2)[..., : logits.shape[2]] == 0, -torch.inf)
