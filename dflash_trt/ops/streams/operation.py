"""The streams' record, and their tuning problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_trt.ops.gemm.operation import random_matrix
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Problem, Random, Work, prompt_rows
from dflash_trt.ops.streams.streams import Streams, mix, normed
from dflash_trt.quant.kinds import INT8
from dflash_trt.quant.packed import MatrixFormat


@dataclass(frozen=True)
class StreamsProblem(Problem):
    count: int
    size: int
    rank: int

    def __str__(self) -> str:
        return f"mixing {self.count} streams of {self.size} values"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        random, width = Random(device), self.count * self.size
        weight, up = random.uniform(width) + 0.5, random.normal(width, self.rank, dtype=dtype) * self.rank**-0.5
        rounded = random_matrix(random, MatrixFormat(kind=INT8.name), width, self.rank, dtype)

        def work_on(rows: int) -> Work:
            values = random.normal(1, rows, self.count, self.size, dtype=dtype)
            both = random.normal(1, rows, self.rank + self.count, dtype=dtype) * self.count
            projected, gates = both.split([self.rank, self.count], dim=2)
            streams = Streams(values, random.normal(1, rows, self.size, dtype=dtype), gates)

            def work(candidate: str) -> list[Tensor]:
                fused = candidate != TORCH
                first, later = normed(Streams(values), weight, 1e-6, fused), normed(streams, weight, 1e-6, fused)
                return [first[0], *later, *(mix(values, projected, matrix, fused) for matrix in (up, rounded))]

            return work

        rows = prompt_rows(device)
        return [Case.of_a_round(work_on(ROUND_ROWS), up.nbytes), Case.of_a_prompt(work_on(rows), rows)]


STREAMS = Operation("streams", examples=(StreamsProblem(4, 2048, 256),))  # Qwen4-35B-A3B
