"""The norm's record, and its trial."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.norm import norm
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Random, Trial


@dataclass(frozen=True)
class NormTrial(Trial):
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
            return [
                norm.normed(x, *common),
                *norm.sum_normed(x, added, *common),
                norm.normed_and_gated(heads, gate, *common),
            ]

        return [Case.of_a_round(work)]


NORM = Operation("norm", examples=(NormTrial(5120),))
