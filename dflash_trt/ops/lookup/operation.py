"""The record of lookup, and its tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.lookup import lookup
from dflash_trt.ops.operation import TORCH, Case, Operation, Problem
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees

ROWS, DEPTH, HISTORY = 16, 7, 5000


@dataclass(frozen=True)
class LookupProblem(Problem):
    def __str__(self) -> str:
        return "lookup"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Make a case with so few different tokens that matches are long and the drafter often agrees with them."""
        rng, slots = torch.Generator().manual_seed(0), Slots.empty(2, 2, device, HISTORY)
        slots.history.copy_(torch.randint(3, (2, HISTORY), generator=rng))
        slots.length.copy_(torch.tensor([HISTORY - 9, 40]))
        slots.match_chances.copy_(torch.rand(slots.match_chances.shape, generator=rng))
        tokens = torch.rand(2, DEPTH, 5, generator=rng).argsort()[..., :4].to(device)
        drafts = trees.Candidates(tokens, torch.randn(2, DEPTH, 4, 4, generator=rng).log_softmax(-1).to(device))
        count = torch.tensor([3, 1], device=device)

        def work(candidate: str) -> list[Tensor]:
            fused = candidate != TORCH
            lookup.note_tokens(slots, tokens[:, 0], count, fused)
            merged = lookup.with_continuation(drafts, slots, ROWS - 1, fused)
            return [slots.match.clone(), merged.tokens, merged.scores.exp()]

        return [Case.of_a_round(work)]


LOOKUP = Operation("lookup", examples=(LookupProblem(),), in_a_round=lambda _: LookupProblem())
