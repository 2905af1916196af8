"""The record of the quantised GEMM, and its tuning problem."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from dflash_trt.base.device import is_gpu
from dflash_trt.ops.gemm import launches, library
from dflash_trt.ops.gemm.gemm import held_for, quantized_gemm
from dflash_trt.ops.launch import ceil_div
from dflash_trt.ops.operation import ROUND_ROWS, Case, Operation, Problem, Random, prompt_rows
from dflash_trt.quant.kinds import FP4, FP8, INT4, INT8, KINDS
from dflash_trt.quant.packed import MatrixFormat, Packed

BEYOND_ANY_CACHE = 192 << 20  # bytes. In a model, no matrix is still in the L2 cache when its turn comes again
MOST_COPIES = 64
MOST_LAYER_OUTPUTS = 65536
LARGEST_INPUT = 8.0  # above any of the random ones


def random_matrix(random: Random, format: MatrixFormat, outputs: int, inputs: int, dtype: torch.dtype) -> Packed:
    kind, groups = KINDS[format.kind], inputs // (format.group or inputs)
    codes = random.below(256, outputs, inputs // kind.in_a_byte, dtype=torch.uint8)
    if kind is FP8:
        codes &= 0xBF  # which leaves out NaN and the largest values
    zero = (4 * random.uniform(outputs, groups, dtype=dtype)).round() if format.has_zeros else None
    scale = random.uniform(outputs, groups, dtype=dtype)
    if format.group == library.NVFP4_GROUP:  # whose scales are FP8 values
        scale = scale.to(torch.float8_e4m3fn).to(dtype)
    return Packed(kind.name, codes, scale / 64, zero)


@dataclass(frozen=True)
class GemmProblem(Problem):
    format: MatrixFormat
    outputs: int
    inputs: int
    has_input_scale: bool = False  # from the checkpoint

    def __str__(self) -> str:
        return f"a matrix of {self.outputs} x {self.inputs} in {self.format}"

    def libraries(self, dtype: torch.dtype, quantize_activations: bool) -> Mapping[str, str]:
        return library.candidates(self.format, quantize_activations)

    def rounding_error(self, candidate: str) -> float:
        return library.ROUNDING_ERRORS.get(candidate, 0)

    def variant(self, rows: int, dtype: torch.dtype, device: torch.device) -> object:
        scales = self.outputs, self.inputs // (self.format.group or self.inputs)
        return launches.split_tiles(rows, self.inputs, scales, KINDS[self.format.kind].bits, dtype.itemsize, device)

    def cases(self, dtype: torch.dtype, device: torch.device) -> list[Case]:
        """Give a round's rows through several such matrices, and a prompt's through one."""
        random = Random(device)
        size = round(self.outputs * self.inputs * self.format.bytes_per_weight(dtype.itemsize))
        count = min(ceil_div(BEYOND_ANY_CACHE, size), MOST_COPIES) if is_gpu(device) else 1
        matrices = [random_matrix(random, self.format, self.outputs, self.inputs, dtype) for _ in range(count)]
        input_scale = library.fitting_input_scale(self.format, LARGEST_INPUT) if self.has_input_scale else None
        held = cache(lambda candidate: [held_for(candidate, matrix, None, input_scale) for matrix in matrices])

        def work(x: Tensor, matrix_count: int, candidate: str) -> list[Tensor]:
            return [quantized_gemm(x, matrix, candidate) for matrix in held(candidate)[:matrix_count]]

        few, many = (random.normal(rows, self.inputs, dtype=dtype) for rows in (ROUND_ROWS, prompt_rows(device)))
        cases = [Case.of_a_round(partial(work, few, count), count * size, repeats=count)]
        is_head = self.outputs > MOST_LAYER_OUTPUTS  # which gets only the last row of a prompt
        return cases if is_head else [*cases, Case.of_a_prompt(partial(work, many, 1), len(many))]


GEMM = Operation(
    "gemm",
    examples=tuple(
        GemmProblem(format, 5120, 17408)  # the down projection of Qwen3.5-27B
        for format in (
            MatrixFormat(kind=INT4.name, group=64),
            MatrixFormat(kind=INT4.name, group=128, has_zeros=True),
            MatrixFormat(kind=INT8.name),
            MatrixFormat(kind=FP8.name, group=128),
            MatrixFormat(kind=FP4.name, group=32),
        )
    ),
)
