"""Laying drafts out as a chain or a tree, and finding what the target accepts. All shapes are fixed."""

import heapq
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.launch import kernels_of
from dflash_trt.ops.tree.layout import Path, Tree, chain_layout

UNLIKELY = -1e30  # the lowest score of a draft that may be taken. Minus infinity marks one that never is


@dataclass
class Candidates:
    """The k likeliest tokens at each of D depths."""

    tokens: Tensor  # [B, D, k]
    # Log-probabilities [B, D, P, k], given which candidate came before. P is 1 if that makes no difference.
    scores: Tensor


def chain_of(tokens: Tensor) -> Tree:
    return Tree(tokens, *_chain_shape(len(tokens), tokens.shape[1], tokens.device))


@cache  # never evicted, since CUDA graphs keep the addresses
def _chain_shape(slots: int, rows: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    depth, ancestors = chain_layout(slots, rows, device)
    return depth, ancestors, (depth - 1).clamp(min=0)


def best_chain(anchor: Tensor, candidates: Candidates) -> Tree:
    """Take the best candidate at each depth, given the one before."""
    scores = candidates.scores
    if scores.shape[3] == 1:
        return chain_of(torch.cat([anchor[:, None], candidates.tokens[..., 0]], dim=1))
    picks = scores.argmax(-1)  # [B, D, P]
    if scores.shape[2] > 1:
        walk = [picks[:, 0, :1]]
        for level in range(1, scores.shape[1]):
            walk.append(picks[:, level].gather(1, walk[-1]))
        picks = torch.stack(walk, dim=1)
    return chain_of(torch.cat([anchor[:, None], candidates.tokens.gather(2, picks)[..., 0]], dim=1))


def best_tree(anchor: Tensor, candidates: Candidates, rows: int, fused: bool = False) -> Tree:
    """Build the tree of the anchor and its rows - 1 likeliest continuations, as a best-first search finds them.

    Among equals the shallower comes first, then the child of the better parent, then the earlier candidate.
    """
    if fused:
        return kernels_of("tree").best_tree(anchor, candidates.tokens, candidates.scores, rows)
    return (tree_by_beams if is_gpu(anchor.device) else _tree_on_host)(anchor, candidates, rows)


def _tree_on_host(anchor: Tensor, candidates: Candidates, rows: int) -> Tree:
    """Build the best tree by a plain search that reads values, which is much quicker on a CPU."""
    by_slot = zip(anchor.tolist(), candidates.tokens.numpy(), candidates.scores.numpy(), strict=True)
    found = [_search(*slot_inputs, rows) for slot_inputs in by_slot]
    return Tree(*(torch.from_numpy(np.array(part)) for part in zip(*found, strict=True)))


def _search(anchor: int, tokens: np.ndarray, scores: np.ndarray, rows: int) -> tuple[Any, ...]:
    """Search for one slot's best tree, and give the fields of `Tree`."""
    chosen, depth, parents, ancestors = [anchor], [0], [0], np.eye(rows, dtype=bool)
    frontier: list[tuple[float, int, int, int]] = []  # (cost, depth, parent's row, candidate)
    cost, pick = 0.0, 0
    for row in range(1, rows):
        if (level := depth[-1]) < len(tokens):
            costs = (cost - scores[level, pick % scores.shape[1]]).tolist()
            frontier += zip(costs, repeat(level + 1), repeat(row - 1), range(len(costs)))
            heapq.heapify(frontier)
        cost, level, parent, pick = heapq.heappop(frontier)
        chosen.append(tokens[level - 1, pick])
        depth.append(level)
        parents.append(parent)
        ancestors[row] |= ancestors[parent]
    return chosen, depth, ancestors, parents


def tree_by_beams(anchor: Tensor, candidates: Candidates, rows: int) -> Tree:
    """Build the best tree in fixed shapes. A GPU runs this only if the tree kernel has failed its check.

    The likeliest prefixes at one depth extend the likeliest at the depth before, so one beam a depth holds them all.
    """
    slots, depths, k = candidates.tokens.shape
    nodes, conditional = rows - 1, candidates.scores.shape[2] > 1
    beam = candidates.scores.new_zeros(slots, 1)
    picks = torch.zeros_like(beam, dtype=torch.long)
    scores, tokens, parents, levels = [beam], [anchor[:, None]], [picks], [picks]
    beam_start = 0
    for level in range(depths):
        table = candidates.scores[:, level]
        if conditional:
            table = table.gather(1, picks[:, :, None].expand(-1, -1, k))
        # A node at this depth brings `level` ancestors with it.
        ranked = (beam[:, :, None] + table).flatten(1).sort(descending=True, stable=True)
        best, order = (part[:, : nodes - level] for part in ranked)
        picks = order % k
        parents.append(order // k + beam_start)
        beam_start, beam = beam_start + beam.shape[1], best
        scores.append(best)
        tokens.append(candidates.tokens[:, level].gather(1, picks))
        levels.append(torch.full_like(picks, level + 1))

    # A certain child ties with its parent, and only a stable sort keeps the parent ahead.
    chosen = torch.cat(scores, dim=1).sort(descending=True, stable=True).indices[:, :rows]
    token, parent_node, depth = (torch.cat(part, dim=1).gather(1, chosen) for part in (tokens, parents, levels))
    links = (parent_node[:, :, None] == chosen[:, None, :]).float()
    reach = links + torch.eye(rows, device=anchor.device)
    for _ in range((depths - 1).bit_length()):  # each squaring doubles the generations covered
        reach = torch.bmm(reach, reach).clamp_(max=1)
    return Tree(token, depth, reach > 0, links.argmax(-1))


def accept_chain(chain: Tree, chosen: Tensor, longest: int) -> Path:
    """Accept the rows before the first draft that differs from the target's tokens chosen [B, S]."""
    agreed = chain.tokens[:, 1:longest] == chosen[:, : longest - 1]
    return Path(agreed.cumprod(1).sum(1) + 1, longest)


def accept_tree(tree: Tree, chosen: Tensor, longest: int, fused: bool = False) -> Path:
    """Follow the target's tokens chosen [B, S] down from the anchor."""
    if fused:
        return kernels_of("tree").accept_tree(tree, chosen, longest)
    rows = tree.tokens.shape[1]
    wrong = (tree.tokens != chosen.gather(1, tree.parents)) & (tree.depth > 0)
    passed = ~(tree.ancestors & wrong[:, None, :]).any(-1)
    ordered = torch.where(passed, torch.arange(rows, device=chosen.device), rows - 1).sort().values
    return Path(passed.sum(1).clamp(max=longest), longest, ordered[:, :longest])
