"""The norm's record, and its tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.norm import norm
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Problem, Random


@dataclass(frozen=True)
class NormProblem(Problem):
    size: int

    def __str__(self) -> str:
        return f"a norm of {self.size} values"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        random = Random(device)
        (x, added), weight = random.normal(2, 1, ROUND_ROWS, self.size, dtype=dtype), random.uniform(self.size)
        heads = random.normal(1, ROUND_ROWS, 2 * self.size)
        gate = random.normal(1, ROUND_ROWS, 3 * self.size, dtype=dtype)[:, :, self.size :]

        def work(candidate: str) -> list[Tensor]:
            common = (weight, 1e-6, candidate != TORCH)
            gated = [norm.normed_and_gated(heads, gate, *common, by_sigmoid) for by_sigmoid in (False, True)]
            return [norm.normed(x, *common), *norm.sum_normed(x, added, *common), *gated]

        return [Case.of_a_round(work)]


NORM = Operation("norm", examples=(NormProblem(5120),))
