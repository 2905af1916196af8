"""Building a tree and accepting along it, each as one Triton kernel. `trees.py` has the torch functions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.tree.layout import Path, Tree


@triton.jit(do_not_specialize=["rows", "depths", "width", "parent_count"])
def tree_kernel(
    anchors: tl.tensor,
    candidates: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    depth: tl.tensor,
    ancestors: tl.tensor,
    parents: tl.tensor,
    rows: tl.tensor,
    depths: tl.tensor,
    width: tl.tensor,
    parent_count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Build one slot's tree per program, best first. Row r of the frontier scores the children of the tree's row r."""
    slot, node, pick = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH)
    table = scores + slot * depths * parent_count * width
    first_children = tl.load(table + pick, pick < width, other=-float("inf"))
    frontier = tl.where(node[:, None] == 0, first_children[None, :], -float("inf"))
    levels, parent_rows = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int32)
    lineage = tl.where(node == 0, 1, 0).to(tl.int64)  # a bit for each of a row's ancestors
    chosen = tl.where(node == 0, tl.load(anchors + slot), 0)
    for row in range(1, rows):
        # Among equals the shallower comes first, then the child of the earlier row, then the earlier candidate.
        best, order = tl.max(frontier), (levels[:, None] * ROWS + node[:, None]) * WIDTH + pick[None, :]
        first = tl.min(tl.where(frontier == best, order, 1 << 30))
        level, parent, candidate = first // (ROWS * WIDTH), first // WIDTH % ROWS, first % WIDTH
        token = tl.load(
            candidates + (slot * depths + level) * width + candidate, tl.where(level < depths, candidate, width) < width
        )
        has_children = pick < tl.where(level + 1 < depths, width, 0)
        children = table + ((level + 1) * parent_count + candidate % parent_count) * width + pick
        children = best + tl.load(children, has_children, other=-float("inf"))
        frontier = tl.where(order == first, -float("inf"), tl.where(node[:, None] == row, children[None, :], frontier))
        inherited = tl.sum(tl.where(node == parent, lineage, 0))
        lineage = tl.where(node == row, inherited + (tl.full([ROWS], 1, tl.int64) << node), lineage)
        levels, parent_rows = tl.where(node == row, level + 1, levels), tl.where(node == row, parent, parent_rows)
        chosen = tl.where(node == row, token, chosen)
    place, exists = slot * rows + node, node < rows
    tl.store(tokens + place, chosen, exists)
    tl.store(depth + place, levels, exists)
    tl.store(parents + place, parent_rows, exists)
    is_ancestor = (lineage[:, None] >> node[None, :]) & 1 == 1
    tl.store(ancestors + place[:, None] * rows + node[None, :], is_ancestor, exists[:, None] & exists[None, :])


def best_tree(anchor: Tensor, candidates: Tensor, scores: Tensor, rows: int) -> Tree:
    """Build the best tree from candidates [B, D, k] and scores [B, D, P, k]."""
    slots, depths, parent_count, width = scores.shape
    tokens, depth, parents = (anchor.new_empty(slots, rows) for _ in range(3))
    ancestors = anchor.new_empty(slots, rows, rows, dtype=torch.bool)
    tree_kernel[(slots,)](
        *(anchor, candidates.contiguous(), scores.contiguous(), tokens, depth, ancestors, parents),
        *(rows, depths, width, parent_count),
        ROWS=DECODE_ROWS,
        WIDTH=max(32, triton.next_power_of_2(width)),
    )
    return Tree(tokens, depth, ancestors, parents)


@triton.jit(do_not_specialize=["rows", "longest"])
def accept_kernel(
    tokens: tl.tensor,
    parents: tl.tensor,
    chosen: tl.tensor,
    path: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    longest: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Walk down from a slot's anchor in each program, for as long as a child is the target's choice."""
    slot, node = tl.program_id(0), tl.arange(0, ROWS)
    is_draft = (node > 0) & (node < rows)
    parent = tl.load(parents + slot * rows + node, is_draft, other=0)
    is_right = is_draft & (tl.load(tokens + slot * rows + node, is_draft) == tl.load(chosen + slot * rows + parent))
    current, accepted = 0, 0
    for step in range(longest):
        tl.store(path + slot * longest + step, tl.minimum(current, rows - 1))
        accepted += (current < rows).to(tl.int32)
        current = tl.min(tl.where(is_right & (parent == current), node, ROWS))
    tl.store(count + slot, accepted)


def accept_tree(tree: Tree, chosen: Tensor, longest: int) -> Path:
    slots, rows = tree.tokens.shape
    count, path = tree.tokens.new_empty(slots), tree.tokens.new_empty(slots, longest)
    inputs = (part.contiguous() for part in (tree.tokens, tree.parents, chosen))
    accept_kernel[(slots,)](*inputs, path, count, rows, longest, ROWS=DECODE_ROWS, num_warps=1)
    return Path(count, longest, path)
