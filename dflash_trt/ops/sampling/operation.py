"""The record of sampling, and its tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.base.options import Options
from dflash_trt.ops.operation import TORCH, Case, Operation, Problem
from dflash_trt.ops.sampling import sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree import trees

ROWS = 16
_REQUESTS = (
    Options(temperature=0.8, top_p=0.9),
    Options(temperature=1.2, top_k=40, min_p=0.01, repetition_penalty=1.2, presence_penalty=0.5, min_tokens=9),
    Options(frequency_penalty=0.5, logit_bias={1: 9.0}),
)


@dataclass(frozen=True)
class SamplingProblem(Problem):
    vocab_size: int

    def __str__(self) -> str:
        return "sampling"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        rng, slots = torch.Generator().manual_seed(0), Slots.empty(len(_REQUESTS), self.vocab_size, device)
        logits = 4 * torch.randn(len(_REQUESTS), ROWS, self.vocab_size, generator=rng)
        likely = logits.topk(2).indices[..., 0]
        for slot, options in enumerate(_REQUESTS):
            slots.configure(slot, options, slot, likely[slot, :4].tolist(), likely[slot, 4:6].tolist())
        logits, likely = logits.to(device), likely.to(device)
        chain = trees.chain_of(likely)

        def work(candidate: str) -> list[Tensor]:
            fused = candidate != TORCH
            tokens, best = sampling.choose(logits, chain, slots, sampling.EVERYTHING, fused)
            return [tokens, best, sampling.gumbel(slots.seed, chain.depth, likely[:, :, None], fused)[..., 0]]

        return [Case.of_a_round(work)]


SAMPLING = Operation(
    "sampling", examples=(SamplingProblem(151936),), in_a_round=lambda sizes: SamplingProblem(sizes.vocab_size)
)
