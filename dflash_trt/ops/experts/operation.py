"""The record of the routed product, and its trial."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dflash_trt.ops.experts import launches
from dflash_trt.ops.experts.routed import routed_product
from dflash_trt.ops.operation import Operation, Random, Trial, Work
from dflash_trt.ops.product.operation import random_matrix
from dflash_trt.quant.kinds import FP4, INT4
from dflash_trt.quant.packed import MatrixFormat


@dataclass(frozen=True)
class ExpertsTrial(Trial):
    format: MatrixFormat | None
    experts: int
    outputs: int  # of each
    inputs: int

    def __str__(self) -> str:
        return f"{self.experts} experts of {self.outputs} x {self.inputs}" + (
            f" in {self.format}" if self.format else ""
        )

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Work]:
        """The rows of a round and of a prompt, each with a random expert."""
        random, shape = Random(device), (self.experts * self.outputs, self.inputs)
        if self.format:
            matrix = random_matrix(random, self.format, *shape, dtype)
            stack = (matrix.kind, matrix.codes, matrix.scale, matrix.zero)
        else:
            stack = (launches.UNPACKED, random.normal(*shape, dtype=dtype) / 64, None, None)  # type: ignore[assignment]

        def work(x: Tensor, chosen: Tensor, candidate: str) -> list[Tensor]:
            return [routed_product(x, chosen, self.experts, *stack, candidate)]

        return [
            partial(work, random.normal(rows, 1, self.inputs, dtype=dtype), random.below(self.experts, rows, 1))
            for rows in (self.experts, 20 * self.experts)
        ]


EXPERTS = Operation(
    "experts",
    examples=(
        ExpertsTrial(None, 128, 1536, 2048),  # Qwen3-Coder-30B-A3B
        ExpertsTrial(MatrixFormat(kind=INT4.name, group=64), 256, 1024, 2048),  # Qwen3.5-35B-A3B
        ExpertsTrial(MatrixFormat(kind=FP4.name, group=32), 32, 5760, 2880),  # gpt-oss-20b
    ),
    kernels=(launches.LIST, launches.ROUTED),
)
