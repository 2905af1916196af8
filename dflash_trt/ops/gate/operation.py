"""The gate's record, and its tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.gate.gate import GateSpec, gated
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Problem, Random

WIDTH = 2048


@dataclass(frozen=True)
class GateProblem(Problem):
    spec: GateSpec

    def __str__(self) -> str:
        return f"a gate by {self.spec.activation}"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give gates and values as a projection leaves them: in halves, alternating, and head by head."""
        both = 4 * Random(device).normal(2, ROUND_ROWS // 2, 2 * WIDTH, dtype=dtype)
        layouts = [both.chunk(2, -1), both.unflatten(2, (-1, 2)).unbind(3), both.unflatten(2, (8, -1)).chunk(2, -1)]

        def work(candidate: str) -> list[Tensor]:
            return [gated(self.spec, gate, value, candidate != TORCH) for gate, value in layouts]

        return [Case.of_a_round(work)]


GATE = Operation("gate", examples=(GateProblem(GateSpec("silu")),))
