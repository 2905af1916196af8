"""The record of a mixture of experts, and its tuning problems."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch

from dflash_trt.ops.experts import launches
from dflash_trt.ops.experts.choices import Choices
from dflash_trt.ops.experts.mixing import Addends, choose, mix
from dflash_trt.ops.experts.routed import grouped_gemm
from dflash_trt.ops.gemm import library
from dflash_trt.ops.gemm.gemm import held_for
from dflash_trt.ops.gemm.operation import LARGEST_INPUT, random_matrix
from dflash_trt.ops.operation import ROUND_ROWS, TORCH, Case, Operation, Problem, Random, Work, prompt_rows
from dflash_trt.quant.kinds import FP4, INT4
from dflash_trt.quant.packed import MatrixFormat, Packed


@dataclass(frozen=True)
class ExpertsProblem(Problem):
    format: MatrixFormat | None
    experts: int
    chosen: int
    outputs: int  # of each
    inputs: int
    has_input_scale: bool = False  # from the checkpoint

    def __str__(self) -> str:
        packed = f" in {self.format}" if self.format else ""
        return f"{self.experts} experts of {self.outputs} x {self.inputs}{packed}"

    def libraries(self, dtype: torch.dtype, quantize_activations: bool) -> Mapping[str, str]:
        return library.candidates(self.format, quantize_activations) if self.format else {}

    def rounding_error(self, candidate: str) -> float:
        return library.ROUNDING_ERRORS.get(candidate, 0)

    def variant(self, rows: int, dtype: torch.dtype, device: torch.device) -> object:
        return launches.has_few_rows(rows * self.chosen, self.experts)

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give the rows of a round and of a prompt, each with random experts."""
        random, shape = Random(device), (self.experts * self.outputs, self.inputs)
        stack = random_matrix(random, self.format, *shape, dtype) if self.format else random.normal(*shape, dtype=dtype)
        scale = (
            library.fitting_input_scale(self.format, LARGEST_INPUT) if self.format and self.has_input_scale else None
        )
        held = cache(lambda name: held_for(name, stack, self.experts, scale) if isinstance(stack, Packed) else stack)

        def work_on(rows: int) -> Work:
            x = random.normal(rows, 1, self.inputs, dtype=dtype) / 8
            chosen = random.uniform(rows, self.experts).topk(self.chosen).indices
            return lambda name: [grouped_gemm(x, Choices(chosen, self.experts), held(name), name)]

        share_read = 1 - (1 - self.chosen / self.experts) ** ROUND_ROWS
        size = math.prod(shape) * (self.format.bytes_per_weight(dtype.itemsize) if self.format else dtype.itemsize)
        rows = prompt_rows(device)
        return [Case.of_a_round(work_on(ROUND_ROWS), round(share_read * size)), Case.of_a_prompt(work_on(rows), rows)]


@dataclass(frozen=True)
class MixingProblem(Problem):
    experts: int
    chosen: int
    size: int

    def __str__(self) -> str:
        return f"choosing and mixing {self.chosen} of {self.experts} experts"

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        random = Random(device)

        def work_on(rows: int) -> Work:
            scores = random.uniform(rows, self.experts).argsort().float() / 8  # with no ties, whose order is open
            results, (shared, total) = (
                random.normal(rows, self.chosen, self.size, dtype=dtype),
                random.normal(2, rows, self.size, dtype=dtype),
            )
            addends = Addends(shared, total, random.normal(1, self.size, dtype=dtype) * self.size**-0.5, total)

            def work(candidate: str) -> list[torch.Tensor]:
                choices, best = choose(scores, self.chosen, candidate != TORCH)
                return [choices.chosen, mix(results, best, True, addends, candidate != TORCH)]

            return work

        rows = prompt_rows(device)
        return [Case.of_a_round(work_on(ROUND_ROWS)), Case.of_a_prompt(work_on(rows), rows)]


EXPERTS = Operation(
    "experts",
    examples=(
        ExpertsProblem(None, 128, 8, 1536, 2048),  # Qwen3-Coder-30B-A3B
        ExpertsProblem(MatrixFormat(kind=INT4.name, group=64), 256, 8, 1024, 2048),  # Qwen3.5-35B-A3B
        MixingProblem(256, 8, 2048),
        ExpertsProblem(MatrixFormat(kind=FP4.name, group=32), 32, 4, 5760, 2880),  # gpt-oss-20b
    ),
    kernels=(launches.LIST, launches.ROUTED),
    has_nodes=True,
)
