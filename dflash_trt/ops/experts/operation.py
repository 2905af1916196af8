"""The record of the routed product, and its trial."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch

from dflash_trt.ops.experts import launches
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.experts.routed import routed_product
from dflash_trt.ops.operation import ROUND_ROWS, Case, Operation, Random, Trial, Work, prompt_rows
from dflash_trt.ops.product import library
from dflash_trt.ops.product.operation import random_matrix
from dflash_trt.ops.product.product import held_for
from dflash_trt.quant.kinds import FP4, INT4
from dflash_trt.quant.packed import MatrixFormat, Packed


@dataclass(frozen=True)
class ExpertsTrial(Trial):
    format: MatrixFormat | None
    experts: int
    chosen: int
    outputs: int  # of each
    inputs: int

    def __str__(self) -> str:
        return f"{self.experts} experts of {self.outputs} x {self.inputs}" + (
            f" in {self.format}" if self.format else ""
        )

    def libraries(self, may_round: bool) -> Mapping[str, str]:
        return library.candidates(may_round) if self.format else {}

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """The rows of a round and of a prompt, each with random experts."""
        random, shape = Random(device), (self.experts * self.outputs, self.inputs)
        stack = random_matrix(random, self.format, *shape, dtype) if self.format else random.normal(*shape, dtype=dtype)
        held = cache(lambda name: held_for(name, stack, self.experts) if isinstance(stack, Packed) else stack)

        def work_on(rows: int) -> Work:
            x = random.normal(rows, 1, self.inputs, dtype=dtype) / 8
            chosen = random.uniform(rows, self.experts).topk(self.chosen).indices
            return lambda name: [routed_product(x, Choices(chosen, self.experts), held(name), name)]

        share_read = 1 - (1 - self.chosen / self.experts) ** ROUND_ROWS
        size = math.prod(shape) * (self.format.bytes_per_weight(dtype.itemsize) if self.format else dtype.itemsize)
        rows = prompt_rows(device)
        return [Case.of_a_round(work_on(ROUND_ROWS), round(share_read * size)), Case.of_a_prompt(work_on(rows), rows)]


EXPERTS = Operation(
    "experts",
    examples=(
        ExpertsTrial(None, 128, 8, 1536, 2048),  # Qwen3-Coder-30B-A3B
        ExpertsTrial(MatrixFormat(kind=INT4.name, group=64), 256, 8, 1024, 2048),  # Qwen3.5-35B-A3B
        ExpertsTrial(MatrixFormat(kind=FP4.name, group=32), 32, 4, 5760, 2880),  # gpt-oss-20b
    ),
    kernels=(launches.LIST, launches.ROUTED),
    has_nodes=True,
)
