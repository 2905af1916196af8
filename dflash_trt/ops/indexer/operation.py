"""The indexer's record, and its tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.indexer import indexer
from dflash_trt.ops.indexer.indexer import IndexerSpec, Paths
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Problem, Random, Work, prompt_rows
from dflash_trt.ops.tree.layout import Lineage, chain_layout, comb_layout


@dataclass(frozen=True)
class IndexerProblem(Problem):
    spec: IndexerSpec
    heads: int
    head_size: int
    rotary_size: int

    def __str__(self) -> str:
        return f"an indexer that chooses {self.spec.groups} groups with {self.heads} heads of {self.head_size}"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        rows = min(prompt_rows(device), 512)
        return [
            Case.of_a_round(self._case(Lineage(*comb_layout(ROUND_ROWS, device)), dtype)),
            Case.of_a_prompt(self._case(Lineage(*chain_layout(1, rows, device)), dtype), rows),
        ]

    def _case(self, lineage: Lineage, dtype: torch.dtype) -> Work:
        device, rows, ratio = lineage.depth.device, lineage.depth.shape[1], self.spec.ratio
        random, groups = Random(device), self.spec.groups * (16 if is_gpu(device) else 2)
        paths = Paths(self.spec, torch.full((1,), groups * ratio * 3 // 4 + 1, device=device), lineage)
        query, key = random.normal(1, rows, self.heads + 1, self.head_size, dtype=dtype).split([self.heads, 1], dim=2)
        angles = random.normal(1, rows, self.rotary_size // 2, dtype=dtype)
        weight = random.uniform(self.head_size) + 0.5
        queries, raw = (Rows(heads, angles.cos(), angles.sin(), weight) for heads in (query, key))
        history, stored = (random.normal(1, count, self.head_size, dtype=dtype) for count in (ratio - 1, groups))
        # Rounding can tip a choice, so both candidates are given the same.
        new = indexer.group_keys(paths, history, raw, fused=False)
        choice = indexer.scores(paths, queries, stored, new, fused=False).topk(self.spec.groups)

        def work(candidate: str) -> list[Tensor]:
            fused = candidate != TORCH
            scores = indexer.scores(paths, queries, stored, new, fused)
            chosen = indexer.chosen_rows(paths, *choice, groups, fused)
            return [indexer.group_keys(paths, history, raw, fused), scores.relu().to(dtype), scores.isinf(), chosen]

        return work


INDEXER = Operation("indexer", examples=(IndexerProblem(IndexerSpec(4, 512, 1e-6), 4, 128, 64),))  # Qwen4-35B-A3B
