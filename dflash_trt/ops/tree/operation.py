"""The record of trees, and their tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.operation import TORCH, Case, Operation, Problem, Work
from dflash_trt.ops.tree import trees

ROWS, DEPTH = 16, 7


@dataclass(frozen=True)
class TreeProblem(Problem):
    def __str__(self) -> str:
        return "tree"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        return [Case.of_a_round(_tree_case(parents, device)) for parents in (1, ROWS)]


def _tree_case(parents: int, device: torch.device) -> Work:
    rng = torch.Generator().manual_seed(0)
    scores = (3 * torch.randn(2, DEPTH, parents, ROWS, generator=rng)).log_softmax(-1)
    scores[:, 0] = scores[:, 0, :1]  # the anchor is every first draft's parent
    tokens = torch.rand(2, DEPTH, 99, generator=rng).argsort()[..., :ROWS]
    candidates, anchor = trees.Candidates(tokens.to(device), scores.to(device)), torch.arange(2, device=device)
    best = trees.best_chain(anchor, candidates).tokens.roll(-1, 1)

    def work(candidate: str) -> list[Tensor]:
        fused = candidate != TORCH
        tree = trees.best_tree(anchor, candidates, ROWS, fused)
        path = trees.accept_tree(tree, best.gather(1, tree.depth), DEPTH + 1, fused)
        return [*vars(tree).values(), path.count, path.take(tree.tokens)]

    return work


TREE = Operation("tree", examples=(TreeProblem(),), in_a_round=lambda _: TreeProblem())
